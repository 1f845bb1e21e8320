//! What a relay remembers of the age of its view, and the ruling on each view that is offered in its place.

use std::time::{Instant, SystemTime};

use serval_beacon::Beacon;
use serval_calico::key;

use super::{
    Evidence,
    deletions::Deletions,
    signs::{self, AgeSign, Comparison},
};
use crate::{
    Entry, Now, Rejection,
    content::{ContentSummary, Digest},
    limits::{BEACON_LEAD, BEACON_SETTLES, LARGE_DELETION_PARTS, OLDER_VIEW_WAIT},
    message::{Revisions, Update},
    store::Store,
};

/// Why an offered view was taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ResyncGrounds {
    /// The evidence shows it to be at least as new.
    NotOlder,
    /// Its revisions went back, but it has the beacons of a run that began after the held view.
    Restored,
    /// It may be older. No beacon could tell, and nothing better came for [`OLDER_VIEW_WAIT`].
    WaitedOut,
}

/// A complete view that took the place of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Resync {
    pub grounds: ResyncGrounds,
    pub keys_before: usize,
    /// Policy keys that only changed their spelling do not count, and nor does anything that a scope lacks.
    pub keys_deleted: usize,
}

impl Resync {
    pub fn is_large_deletion(&self) -> bool {
        self.keys_deleted > self.keys_before / LARGE_DELETION_PARTS
    }
}

enum ViewRuling {
    Take(ResyncGrounds),
    Refuse(Rejection),
    RefuseForNow(Rejection),
}

/// The view that an offer is compared with.
#[derive(Debug, Clone, Copy, Default)]
enum Baseline {
    #[default]
    Store,
    /// An earlier process held a view with this undated digest. The store, if there is one, is another and may be older.
    Lost(Digest),
}

#[derive(Debug, Default)]
pub(crate) struct ViewHistory {
    baseline: Baseline,
    /// That of the baseline.
    evidence: Evidence,
    deletions: Deletions,
    /// How far the upstream has come, while that is less far than the held view. Equal content does not make it as
    /// new: it may still have a change to send that a later one undid.
    trailing: Option<Revisions>,
    /// When the wait of [`OLDER_VIEW_WAIT`] began.
    waiting_since: Option<Instant>,
}

impl Evidence {
    fn of(store: &Store, revisions: Revisions) -> Self {
        let beacon = store.get(Beacon::KEY).and_then(|labels| Beacon::in_labels(labels.value()));
        Self { beacon, revisions, before_run: 0, has_ready_key: store.get(key::READY).is_some() }
    }

    fn is_of_another_run(self, beacon: Option<Beacon>) -> bool {
        self.beacon.zip(beacon).is_some_and(|(ours, theirs)| ours.since != theirs.since)
    }
}

impl ViewHistory {
    pub(crate) fn evidence(&self) -> Evidence {
        self.evidence
    }

    /// An earlier process held a view with this digest and this evidence.
    pub(crate) fn succeed(&mut self, undated_digest: Digest, evidence: Evidence, held: &Store) {
        let is_held = held.undated_digest() == Some(undated_digest);
        self.baseline = if is_held { Baseline::Store } else { Baseline::Lost(undated_digest) };
        self.evidence = evidence;
    }

    /// The store is now a `copy` that an earlier process left, whose keys have these `revisions`.
    pub(crate) fn restored(&mut self, copy: &Store, revisions: Revisions) {
        match self.baseline {
            Baseline::Store => self.evidence = Evidence::of(copy, revisions),
            Baseline::Lost(lost) => self.succeed(lost, self.evidence, copy),
        }
    }

