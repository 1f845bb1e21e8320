//! What a store holds, in forms that two stores can compare without sharing any history.
//!
//! A [`Digest`] says whether they hold the same. A sketch, whose size follows the difference and not the store, says
//! which entries differ. Both are part of the tunnel's protocol: `docs/internals/protocol.md` defines them.

mod lattice;
mod part;
mod sketch;

use std::collections::BTreeMap;

use lattice::{Lattice, hash};
pub(crate) use part::PartSummary;
use sketch::Sketch;
pub use sketch::{SYMBOL_BYTES, Undecoded};

use crate::Entry;
pub use crate::digest::{Digest, EntryId};

/// The digest and the sketch of a set of entries, kept up to date at a cost that does not depend on its size.
#[derive(Debug, Default)]
pub struct ContentSummary {
    lattice: Lattice,
    sketch: Sketch,
    entries: BTreeMap<EntryId, Entry>,
}

/// What takes a peer's content to ours.
#[derive(Debug, Default)]
pub struct ContentDifference {
    pub added: Vec<Entry>,
    /// Entries that only the peer has, old values of changed keys among them.
    pub removed: Vec<EntryId>,
}

impl ContentSummary {
    pub fn add(&mut self, entry: &Entry) {
        let (id, lanes) = hash(entry);
        self.lattice.add(&lanes);
        self.sketch.toggle(id);
        self.entries.insert(id, entry.clone());
    }

    /// `entry` must have been added.
    pub fn remove(&mut self, entry: &Entry) {
        let (id, lanes) = hash(entry);
        self.lattice.subtract(&lanes);
        self.sketch.toggle(id);
        self.entries.remove(&id);
    }

    pub fn find(&self, id: EntryId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    pub fn digest(&self) -> Digest {
        self.lattice.digest()
    }

    /// What the digest would be after these changes.
    pub(crate) fn digest_after<'e>(
        &self,
        removed: impl Iterator<Item = &'e Entry>,
        added: impl Iterator<Item = &'e Entry>,
    ) -> Digest {
        let mut lattice = self.lattice.clone();
        removed.for_each(|entry| lattice.subtract(&hash(entry).1));
        added.for_each(|entry| lattice.add(&hash(entry).1));
        lattice.digest()
    }

    /// The first `symbols` of the sketch. About 1.4 for each entry that differs are enough to find them all.
    pub fn sketch(&self, symbols: usize) -> Vec<u8> {
        self.sketch.encode(symbols)
    }

    /// The work is proportional to the length of `sketch`.
    pub fn difference_from(&self, sketch: &[u8]) -> Result<ContentDifference, Undecoded> {
        let mut difference = ContentDifference::default();
        for id in self.sketch.differing(sketch)? {
            match self.find(id) {
                Some(entry) => difference.added.push(entry.clone()),
                None => difference.removed.push(id),
            }
        }
        // Neighbours compress best.
        difference.added.sort_unstable_by(|a, b| a.key().cmp(b.key()));
        Ok(difference)
    }
}

impl<'e> FromIterator<&'e Entry> for ContentSummary {
    fn from_iter<I: IntoIterator<Item = &'e Entry>>(entries: I) -> Self {
        let mut summary = Self::default();
        entries.into_iter().for_each(|entry| summary.add(entry));
        summary
    }
}
