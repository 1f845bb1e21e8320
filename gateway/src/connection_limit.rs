//! The ceiling on client connections, and the descriptor limit that it comes from.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Debug, Clone)]
pub struct ConnectionLimit {
    places: Arc<Semaphore>,
    limit: usize,
}

impl ConnectionLimit {
    /// As many as are `wanted`, if the descriptor limit has room for them.
    pub fn new(wanted: Option<NonZeroUsize>, workers: usize) -> Result<Self> {
        let room = connections_that_fit(workers)?.min(Semaphore::MAX_PERMITS);
        let limit = wanted.map_or(room, |wanted| room.min(wanted.get()));
        Ok(Self { places: Arc::new(Semaphore::new(limit)), limit })
    }

    /// A place for one connection, which comes free on drop. `None` at the limit.
    pub fn take(&self) -> Option<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().ok()
    }

    pub fn free(&self) -> usize {
        self.places.available_permits()
    }

    pub fn used(&self) -> usize {
        self.limit - self.free()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }
}

/// Raises the soft descriptor limit to the hard one, and returns how many client connections it has room for.
///
/// containerd and systemd start a process at 1,024, and Rust, unlike Go, leaves it there.
fn connections_that_fit(workers: usize) -> Result<usize> {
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
