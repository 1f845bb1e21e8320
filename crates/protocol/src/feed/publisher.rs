//! Keeps a publication in step with an upstream, and never lets it go back in time.

use std::{collections::BTreeSet, time::Instant};

use serval_beacon::Beacon;
use serval_calico::KeyFormat;

use super::{FeedEvent, Offer, Publication, last_good, offer::has_room};
use crate::{
    Entry, Now, Rejection,
    content::{ContentSummary, Digest, EntryId},
    freshness::{Evidence, Resync, ViewHistory},
    limits::BEACON_OVERDUE,
    message::{HeldView, Revisions, Update, UpdateType},
    store::{Discards, Store},
};

#[derive(Debug, Default)]
pub struct Publisher {
    publication: Publication,
    upstream: UpstreamState,
    history: ViewHistory,
    /// Whether an invalid edit leaves its object's last good version in place.
    keeps_last_good: bool,
    /// Whether a resume has failed since the last complete resync.
    needs_snapshot: bool,
    /// The beacon as of the last event, and when it came.
    beacon: Option<(Beacon, Instant)>,
}

/// Where the updates of the current upstream connection go.
#[derive(Debug)]
enum UpstreamState {
    /// They are kept apart until the upstream is in sync, and its view has been taken.
    Staging(Box<Offer>),
    /// They go into the store.
    Streaming,
}

impl Default for UpstreamState {
    fn default() -> Self {
        Self::Staging(Box::default())
    }
}

impl Publisher {
    /// As [`Publication::new`].
    pub fn new(last_format: Option<KeyFormat>) -> Self {
        Self { publication: Publication::new(last_format), ..Self::default() }
    }

    /// As [`Publication::for_host`]. A view that is this host's scope is also judged as one.
    pub fn for_host(self, host: &str) -> Self {
        Self { publication: self.publication.for_host(host), ..self }
    }

    /// Makes every event carry what [`FeedEvent::take_changes`] returns.
    pub fn listing_changes(mut self) -> Self {
        self.publication.lists_changes = true;
        self
    }

    /// For a gateway. See [`Discards`].
    pub fn keeping_last_good(self) -> Self {
        Self { keeps_last_good: true, ..self }
    }

    /// Starts from a complete view that an earlier process held, whose last change was at `changed`. A [`Log`](super::Log)
    /// must get the event before any other.
    ///
    /// Returns `None`, and changes nothing, if there is a store already or the copy's policy keys are not in the format
    /// that was served last. Such a copy is older than what Felix holds, and Felix would take it as a difference.
    pub fn restore(&mut self, entries: impl IntoIterator<Item = Entry>, changed: Instant) -> Option<FeedEvent> {
        let mut revisions = Revisions::default();
        let copy =
            Store::from_iter(entries.into_iter().inspect(|it| revisions.note(&it.as_update(UpdateType::Unknown))));
        let is_respelled = copy.key_format().zip(self.last_format()).is_some_and(|(copied, served)| copied != served);
        if is_respelled || !self.publication.is_empty() {
            return None;
        }
        self.publication.replace(copy);
        self.history.restored(&self.publication.store, revisions);
        self.flush(changed)
    }

    /// Refuses every view that is not shown to be at least as new as one that an earlier process held, which had this
    /// [`Self::undated_digest`] and this [`Self::evidence`].
    pub fn succeed(&mut self, undated_digest: Digest, evidence: Evidence) {
        self.history.succeed(undated_digest, evidence, &self.publication.store);
    }

    /// A new upstream connection starts. Whatever an earlier one left unfinished is discarded.
    pub fn begin_resync(&mut self) {
        self.upstream = UpstreamState::default();
    }

    pub fn apply(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        let store = &mut self.publication.store;
        if let UpstreamState::Staging(offer) = &mut self.upstream {
            return offer.apply(updates, |key| store.get(key));
        }
        has_room(store, updates)?;
        let updates = &*if self.keeps_last_good { last_good::sift(store, updates) } else { updates.into() };
        self.history.follow(updates, store)?;
        store.discards.reach(self.history.evidence().revisions.any);
        self.publication.apply(updates.iter().map(Entry::new));
        Ok(())
    }

    /// The upstream says what the staged view has seen, which its keys do not show in full.
    pub(super) fn state_revisions(&mut self, revisions: Revisions) {
        if let UpstreamState::Staging(offer) = &mut self.upstream {
            offer.revisions = revisions;
        }
    }

