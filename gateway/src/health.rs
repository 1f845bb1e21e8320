//! What the threads say of themselves, and whether that makes this replica live and ready.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use serval_export::StoreCurrency;
use tokio_util::sync::CancellationToken;

/// A worker that has not come round its loop for this long is stuck, and only a restart helps its hosts.
const STUCK: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct ReplicaHealth {
    started: Instant,
    /// Each worker's last sign of life, in seconds since `started`.
    heartbeats: Box<[AtomicU64]>,
    streams: Box<[AtomicUsize]>,
    has_store: AtomicBool,
    /// Whether Felix's store follows a Typha that is in sync.
    pub follows_typha: AtomicBool,
    pub is_beacon_overdue: AtomicBool,
    /// Whether the first list of the hosts' accounts is under way.
    pub awaits_accounts: AtomicBool,
    pub draining: CancellationToken,
}

impl ReplicaHealth {
    pub fn new(workers: usize, draining: CancellationToken) -> Self {
        Self {
            started: Instant::now(),
            heartbeats: (0..workers).map(|_| AtomicU64::new(0)).collect(),
            streams: (0..workers).map(|_| AtomicUsize::new(0)).collect(),
            has_store: false.into(),
            follows_typha: false.into(),
            is_beacon_overdue: false.into(),
            awaits_accounts: false.into(),
            draining,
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

    /// That of a store which is not stale.
    pub fn currency(&self) -> StoreCurrency {
        match (self.is_beacon_overdue.load(Relaxed), self.follows_typha.load(Relaxed)) {
            (true, _) => StoreCurrency::BeaconOverdue,
            (false, false) => StoreCurrency::Reconnecting,
            (false, true) => StoreCurrency::Current,
        }
    }

    /// The error says why it is not live.
    pub fn liveness(&self) -> Result<(), String> {
        let oldest = self.started.elapsed().saturating_sub(STUCK).as_secs();
        match self.heartbeats.iter().position(|beat| beat.load(Relaxed) < oldest) {
            Some(worker) => Err(format!("worker {worker} is stuck")),
            None => Ok(()),
        }
    }

    /// The error says why it is not ready.
    pub fn readiness(&self) -> Result<(), String> {
        match (self.draining.is_cancelled(), self.has_store.load(Relaxed)) {
            (true, _) => Err("shutting down".to_owned()),
            (_, false) => Err("no complete store from Typha yet".to_owned()),
            _ if self.awaits_accounts.load(Relaxed) => Err("the hosts' accounts are still being listed".to_owned()),
            _ => Ok(()),
        }
    }
}
