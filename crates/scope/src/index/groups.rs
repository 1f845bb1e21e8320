//! Groups, which are the sets of keys that hosts hold, and the journal of their changes.

use std::sync::Arc;

use hashbrown::HashMap;
use roaring::RoaringBitmap;

use super::{
    catalog::{GroupId, GroupIds, ItemId},
    holders::Holders,
    terms::Term,
};
use crate::needs::{KeyQuery, Needs};

#[derive(Debug)]
pub(super) struct KeyGroup {
    pub(super) kind: GroupKind,
    pub(super) members: RoaringBitmap,
    pub(super) holders: Holders,
    /// Random. A class is the exclusive-or of the tokens of its groups.
    pub(super) token: u128,
}

#[derive(Debug)]
pub(super) enum GroupKind {
    /// One policy, or one key of a profile. Whoever holds it has a reason to hold each of the groups that it `needs`.
    Rules { item: ItemId, needs: RoaringBitmap, too_much_work: bool },
    /// The keys that answer a query, and the labels of the profiles that those name.
    Answer(ActiveQuery),
}

/// A policy, or a key of a profile.
#[derive(Debug)]
pub(super) struct Ruleset {
    pub(super) rules: Needs,
    /// Those of its target.
    pub(super) anchors: Vec<Term>,
    /// `None` while no host holds it, and then its queries cost nothing.
    pub(super) group: Option<GroupId>,
}

/// A query that is in use.
#[derive(Debug)]
pub(super) struct ActiveQuery {
    pub(super) query: Arc<KeyQuery>,
    pub(super) anchors: Vec<Term>,
    /// Its share of the index's work.
    pub(super) work: u64,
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
