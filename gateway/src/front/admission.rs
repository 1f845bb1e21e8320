//! Limits on what unauthenticated connections, and any one identity, can hold.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

/// The time that a connection beyond the limit has, for its handshake and again for its request.
const BRIEF: Duration = Duration::from_secs(2);

/// Connections that have shown no valid credential.
///
/// Beyond the limit, as many again are let in briefly: a valid token is served and anything else gets a 429, so idle
/// connections cannot lock hosts out. Beyond that, accepting pauses.
#[derive(Clone)]
pub struct UnauthenticatedLimit {
    within: Arc<Semaphore>,
    all: Arc<Semaphore>,
    patience: Duration,
}

/// One such connection's place.
pub struct UnauthenticatedPermit {
    within: Option<OwnedSemaphorePermit>,
    _place: Option<OwnedSemaphorePermit>,
    pub patience: Duration,
}

impl UnauthenticatedLimit {
    pub fn new(limit: usize, patience: Duration) -> Self {
        Self { within: Arc::new(Semaphore::new(limit)), all: Arc::new(Semaphore::new(2 * limit)), patience }
    }

    /// A connection that `is_spare` is beyond the limit on all connections, and is let in only briefly too.
    pub async fn admit(&self, is_spare: bool) -> UnauthenticatedPermit {
        let place = self.all.clone().acquire_owned().await.ok();
        let within = self.within.clone().try_acquire_owned().ok();
        let patience = if within.is_some() && !is_spare { self.patience } else { self.patience.min(BRIEF) };
        UnauthenticatedPermit { within, _place: place, patience }
    }
}

impl UnauthenticatedPermit {
    pub fn is_over_limit(&self) -> bool {
        self.within.is_none()
    }
}

type Counts = Mutex<HashMap<String, usize>>;

/// Requests in flight, by user name. A name is kept only while it has one.
pub struct InFlight {
    counts: Arc<Counts>,
    tracker: TaskTracker,
    pub limit: usize,
}

pub struct RequestSlot {
    counts: Arc<Counts>,
    user: String,
    /// How many requests the user had in flight before this one.
    pub earlier: usize,
    _tracked: TaskTrackerToken,
}

impl InFlight {
    pub fn new(limit: usize) -> Self {
        Self { counts: Arc::default(), tracker: TaskTracker::new(), limit }
    }

    /// Returns when no request is under way.
    pub async fn finish(&self) {
        self.tracker.close();
        self.tracker.wait().await;
    }

    pub fn take(&self, user: &str) -> Option<RequestSlot> {
        let mut counts = self.counts.lock();
        let count = Some(counts.entry(user.to_owned()).or_default()).filter(|count| **count < self.limit)?;
        *count += 1;
        Some(RequestSlot {
            counts: self.counts.clone(),
            user: user.to_owned(),
            earlier: *count - 1,
            _tracked: self.tracker.token(),
        })
    }
}

impl Drop for RequestSlot {
    fn drop(&mut self) {
        let mut counts = self.counts.lock();
        match counts.get_mut(&self.user) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.remove(&self.user),
        }
    }
}
