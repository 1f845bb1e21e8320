//! The latest deletions that a relay has seen. Typha sends most of them without a revision.

use std::collections::VecDeque;

use serval_calico::KeyFormat;

use super::relevance::Relevance;
use crate::{Entry, limits::MAX_DELETIONS_REMEMBERED, store::Store};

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
        let Some(revision) = deleted.revision().filter(|written| *written <= seen) else { return };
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
    pub(super) fn undated_in(&self, offered: &Store, held: &Store, relevance: &mut Relevance<'_>) -> Option<&[u8]> {
        returned(self.undated.iter().map(|key| (&**key, u64::MAX)), offered, held, relevance)
    }

    /// A key that `offered` has as it was before its deletion, and that `held` lacks. Policies come first.
    pub(super) fn undone_by(&self, offered: &Store, held: &Store, relevance: &mut Relevance<'_>) -> Option<&[u8]> {
        let deleted = self.policies.iter().chain(&self.others).map(|(key, last)| (&**key, *last));
        returned(deleted, offered, held, relevance)
    }
}

/// The first of the `deleted` keys that only `offered` has, at a revision no later than the one beside the key.
fn returned<'k>(
    mut deleted: impl Iterator<Item = (&'k [u8], u64)>,
    offered: &Store,
    held: &Store,
    relevance: &mut Relevance<'_>,
) -> Option<&'k [u8]> {
    let found = deleted.find(|(key, last)| {
        let entry = offered.get(key).filter(|_| held.get(key).is_none());
        entry.is_some_and(|entry| entry.revision().is_some_and(|at| at <= *last) && relevance.counts(entry))
    });
    found.map(|(key, _)| key)
}

pub(super) fn is_policy(key: &[u8]) -> bool {
    KeyFormat::of(key).is_some()
}
