//! An estimate of the index's memory, from counts that each change keeps up. The records' bytes are not a part of it.

use super::{
    Index,
    groups::{KeyGroup, QuerySearch, Ruleset},
    run::KeyValue,
    terms::BITMAP_BYTES,
};
use crate::needs::KeyQuery;

/// With the bitmaps of its members, of its holders, and of its needs or its users.
const GROUP_BYTES: usize = size_of::<KeyGroup>() + 3 * BITMAP_BYTES;
/// A key in a group: its number there, and the group's in a list that has room to grow.
const MATCH_BYTES: usize = 8;
/// An entry in the table of a profile's groups, which is partly empty.
const NAMING_BYTES: usize = 16;
/// A host that holds a group, which each of the two notes.
const HOLDING_BYTES: usize = 4;
/// A term in a list, and in a table that is partly empty.
const ANCHOR_BYTES: usize = 48;
/// A name in a table, with what little belongs to it.
const NAME_BYTES: usize = 128;
const HOST_BYTES: usize = 2 * NAME_BYTES + BITMAP_BYTES;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct IndexFootprint {
    /// The members of all groups.
    pub(super) matches: usize,
    /// The holders of all groups.
    pub(super) holdings: usize,
    /// The sum of [`search_bytes`].
    pub(super) searches: usize,
    /// The sum of [`ruleset_bytes`].
    pub(super) rulesets: usize,
}

pub(super) fn search_bytes(search: &QuerySearch) -> usize {
    let query = match &*search.part {
        KeyQuery::Selected(selector) => selector.bytes() + 2 * size_of::<usize>(),
        _ => NAME_BYTES,
    };
    size_of::<QuerySearch>() + query + search.anchors.len() * ANCHOR_BYTES
}

/// About the most that a new group takes which has these searches, and this many candidates for members.
pub(super) fn answer_bytes<'a>(searches: impl Iterator<Item = &'a QuerySearch>, candidates: u64) -> usize {
    GROUP_BYTES + searches.map(search_bytes).sum::<usize>() + candidates as usize * MATCH_BYTES
}

pub(super) fn ruleset_bytes(ruleset: &Ruleset) -> usize {
    ruleset.target.heap_bytes() + size_of_val(&*ruleset.anchors)
}

impl<R: KeyValue> Index<R> {
    /// What the queries in use take, with the keys that they have found. The limit on memory applies to this.
    pub(super) fn selector_bytes(&self) -> usize {
        self.answers.len() * GROUP_BYTES
            + self.footprint.searches
            + self.footprint.matches * MATCH_BYTES
            + self.catalog.namings * NAMING_BYTES
    }

    pub(super) fn bytes(&self) -> usize {
        let rules = self.rulesets.allocation_size()
            + self.rulesets_by_anchor.bytes()
            + self.footprint.rulesets
            + (self.groups.len() - self.answers.len()) * GROUP_BYTES;
        let hosts = self.hosts.len() * HOST_BYTES + self.footprint.holdings * HOLDING_BYTES;
        let names = (self.owned.len() + self.catalog.names.len()) * NAME_BYTES + self.owners.allocation_size();
        self.catalog.bytes() + self.selector_bytes() + rules + hosts + names
    }
}
