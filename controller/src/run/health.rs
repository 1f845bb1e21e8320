//! The health port: `/liveness`, `/readiness` and `/metrics`.

use std::{
    convert::Infallible,
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{backoff, metrics::Metrics};

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 64;
/// For the one request that a connection carries.
const DEADLINE: Duration = Duration::from_secs(5);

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

pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(backoff(1)).await;
            continue;
        };
        let metrics = metrics.clone();
        tokio::spawn(async move {
            let service = service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(&request, &metrics))));
            let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
            let _ = timeout(DEADLINE, connection).await;
            drop(slot);
        });
    }
}

fn answer(request: &Request<Incoming>, metrics: &Metrics) -> Response<String> {
    let plain = |status, body: &str| (status, "text/plain", format!("{body}\n"));
    let (status, content_type, body) = match request.uri().path() {
        "/metrics" => (StatusCode::OK, "application/openmetrics-text; version=1.0.0; charset=utf-8", metrics.text()),
        // A standby is ready too, or a rollout would wait for a Lease that the old pod holds.
        "/readiness" if metrics.reaches_lease.get() == 0 => {
            plain(StatusCode::SERVICE_UNAVAILABLE, "cannot reach the Lease")
        }
        "/readiness" | "/liveness" => plain(StatusCode::OK, "ok"),
        _ => plain(StatusCode::NOT_FOUND, "not found"),
    };
    Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body).expect("the header is a constant")
}
