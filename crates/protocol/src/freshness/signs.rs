//! What revisions say against a view that an upstream offers.

use serval_beacon::Beacon;

use super::{
    Evidence,
    deletions::{Deletions, is_policy},
    relevance::Relevance,
};
use crate::{
    Entry, Rejection,
    message::{Revisions, Update},
    store::Store,
    text::text,
};

/// Each names the key that shows it.
#[derive(Debug)]
pub(super) enum AgeSign {
    /// The offer has a state of this key that the held view has left behind.
    Older(String),
    /// Either view may be the later one, mostly because a deletion leaves no revision.
    Unsure(String),
}

impl From<AgeSign> for Rejection {
    fn from(sign: AgeSign) -> Self {
        match sign {
            AgeSign::Older(key) => Self::Behind(key),
            AgeSign::Unsure(key) => Self::MayBeBehind(key),
        }
    }
}

/// Whether the two spell their policy keys differently, so that keys come and go with no change in the cluster.
pub(super) fn formats_differ(one: &Store, other: &Store) -> bool {
    one.key_format().zip(other.key_format()).is_some_and(|(one, other)| one != other)
}

/// What is known of the held view, and how far the upstream has come.
#[derive(Debug, Clone, Copy)]
pub(super) struct Comparison {
    pub(super) held: Evidence,
    pub(super) reached: Revisions,
}

impl Comparison {
    /// The gravest sign that the difference between two stores gives. An agent names its `host`.
    pub(super) fn of_stores(
        self,
        held: &Store,
        offered: &Store,
        deletions: &Deletions,
        host: Option<&str>,
    ) -> Option<AgeSign> {
        let host = host.filter(|_| self.held.revisions.of_scope || self.reached.of_scope);
        let mut relevance = Relevance::new(host, held, offered);
        let mut unsure = deletions.undone_by(offered, held, &mut relevance);
        let is_proof = |key: &&[u8]| is_policy(key) && !relevance.is_guessing() && !self.may_have_changed_back(key);
        if let Some(policy) = unsure.filter(is_proof) {
            return Some(AgeSign::Older(text(policy)));
        }
        // One write can yield several keys, and Typhas of two versions need not derive the same ones.
        let latest = Some(self.held.revisions.any);
        let shared_write = latest.filter(|_| held.entries().any(|entry| entry.revision() == latest));
        let may_be_stale = |theirs: &Entry| {
            let written = theirs.revision().filter(|written| Some(*written) != shared_write);
            self.has_seen_less() || written.is_some_and(|written| self.was_passed(theirs.key(), written))
        };
        let is_content = |entry: &&Entry| !Beacon::KEYS.contains(&entry.key());
        for ours in held.entries().filter(is_content) {
            let is_unsure = match offered.get(ours.key()) {
                None => unsure.is_none() && self.may_predate(ours) && relevance.counts(ours),
                Some(theirs) if theirs.value() == ours.value() => false,
                Some(theirs) => match self.written(ours).zip(theirs.revision()) {
                    Some((ours, theirs)) if theirs == ours => false,
                    Some((written, theirs)) if theirs < written => {
                        if written > self.held.before_run && !self.may_have_changed_back(ours.key()) {
                            return Some(AgeSign::Older(text(ours.key())));
                        }
                        true
                    }
                    _ => may_be_stale(theirs),
                },
            };
            unsure = unsure.or(is_unsure.then(|| ours.key()));
        }
        if unsure.is_none() && !formats_differ(held, offered) {
            let mut added = offered.entries().filter(is_content).filter(|theirs| held.get(theirs.key()).is_none());
            unsure = added.find(|theirs| may_be_stale(theirs) && relevance.counts(theirs)).map(Entry::key);
        }
        if unsure.is_none() {
            unsure = deletions.undated_in(offered, held, &mut relevance).filter(|_| !self.has_passed(held, offered));
        }
        unsure.map(|key| AgeSign::Unsure(text(key)))
    }

    /// Whether `offered` has a write that `held` would have too, if it were the later view.
    fn has_passed(self, held: &Store, offered: &Store) -> bool {
        held.entries().any(|ours| {
            let changed = offered.get(ours.key()).filter(|theirs| theirs.value() != ours.value());
            changed.and_then(Entry::revision).is_some_and(|written| written > self.held.revisions.any)
        })
    }

    /// Whether an upstream with an earlier revision of `key` may have missed both a change and its undoing. Typha and
    /// relays ignore a value that they have already, and so keep its earlier revision for good.
    fn may_have_changed_back(self, key: &[u8]) -> bool {
        let seen = self.held.revisions;
        if is_policy(key) { self.reached.policies > seen.policies } else { self.reached.any > seen.any }
    }

    /// The same for a held view whose content is lost, and is known to differ from the offer's.
    pub(super) fn of_lost_view(self, offered: Option<Beacon>) -> Option<AgeSign> {
        let seen = self.held.revisions;
        let has_moved_on = seen.any == 0 || (self.reached.any > seen.any && self.reached.policies >= seen.policies);
        let has_same_beacon = offered.is_some() && offered == self.held.beacon;
        (!has_moved_on || has_same_beacon).then(|| AgeSign::Unsure("what Felix was given last".to_owned()))
    }

    /// The same for an update from an upstream that has yet to pass the held view, and may be replaying its past.
    pub(super) fn of_update(self, update: &Update<'_>, held: &Store) -> Option<AgeSign> {
        let is_unsure = match held.get(update.key) {
            Some(ours) if update.value.is_empty() => self.may_predate(ours),
            ours => ours.map_or(&[][..], Entry::value) != update.value,
        };
        is_unsure.then(|| AgeSign::Unsure(text(update.key)))
    }

    pub(super) fn has_seen_less(self) -> bool {
        self.reached.any < self.held.revisions.any
    }

    /// The revision of a held entry. One above all that the view has seen is left over from before a restore.
    fn written(self, ours: &Entry) -> Option<u64> {
        ours.revision().filter(|written| *written <= self.held.revisions.any)
    }

    /// Whether an upstream that lacks `ours` may be from before its writing, and not from after its deletion.
    fn may_predate(self, ours: &Entry) -> bool {
        let reached = if is_policy(ours.key()) { self.reached.policies } else { self.reached.any };
        // If it has seen less, the key may have been deleted and written again with the value that it had.
        self.written(ours).is_some_and(|written| reached < written) || self.has_seen_less()
    }

    /// Whether the held view has seen past a write that it does not hold, which may therefore have been undone.
    ///
    /// Kinds overtake each other on their way through Typha, so in a busy cluster that is true of some pod at every
    /// reconnect. Only for a policy does it count against an upstream that has seen more.
    fn was_passed(self, key: &[u8], written: u64) -> bool {
        let seen = self.held.revisions.any;
        self.reached.any <= seen || (is_policy(key) && written <= seen)
    }
}
