//! The way to Typha, and from its hubs to the workers.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use rustls::{ClientConfig, pki_types::ServerName};
use serval_backoff::Backoff;
use serval_calico::KeyFormat;
use serval_files::Live;
use serval_net::{Stream, dial};
use serval_protocol::{
    feed::{CatchupAnswer, CatchupStart, Delivery, FeedEvent, Publisher, Received},
    freshness::ResyncGrounds,
    message::SyncerType,
    websocket::Transport,
};
use serval_relay::{Audience, HubEvent, Upstream, UpstreamConnection};
use serval_tls::{Bundle, KeyPair, PeerName, Verifier};
use tracing::warn;

use crate::{
    fanout::{Mail, Mailboxes, StreamId},
    health::ReplicaHealth,
    metrics::{Metrics, TyphaSummary},
    scoping::ScopingInput,
    settings,
};

/// There is one connection for each replica, so it can afford to retry quickly.
pub const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(3));

pub struct TyphaUpstream {
    host: String,
    port: u16,
    tls: Option<(ServerName<'static>, Live<ClientConfig>)>,
}

impl TyphaUpstream {
    pub fn new(settings: settings::TyphaSettings, metrics: Arc<Metrics>) -> Result<Self> {
        let (host, port) = settings.typha_endpoint;
        let paths = [
            ("SERVAL_TYPHA_CA_BUNDLE_PATH", settings.typha_ca_bundle_path),
            ("SERVAL_TYPHA_CLIENT_CERT_PATH", settings.typha_client_cert_path),
            ("SERVAL_TYPHA_CLIENT_KEY_PATH", settings.typha_client_key_path),
        ];
        if settings.typha_plaintext {
            if let Some((name, _)) = paths.iter().find(|(_, path)| path.is_some()) {
                bail!("SERVAL_TYPHA_PLAINTEXT and {name} are both set; choose one");
            }
            return Ok(Self { host, port, tls: None });
        }
        let [ca, cert, key] = paths.map(|(name, path)| {
            let missing = || format!("{name} is not set; for a Typha without TLS, set SERVAL_TYPHA_PLAINTEXT=true");
            path.map(|path| (name, path)).with_context(missing)
        });
        let (ca, cert, key) = (ca?, cert?, key?);
        let peer = PeerName::new(settings.typha_server_name, settings.typha_server_uri_san);
        let peer = peer.unwrap_or_else(|| PeerName::common_name("typha-server"));
        let config = Live::new("the keys for Typha", move |files| {
            let verifier = Verifier::peer(Bundle::load(files, ca.0, &ca.1)?, peer.clone());
            let keys = KeyPair::load(files, (cert.0, &cert.1), (key.0, &key.1))?;
            metrics.certificate("typha-client", &keys);
            Ok(serval_tls::client_config(verifier, Some(&keys)))
        })?;
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        Ok(Self { tls: Some((name.context("SERVAL_TYPHA_ENDPOINT")?, config)), host, port })
    }

    pub fn refresh_keys(&self) {
        if let Some((_, config)) = &self.tls {
            config.get();
        }
    }
}

impl Upstream for TyphaUpstream {
    async fn connect(&self) -> Result<UpstreamConnection> {
        let tcp = dial::tcp(&self.host, self.port).await?;
        let stream: Box<dyn Stream> = match &self.tls {
            Some((name, config)) => Box::new(dial::tls(tcp, name.clone(), config.get()).await?),
            None => Box::new(tcp),
        };
        Ok(UpstreamConnection { stream, transport: Transport::Raw, received: Vec::new() })
    }
}

/// The workers, as one syncer's hub sees them.
pub struct Workers {
    syncer: SyncerType,
    mailboxes: Mailboxes,
    /// `None` unless the replica scopes this syncer's data.
    scoping: Option<ScopingInput>,
    /// Whether any client could read the whole stream. If not, the workers need only a batch that brings the first
    /// policy, whose format decides which clients are refused.
    has_log_readers: bool,
    metrics: Arc<Metrics>,
    health: Arc<ReplicaHealth>,
    /// The format of policy keys, and whether the workers have yet to hear of it.
    format: (Option<KeyFormat>, bool),
    in_sync: bool,
    /// Updates of the last read that no batch has carried.
    unchanged: usize,
}

impl Workers {
    pub fn new(
        syncer: SyncerType,
        mailboxes: Mailboxes,
        scoping: Option<ScopingInput>,
        has_log_readers: bool,
        metrics: Arc<Metrics>,
        health: Arc<ReplicaHealth>,
    ) -> Self {
        Self {
            syncer,
            mailboxes,
            scoping,
            has_log_readers,
            metrics,
            health,
            format: (None, false),
            in_sync: false,
            unchanged: 0,
        }
    }

