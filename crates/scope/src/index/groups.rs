//! Groups, which are the sets of keys that hosts hold, and the journal of their changes.

use std::sync::Arc;

use hashbrown::HashMap;
use roaring::RoaringBitmap;
use smallvec::SmallVec;

use super::{
    catalog::{GroupId, GroupIds, ItemId},
    holders::Holders,
    terms::Term,
};
use crate::{Fallback, needs::KeyQuery, recipients::Recipients};

pub(super) type SearchId = u32;

#[derive(Debug)]
pub(super) struct KeyGroup {
    pub(super) kind: GroupKind,
    pub(super) members: RoaringBitmap,
    pub(super) holders: Holders,
    /// Whoever holds this group has a reason to hold each of these.
    pub(super) needs: RoaringBitmap,
    /// The groups that need this one.
    pub(super) users: RoaringBitmap,
    /// Random. A class is the exclusive-or of the tokens of its groups.
    pub(super) token: u128,
}

#[derive(Debug)]
pub(super) enum GroupKind {
    /// One policy, or one key of a profile, with what is not understood in its rules.
    Rules { item: ItemId, fallback: Option<Fallback> },
    /// The keys that answer a query, and the labels of the profiles that those name.
    Answer(ActiveQuery),
}

/// A policy, or a key of a profile.
#[derive(Debug)]
pub(super) struct Ruleset {
    pub(super) target: Recipients,
    pub(super) anchors: Vec<Term>,
    /// `None` while no host holds it, and then its rules are not even read.
    pub(super) group: Option<GroupId>,
}

/// A query that is in use.
#[derive(Debug)]
pub(super) struct ActiveQuery {
    pub(super) query: Arc<KeyQuery>,
    /// One for each of its parts. None once it is stopped.
    pub(super) searches: SmallVec<[SearchId; 2]>,
}

/// Finds the keys that answer one part of a query.
#[derive(Debug)]
pub(super) struct QuerySearch {
    pub(super) part: Arc<KeyQuery>,
    pub(super) group: GroupId,
    pub(super) anchors: Vec<Term>,
    /// Its share of the index's work.
    pub(super) work: u64,
    /// The size of its group when it was last planned.
    pub(super) members: u64,
    /// How many more changed items it may be tried on before its work is measured again.
    pub(super) tries_left: u64,
}

/// How things stood before the change that is being made.
#[derive(Debug)]
pub(super) struct ChangeJournal<R> {
    /// Items whose value or groups changed.
    pub(super) items: HashMap<ItemId, Before<R>>,
    /// Groups whose holders changed.
    pub(super) holders: HashMap<GroupId, RoaringBitmap>,
}

#[derive(Debug)]
pub(super) struct Before<R> {
    /// `None` if the key did not exist.
    pub(super) record: Option<R>,
    pub(super) groups: GroupIds,
}

impl<R> Default for ChangeJournal<R> {
    fn default() -> Self {
        Self { items: HashMap::new(), holders: HashMap::new() }
    }
}
