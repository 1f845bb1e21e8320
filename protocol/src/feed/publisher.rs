//! Keeps the store in step with the upstream, and turns its changes into events.

use std::{sync::Arc, time::Instant};

use super::{Delivery, Event, Position, Store, delivery::Head, log::Kind, store::Change};
use crate::{
    Entry,
    keys::{self, KeyFormat},
    limits::MAX_STORE_BYTES,
    message::{Compression, Update},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the upstream's keys and values are over the limit of {MAX_STORE_BYTES} bytes")]
pub struct StoreFull;

#[derive(Debug, Default)]
pub struct Publisher {
    store: Store,
    /// What the current upstream connection has sent, until it is in sync.
    staged: Option<Store>,
    /// Changes in `store` that no event has carried yet.
    pending: Vec<Change>,
    /// Whether the first complete store awaits its event.
    completed: bool,
    /// `None` until the first event.
    head: Option<Head>,
    /// The format of the last policy key seen. It outlives the policies, because a lagging client still holds them.
    last_format: Option<KeyFormat>,
}

impl Publisher {
    /// `last_format` is what an earlier process served, where a Felix can outlive it.
    pub fn new(last_format: Option<KeyFormat>) -> Self {
        Self { last_format, ..Self::default() }
    }

    /// A new upstream connection starts. Whatever an earlier one left unfinished is discarded.
    pub fn begin_resync(&mut self) {
        self.staged = Some(Store::default());
    }

    pub fn apply(&mut self, updates: &[Update<'_>]) -> Result<(), StoreFull> {
        let seq = self.next_seq();
        let incoming: usize = updates.iter().map(|update| update.key.len() + update.value.len()).sum();
        if self.staged.as_ref().unwrap_or(&self.store).bytes() + incoming > MAX_STORE_BYTES {
            return Err(StoreFull);
        }
        for update in updates {
            match &mut self.staged {
                None => self.pending.extend(self.store.apply(Entry::new(update), seq)),
                Some(staged) => {
                    // Sharing what did not change keeps a resync from doubling the memory.
                    let same = self.store.get(update.key).filter(|entry| entry.value() == update.value);
                    staged.apply(same.cloned().unwrap_or_else(|| Entry::new(update)), 0);
                }
            }
        }
        Ok(())
    }

    /// The upstream is in sync: what was staged is complete.
    pub fn complete_resync(&mut self) {
        let Some(staged) = self.staged.take() else { return };
        if self.head.is_none() {
            (self.store, self.completed) = (staged, true);
        } else {
            let seq = self.next_seq();
            self.pending.extend(self.store.become_like(&staged, seq));
        }
    }

    /// Seals everything since the last call into one event. Call it after each read from the upstream.
    pub fn flush(&mut self, now: Instant) -> Option<Event> {
        let changes = std::mem::take(&mut self.pending);
        let first = std::mem::take(&mut self.completed);
        if !first && (changes.is_empty() || self.head.is_none()) {
            return None;
        }
        let key_format = self.store.key_format();
        let format_changed = key_format.zip(self.last_format).is_some_and(|(new, old)| new != old);
        self.last_format = key_format.or(self.last_format);
        let epoch = self.head.map_or(0, |head| head.position.epoch) + u64::from(format_changed);
        let position = Position { epoch, seq: self.next_seq() };
        let head = Head { position, key_format, has_ready_key: self.store.get(keys::READY).is_some() };
        self.head = Some(head);
        Some(Event(if first || format_changed {
            Kind::Epoch { head, format_changed: format_changed.then_some(now) }
        } else {
            Kind::Batch(Arc::new(Delivery::encode(&changes, head, &Compression::ALL, now)))
        }))
    }

    fn next_seq(&self) -> u64 {
        self.head.map_or(0, |head| head.position.seq) + 1
    }

    /// `None` until there is a complete store.
    pub fn store(&self) -> Option<&Store> {
        self.head.map(|_| &self.store)
    }

    pub fn last_format(&self) -> Option<KeyFormat> {
        self.last_format
    }

    /// The store and its position, unless the store is ahead of the last event.
    pub(super) fn sealed(&self) -> Option<(&Store, Head)> {
        self.head.filter(|_| self.pending.is_empty()).map(|head| (&self.store, head))
    }
}
