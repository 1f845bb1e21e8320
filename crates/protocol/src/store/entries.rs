//! The keys and values, with enough history to say what changed since any recent point.

use std::{borrow::Borrow, cmp::Ordering, collections::BTreeMap, ops::Bound};

use imbl::{OrdSet, Vector};
use serval_calico::{Key, KeyFormat, Rank};

use super::Discards;
use crate::{
    Entry,
    content::ContentSummary,
    limits::MAX_TOMBSTONE_BYTES,
    message::{Update, UpdateType},
};

pub(crate) type Change = (Entry, UpdateType);

/// A key exists if and only if its value is not empty. Content is key and value alone.
#[derive(Debug, Default)]
pub struct Store {
    /// Its inner nodes keep copies of up to an eighth of the slots, and so can keep that many replaced values.
    slots: OrdSet<Slot>,
    bytes: usize,
    /// Policy keys, by [`KeyFormat`].
    policies: [usize; 2],
    /// In the order of deletion.
    tombstones: Vector<Slot>,
    tombstone_bytes: usize,
    /// The earliest point whose later deletions are all remembered.
    pub(crate) horizon: u64,
    /// `None` while the store is only being staged.
    summary: Option<Box<ContentSummary>>,
    pub(crate) discards: Discards,
}

/// `created` and `changed` are sequence numbers of batches. A tombstone's `changed` is its deletion.
#[derive(Debug, Clone)]
struct Slot {
    entry: Entry,
    created: u64,
    changed: u64,
}

/// A store's entries at one moment. It shares the store's tree, so taking one holds up no update.
#[derive(Debug, Clone, Default)]
pub struct FrozenStore(OrdSet<Slot>, Discards);

impl FrozenStore {
    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.0.get(key).map(|slot| &slot.entry)
    }

    /// The entries whose keys start with `prefix`, in the order of their keys.
    pub fn under<P: AsRef<[u8]>>(&self, prefix: P) -> impl Iterator<Item = &Entry> + use<'_, P> {
        let later = self.0.range::<_, [u8]>((Bound::Included(prefix.as_ref()), Bound::Unbounded));
        later.map(|slot| &slot.entry).take_while(move |entry| entry.key().starts_with(prefix.as_ref()))
    }

    /// Adds an entry to this version alone.
    pub fn insert(&mut self, entry: Entry) {
        self.0.insert(Slot { entry, created: 0, changed: 0 });
    }

    pub fn discards(&self) -> &Discards {
        &self.1
    }

    pub(crate) fn into_changes(self) -> Vec<Change> {
        self.0.iter().map(|slot| (slot.entry.clone(), UpdateType::New)).collect()
    }
}

