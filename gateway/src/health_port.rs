//! The health port: `/liveness`, `/readiness`, `/metrics`, `/load` for the other replicas, and `/replica` for the controller.

use std::{convert::Infallible, sync::Arc};

use http::StatusCode;
use serde::Serialize;
use serval_listing::ReplicaInfo;
use serval_net::status_page::{self, StatusPage};
use tokio::net::TcpListener;

use crate::{
    backend::Targets, balance::LoadMeter, listener, metrics::Metrics, tls::ServerKeys, upstream::TyphaUpstream,
};

pub struct HealthPort {
    pub load: LoadMeter,
    pub replica: ReplicaInfo,
    pub metrics: Arc<Metrics>,
    pub keys: Arc<ServerKeys>,
    pub typha: Arc<TyphaUpstream>,
    pub targets: Targets,
}

impl HealthPort {
    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let port = Arc::new(self);
        let mut server = status_page::StatusServer::default();
        loop {
            let (stream, _) = listener::accept(&listener, &port.metrics).await;
            let port = port.clone();
            server.answer(stream, move |path| port.page(path));
        }
    }

    fn page(&self, path: &str) -> Option<StatusPage> {
        match path {
            "/liveness" => Some(probe(self.load.health.liveness())),
            "/readiness" => Some(probe(self.load.health.readiness())),
            "/load" => json(&self.load.read()),
            "/replica" => json(&self.replica),
            "/metrics" => {
                // Keys are reloaded on use, and a quiet gateway's expiry metrics must follow too.
                self.keys.refresh();
                self.typha.refresh_keys();
                self.targets.refresh_keys();
                self.metrics.connections.set(self.load.connections.used() as i64);
                Some(StatusPage::Metrics(self.metrics.render()))
            }
            _ => None,
        }
    }
}

fn json(body: &impl Serialize) -> Option<StatusPage> {
    serde_json::to_string(body).ok().map(|json| StatusPage::Text(StatusCode::OK, json))
}

fn probe(outcome: Result<(), String>) -> StatusPage {
    match outcome {
        Ok(()) => StatusPage::Text(StatusCode::OK, "ok".to_owned()),
        Err(why) => StatusPage::Text(StatusCode::SERVICE_UNAVAILABLE, why),
    }
}
