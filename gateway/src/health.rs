//! The health port: `/liveness`, `/readiness`, `/metrics`, and `/load` for the other replicas.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use http::StatusCode;
use serval_relay::status_page::{self, Page};
use tokio::net::TcpListener;

use crate::{listener, worker::Shared};

/// A worker that has not come round its loop for this long is stuck, and only a restart helps its hosts.
const STUCK: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Health {
    /// Tells this process from the other replicas.
    pub replica: u32,
    started: Instant,
    /// Each worker's last sign of life, in seconds since `started`.
    heartbeats: Box<[AtomicU64]>,
    streams: Box<[AtomicUsize]>,
    has_store: AtomicBool,
    draining: AtomicBool,
}

impl Health {
    pub fn new(workers: usize) -> Self {
        let heartbeats = (0..workers).map(|_| AtomicU64::new(0)).collect();
        let streams = (0..workers).map(|_| AtomicUsize::new(0)).collect();
        Self {
            replica: rand::random(),
            streams,
            started: Instant::now(),
            heartbeats,
            has_store: false.into(),
            draining: false.into(),
        }
    }

    pub fn beat(&self, worker: usize, streams: usize) {
        self.streams[worker].store(streams, Relaxed);
        self.heartbeats[worker].store(self.started.elapsed().as_secs(), Relaxed);
    }

    pub fn streams(&self) -> usize {
        self.streams.iter().map(|streams| streams.load(Relaxed)).sum()
    }

    /// It stays true through the loss of Typha: hosts are better off with the last complete view than with none.
    pub fn set_has_store(&self) {
        self.has_store.store(true, Relaxed);
    }

    pub fn set_draining(&self) {
        self.draining.store(true, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }

    fn liveness(&self) -> Page {
        let oldest = self.started.elapsed().saturating_sub(STUCK).as_secs();
        match self.heartbeats.iter().position(|beat| beat.load(Relaxed) < oldest) {
            Some(worker) => Page::Text(StatusCode::SERVICE_UNAVAILABLE, format!("worker {worker} is stuck")),
            None => Page::Text(StatusCode::OK, "ok".to_owned()),
        }
    }

    fn readiness(&self) -> Page {
        let (status, text) = match (self.is_draining(), self.has_store.load(Relaxed)) {
            (true, _) => (StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
            (_, false) => (StatusCode::SERVICE_UNAVAILABLE, "no complete store from Typha yet"),
            _ => (StatusCode::OK, "ok"),
        };
        Page::Text(status, text.to_owned())
    }
}

pub async fn serve(listener: TcpListener, shared: Arc<Shared>) -> Infallible {
    let mut server = status_page::Server::default();
    loop {
        let (stream, _) = listener::accept(&listener, &shared.metrics).await;
        let shared = shared.clone();
        server.answer(stream, move |path| match path {
            "/liveness" => Some(shared.health.liveness()),
            "/readiness" => Some(shared.health.readiness()),
            "/load" => serde_json::to_string(&shared.load()).ok().map(|json| Page::Text(StatusCode::OK, json)),
            "/metrics" => {
                // Keys are reloaded on use, and a quiet gateway's expiry metrics must follow too.
                shared.refresh_keys();
                shared.metrics.connections.set(shared.connections.used() as i64);
                Some(Page::Metrics(shared.metrics.render()))
            }
            _ => None,
        });
    }
}
