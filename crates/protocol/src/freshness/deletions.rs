//! The latest deletions that a relay has seen. Typha sends most of them without a revision.

use std::collections::VecDeque;

use super::{
    relevance::Relevance,
    signs::{is_policy, revision},
};
use crate::{Entry, feed::Store, limits::MAX_DELETIONS_REMEMBERED};

/// Each key with the revision that it had. Policies are kept apart, so that pods do not crowd them out.
#[derive(Debug, Default)]
pub(super) struct Deletions {
    policies: VecDeque<(Box<[u8]>, u64)>,
    others: VecDeque<(Box<[u8]>, u64)>,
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

    /// A key that `offered` has as it was before its deletion, and that `held` lacks. Policies come first.
    pub(super) fn undone_by(&self, offered: &Store, held: &Store, relevance: &mut Relevance<'_>) -> Option<&[u8]> {
        let is_undone = |(key, last): &&(Box<[u8]>, u64)| {
            let returned = offered.get(key).filter(|_| held.get(key).is_none());
            returned.is_some_and(|entry| revision(entry).is_some_and(|at| at <= *last) && relevance.counts(entry))
        };
        self.policies.iter().chain(&self.others).find(is_undone).map(|(key, _)| &**key)
    }
}
