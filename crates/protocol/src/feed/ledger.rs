//! Keeps count of the deliveries that are alive on any thread, at a cost that does not grow with their number.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Delivery, charge::Charge};

#[derive(Debug, Default)]
pub(super) struct LiveDeliveries {
    bytes: Arc<AtomicUsize>,
    /// Each with its sequence number, in that order.
    entries: VecDeque<(u64, Weak<Delivery>)>,
    pruning: Pruning,
}

/// Has a collection of weak references cleared of its dead ones whenever it has doubled.
#[derive(Debug, Default)]
pub(super) struct Pruning {
    survivors: usize,
}

impl LiveDeliveries {
    pub(super) fn enter(&mut self, delivery: &Arc<Delivery>) {
        self.charge(delivery);
        let seq = delivery.position().seq;
        self.pruning.run_if_due(self.entries.len(), || {
            self.entries.retain(|(_, entry)| entry.strong_count() > 0);
            self.entries.len()
        });
        let place = self.entries.partition_point(|(other, _)| *other <= seq);
        self.entries.insert(place, (seq, Arc::downgrade(delivery)));
    }

    /// Counts a delivery that is never abandoned itself, because it is a part of others.
    pub(super) fn charge(&self, delivery: &Delivery) {
        delivery.set_charge(Charge::new(self.bytes.clone(), delivery.footprint()));
    }

    /// The count behind [`Self::bytes`], for a thread that makes deliveries to charge them at once.
    pub(super) fn total(&self) -> Arc<AtomicUsize> {
        self.bytes.clone()
    }

    /// Of the deliveries that are alive and not abandoned.
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Goes from the oldest on. `must_go` is also given [`Self::bytes`]. Returns whether any was abandoned.
    pub(super) fn abandon_while(&mut self, must_go: impl Fn(&Delivery, usize) -> bool) -> bool {
        let mut any = false;
        while let Some((_, oldest)) = self.entries.front() {
            if let Some(oldest) = oldest.upgrade() {
                if !must_go(&oldest, self.bytes()) {
                    break;
                }
                oldest.abandon();
                any = true;
            }
            self.entries.pop_front();
        }
        any
    }
}

impl Pruning {
    /// `prune` returns the length that is left.
    pub(super) fn run_if_due(&mut self, length: usize, prune: impl FnOnce() -> usize) {
        if length > 2 * self.survivors {
            self.survivors = prune();
        }
    }
}