impl Store {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// About what its entries take in memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.slots.get(key).map(|slot| &slot.entry)
    }

    /// In the order of their keys.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.slots.iter().map(|slot| &slot.entry)
    }

    pub fn freeze(&self) -> FrozenStore {
        FrozenStore(self.slots.clone(), self.discards.clone())
    }

    pub(crate) fn summary(&self) -> Option<&ContentSummary> {
        self.summary.as_deref()
    }

    /// Keeps a summary from here on.
    pub(crate) fn summarize(&mut self) {
        self.summary = Some(Box::new(self.entries().collect()));
    }

    /// `None` while there is no policy to tell by.
    pub fn key_format(&self) -> Option<KeyFormat> {
        [KeyFormat::Modern, KeyFormat::Legacy].into_iter().find(|&format| self.policies[format as usize] > 0)
    }

    /// Applies an entry as part of batch `seq`. Returns the change, typed from what was here, if there is one.
    pub(crate) fn apply(&mut self, entry: Entry, seq: u64) -> Option<Change> {
        let old = self.slots.get(entry.key());
        if old.map_or(&[][..], |slot| slot.entry.value()) == entry.value() {
            return None;
        }
        let (existed, exists) = (old.is_some(), !entry.value().is_empty());
        let slot = Slot { entry: entry.clone(), created: old.map_or(seq, |slot| slot.created), changed: seq };
        let old = if exists {
            self.bytes += entry.size();
            self.slots.insert(slot)
        } else {
            self.bury(slot);
            self.slots.remove(entry.key())
        };
        if let Some(summary) = &mut self.summary {
            old.iter().for_each(|slot| summary.remove(&slot.entry));
            if exists {
                summary.add(&entry);
            }
        }
        self.bytes -= old.map_or(0, |slot| slot.entry.size());
        if let Some(format) = KeyFormat::of(entry.key()) {
            let count = &mut self.policies[format as usize];
            *count = *count + usize::from(exists) - usize::from(existed);
        }
        let kind = match (existed, exists) {
            (false, _) => UpdateType::New,
            (true, true) => UpdateType::Updated,
            (true, false) => UpdateType::Deleted,
        };
        Some((entry, kind))
    }

    /// Takes the revision of an update whose value is held already. No reader is told.
    pub(crate) fn redate(&mut self, update: &Update<'_>) {
        if let Some(old) = self.slots.get(update.key).filter(|slot| slot.entry.value() == update.value) {
            let slot = Slot { entry: Entry::new(update), ..*old };
            self.bytes = self.bytes + slot.entry.size() - old.entry.size();
            self.slots.insert(slot);
        }
    }

    fn bury(&mut self, tombstone: Slot) {
        if tombstone.created == tombstone.changed {
            return;
        }
        self.tombstone_bytes += tombstone.entry.size();
        self.tombstones.push_back(tombstone);
        while self.tombstone_bytes > MAX_TOMBSTONE_BYTES
            && let Some(oldest) = self.tombstones.pop_front()
        {
            self.tombstone_bytes -= oldest.entry.size();
            self.horizon = oldest.changed;
        }
    }

    /// Takes on the content of `other` as batch `seq`, and returns the difference.
    pub(crate) fn become_like(&mut self, other: &Self, seq: u64) -> Vec<Change> {
        let gone = self.entries().filter(|entry| other.get(entry.key()).is_none());
        let gone: Vec<Entry> = gone.map(Entry::deletion).collect();
        other.entries().cloned().chain(gone).filter_map(|entry| self.apply(entry, seq)).collect()
    }

    /// What a reader at `seq` lacks, or `None` if that is too long ago to tell.
    pub(crate) fn backlog_since(&self, seq: u64) -> Option<Backlog> {
        (seq >= self.horizon).then(|| Backlog { slots: self.slots.clone(), tombstones: self.tombstones.clone(), seq })
    }
}

impl FromIterator<Entry> for Store {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut store = Self::default();
        for entry in entries {
            store.apply(entry, 0);
        }
        store
    }
}

/// The changes after `seq`, not yet picked out. Like [`FrozenStore`], it shares the store's memory and costs nothing to take.
#[derive(Debug)]
pub(crate) struct Backlog {
    slots: OrdSet<Slot>,
    tombstones: Vector<Slot>,
    seq: u64,
}

impl Backlog {
    /// This reads the whole store, so it belongs on a thread that nobody else waits for.
    pub(crate) fn into_changes(self) -> Vec<Change> {
        let seq = self.seq;
        let deleted = self.tombstones.iter().filter(|slot| slot.created <= seq && seq < slot.changed);
        let mut held: BTreeMap<&[u8], &Entry> = deleted.map(|slot| (slot.entry.key(), &slot.entry)).collect();
        let mut changes = Vec::new();
        for slot in self.slots.iter().filter(|slot| slot.changed > seq) {
            let existed = slot.created <= seq || held.remove(slot.entry.key()).is_some();
            changes.push((slot.entry.clone(), if existed { UpdateType::Updated } else { UpdateType::New }));
        }
        changes.extend(held.into_values().map(|entry| (entry.clone(), UpdateType::Deleted)));
        changes
    }
}

/// Felix applies updates as they come, so what is referred to must arrive first and leave last.
///
/// A host's own endpoints refer to the most. With no `host`, any HostEndpoint may be the reader's own.
pub(crate) fn order_as_difference(changes: &mut [Change], host: Option<&str>) {
    changes.sort_by_cached_key(|(entry, kind)| {
        let rank = match Key::parse(entry.key()) {
            Key::HostEndpoint { .. } if host.is_none() => Rank::OwnEndpoint,
            key => key.rank(host),
        };
        rank.position(*kind == UpdateType::Deleted)
    });
}

impl Borrow<[u8]> for Slot {
    fn borrow(&self) -> &[u8] {
        self.entry.key()
    }
}

impl Ord for Slot {
    fn cmp(&self, other: &Self) -> Ordering {
        self.entry.key().cmp(other.entry.key())
    }
}

impl PartialOrd for Slot {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Slot {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Slot {}
