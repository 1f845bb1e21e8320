//! For a store that is made from another in the same process. What it is given has been judged already.

use super::{Publisher, Store, order_as_difference};
use crate::{Entry, freshness::Evidence};

impl Publisher {
    /// Applies changes in their order. `evidence` is that of the store which they come from.
    pub fn derive(&mut self, changes: impl IntoIterator<Item = Entry>, evidence: Evidence) {
        let seq = self.next_seq();
        self.pending.extend(changes.into_iter().filter_map(|entry| self.store.apply(entry, seq)));
        self.history.evidence = evidence;
    }

    /// Takes on a whole content, as a difference in the safe order.
    pub fn derive_whole(&mut self, entries: impl IntoIterator<Item = Entry>, evidence: Evidence) {
        let mut whole = Store::default();
        for entry in entries {
            whole.apply(entry, 0);
        }
        if self.head.is_none() {
            whole.summarize();
            (self.store, self.completed) = (whole, true);
        } else {
            let mut changes = self.store.become_like(&whole, self.next_seq());
            order_as_difference(&mut changes, self.history.host.as_deref());
            self.pending.extend(changes);
        }
        self.history.evidence = evidence;
    }
}
