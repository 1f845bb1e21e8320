//! The agent's metrics and health pages.

use std::{convert::Infallible, sync::Arc};

use http::StatusCode;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};
use serval_protocol::message::SyncerType;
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
    store_keys: Family<Label, Gauge>,
    failures: Family<Label, Counter>,
    registry: Registry,
}

impl Metrics {
    pub fn new() -> Self {
        let mut metrics = Self { registry: Registry::with_prefix("serval_agent"), ..Self::default() };
        let Self { clients, clients_closed, in_sync, store_keys, failures, registry } = &mut metrics;
        registry.register("clients", "Connections from Felix and the like", clients.clone());
        registry.register("clients_closed", "Such connections that ended, by reason", clients_closed.clone());
        registry.register("in_sync", "Whether there is a tunnel that is in sync", in_sync.clone());
        registry.register("store_keys", "Keys in the store", store_keys.clone());
        registry.register("tunnel_failures", "Tunnels that were lost or could not be opened", failures.clone());
        metrics
    }

    pub fn record(&self, syncer: SyncerType, report: Report<'_>) {
        let syncer = [("syncer", syncer.name())];
        match report {
            Report::InSync => _ = self.in_sync.get_or_create(&syncer).set(1),
            Report::Lost(error) => {
                let status = error.downcast_ref::<Refused>().map(|refused| refused.status.as_u16());
                let reason = if matches!(status, Some(401 | 403)) { "refused" } else { "outage" };
                self.failures.get_or_create(&[("reason", reason)]).inc();
                self.in_sync.get_or_create(&syncer).set(0);
            }
            Report::Changed(publisher, _) => {
                self.store_keys.get_or_create(&syncer).set(publisher.store().map_or(0, |store| store.len() as i64));
            }
            _ => {}
        }
    }

    pub fn page(&self, path: &str) -> Option<Page> {
        let in_sync = || self.in_sync.get_or_create(&[("syncer", SyncerType::Felix.name())]).get() == 1;
        match path {
            "/readiness" if !in_sync() => {
                Some(Page::Text(StatusCode::SERVICE_UNAVAILABLE, "no tunnel is in sync".into()))
            }
            "/readiness" | "/liveness" => Some(Page::Text(StatusCode::OK, "ok".into())),
            "/metrics" => {
                let mut text = String::new();
                prometheus_client::encoding::text::encode(&mut text, &self.registry).ok().map(|()| Page::Metrics(text))
            }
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
