//! Digests and sketches are linear, so those of a set follow from those of its parts.

use super::{
    ContentDifference,
    lattice::{Lattice, hash},
    sketch::{SYMBOL_BYTES, Sketch, Undecoded},
};
use crate::{
    Entry,
    digest::{Digest, EntryId},
    limits::{FIRST_SKETCH_SYMBOLS, MAX_SKETCH_SYMBOLS},
};

/// The summary of some entries that never change.
#[derive(Debug)]
pub(crate) struct PartSummary {
    lattice: Lattice,
    /// Most resumes need no longer one.
    first_sketch: Sketch,
    /// In the order of the entries.
    ids: Box<[EntryId]>,
}

impl PartSummary {
    pub(crate) fn new(entries: &[Entry]) -> Self {
        let mut lattice = Lattice::default();
        let mut first_sketch = Sketch::empty(FIRST_SKETCH_SYMBOLS);
        let add = |entry| {
            let (id, lanes) = hash(entry);
            lattice.add(&lanes);
            first_sketch.toggle(id);
            id
        };
        let ids = entries.iter().map(add).collect();
        Self { lattice, first_sketch, ids }
    }

    /// No entry may be in two of the parts.
    pub(crate) fn digest(parts: &[(&Self, &[Entry])]) -> Digest {
        let mut sum = Lattice::default();
        parts.iter().for_each(|(part, _)| sum.add_all(&part.lattice));
        sum.digest()
    }

    /// As [`ContentSummary::difference_from`](super::ContentSummary::difference_from). Each part comes with its entries, whose order
    /// the difference keeps.
    pub(crate) fn difference_from(parts: &[(&Self, &[Entry])], theirs: &[u8]) -> Result<ContentDifference, Undecoded> {
        let symbols = MAX_SKETCH_SYMBOLS.min(theirs.len() / SYMBOL_BYTES);
        let mut ours = Sketch::empty(symbols);
        for (part, _) in parts {
            if symbols <= FIRST_SKETCH_SYMBOLS {
                ours.toggle_all(&part.first_sketch);
            } else {
                part.ids.iter().for_each(|&id| ours.toggle(id));
            }
        }
        let mut differing = ours.differing(theirs)?;
        let all = parts.iter().flat_map(|(part, entries)| part.ids.iter().zip(*entries));
        let added = all.filter(|(id, _)| differing.remove(id)).map(|(_, entry)| entry.clone()).collect();
        Ok(ContentDifference { added, removed: differing.into_iter().collect() })
    }
}
