//! Closes every stream at shutdown, slowly enough that the other replicas take no herd.

use std::time::{Duration, Instant};

use serval_protocol::server::Close;
use tokio_util::sync::CancellationToken;

use super::{pace::share_of_this_tick, table::Table};

/// The slowest that a worker drains, in streams a tick.
const MIN_RATE: usize = 5;

pub struct Drain {
    draining: CancellationToken,
    timeout: Duration,
    /// Once it has begun, when the last stream must be gone.
    deadline: Option<Instant>,
}

impl Drain {
    /// It begins at the first tick after `draining` is cancelled, and takes `timeout` at most.
    pub fn new(draining: CancellationToken, timeout: Duration) -> Self {
        Self { draining, timeout, deadline: None }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.deadline.is_some()
    }

    pub(super) fn tick(&mut self, table: &mut Table, now: Instant) {
        if self.draining.is_cancelled() {
            let deadline = *self.deadline.get_or_insert(now + self.timeout);
            let count = share_of_this_tick(table.len(), now, deadline).max(MIN_RATE);
            table.close_some(count, &Close::Shutdown, |_| true);
        }
    }
}
