//! The agent's metrics and health pages.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use http::StatusCode;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::{Metric, Registry},
};
use serval_listing::Exposure;
use serval_net::{status_page::Page, tunnel::Refused};
use serval_protocol::{
    client::ClientError,
    freshness::Grounds,
    health::{Fault, Faults},
    limits::STALE_AFTER,
    message::SyncerType,
};
use serval_relay::Report;

use crate::{api, policy::Policy};

type Label = [(&'static str, &'static str); 1];

const FELIX: Label = [("syncer", "felix")];

pub struct Metrics {
    pub clients: Gauge,
    pub clients_closed: Family<Label, Counter>,
    in_sync: Family<Label, Gauge>,
    staleness: Family<Label, Gauge>,
    refused: Gauge,
    store_keys: Family<Label, Gauge>,
    store_digest: Family<Label, Gauge>,
    failures: Family<Label, Counter>,
    events: Family<Label, Counter>,
    older_views_taken: Counter,
    large_deletions: Counter,
    beacon: Gauge,
    enforcing: Gauge,
    faults: Family<Label, Gauge>,
    exposure: Family<Label, Gauge>,
    copy_unconfirmed: Gauge,
    copy_failing: Gauge,
    copy_bytes: Counter,
    tunnels: Mutex<[Tunnel; SyncerType::ALL.len()]>,
    policy: Arc<Policy>,
    registry: Registry,
}

#[derive(Default)]
struct Tunnel {
    /// The gateway's last in-sync contact with Typha, as far as it has reached this host.
    contact: Option<Instant>,
    /// Why there is no tunnel, and whether that is the gateway's refusal.
    failure: Option<(String, bool)>,
}

