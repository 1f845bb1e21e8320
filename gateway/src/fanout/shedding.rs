//! Closes some streams, so that their hosts move to replicas with more room.

use std::time::Instant;

use serval_protocol::server::Close;

use super::{pace::share_of_this_tick, table::Table};

pub struct Shedding {
    /// Streams that are still to be shed.
    left: usize,
    deadline: Instant,
}

impl Shedding {
    pub fn new(table: &Table, share: f64, deadline: Instant) -> Self {
        Self { left: (table.len() as f64 * share).round() as usize, deadline }
    }

    pub fn tick(&mut self, table: &mut Table, now: Instant) {
        let count = share_of_this_tick(self.left, now, self.deadline);
        self.left -= count;
        // Only an agent moves without Felix noticing.
        table.close_some(count, &Close::Rebalanced, |stream| stream.client.is_agent() && stream.session.is_in_sync());
    }
}