    /// Takes note of updates that are about to be applied to `store`, unless they may be from its past.
    pub(crate) fn follow(&mut self, updates: &[Update<'_>], store: &Store) -> Result<(), Rejection> {
        let before = self.evidence;
        if let Some(update) = updates.iter().rfind(|update| update.key == Beacon::KEY) {
            self.follow_beacon(update);
        }
        self.check_trailing(updates, store)?;
        for update in updates {
            self.evidence.revisions.note(update);
            if update.key == key::READY {
                self.evidence.has_ready_key = !update.value.is_empty();
            } else if update.value.is_empty()
                && let Some(deleted) = store.get(update.key)
            {
                self.deletions.push(deleted, self.evidence.revisions.any);
            }
        }
        if !before.is_of_another_run(self.evidence.beacon) {
            let deleted = updates.iter().filter(|update| update.value.is_empty()).map(|update| update.key);
            self.deletions.step(deleted, self.evidence.revisions.any > before.revisions.any);
        }
        Ok(())
    }

    fn follow_beacon(&mut self, update: &Update<'_>) {
        let beacon = Beacon::in_labels(update.value);
        if self.evidence.is_of_another_run(beacon) {
            self.evidence.before_run = self.evidence.revisions.any;
            // After a restore, the datastore may count from a lower revision.
            self.evidence.revisions = self.evidence.revisions.capped(update.own_revision().unwrap_or(u64::MAX));
            self.deletions = Deletions::default();
            self.trailing = None;
        }
        self.evidence.beacon = beacon;
    }

    fn check_trailing(&mut self, updates: &[Update<'_>], store: &Store) -> Result<(), Rejection> {
        let Some(mut reached) = self.trailing else { return Ok(()) };
        for update in updates {
            reached.note(update);
        }
        self.trailing = (reached.any <= self.evidence.revisions.any).then_some(reached);
        let comparison = Comparison { held: self.evidence, reached };
        let sign = self.trailing.and_then(|_| updates.iter().find_map(|update| comparison.of_update(update, store)));
        sign.map_or(Ok(()), |sign| Err(sign.into()))
    }

    /// Decides whether `offered`, which has seen `reached`, may replace `held`. If so, the evidence becomes its own.
    /// An agent names its `host`.
    pub(crate) fn admit(
        &mut self,
        held: &Store,
        offered: &Store,
        reached: Revisions,
        host: Option<&str>,
        now: Now,
    ) -> Result<Resync, Rejection> {
        let ours = self.evidence;
        let theirs = Evidence::of(offered, reached);
        let comparison = Comparison { held: ours, reached };
        let sign = match self.baseline {
            Baseline::Store => comparison.of_stores(held, offered, &self.deletions, host),
            Baseline::Lost(lost) => comparison
                .of_lost_view(theirs.beacon)
                .filter(|_| undated_digest(offered, &offered.entries().collect()) != lost),
        };
        let is_another_run = ours.is_of_another_run(theirs.beacon);
        // What was seen before a restore says nothing of the revisions that follow it.
        let ceiling = if sign.is_some() || is_another_run { reached.any } else { u64::MAX };
        let grounds = match self.rule(theirs, sign, now.wall) {
            ViewRuling::Take(grounds) => grounds,
            ViewRuling::RefuseForNow(_) if self.has_waited(now.instant) => ResyncGrounds::WaitedOut,
            ViewRuling::Refuse(rejection) | ViewRuling::RefuseForNow(rejection) => return Err(rejection),
        };
        if grounds != ResyncGrounds::NotOlder || is_another_run || signs::formats_differ(held, offered) {
            self.deletions = Deletions::default();
        } else {
            let deleted = held.entries().map(Entry::key).filter(|key| offered.get(key).is_none());
            self.deletions.step(deleted, reached.any > ours.revisions.any);
        }
        let revisions = ours.revisions.joined(reached).capped(ceiling);
        let before_run = match grounds {
            ResyncGrounds::Restored => reached.any,
            _ if is_another_run => ours.revisions.any,
            _ => ours.before_run,
        };
        self.evidence = Evidence { revisions, before_run, ..theirs };
        self.trailing = (reached.any < revisions.any).then_some(reached);
        self.baseline = Baseline::Store;
        self.waiting_since = None;
        Ok(Resync { grounds, keys_before: held.len(), keys_deleted: 0 })
    }

    fn rule(&self, offered: Evidence, sign: Option<AgeSign>, wall: SystemTime) -> ViewRuling {
        let held = self.evidence;
        if held.has_ready_key && !offered.has_ready_key {
            return ViewRuling::Refuse(Rejection::NoReadyKey);
        }
        let Some((ours, theirs)) = held.beacon.zip(offered.beacon) else {
            return sign
                .map_or(ViewRuling::Take(ResyncGrounds::NotOlder), |sign| ViewRuling::RefuseForNow(sign.into()));
        };
        let Some(lead) = theirs.time.checked_sub(ours.time) else {
            let rejection = Rejection::EarlierBeacon(ours.time - theirs.time);
            return if is_from_the_future(ours, wall) {
                ViewRuling::RefuseForNow(rejection)
            } else {
                ViewRuling::Refuse(rejection)
            };
        };
        match sign {
            None => ViewRuling::Take(ResyncGrounds::NotOlder),
            // A run's first beacon is not enough: after an outage, Typha's watches come back one by one.
            Some(_) if ours.since != theirs.since && theirs.since < theirs.time => {
                ViewRuling::Take(ResyncGrounds::Restored)
            }
            Some(AgeSign::Unsure(_)) if lead >= BEACON_SETTLES.as_secs() => ViewRuling::Take(ResyncGrounds::NotOlder),
            // This Typha has seen a later write than the held view has, so it may be the beacon that has stopped.
            Some(sign @ AgeSign::Unsure(_)) if offered.revisions.any > held.revisions.any => {
                ViewRuling::RefuseForNow(sign.into())
            }
            Some(sign) => ViewRuling::Refuse(sign.into()),
        }
    }

    fn has_waited(&mut self, now: Instant) -> bool {
        *self.waiting_since.get_or_insert(now) + OLDER_VIEW_WAIT <= now
    }
}

/// A writer whose clock was far ahead must not shut out every beacon that follows the mending of that clock.
fn is_from_the_future(beacon: Beacon, wall: SystemTime) -> bool {
    beacon.time > (wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default() + BEACON_LEAD).as_secs()
}

impl Store {
    /// Its digest without the beacon, which stands still in a cluster at rest. `None` while it is only being staged.
    pub fn undated_digest(&self) -> Option<Digest> {
        self.summary().map(|summary| undated_digest(self, summary))
    }
}

/// The digest of `store`, which has this `summary`, without the keys that each beacon changes.
fn undated_digest(store: &Store, summary: &ContentSummary) -> Digest {
    summary.digest_after(Beacon::KEYS.into_iter().filter_map(|key| store.get(key)), std::iter::empty())
}
