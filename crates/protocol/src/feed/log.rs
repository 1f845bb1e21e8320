//! One thread's view of the recent batches. Clients are cursors into it, and reading it waits for nobody.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use super::{Delivery, Position, delivery::FeedHead, readers::FeedReaders, spans::Spans};
use crate::{
    Entry,
    limits::{MAX_LOG_AGE, MAX_LOG_BYTES},
    message::Compression,
};

/// A step in a feed's history. A log that a client may read must get every event, in order.
#[derive(Debug, Clone)]
pub struct FeedEvent(pub(super) EventKind, pub(super) Option<Box<Changes>>);

/// The entries behind an event, for a [`Scoper`](super::scoped::Scoper).
#[derive(Debug, Clone)]
pub struct Changes {
    pub(super) entries: Vec<Entry>,
    /// How many of them, from the first on, are a snapshot or a difference.
    pub(super) unordered: usize,
    pub(super) head: FeedHead,
    pub(super) created: Instant,
}

#[derive(Debug, Clone)]
pub(super) enum EventKind {
    /// A complete store that no difference leads to: the first, or one in the other key format.
    Epoch {
        head: FeedHead,
        format_changed: Option<Instant>,
        readers: FeedReaders,
    },
    Batch(Arc<Delivery>),
}

impl Changes {
    /// In the order in which they are safe to apply. A deletion has no value.
    pub fn into_entries(self) -> Vec<Entry> {
        self.entries
    }
}

impl FeedEvent {
    pub fn batch(&self) -> Option<&Delivery> {
        match &self.0 {
            EventKind::Batch(batch) => Some(batch),
            EventKind::Epoch { .. } => None,
        }
    }

    /// `None` unless the publisher is [listing changes](super::Publisher::listing_changes).
    pub fn take_changes(&mut self) -> Option<Changes> {
        self.1.take().map(|changes| *changes)
    }

    pub fn changes_key_format(&self) -> bool {
        matches!(self.0, EventKind::Epoch { format_changed: Some(_), .. })
    }
}

#[derive(Debug)]
pub struct Log {
    /// `None` until there is a complete store.
    pub(crate) head: Option<FeedHead>,
    pub(crate) format_changed: Option<Instant>,
    /// Those of every log of this feed.
    pub(crate) readers: FeedReaders,
    batches: VecDeque<Arc<Delivery>>,
    spans: Spans<Arc<Delivery>>,
    bytes: usize,
    ceiling: usize,
}

impl Default for Log {
    fn default() -> Self {
        Self::with_ceiling(MAX_LOG_BYTES)
    }
}

impl Log {
    /// Keeps `ceiling` bytes of batches, and always the newest.
    pub fn with_ceiling(ceiling: usize) -> Self {
        let (readers, batches, spans) = Default::default();
        Self { head: None, format_changed: None, readers, batches, spans, bytes: 0, ceiling }
    }

    pub fn apply(&mut self, event: FeedEvent) {
        match event.0 {
            EventKind::Epoch { head, format_changed, readers } => {
                *self = Self { head: Some(head), format_changed, readers, ..Self::with_ceiling(self.ceiling) };
            }
            EventKind::Batch(batch) => {
                let created = batch.created();
                self.head = Some(batch.to);
                self.bytes += batch.footprint();
                self.batches.push_back(batch);
                while self.batches.len() > 1
                    && (self.bytes > self.ceiling || self.batches[0].created() + MAX_LOG_AGE < created)
                {
                    self.bytes -= self.batches.pop_front().map_or(0, |oldest| oldest.footprint());
                }
            }
        }
    }

    pub fn position(&self) -> Option<Position> {
        self.head.map(|head| head.position)
    }

    /// Whether it is of one host's scope, which is of no use to a Felix with another name.
    pub fn is_of_scope(&self) -> bool {
        self.head.is_some_and(|head| head.revisions.of_scope)
    }

    /// The batch that follows `seq` in this epoch, if the log still has it.
    pub(crate) fn after(&self, seq: u64) -> Option<&Arc<Delivery>> {
        self.batches.get(self.index_after(seq)?).filter(|batch| !batch.is_abandoned())
    }

    /// Two or more of the batches that follow `seq` as one, if enough clients lack them.
    pub(crate) fn span_after(&self, seq: u64, compression: Compression) -> Option<Arc<Delivery>> {
        let index = self.index_after(seq).filter(|index| index + 1 < self.batches.len())?;
        let batches = self.batches.range(index..).map(Arc::as_ref);
        self.spans.get(seq, compression, |is_compressed| Delivery::join(batches, is_compressed).map(Arc::new))
    }

    fn index_after(&self, seq: u64) -> Option<usize> {
        usize::try_from((seq + 1).checked_sub(self.batches.front()?.position().seq)?).ok()
    }
}
