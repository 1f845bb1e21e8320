//! The latest deletions that a relay has seen. Typha sends most of them without a revision.

use std::collections::VecDeque;

use super::signs::{is_policy, revision};
use crate::{Entry, feed::Store, limits::MAX_DELETIONS_REMEMBERED};

/// Each key with the revision that it had. Policies are kept apart, so that pods do not crowd them out.
#[derive(Debug, Default)]
pub(super) struct Deletions {
    policies: VecDeque<(Box<[u8]>, u64)>,
    others: VecDeque<(Box<[u8]>, u64)>,
    /// Keys whose deletion no later write has followed. Any revision of one may be from before that deletion.
    undated: Vec<Box<[u8]>>,
}

impl Deletions {
    /// A revision above `seen` is left over from before a restore, and the datastore will hand it out again.
    pub(super) fn push(&mut self, deleted: &Entry, seen: u64) {
        let Some(revision) = revision(deleted).filter(|written| *written <= seen) else { return };
        let list = if is_policy(deleted.key()) { &mut self.policies } else { &mut self.others };
        if list.len() == MAX_DELETIONS_REMEMBERED {
            list.pop_front();
        }
        list.push_back((deleted.key().into(), revision));
    }

    /// Takes note of the keys that one step deleted, and of whether that step brought a later write too.
    pub(super) fn step<'k>(&mut self, deleted: impl Iterator<Item = &'k [u8]>, has_later_write: bool) {
        if has_later_write {
            self.undated.clear();
        }
        let room = MAX_DELETIONS_REMEMBERED - self.undated.len();
        self.undated.extend(deleted.take(room).map(Box::from));
    }

    /// A key that `offered` has and `held` lacks, and whose deletion is undated.
    pub(super) fn undated_in(&self, offered: &Store, held: &Store) -> Option<&[u8]> {
        let is_back = |key: &&[u8]| offered.get(key).and_then(revision).is_some() && held.get(key).is_none();
        self.undated.iter().map(|key| &**key).find(is_back)
    }

    /// A key that `offered` has as it was before its deletion, and that `held` lacks. Policies come first.
    pub(super) fn undone_by(&self, offered: &Store, held: &Store) -> Option<&[u8]> {
        let is_undone = |(key, last): &&(Box<[u8]>, u64)| {
            offered.get(key).and_then(revision).is_some_and(|written| written <= *last) && held.get(key).is_none()
        };
        self.policies.iter().chain(&self.others).find(is_undone).map(|(key, _)| &**key)
    }
}
