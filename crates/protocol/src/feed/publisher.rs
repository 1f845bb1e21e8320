//! Keeps the store in step with the upstream, and turns its changes into events.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use super::{Delivery, Event, Position, Store, delivery::Head, log::Kind, store::Change};
use crate::{
    Entry,
    content::{Digest, EntryId, Summary},
    keys::{self, KeyFormat},
    limits::{MAX_SKETCH_SYMBOLS, MAX_STORE_BYTES, MAX_UPSTREAMS_PASSED_OVER, STORE_BYTES_PER_SYMBOL},
    message::{Compression, Held, Update},
    text::text,
};

/// Why what an upstream sent is not taken. The store stays as it was, and the connection must end.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    #[error("the upstream's keys and values are over the limit of {MAX_STORE_BYTES} bytes")]
    StoreFull,
    #[error("the upstream is behind: it has an earlier revision of {0}")]
    Behind(String),
    #[error("the difference does not lead to the upstream's digest, so a snapshot comes next")]
    Mismatch,
}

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
    /// When the last event was made.
    changed: Option<Instant>,
    /// Whether a resume has failed since the last complete resync.
    needs_snapshot: bool,
    /// Upstreams that were rejected as behind since the last complete resync.
    passed_over: u8,
    seen_behind: u64,
}

impl Publisher {
    /// `last_format` is what an earlier process served, where a Felix can outlive it.
    pub fn new(last_format: Option<KeyFormat>) -> Self {
        Self { last_format, ..Self::default() }
    }

    /// Starts from a complete view that an earlier process held, whose last change was at `changed`. A [`Log`](super::Log)
    /// must get the event before any other.
    ///
    /// Returns `None`, and changes nothing, if there is a store already or the copy's policy keys are not in the format
    /// that was served last. Such a copy is older than what Felix holds, and Felix would take it as a difference.
    pub fn restore(&mut self, entries: impl IntoIterator<Item = Entry>, changed: Instant) -> Option<Event> {
        if self.head.is_some() || self.completed {
            return None;
        }
        let mut copy = Store::default();
        for entry in entries {
            copy.apply(entry, 0);
        }
        if copy.key_format().zip(self.last_format).is_some_and(|(copied, served)| copied != served) {
            return None;
        }
        copy.summarize();
        self.store = copy;
        self.completed = true;
        self.flush(changed)
    }

    /// A new upstream connection starts. Whatever an earlier one left unfinished is discarded.
    pub fn begin_resync(&mut self) {
        self.staged = Some(Store::default());
    }

    pub fn apply(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        let seq = self.next_seq();
        let incoming: usize = updates.iter().map(|update| update.key.len() + update.value.len()).sum();
        if self.staged.as_ref().unwrap_or(&self.store).bytes() + incoming > MAX_STORE_BYTES {
            return Err(Rejection::StoreFull);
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

    /// What to resume from.
    pub fn held(&self, now: Instant) -> Option<Held> {
        let (head, changed) = self.head.zip(self.changed)?;
        Some(Held {
            digest: (!self.needs_snapshot).then_some(head.digest),
            age: now.saturating_duration_since(changed),
        })
    }

    /// What was staged so far is a difference. It becomes the whole content, if that has the right digest.
    pub fn resume(&mut self, removed: &[EntryId], digest: Digest) -> Result<(), Rejection> {
        self.needs_snapshot = true;
        let (staged, summary) = self.staged.as_mut().zip(self.store.summary()).ok_or(Rejection::Mismatch)?;
        let removed = removed.iter().filter_map(|&id| summary.find(id));
        let gone: BTreeSet<&[u8]> = removed.chain(staged.entries()).map(Entry::key).collect();
        if summary.digest_after(gone.iter().filter_map(|key| self.store.get(key)), staged.entries()) != digest {
            return Err(Rejection::Mismatch);
        }
        let kept: Vec<&Entry> = self.store.entries().filter(|entry| !gone.contains(entry.key())).collect();
        kept.into_iter().for_each(|entry| _ = staged.apply(entry.clone(), 0));
        self.needs_snapshot = false;
        Ok(())
    }

    /// The upstream is in sync: what was staged is complete.
    pub fn complete_resync(&mut self) -> Result<(), Rejection> {
        let Some(mut staged) = self.staged.take() else { return Ok(()) };
        // Typha stays in sync after it loses the API server, so a failover can go back in time.
        if let Some(key) = staged.older_than(&self.store).map(text) {
            self.seen_behind += 1;
            if self.passed_over < MAX_UPSTREAMS_PASSED_OVER {
                self.passed_over += 1;
                self.begin_resync();
                return Err(Rejection::Behind(key));
            }
        }
        (self.passed_over, self.needs_snapshot) = (0, false);
        if self.head.is_none() {
            staged.summarize();
            (self.store, self.completed) = (staged, true);
        } else {
            let seq = self.next_seq();
            self.pending.extend(self.store.become_like(&staged, seq));
        }
        Ok(())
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
        let head = Head {
            position,
            key_format,
            has_ready_key: self.store.get(keys::READY).is_some(),
            horizon: self.store.horizon(),
            digest: self.summary()?.digest(),
            longest_sketch: MAX_SKETCH_SYMBOLS.min(self.store.bytes() / STORE_BYTES_PER_SYMBOL),
        };
        (self.head, self.changed) = (Some(head), Some(now));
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

    /// `None` until there is a complete store.
    pub fn summary(&self) -> Option<&Summary> {
        self.store.summary()
    }

    /// The digest as of the last event.
    pub fn digest(&self) -> Option<Digest> {
        self.head.map(|head| head.digest)
    }

    /// How many upstreams have shown that they were behind, whether or not they were taken in the end.
    pub fn seen_behind(&self) -> u64 {
        self.seen_behind
    }

    pub fn last_format(&self) -> Option<KeyFormat> {
        self.last_format
    }

    /// The store and its position, unless the store is ahead of the last event.
    pub(super) fn sealed(&self) -> Option<(&Store, Head)> {
        self.head.filter(|_| self.pending.is_empty()).map(|head| (&self.store, head))
    }
}
