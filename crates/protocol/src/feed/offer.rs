//! A view that an upstream is sending, kept apart from the store until it is complete and has been judged.

use crate::{
    Entry, Rejection,
    limits::MAX_STORE_BYTES,
    message::{Revisions, Update},
    store::Store,
};

#[derive(Debug, Default)]
pub(crate) struct Offer {
    pub(super) store: Store,
    pub(super) revisions: Revisions,
}

impl Offer {
    /// `held` looks a key up in the view that this one would replace.
    pub(crate) fn apply<'h>(
        &mut self,
        updates: &[Update<'_>],
        held: impl Fn(&[u8]) -> Option<&'h Entry>,
    ) -> Result<(), Rejection> {
        has_room(&self.store, updates)?;
        for update in updates {
            self.revisions.note(update);
            // Sharing what did not change keeps a resync from doubling the memory.
            let same = held(update.key).filter(|entry| entry.value() == update.value);
            self.store.apply(same.cloned().unwrap_or_else(|| Entry::new(update)), 0);
        }
        Ok(())
    }
}

pub(super) fn has_room(store: &Store, updates: &[Update<'_>]) -> Result<(), Rejection> {
    let incoming: usize = updates.iter().map(|update| update.key.len() + update.value.len()).sum();
    if store.bytes() + incoming > MAX_STORE_BYTES { Err(Rejection::StoreFull) } else { Ok(()) }
}
