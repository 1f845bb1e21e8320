//! The agent's metrics and health pages.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use http::StatusCode;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use serval_protocol::{limits::STALE_AFTER, message::SyncerType};
use serval_relay::{
    Report,
    status_page::{self, Page},
    tunnel::Refused,
};
use tokio::net::TcpListener;

type Label = [(&'static str, &'static str); 1];

#[derive(Default)]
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
    tunnels: Mutex<[Tunnel; SyncerType::ALL.len()]>,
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
    pub fn new() -> Self {
        let mut metrics = Self { registry: Registry::with_prefix("serval_agent"), ..Self::default() };
        let Self {
            clients,
            clients_closed,
            in_sync,
            staleness,
            refused,
            store_keys,
            store_digest,
            failures,
            events,
            registry,
            ..
        } = &mut metrics;
        registry.register("clients", "Connections from Felix and the like", clients.clone());
        registry.register("clients_closed", "Such connections that ended, by reason", clients_closed.clone());
        registry.register("in_sync", "Whether there is a tunnel that is in sync", in_sync.clone());
        registry.register("staleness_seconds", "The time since the store was known to match Typha", staleness.clone());
        registry.register("refused", "Whether the gateway's last answer was a 401 or a 403", refused.clone());
        registry.register("store_keys", "Keys in the store", store_keys.clone());
        registry.register("store_digest", "The first 48 bits of the store's digest", store_digest.clone());
        registry.register("tunnel_failures", "Tunnels that were lost or could not be opened", failures.clone());
        registry.register("tunnel_events", "Resumes, stale replicas left, and replicas seen behind", events.clone());
        metrics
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
                let refused = matches!(status, Some(401 | 403));
                tunnel.failure = Some((format!("{error:#}"), refused));
                self.failures.get_or_create(&[("reason", if refused { "refused" } else { "outage" })]).inc();
                self.in_sync.get_or_create(&syncer).set(0);
            }
            Report::Changed(publisher, _) => {
                self.store_keys.get_or_create(&syncer).set(publisher.store().map_or(0, |store| store.len() as i64));
                self.store_digest.get_or_create(&syncer).set(publisher.digest().map_or(0, |digest| digest.short()));
            }
            Report::Resumed => count("resumed"),
            Report::LeftStale => count("left_stale"),
            Report::Behind => count("behind"),
            _ => {}
        }
    }

    /// A short gap between two tunnels does not fail it.
    fn readiness(&self) -> Page {
        let Tunnel { contact, failure } = &self.tunnels()[SyncerType::Felix as usize];
        let state = match (contact.map(|contact| contact.elapsed()), failure) {
            (_, Some((why, true))) => return Page::Text(StatusCode::SERVICE_UNAVAILABLE, format!("refused: {why}")),
            (Some(age), _) if age <= STALE_AFTER => return Page::Text(StatusCode::OK, "in sync".to_owned()),
            (Some(age), _) => format!("stale for {}s", age.as_secs()),
            (None, _) => "not in sync yet".to_owned(),
        };
        let why = failure.as_ref().map_or("waiting for the gateway to hear from Typha", |(why, _)| why);
        Page::Text(StatusCode::SERVICE_UNAVAILABLE, format!("{state}: {why}"))
    }

    fn render(&self) -> Option<String> {
        let (tunnels, mut text) = (self.tunnels(), String::new());
        self.refused.set(matches!(tunnels[SyncerType::Felix as usize].failure, Some((_, true))).into());
        for (syncer, contact) in SyncerType::ALL.iter().zip(&*tunnels).filter_map(|(s, t)| Some((s, t.contact?))) {
            self.staleness.get_or_create(&[("syncer", syncer.name())]).set(contact.elapsed().as_secs() as i64);
        }
        prometheus_client::encoding::text::encode(&mut text, &self.registry).ok().map(|()| text)
    }

    pub fn page(&self, path: &str) -> Option<Page> {
        match path {
            "/liveness" => Some(Page::Text(StatusCode::OK, "ok".into())),
            "/readiness" => Some(self.readiness()),
            "/metrics" => self.render().map(Page::Metrics),
            _ => None,
        }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut server = status_page::Server::default();
        loop {
            let metrics = self.clone();
            server.answer(crate::felix::accept(&listener).await, move |path| metrics.page(path));
        }
    }
}
