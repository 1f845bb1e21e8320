//! The pages of `--health-listen`.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use http::StatusCode;
use serval_net::status_page::{self, Page};
use serval_report::Fault;
use tokio::{net::TcpListener, time::sleep};
use tracing::warn;

use super::{health::HostHealth, running_agent::RunningAgent};
use crate::machine::service;

const BIND_PAUSE: Duration = Duration::from_secs(1);

pub struct HealthListener {
    address: SocketAddr,
    bound: Result<TcpListener>,
}

impl HealthListener {
    /// At a boot, the address may come up only after Felix has written its rules. So it `can_wait` for a stored copy.
    pub async fn bind(address: SocketAddr, can_wait: bool) -> Result<Self> {
        match service::bind("--health-listen", address).await {
            Err(error) if !can_wait => Err(error),
            bound => Ok(Self { address, bound }),
        }
    }

    pub async fn serve(mut self, health: Arc<HostHealth>) -> Infallible {
        if let Err(error) = &self.bound {
            warn!("{error:#}; trying again every {BIND_PAUSE:?}");
        }
        let listener = loop {
            match self.bound {
                Ok(listener) => break listener,
                Err(_) => sleep(BIND_PAUSE).await,
            }
            self.bound = service::bind("--health-listen", self.address).await;
        };
        let mut server = status_page::Server::default();
        loop {
            let health = health.clone();
            server.answer(service::next_connection(|| listener.accept()).await, move |path| page(&health, path));
        }
    }
}

fn page(health: &HostHealth, path: &str) -> Option<Page> {
    let RunningAgent { policy, sessions, sync, metrics, .. } = &*health.agent;
    let (is_well, text) = match path {
        "/liveness" => (true, "ok".to_owned()),
        "/readiness" => sync.readiness(),
        "/enforcing" => {
            let faults = health.faults();
            let names = Vec::from_iter(Fault::ALL.iter().filter(|it| faults.contains(**it)).map(|it| it.name()));
            if names.is_empty() { (true, "enforcing".to_owned()) } else { (false, names.join(", ")) }
        }
        "/metrics" => return metrics.render(sync, policy, sessions.clients()).map(Page::Metrics),
        _ => return None,
    };
    Some(Page::Text(if is_well { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, text))
}
