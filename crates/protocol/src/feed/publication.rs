//! A store that clients are served from, and the events by which its changes reach them.

use std::{sync::Arc, time::Instant};

use serval_calico::{KeyFormat, key};

use super::{
    Delivery, FeedEvent, Position,
    delivery::FeedHead,
    log::{Changes, EventKind},
    readers::FeedReaders,
};
use crate::{
    Entry,
    limits::{MAX_SKETCH_SYMBOLS, STORE_BYTES_PER_SYMBOL},
    message::{Revisions, UpdateType},
    store::{Change, Store, order_as_difference},
};

/// It judges nothing. A [`Publisher`](super::Publisher) does that for what comes from another process.
#[derive(Debug, Default)]
pub struct Publication {
    pub(super) store: Store,
    state: PublicationState,
    /// The one host that the store is for, in an agent.
    pub(super) host: Option<Arc<str>>,
    /// Whether events carry [`Changes`].
    pub(super) lists_changes: bool,
    /// The format of the last policy key seen. It outlives the policies, because a lagging client still holds them.
    last_format: Option<KeyFormat>,
    readers: FeedReaders,
}

/// A publication only moves down this list.
#[derive(Debug, Default)]
enum PublicationState {
    /// There has been no complete content.
    #[default]
    Empty,
    /// The first complete content awaits its event.
    Complete,
    Published {
        head: FeedHead,
        /// When the last event was made.
        changed: Instant,
        /// Changes in the store that no event has carried yet.
        pending: Vec<Change>,
        /// How many of those, from the first on, are a difference, whose order is not the upstream's.
        unordered: usize,
    },
}

impl Publication {
    /// `last_format` is what an earlier process served, where a Felix can outlive it.
    pub fn new(last_format: Option<KeyFormat>) -> Self {
        Self { last_format, ..Self::default() }
    }

    /// For an agent. Differences then send this host's endpoints last.
    pub fn for_host(self, host: &str) -> Self {
        Self { host: Some(host.into()), ..self }
    }

    /// Applies changes in their order.
    pub fn apply(&mut self, entries: impl IntoIterator<Item = Entry>) {
        let seq = self.next_seq();
        let changes = entries.into_iter().filter_map(|entry| self.store.apply(entry, seq));
        match &mut self.state {
            PublicationState::Published { pending, .. } => pending.extend(changes),
            PublicationState::Empty | PublicationState::Complete => changes.for_each(drop),
        }
    }

    /// Takes on a whole content, as a difference in the safe order. Returns how many keys that deletes, apart from
    /// policy keys that only change their spelling.
    pub fn replace(&mut self, mut whole: Store) -> usize {
        let seq = self.next_seq();
        let PublicationState::Published { pending, unordered, .. } = &mut self.state else {
            whole.summarize();
            self.store = whole;
            self.state = PublicationState::Complete;
            return 0;
        };
        let format = whole.key_format();
        let is_respelled = |key| KeyFormat::of(key).zip(format).is_some_and(|(old, new)| old != new);
        let mut changes = self.store.become_like(&whole, seq);
        order_as_difference(&mut changes, self.host.as_deref());
        let deleted = changes.iter().filter(|(entry, kind)| *kind == UpdateType::Deleted && !is_respelled(entry.key()));
        let deleted = deleted.count();
        pending.extend(changes);
        *unordered = pending.len();
        deleted
    }

    /// Seals everything since the last call into one event. `revisions` are those that the content has seen.
    pub fn flush(&mut self, revisions: Revisions, now: Instant) -> Option<FeedEvent> {
        let seq = self.next_seq();
        let (before, changes, unordered) = match &mut self.state {
            PublicationState::Empty => return None,
            PublicationState::Complete => (None, Vec::new(), self.store.len()),
            PublicationState::Published { pending, .. } if pending.is_empty() => return None,
            PublicationState::Published { head, pending, unordered, .. } => {
                (Some(head.position), std::mem::take(pending), *unordered)
            }
        };
        let key_format = self.store.key_format();
        let format_changed = key_format.zip(self.last_format).is_some_and(|(new, old)| new != old);
        self.last_format = key_format.or(self.last_format);
        let epoch = before.map_or(0, |before| before.epoch) + u64::from(format_changed);
        let head = FeedHead {
            position: Position { epoch, seq },
            key_format,
            has_ready_key: self.store.get(key::READY).is_some(),
            horizon: self.store.horizon,
            digest: self.store.summary()?.digest(),
            revisions,
            longest_sketch: MAX_SKETCH_SYMBOLS.min(self.store.bytes() / STORE_BYTES_PER_SYMBOL),
        };
        self.state = PublicationState::Published { head, changed: now, pending: Vec::new(), unordered: 0 };
        let kind = if before.is_none() || format_changed {
            EventKind::Epoch { head, format_changed: format_changed.then_some(now), readers: self.readers.clone() }
        } else {
            EventKind::Batch(Arc::new(Delivery::batch(&changes, head, &self.readers, true, now)))
        };
        let listed = self.lists_changes.then(|| {
            let entries = match before {
                None => self.store.entries().cloned().collect(),
                Some(_) => changes.into_iter().map(|(entry, _)| entry).collect(),
            };
            Box::new(Changes { entries, unordered, head, created: now })
        });
        Some(FeedEvent(kind, listed))
    }

    pub fn last_format(&self) -> Option<KeyFormat> {
        self.last_format
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self.state, PublicationState::Empty)
    }

    /// Where the last event led, and when it was made.
    pub(super) fn last_event(&self) -> Option<(&FeedHead, Instant)> {
        if let PublicationState::Published { head, changed, .. } = &self.state { Some((head, *changed)) } else { None }
    }

    /// The store and its position, unless the store is ahead of the last event.
    pub(super) fn sealed(&self) -> Option<(&Store, FeedHead)> {
        match &self.state {
            PublicationState::Published { head, pending, .. } if pending.is_empty() => Some((&self.store, *head)),
            _ => None,
        }
    }

    fn next_seq(&self) -> u64 {
        self.last_event().map_or(0, |(head, _)| head.position.seq) + 1
    }
}
