//! What a relay remembers of the age of its view, and the ruling on each view that is offered in its place.

use std::time::{Instant, SystemTime};

use super::{
    Beacon, Evidence, Revisions,
    signs::{self, DeletedPolicies, Sign},
};
use crate::{
    content::{Digest, Summary},
    feed::{Rejection, Store},
    keys::{self, KeyFormat},
    limits::{BEACON_LEAD, BEACON_SETTLES, LARGE_DELETION_PARTS, OLDER_VIEW_WAIT},
    message::Update,
};

/// Why an offered view was taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grounds {
    /// The evidence shows it to be at least as new.
    NotOlder,
    /// Its revisions went back, but it has the beacons of a run that began after the held view.
    Restored,
    /// It may be older. No beacon could tell, and nothing better came for [`OLDER_VIEW_WAIT`].
    WaitedOut,
}

/// A complete view that took the place of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resync {
    pub grounds: Grounds,
    pub keys_before: usize,
    /// Policy keys that only changed their spelling do not count.
    pub keys_deleted: usize,
}

impl Resync {
    pub fn is_large_deletion(&self) -> bool {
        self.keys_deleted > self.keys_before / LARGE_DELETION_PARTS
    }
}

enum Ruling {
    Take(Grounds),
    Refuse(Rejection),
    RefuseForNow(Rejection),
}

#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) evidence: Evidence,
    /// The undated digest of the view that `evidence` is of, if that is not the store but one that is lost.
    pub(crate) lost_view: Option<Digest>,
    pub(crate) now: Option<Instant>,
    pub(crate) wall: Option<SystemTime>,
    deleted: DeletedPolicies,
    /// When the wait of [`OLDER_VIEW_WAIT`] began.
    waiting_since: Option<Instant>,
}

impl Evidence {
    pub(crate) fn of(store: &Store, revisions: Revisions) -> Self {
        let beacon = store.get(Beacon::KEY).and_then(|labels| Beacon::in_labels(labels.value()));
        Self { beacon, revisions, has_ready_key: store.get(keys::READY).is_some() }
    }
}

impl History {
    /// Takes note of updates that are about to be applied to `store`.
    pub(crate) fn follow(&mut self, updates: &[Update<'_>], store: &Store) {
        let evidence = &mut self.evidence;
        if let Some(update) = updates.iter().rfind(|update| update.key == Beacon::KEY) {
            let beacon = Beacon::in_labels(update.value);
            let is_new_run = beacon.zip(evidence.beacon).is_some_and(|(new, old)| new.since != old.since);
            // After a restore, the datastore counts from a lower revision.
            if let Some(revision) = update.latest_revision().filter(|_| is_new_run) {
                if revision <= evidence.revisions.any {
                    self.deleted = DeletedPolicies::default();
                }
                evidence.revisions = evidence.revisions.capped(revision);
            }
            evidence.beacon = beacon;
        }
        for update in updates {
            evidence.revisions.note(update);
            if update.key == keys::READY {
                evidence.has_ready_key = !update.value.is_empty();
            } else if update.value.is_empty()
                && KeyFormat::of(update.key).is_some()
                && let Some(policy) = store.get(update.key)
            {
                self.deleted.push(policy);
            }
        }
    }

    /// Decides whether `offered`, which has seen `reached`, may replace `held`. If so, the evidence becomes its own.
    pub(crate) fn admit(&mut self, held: &Store, offered: &Store, reached: Revisions) -> Result<Resync, Rejection> {
        let theirs = Evidence::of(offered, reached);
        let seen = self.evidence.revisions;
        let sign = match self.lost_view {
            None => signs::in_content((held, seen), (offered, reached), &self.deleted),
            Some(lost) => signs::in_evidence(self.evidence, theirs)
                .filter(|_| offered.entries().collect::<Summary>().undated_digest(offered) != lost),
        };
        // What was seen before a restore says nothing of the revisions that follow it.
        let is_new_run = self.evidence.beacon.zip(theirs.beacon).is_some_and(|(old, new)| old.since != new.since);
        let ceiling = if sign.is_some() || is_new_run { reached.any } else { u64::MAX };
        let grounds = match self.rule(theirs, sign) {
            Ruling::Take(grounds) => grounds,
            Ruling::RefuseForNow(_) if self.has_waited() => Grounds::WaitedOut,
            Ruling::Refuse(rejection) | Ruling::RefuseForNow(rejection) => return Err(rejection),
        };
        if grounds != Grounds::NotOlder || signs::formats_differ(held, offered) {
            self.deleted = DeletedPolicies::default();
        }
        self.evidence = Evidence { revisions: seen.joined(reached).capped(ceiling), ..theirs };
        self.lost_view = None;
        self.waiting_since = None;
        Ok(Resync { grounds, keys_before: held.len(), keys_deleted: 0 })
    }

    fn rule(&self, offered: Evidence, sign: Option<Sign>) -> Ruling {
        let held = self.evidence;
        if held.has_ready_key && !offered.has_ready_key {
            return Ruling::Refuse(Rejection::NoReadyKey);
        }
        let Some((ours, theirs)) = held.beacon.zip(offered.beacon) else {
            return sign.map_or(Ruling::Take(Grounds::NotOlder), |sign| Ruling::RefuseForNow(sign.into()));
        };
        if theirs.time < ours.time {
            let rejection = Rejection::EarlierBeacon(ours.time - theirs.time);
            return if self.is_from_the_future(ours) {
                Ruling::RefuseForNow(rejection)
            } else {
                Ruling::Refuse(rejection)
            };
        }
        match sign {
            None => Ruling::Take(Grounds::NotOlder),
            Some(Sign::Unsure(_)) if theirs.time - ours.time >= BEACON_SETTLES.as_secs() => {
                Ruling::Take(Grounds::NotOlder)
            }
            // A run's first beacon is not enough: after an outage, Typha's watches come back one by one.
            Some(_) if ours.time < theirs.since && theirs.since < theirs.time => Ruling::Take(Grounds::Restored),
            // This Typha has seen a later write than the held view has, so it may be the beacon that has stopped.
            Some(sign @ Sign::Unsure(_)) if offered.revisions.any > held.revisions.any => {
                Ruling::RefuseForNow(sign.into())
            }
            Some(sign) => Ruling::Refuse(sign.into()),
        }
    }

    /// A writer whose clock was far ahead must not shut out every beacon that follows the mending of that clock.
    fn is_from_the_future(&self, beacon: Beacon) -> bool {
        let clock = self.wall.map(|wall| wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        clock.is_some_and(|clock| beacon.time > (clock + BEACON_LEAD).as_secs())
    }

    fn has_waited(&mut self) -> bool {
        self.now.is_some_and(|now| *self.waiting_since.get_or_insert(now) + OLDER_VIEW_WAIT <= now)
    }
}

impl Summary {
    /// The digest of `store`, which this is the summary of, without the keys that each beacon changes.
    pub(crate) fn undated_digest(&self, store: &Store) -> Digest {
        self.digest_after(Beacon::KEYS.into_iter().filter_map(|key| store.get(key)), std::iter::empty())
    }
}
