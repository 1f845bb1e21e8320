//! The pages of `--health-listen`.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use http::StatusCode;
use serval_net::status_page::{self, StatusPage};
use serval_report::Fault;
use tokio::{net::TcpListener, time::sleep};
use tracing::warn;

use super::{health::HostHealth, running_agent::RunningAgent};
use crate::machine::service;

const BIND_PAUSE: Duration = Duration::from_secs(1);

/// At a boot, the address may come up only after Felix has written its rules, so `bound` may be a failed first try.
pub async fn serve(address: SocketAddr, mut bound: Result<TcpListener>, health: Arc<HostHealth>) -> Infallible {
    if let Err(error) = &bound {
        warn!("{error:#}; trying again every {BIND_PAUSE:?}");
    }
    let listener = loop {
        match bound {
            Ok(listener) => break listener,
            Err(_) => sleep(BIND_PAUSE).await,
        }
        bound = service::bind("--health-listen", address).await;
    };
    let mut server = status_page::StatusServer::default();
    loop {
        let health = health.clone();
        server.answer(service::next_connection(|| listener.accept()).await, move |path| page(&health, path));
    }
}

fn page(health: &HostHealth, path: &str) -> Option<StatusPage> {
    let RunningAgent { policy, sessions, local, metrics, flows, .. } = &*health.agent;
    let (is_well, text) = match path {
        "/liveness" => (true, "ok".to_owned()),
        "/readiness" => policy.tunnel().readiness(policy.unconfirmed_copy()),
        "/enforcing" => {
            let names = Vec::from_iter(health.report().faults.unwrap_or_default().iter().map(Fault::name));
            if names.is_empty() { (true, "enforcing".to_owned()) } else { (false, names.join(", ")) }
        }
        "/metrics" => {
            let flows = flows.status.lock().clone();
            return metrics
                .render(policy, local, &health.report(), sessions.clients(), &flows)
                .map(StatusPage::Metrics);
        }
        _ => return None,
    };
    Some(StatusPage::Text(if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, text))
}
