//! The health port: `/liveness`, `/readiness` and `/metrics`.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use anyhow::{Context, Result};
use http::StatusCode;
use serval_net::status_page::{self, StatusPage};
use tokio::{net::TcpListener, sync::watch, time::sleep};

use crate::{metrics::Metrics, retry};

pub async fn bind(host: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let bound = match TcpListener::bind((host.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port)).await {
        // The node has no IPv6.
        Err(error) if host.is_none() && error.kind() != ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await
        }
        bound => bound,
    };
    bound.with_context(|| format!("cannot listen on port {port} (--health-port, SERVAL_HEALTH_PORT)"))
}

pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>, reaches_lease: watch::Receiver<bool>) {
    let mut server = status_page::StatusServer::default();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(retry::FIRST_PAUSE).await;
            continue;
        };
        let metrics = metrics.clone();
        let is_ready = *reaches_lease.borrow();
        metrics.reaches_lease.set(is_ready.into());
        server.answer(socket, move |path| page(path, &metrics, is_ready));
    }
}

fn page(path: &str, metrics: &Metrics, is_ready: bool) -> Option<StatusPage> {
    match path {
        "/metrics" => Some(StatusPage::Metrics(metrics.text())),
        // A standby is ready too, or a rollout would wait for a Lease that the old pod holds.
        "/readiness" if !is_ready => {
            Some(StatusPage::Text(StatusCode::SERVICE_UNAVAILABLE, "cannot reach the Lease".into()))
        }
        "/readiness" | "/liveness" => Some(StatusPage::Text(StatusCode::OK, "ok".into())),
        _ => None,
    }
}
