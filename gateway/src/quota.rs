//! Counted things with a ceiling, and the descriptor limit that the first of them comes from.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Debug)]
pub struct Quota {
    used: AtomicUsize,
    limit: usize,
}

/// One unit of a [`Quota`], given back on drop.
#[derive(Debug)]
pub struct Permit(Arc<Quota>);

impl Quota {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit })
    }

    pub fn take(self: &Arc<Self>) -> Option<Permit> {
        let taken = self.used.fetch_update(Relaxed, Relaxed, |used| (used < self.limit).then_some(used + 1));
        taken.ok().map(|_| Permit(self.clone()))
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
    }
}

/// Raises the soft descriptor limit to the hard one, and returns how many client connections it has room for.
///
/// containerd and systemd start a process at 1,024, and Rust, unlike Go, leaves it there.
pub fn connections_that_fit(workers: usize) -> Result<usize> {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!(%error, "cannot raise the descriptor limit");
    }
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
    // For listeners, rings, Typha, health checks, files, and connections to the API server and the log receiver.
    let reserve = 64 + 8 * workers + limit / 32;
    ensure!(limit > reserve, "the descriptor limit (ulimit -n) of {limit} leaves no room for connections");
    Ok(limit - reserve)
}