    /// What was staged so far is a difference. It becomes the whole content, if that has the right digest.
    pub(super) fn resume(&mut self, removed: &[EntryId], digest: Digest) -> Result<(), Rejection> {
        self.needs_snapshot = true;
        let store = &self.publication.store;
        let (UpstreamState::Staging(offer), Some(summary)) = (&mut self.upstream, store.summary()) else {
            return Err(Rejection::Mismatch);
        };
        let removed = removed.iter().filter_map(|&id| summary.find(id));
        let gone: BTreeSet<&[u8]> = removed.chain(offer.store.entries()).map(Entry::key).collect();
        if summary.digest_after(gone.iter().filter_map(|key| store.get(key)), offer.store.entries()) != digest {
            return Err(Rejection::Mismatch);
        }
        let kept: Vec<&Entry> = store.entries().filter(|entry| !gone.contains(entry.key())).collect();
        for entry in kept {
            offer.revisions.note(&entry.as_update(UpdateType::Unknown));
            offer.store.apply(entry.clone(), 0);
        }
        self.needs_snapshot = false;
        Ok(())
    }

    /// The upstream is in sync: what was staged is complete. `None` if it was in sync already.
    pub fn complete_resync(&mut self, now: Now) -> Result<Option<Resync>, Rejection> {
        let UpstreamState::Staging(offer) = &mut self.upstream else { return Ok(None) };
        let offer = std::mem::take(&mut **offer);
        self.consider(offer, now).map(Some)
    }

    /// Takes a complete view, unless it could go back in time. Typha stays in sync after it loses the API server. How
    /// long views have been refused by `now` can decide whether this one is taken.
    pub(super) fn consider(
        &mut self,
        Offer { store: mut offered, revisions }: Offer,
        now: Now,
    ) -> Result<Resync, Rejection> {
        self.begin_resync();
        let Publication { store: held, host, .. } = &self.publication;
        let admit = |offered: &Store| self.history.admit(held, offered, revisions, host.as_deref(), now);
        let resync = last_good::with_kept(held, &mut offered, admit)?;
        self.upstream = UpstreamState::Streaming;
        self.needs_snapshot = false;
        let deleted = self.publication.replace(offered);
        self.publication.store.discards = Discards { latest: self.evidence().revisions.any, ..Discards::default() };
        Ok(Resync { keys_deleted: if revisions.of_scope { 0 } else { deleted }, ..resync })
    }

    /// Seals everything since the last call into one event. Call it after each read from the upstream.
    pub fn flush(&mut self, now: Instant) -> Option<FeedEvent> {
        let Evidence { beacon, revisions, .. } = self.evidence();
        let event = self.publication.flush(revisions, now)?;
        self.beacon = beacon.map(|beacon| self.beacon.filter(|(known, _)| *known == beacon).unwrap_or((beacon, now)));
        Some(event)
    }

    pub fn publication(&self) -> &Publication {
        &self.publication
    }

    /// What to resume from.
    pub fn held(&self, now: Instant) -> Option<HeldView> {
        let (head, changed) = self.publication.last_event()?;
        Some(HeldView {
            digest: (!self.needs_snapshot).then_some(head.digest),
            age: now.saturating_duration_since(changed),
        })
    }

    /// `None` until there is a complete store.
    pub fn store(&self) -> Option<&Store> {
        self.publication.last_event().map(|_| &self.publication.store)
    }

    /// `None` until there is a complete store.
    pub fn summary(&self) -> Option<&ContentSummary> {
        self.publication.store.summary()
    }

    /// The digest as of the last event.
    pub fn digest(&self) -> Option<Digest> {
        self.publication.last_event().map(|(head, _)| head.digest)
    }

    /// See [`Store::undated_digest`].
    pub fn undated_digest(&self) -> Option<Digest> {
        self.publication.store.undated_digest()
    }

    /// What a view must match to be taken.
    pub fn evidence(&self) -> Evidence {
        self.history.evidence()
    }

    /// The beacon, if it has stood still for so long that Typha has lost the API server or the writer has stopped.
    pub fn overdue_beacon(&self, now: Instant) -> Option<Beacon> {
        self.beacon.filter(|(_, came)| *came + BEACON_OVERDUE <= now).map(|(beacon, _)| beacon)
    }

    pub fn last_format(&self) -> Option<KeyFormat> {
        self.publication.last_format()
    }
}
