//! Many hosts in one process, each with a real tunnel.

mod host;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use anyhow::{Result, bail};
use hdrhistogram::Histogram;
use http::HeaderValue;
use rustls::{ClientConfig, client::Resumption};
use serde::Serialize;
use serval_tls::{Bundle, Verifier};
use tokio::{runtime::Runtime, sync::Semaphore};

use crate::workload::KeyNumbers;

/// A gateway, and how to get in.
pub struct Target {
    address: SocketAddr,
    tls: Arc<ClientConfig>,
    token: HeaderValue,
}

impl Target {
    pub fn new(address: SocketAddr, ca: Bundle, token: &str) -> Result<Self> {
        let mut tls = serval_tls::client_config(Verifier::host_name(ca), None);
        // Real hosts share no session cache.
        tls.resumption = Resumption::disabled();
        Ok(Self { address, tls: Arc::new(tls), token: format!("Bearer {token}").try_into()? })
    }
}

/// Dropping it closes every tunnel.
pub struct Fleet {
    _runtime: Runtime,
    shared: Arc<Shared>,
    contents: Vec<host::Content>,
}

struct Shared {
    target: Target,
    numbers: Arc<KeyNumbers>,
    joining: Semaphore,
    synced: AtomicU64,
    retries: AtomicU64,
    timing: Mutex<Timing>,
    /// The first host's failure.
    failure: Mutex<Option<String>>,
}

struct Timing {
    /// When each change was due, by revision.
    due: BTreeMap<u64, Instant>,
    micros: Histogram<u64>,
    /// Hosts that have the latest change.
    current: u64,
}

/// From when a change was due until a host had decoded it, over every change and host.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Latency {
    pub samples: u64,
    pub p50_ms: f64,
    pub p90_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Timing {
    fn arrived(&mut self, revision: u64, at: Instant) {
        if let Some(due) = self.due.get(&revision) {
            self.micros.saturating_record(at.duration_since(*due).as_micros() as u64);
            self.current += u64::from(self.due.last_key_value().is_some_and(|(latest, _)| *latest == revision));
        }
    }
}

impl Fleet {
    /// Starts `hosts` hosts, of which `joining` are between their first packet and InSync at any time.
    pub fn start(target: Target, numbers: Arc<KeyNumbers>, hosts: usize, joining: usize) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().thread_name("fleet").enable_all().build()?;
        let contents: Vec<_> = (0..hosts).map(|_| Arc::new(Mutex::new(vec![0; numbers.count()]))).collect();
        let timing = Timing { due: BTreeMap::new(), micros: Histogram::new_with_max(3_600_000_000, 3)?, current: 0 };
        let (synced, retries, failure) = Default::default();
        let (joining, timing) = (Semaphore::new(joining), Mutex::new(timing));
        let shared = Arc::new(Shared { target, numbers, joining, synced, retries, timing, failure });
        for (number, content) in contents.iter().enumerate() {
            runtime.spawn(host::run(number, content.clone(), shared.clone()));
        }
        Ok(Self { _runtime: runtime, shared, contents })
    }

    fn check(&self) -> Result<()> {
        match &*lock(&self.shared.failure) {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    /// Hosts that have reached InSync. Fails if any host has.
    pub fn synced(&self) -> Result<u64> {
        self.check().map(|()| self.shared.synced.load(Relaxed))
    }

    /// Hosts that have the change that was last given to [`Self::expect`]. Fails if any host has.
    pub fn current(&self) -> Result<u64> {
        self.check().map(|()| lock(&self.shared.timing).current)
    }

    pub fn retries(&self) -> u64 {
        self.shared.retries.load(Relaxed)
    }

    /// Call it before the change is made.
    pub fn expect(&self, revision: u64, due: Instant) {
        let mut timing = lock(&self.shared.timing);
        timing.due.insert(revision, due);
        timing.current = 0;
    }

    /// The latency since the last call.
    pub fn take_latency(&self) -> Latency {
        let micros = &mut lock(&self.shared.timing).micros;
        let [p50_ms, p90_ms, p99_ms, max_ms] =
            [0.5, 0.9, 0.99, 1.0].map(|q| micros.value_at_quantile(q) as f64 / 1000.0);
        let latency = Latency { samples: micros.len(), p50_ms, p90_ms, p99_ms, max_ms };
        micros.reset();
        latency
    }

    /// Hosts that hold exactly `content`.
    pub fn holding(&self, content: &[u32]) -> usize {
        self.contents.iter().filter(|held| **lock(held) == *content).count()
    }
}