impl Metrics {
    pub fn new(policy: Arc<Policy>) -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("serval_agent");
        let to = &mut registry;
        Self {
            clients: add(to, "clients", "Connections from Felix and the like"),
            clients_closed: add(to, "clients_closed", "Such connections that ended, by reason"),
            in_sync: add(to, "in_sync", "Whether there is a tunnel that is in sync"),
            staleness: add(to, "staleness_seconds", "The time since the store was known to match Typha"),
            refused: add(
                to,
                "refused",
                "Whether the gateway's last answer was a 401, a 403 or a refusal of the host's name",
            ),
            store_keys: add(to, "store_keys", "Keys in the store"),
            store_digest: add(to, "store_digest", "The first 48 bits of the store's digest"),
            failures: add(to, "tunnel_failures", "Tunnels that were lost or could not be opened"),
            events: add(to, "tunnel_events", "Resumes, stale replicas left, replicas seen behind, and restores"),
            older_views_taken: add(to, "older_views_taken", "Views that may be older and were taken after the wait"),
            large_deletions: add(to, "large_deletions", "Resyncs that deleted a large share of the store"),
            beacon: add(to, "beacon_timestamp_seconds", "The time in the beacon that the store holds, or 0"),
            enforcing: add(to, "enforcing", "Whether the host has no fault"),
            faults: add(to, "faults", "Whether this fault keeps the host from enforcing its policy"),
            exposure: add(to, "exposure", "Whether the host is open, partly closed, closed or unchecked"),
            copy_unconfirmed: add(to, "stored_copy_unconfirmed", "Whether the store is from disk, and unconfirmed"),
            copy_failing: add(to, "stored_copy_failing", "Whether the last write of the stored copy failed"),
            copy_bytes: add(to, "stored_copy_written_bytes", "Bytes of stored copies that were written"),
            tunnels: Mutex::default(),
            policy,
            registry,
        }
    }

    fn tunnels(&self) -> MutexGuard<'_, [Tunnel; SyncerType::ALL.len()]> {
        self.tunnels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record(&self, syncer: SyncerType, report: Report<'_>) {
        let (tunnel, syncer) = (&mut self.tunnels()[syncer as usize], [("syncer", syncer.name())]);
        let count = |event| _ = self.events.get_or_create(&[("event", event)]).inc();
        match report {
            Report::Connected(_) => tunnel.failure = None,
            Report::InSync { contact } => {
                tunnel.contact = contact;
                self.in_sync.get_or_create(&syncer).set(1);
            }
            Report::Lost(error) => {
                let status = error.downcast_ref::<Refused>().map(|refused| refused.status.as_u16());
                let refused = matches!(status, Some(401 | 403))
                    || matches!(error.downcast_ref(), Some(ClientError::Forbidden(_)));
                tunnel.failure = Some((format!("{error:#}"), refused));
                self.failures.get_or_create(&[("reason", if refused { "refused" } else { "outage" })]).inc();
                self.in_sync.get_or_create(&syncer).set(0);
            }
            Report::Changed(publisher, _) => {
                self.store_keys.get_or_create(&syncer).set(publisher.store().map_or(0, |store| store.len() as i64));
                self.store_digest.get_or_create(&syncer).set(publisher.digest().map_or(0, |digest| digest.short()));
                if syncer == FELIX {
                    self.beacon.set(publisher.evidence().beacon.map_or(0, |beacon| beacon.time as i64));
                }
            }
            Report::Resumed => count("resumed"),
            Report::LeftStale => count("left_stale"),
            Report::Behind => count("behind"),
            Report::Resynced(resync) => {
                match resync.grounds {
                    Grounds::Restored => count("restored"),
                    Grounds::WaitedOut => _ = self.older_views_taken.inc(),
                    _ => {}
                }
                self.large_deletions.inc_by(resync.is_large_deletion().into());
            }
            _ => {}
        }
    }

    pub fn set_health(&self, faults: Faults, exposure: Exposure) {
        for each in Exposure::ALL {
            self.exposure.get_or_create(&[("exposure", each.name())]).set((each == exposure).into());
        }
        self.enforcing.set(faults.is_empty().into());
        for fault in Fault::ALL {
            self.faults.get_or_create(&[("fault", fault.name())]).set(faults.contains(*fault).into());
        }
    }

    /// `None` until there is a store for Felix.
    pub fn keys(&self) -> Option<u64> {
        self.store_keys.get(&FELIX).map(|keys| keys.get() as u64)
    }

    /// The time since Felix's store was known to match Typha's.
    pub fn staleness(&self) -> Option<Duration> {
        let contact = self.tunnels()[SyncerType::Felix as usize].contact;
        let age_of_copy =
            || Some(Duration::from_secs(api::now().saturating_sub(self.unconfirmed_copy()?).max(0) as u64));
        contact.map(|contact| contact.elapsed()).or_else(age_of_copy)
    }

    /// When the copy that Felix is served from was written, while no gateway has confirmed it.
    fn unconfirmed_copy(&self) -> Option<i64> {
        self.policy.is_unconfirmed().then(|| self.policy.condition().written)?
    }

    /// Whether the store is current, and that in words. A short gap between two tunnels does not fail it.
    pub fn readiness(&self) -> (bool, String) {
        let copy = self.unconfirmed_copy();
        let Tunnel { contact, failure } = &self.tunnels()[SyncerType::Felix as usize];
        let state = match (contact.map(|contact| contact.elapsed()), failure, copy) {
            (_, Some((why, true)), _) => return (false, format!("refused: {why}")),
            (Some(age), ..) if age <= STALE_AFTER => return (true, "in sync".to_owned()),
            (Some(age), ..) => format!("stale for {}s", age.as_secs()),
            (None, _, Some(written)) => format!("stale, with the stored copy of {}", api::date(written)),
            (None, _, None) => "not in sync yet".to_owned(),
        };
        let why = failure.as_ref().map_or("waiting for the gateway to hear from Typha", |(why, _)| why);
        (false, format!("{state}: {why}"))
    }

    fn enforcement(&self) -> (bool, String) {
        let names = Fault::ALL.iter().map(|fault| fault.name());
        let found: Vec<_> = names.filter(|name| self.faults.get_or_create(&[("fault", name)]).get() == 1).collect();
        if found.is_empty() { (true, "enforcing".to_owned()) } else { (false, found.join(", ")) }
    }

    fn render(&self) -> Option<String> {
        if let Some(staleness) = self.staleness() {
            self.staleness.get_or_create(&FELIX).set(staleness.as_secs() as i64);
        }
        self.copy_unconfirmed.set(self.policy.is_unconfirmed().into());
        let copy = self.policy.condition().clone();
        self.copy_failing.set(copy.failure.is_some().into());
        self.copy_bytes.inc_by(copy.bytes_written - self.copy_bytes.get());
        let tunnels = self.tunnels();
        self.refused.set(matches!(tunnels[SyncerType::Felix as usize].failure, Some((_, true))).into());
        for (syncer, contact) in SyncerType::ALL.iter().zip(&*tunnels).filter_map(|(s, t)| Some((s, t.contact?))) {
            self.staleness.get_or_create(&[("syncer", syncer.name())]).set(contact.elapsed().as_secs() as i64);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok().map(|()| text)
    }

    pub fn page(&self, path: &str) -> Option<Page> {
        let (is_well, text) = match path {
            "/liveness" => (true, "ok".to_owned()),
            "/readiness" => self.readiness(),
            "/enforcing" => self.enforcement(),
            "/metrics" => return self.render().map(Page::Metrics),
            _ => return None,
        };
        Some(Page::Text(if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, text))
    }
}
