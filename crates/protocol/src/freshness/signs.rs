//! What revisions say against a view that an upstream offers.

use std::collections::VecDeque;

use super::{Evidence, Revisions};
use crate::{
    Entry,
    feed::{Rejection, Store},
    keys::KeyFormat,
    limits::MAX_DELETED_POLICIES,
    message::UpdateType,
    text::text,
};

/// Each names the key that shows it.
#[derive(Debug)]
pub(super) enum Sign {
    /// The offer has a state of this key that the held view has left behind.
    Older(String),
    /// A deletion leaves no revision, so either view may be the later one.
    Unsure(String),
}

impl From<Sign> for Rejection {
    fn from(sign: Sign) -> Self {
        match sign {
            Sign::Older(key) => Self::Behind(key),
            Sign::Unsure(key) => Self::MayBeBehind(key),
        }
    }
}

pub(super) fn revision(entry: &Entry) -> Option<u64> {
    entry.as_update(UpdateType::Unknown).latest_revision()
}

/// The policies that were deleted last, each with the revision that it had.
#[derive(Debug, Default)]
pub(super) struct DeletedPolicies(VecDeque<(Box<[u8]>, u64)>);

impl DeletedPolicies {
    pub(super) fn push(&mut self, policy: &Entry) {
        self.0.extend(revision(policy).map(|revision| (policy.key().into(), revision)));
        if self.0.len() > MAX_DELETED_POLICIES {
            self.0.pop_front();
        }
    }

    fn include(&self, key: &[u8], revision: u64) -> bool {
        KeyFormat::of(key).is_some() && self.0.iter().any(|(deleted, last)| revision <= *last && **deleted == *key)
    }
}

/// Whether the two spell their policy keys differently, so that keys come and go with no change in the cluster.
pub(super) fn formats_differ(one: &Store, other: &Store) -> bool {
    one.key_format().zip(other.key_format()).is_some_and(|(one, other)| one != other)
}

/// The gravest sign that the difference between two stores gives.
pub(super) fn in_content(
    (held, seen): (&Store, Revisions),
    (offered, reached): (&Store, Revisions),
    deleted: &DeletedPolicies,
) -> Option<Sign> {
    let mut unsure = None;
    let mut shared = 0;
    for ours in held.entries() {
        let theirs = offered.get(ours.key());
        shared += usize::from(theirs.is_some());
        if theirs.is_some_and(|theirs| theirs.value() == ours.value()) {
            continue;
        }
        // A higher one is left over from before a restore.
        let Some(written) = revision(ours).filter(|written| *written <= seen.any) else { continue };
        let reached = if KeyFormat::of(ours.key()).is_some() { reached.policies } else { reached.any };
        match theirs.map(revision) {
            Some(Some(theirs)) if theirs < written => return Some(Sign::Older(text(ours.key()))),
            None if reached < written => unsure = unsure.or(Some(ours.key())),
            _ => {}
        }
    }
    if shared < offered.len() && !formats_differ(held, offered) {
        for theirs in offered.entries().filter(|theirs| held.get(theirs.key()).is_none()) {
            // The held view has seen past this key's writing, and does not have it.
            let Some(written) = revision(theirs).filter(|written| *written <= seen.any) else { continue };
            if deleted.include(theirs.key(), written) {
                return Some(Sign::Older(text(theirs.key())));
            }
            unsure = unsure.or(Some(theirs.key()));
        }
    }
    unsure.map(|key| Sign::Unsure(text(key)))
}

/// The same for a view whose content is lost, and is known to differ from the offer's.
pub(super) fn in_evidence(held: Evidence, offered: Evidence) -> Option<Sign> {
    let (seen, reached) = (held.revisions, offered.revisions);
    let has_moved_on = seen.any == 0 || (reached.any > seen.any && reached.policies >= seen.policies);
    let has_same_beacon = held.beacon.is_some() && held.beacon == offered.beacon;
    (!has_moved_on || has_same_beacon).then(|| Sign::Unsure("what Felix was given last".to_owned()))
}
