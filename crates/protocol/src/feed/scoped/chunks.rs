//! Cuts scopes into chunks, each of which is encoded and hashed once for all the hosts whose scopes have it.
//!
//! The entries decide where a chunk ends. So a change spoils only the chunks around it, and two scopes that have a long
//! stretch in common share most of its chunks.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Instant,
};

use serval_scope::KeyValue;

use crate::{
    Entry,
    content::PartSummary,
    feed::{Delivery, FeedHead, ledger::LiveDeliveries},
    limits::{SCOPE_CACHE_AGE, TARGET_MESSAGE},
    message::{Compression, UpdateType},
};

/// Less than this compresses badly.
const MIN_CHUNK_BYTES: usize = TARGET_MESSAGE / 2;
/// From that size on, a chunk ends after one entry in this many.
const CUT_ODDS: u64 = 16;
/// A chunk's own memory is about that of this many of its entries.
const CHUNK_WEIGHT: usize = 32;
/// The weight that a generation may have beyond that which follows the store.
const SPARE_WEIGHT: usize = 4096;

/// An entry, with a number that no other entry has had.
#[derive(Debug, Clone)]
pub(super) struct Numbered {
    pub(super) entry: Entry,
    pub(super) serial: u64,
}

impl KeyValue for Numbered {
    fn key(&self) -> &[u8] {
        self.entry.key()
    }

    fn value(&self) -> &[u8] {
        self.entry.value()
    }
}

#[derive(Debug)]
pub(super) struct Chunk {
    entries: Box<[Entry]>,
    pub(super) bytes: usize,
    encoded: [OnceLock<Arc<Delivery>>; Compression::ALL.len()],
    summary: OnceLock<PartSummary>,
}

impl Chunk {
    pub(super) fn is_encoded(&self, compression: Compression) -> bool {
        self.encoded[compression as usize].get().is_some()
    }

    /// Only its pieces are ever sent, so `head` and `now` need not be those of a later caller.
    pub(super) fn encoded(&self, compression: Compression, head: FeedHead, now: Instant) -> Arc<Delivery> {
        let encode = || {
            let changes = Vec::from_iter(self.entries.iter().map(|entry| (entry.clone(), UpdateType::New)));
            Arc::new(Delivery::encode(&changes, head, &[compression], now))
        };
        self.encoded[compression as usize].get_or_init(encode).clone()
    }

    pub(super) fn is_summarized(&self) -> bool {
        self.summary.get().is_some()
    }

    pub(super) fn summary(&self) -> (&PartSummary, &[Entry]) {
        (self.summary.get_or_init(|| PartSummary::new(&self.entries)), &self.entries)
    }
}

type Generation = HashMap<Box<[u64]>, Arc<Chunk>>;

/// The chunks that were used lately, by the numbers of their entries. A generation holds up to twice the store.
#[derive(Debug, Default)]
pub(super) struct Chunks {
    young: Generation,
    young_weight: usize,
    young_since: Option<Instant>,
    old: Generation,
}

impl Chunks {
    pub(super) fn cut(&mut self, mut records: &[&Numbered]) -> Vec<Arc<Chunk>> {
        let mut chunks = Vec::new();
        while !records.is_empty() {
            let first;
            (first, records) = records.split_at(chunk_length(records));
            chunks.push(self.chunk(first));
        }
        chunks
    }

    fn chunk(&mut self, records: &[&Numbered]) -> Arc<Chunk> {
        let serials = records.iter().map(|record| record.serial).collect();
        let chunk = self.young.entry(serials).or_insert_with_key(|serials| {
            self.young_weight += records.len() + CHUNK_WEIGHT;
            self.old.remove(serials).unwrap_or_else(|| {
                let entries: Box<[Entry]> = records.iter().map(|record| record.entry.clone()).collect();
                let bytes = entries.iter().map(Entry::size).sum();
                Arc::new(Chunk { entries, bytes, encoded: Default::default(), summary: OnceLock::new() })
            })
        });
        chunk.clone()
    }

    /// Drops the old generation if the young one is full or has aged, and returns whether it did. What slow clients
    /// still read of it counts in `ledger` from then on.
    pub(super) fn age(&mut self, keys: usize, ledger: &LiveDeliveries, now: Instant) -> bool {
        let has_aged = *self.young_since.get_or_insert(now) + SCOPE_CACHE_AGE <= now;
        if !has_aged && self.young_weight <= 2 * keys + SPARE_WEIGHT {
            return false;
        }
        let dropped = std::mem::replace(&mut self.old, std::mem::take(&mut self.young));
        (self.young_weight, self.young_since) = (0, Some(now));
        let encoded = dropped.values().flat_map(|chunk| &chunk.encoded).filter_map(OnceLock::get);
        encoded.for_each(|part| ledger.charge(part));
        true
    }
}

/// How many of `records` go into the next chunk: at least one.
fn chunk_length(records: &[&Numbered]) -> usize {
    let mut bytes = 0;
    for (taken, record) in records.iter().enumerate() {
        bytes += record.entry.size();
        if bytes > TARGET_MESSAGE {
            return taken.max(1);
        }
        // The multiplier spreads consecutive numbers evenly.
        if bytes >= MIN_CHUNK_BYTES && record.serial.wrapping_mul(0x9e37_79b9_7f4a_7c15) < u64::MAX / CUT_ODDS {
            return taken + 1;
        }
    }
    records.len()
}