    /// The publisher whose events these workers need.
    pub fn publisher(&self) -> Publisher {
        let publisher = Publisher::default().keeping_last_good();
        if self.scoping.is_some() { publisher.listing_changes() } else { publisher }
    }
}

impl Audience for Workers {
    type Ticket = StreamId;

    async fn publish(&mut self, mut event: FeedEvent) {
        let changes = event.take_changes();
        let is_unread = event.batch().is_some_and(Delivery::is_unread);
        let is_needed = std::mem::take(&mut self.format.1) || self.has_log_readers || !is_unread;
        for worker in (0..self.mailboxes.workers()).filter(|_| is_needed) {
            let mail = Mail::Event(self.syncer, event.clone());
            if is_unread { self.mailboxes.leave(worker, mail).await } else { self.mailboxes.send(worker, mail).await }
        }
        match self.scoping.as_ref().zip(changes) {
            Some((scoping, changes)) => scoping.send(changes).await,
            None if self.syncer == SyncerType::Felix => self.health.set_has_store(),
            None => {}
        }
    }

    async fn answer(&mut self, ticket: StreamId, answer: CatchupAnswer) {
        self.mailboxes.send(ticket.worker, Mail::Answer(ticket, answer)).await;
    }

    async fn reclaim(&mut self) {
        self.mailboxes.send_to_all(|| Mail::Reclaim).await;
    }

    fn report(&mut self, report: HubEvent<'_>) {
        let (metrics, syncer) = (&self.metrics, [("syncer", self.syncer.name())]);
        match report {
            HubEvent::Connected(_) => _ = metrics.upstream_connections.get_or_create(&syncer).inc(),
            HubEvent::InSync { .. } => {
                self.in_sync = true;
                metrics.updates_skipped.get_or_create(&syncer).inc_by(std::mem::take(&mut self.unchanged) as u64);
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
                metrics.upstream_in_sync.get_or_create(&syncer).set(1);
                metrics.upstream_last_contact_timestamp_seconds.get_or_create(&syncer).set(now as i64);
            }
            HubEvent::BeaconOverdue(is_overdue) if self.syncer == SyncerType::Felix => {
                self.health.is_beacon_overdue.store(is_overdue, Relaxed);
                metrics.beacon_overdue.set(is_overdue.into());
            }
            HubEvent::Lost(_) => {
                self.in_sync = false;
                metrics.upstream_in_sync.get_or_create(&syncer).set(0);
                metrics.upstream_failures.get_or_create(&syncer).inc();
            }
            HubEvent::Received(Received { updates, is_behind, resync, .. }) => {
                self.unchanged = if self.in_sync { updates } else { 0 };
                metrics.updates_received.get_or_create(&syncer).inc_by(updates as u64);
                if is_behind {
                    metrics.upstream_behind.get_or_create(&syncer).inc();
                }
                if let Some(resync) = resync {
                    metrics.restores_followed.inc_by((resync.grounds == ResyncGrounds::Restored).into());
                    metrics.older_views_taken.inc_by((resync.grounds == ResyncGrounds::WaitedOut).into());
                    metrics.large_deletions.inc_by(resync.is_large_deletion().into());
                }
            }
            HubEvent::Changed(publisher, event) => {
                self.format = (publisher.last_format(), publisher.last_format() != self.format.0);
                metrics.store_keys.get_or_create(&syncer).set(publisher.store().map_or(0, |store| store.len() as i64));
                metrics.store_digest.get_or_create(&syncer).set(publisher.digest().map_or(0, |digest| digest.short()));
                if self.syncer == SyncerType::Felix {
                    metrics.beacon_timestamp_seconds.set(publisher.evidence().beacon.map_or(0, |at| at.time as i64));
                }
                if let Some(batch) = event.batch() {
                    self.unchanged = self.unchanged.saturating_sub(batch.updates());
                    metrics.summaries.observe([(TyphaSummary::BatchSize, self.syncer, batch.updates() as f64)]);
                }
                if let Some(format) = publisher.last_format().filter(|_| event.changes_key_format()) {
                    metrics.key_format_changes.inc();
                    warn!(format = format.name(), "Typha's policy key format changed; every client starts afresh");
                }
            }
            HubEvent::Built(want, delivery) => {
                metrics.catchups_built.get_or_create(&[syncer[0], ("kind", want.from.label())]).inc();
                if want.from == CatchupStart::Nothing {
                    for (form, bytes) in [("raw", delivery.raw_bytes()), ("compressed", delivery.encoded_bytes())] {
                        metrics.snapshot_bytes.get_or_create(&[syncer[0], ("form", form)]).set(bytes as i64);
                    }
                }
            }
            _ => {}
        }
        if self.syncer == SyncerType::Felix {
            self.health.follows_typha.store(self.in_sync, Relaxed);
        }
    }
}
