//! Closing many streams, a share of them in each of a worker's ticks, so that the other replicas take no herd.

use std::time::{Duration, Instant};

use serval_protocol::server::CloseReason;
use tokio_util::sync::CancellationToken;

use super::table::StreamTable;

/// The pace of draining, shedding and metrics.
pub const TICK: Duration = Duration::from_millis(100);
/// The slowest that a worker drains, in streams a tick.
const MIN_RATE: usize = 5;

/// Closes every stream at shutdown.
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

    pub(super) fn tick(&mut self, table: &mut StreamTable, now: Instant) {
        if self.draining.is_cancelled() {
            let deadline = *self.deadline.get_or_insert(now + self.timeout);
            let count = share_of_this_tick(table.len(), now, deadline).max(MIN_RATE);
            table.close_some(count, &CloseReason::Shutdown, |_| true);
        }
    }
}

/// Closes some streams, so that their hosts move to replicas with more room.
pub struct Shedding {
    /// Streams that are still to be shed.
    left: usize,
    deadline: Instant,
}

impl Shedding {
    pub fn new(table: &StreamTable, share: f64, deadline: Instant) -> Self {
        Self { left: (table.len() as f64 * share).round() as usize, deadline }
    }

    /// Returns whether it is done.
    pub fn tick(&mut self, table: &mut StreamTable, now: Instant) -> bool {
        let count = share_of_this_tick(self.left, now, self.deadline);
        self.left -= count;
        // Only an agent moves without Felix noticing.
        table.close_some(count, &CloseReason::Rebalanced, |stream| {
            stream.client.is_agent() && stream.session.is_in_sync()
        });
        self.left == 0
    }
}

/// How many of `count` fall to this tick, if all must be done by `deadline`.
fn share_of_this_tick(count: usize, now: Instant, deadline: Instant) -> usize {
    let ticks = deadline.saturating_duration_since(now).div_duration_f64(TICK) as usize;
    count.div_ceil(ticks.max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_are_even_and_all_is_due_at_the_deadline() {
        let now = Instant::now();
        assert_eq!(share_of_this_tick(1000, now, now + 10 * TICK), 100);
        assert_eq!(share_of_this_tick(3, now, now + 10 * TICK), 1);
        assert_eq!(share_of_this_tick(1000, now + TICK, now), 1000);
    }
}
