//! Bounds the batches that a log or a slow client still holds.

use std::sync::{Arc, Weak};

use super::{Delivery, FeedCeilings, ledger::LiveDeliveries};

#[derive(Debug, Default)]
pub(super) struct Pinned {
    /// All but `oversize`.
    batches: LiveDeliveries,
    /// The newest batch that is larger than the log. The next batch pushes it out of the log before anybody has read it.
    oversize: Weak<Delivery>,
}

impl Pinned {
    /// Counts a batch that is about to be published. Returns whether older ones were taken back to make room.
    pub(super) fn enter(&mut self, batch: &Arc<Delivery>, ceilings: FeedCeilings) -> bool {
        if batch.footprint() <= ceilings.log {
            self.batches.enter(batch);
        } else if let Some(earlier) = std::mem::replace(&mut self.oversize, Arc::downgrade(batch)).upgrade() {
            self.batches.enter(&earlier);
        }
        let ceiling = ceilings.log.saturating_add(ceilings.pinned);
        self.batches.abandon_while(|_, bytes| bytes > ceiling)
    }
}
