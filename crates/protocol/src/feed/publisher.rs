//! Keeps the store in step with the upstream, and turns its changes into events.

mod derived;

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use super::{
    Delivery, Event, Offer, Position, Store,
    delivery::Head,
    discards::{self, Discards},
    log::{Changes, Kind},
    offer::has_room,
    store::{Change, order_as_difference},
};
use crate::{
    Entry, Now,
    content::{Digest, EntryId, Summary},
    freshness::{Evidence, History, Resync, Revisions},
    limits::{BEACON_OVERDUE, MAX_SKETCH_SYMBOLS, MAX_STORE_BYTES, STORE_BYTES_PER_SYMBOL},
    message::{Compression, Held, Update, UpdateType},
};
use serval_beacon::Beacon;
use serval_calico::KeyFormat;
use serval_calico::key;

/// Why what an upstream sent is not taken. The store stays as it was, and the connection must end.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    #[error("the upstream's keys and values are over the limit of {MAX_STORE_BYTES} bytes")]
    StoreFull,
    #[error("the upstream is behind: it has an earlier revision of {0}")]
    Behind(String),
    #[error("the difference does not lead to the upstream's digest, so a snapshot comes next")]
    Mismatch,
    #[error("the upstream may be behind: it differs in {0}, and nothing shows that it is the newer")]
    MayBeBehind(String),
    #[error("the upstream is behind: its beacon is {0} s earlier")]
    EarlierBeacon(u64),
    #[error("the upstream is in sync but lacks the datastore's Ready key, so it has lost its data")]
    NoReadyKey,
}

impl Rejection {
    /// Whether a view was refused because it could take clients back in time.
    pub fn is_of_older_view(&self) -> bool {
        !matches!(self, Self::StoreFull | Self::Mismatch)
    }
}

#[derive(Debug, Default)]
pub struct Publisher {
    store: Store,
    /// What the current upstream connection has sent, until it is in sync.
    staged: Option<Offer>,
    /// Changes in `store` that no event has carried yet.
    pending: Vec<Change>,
    /// How many of those, from the first on, are a difference, whose order is not the upstream's.
    unordered: usize,
    /// Whether events carry [`Changes`].
    lists_changes: bool,
    /// Whether an invalid edit leaves its object's last good version in place.
    keeps_last_good: bool,
    /// Whether the first complete store awaits its event.
    completed: bool,
    /// `None` until the first event.
    head: Option<Head>,
    /// The format of the last policy key seen. It outlives the policies, because a lagging client still holds them.
    last_format: Option<KeyFormat>,
    /// When the last event was made.
    changed: Option<Instant>,
    /// Whether a resume has failed since the last complete resync.
    needs_snapshot: bool,
    history: History,
    /// The beacon as of the last event, and when it came.
    beacon: Option<(Beacon, Instant)>,
    /// The last resync, until the caller has taken it.
    resync: Option<Resync>,
    seen_behind: u64,
}

impl Publisher {
    /// `last_format` is what an earlier process served, where a Felix can outlive it.
    pub fn new(last_format: Option<KeyFormat>) -> Self {
        Self { last_format, ..Self::default() }
    }

    /// For an agent. Differences then send this host's endpoints last, and a view that is its scope is judged as one.
    pub fn for_host(mut self, host: &str) -> Self {
        self.history.host = Some(host.into());
        self
    }

    /// Makes every event carry what [`Event::take_changes`] returns.
    pub fn listing_changes(self) -> Self {
        Self { lists_changes: true, ..self }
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
    pub fn restore(&mut self, entries: impl IntoIterator<Item = Entry>, changed: Instant) -> Option<Event> {
        if self.head.is_some() || self.completed {
            return None;
        }
        let mut copy = Store::default();
        let mut revisions = Revisions::default();
        for entry in entries {
            revisions.note(&entry.as_update(UpdateType::Unknown));
            copy.apply(entry, 0);
        }
        if copy.key_format().zip(self.last_format).is_some_and(|(copied, served)| copied != served) {
            return None;
        }
        copy.summarize();
        self.store = copy;
        match self.history.lost_view {
            None => self.history.evidence = Evidence::of(&self.store, revisions),
            lost if lost == self.undated_digest() => self.history.lost_view = None,
            Some(_) => {}
        }
        self.completed = true;
        self.flush(changed)
    }

    /// Refuses every view that is not shown to be at least as new as one that an earlier process held, which had this
    /// [`Self::undated_digest`] and this [`Self::evidence`]. Call it before there is a store.
    pub fn succeed(&mut self, undated_digest: Digest, evidence: Evidence) {
        self.history.lost_view = Some(undated_digest);
        self.history.evidence = evidence;
    }

    /// Call it before each read from the upstream. How long a view has been refused can decide whether it is taken.
    pub fn set_clock(&mut self, now: Now) {
        self.history.now = Some(now.instant);
        self.history.wall = Some(now.wall);
    }

    /// A new upstream connection starts. Whatever an earlier one left unfinished is discarded.
    pub fn begin_resync(&mut self) {
        self.staged = Some(Offer::default());
    }

    pub fn apply(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        if let Some(staged) = &mut self.staged {
            return staged.apply(updates, |key| self.store.get(key));
        }
        has_room(&self.store, updates)?;
        let updates = &*if self.keeps_last_good { discards::sift(&mut self.store, updates) } else { updates.into() };
        self.history.follow(updates, &self.store).inspect_err(|_| self.seen_behind += 1)?;
        self.store.discards.reach(self.history.evidence.revisions.any);
        let seq = self.next_seq();
        self.pending.extend(updates.iter().filter_map(|update| self.store.apply(Entry::new(update), seq)));
        Ok(())
    }

    /// The upstream says what the staged view has seen, which its keys do not show in full.
    pub fn state_revisions(&mut self, revisions: Revisions) {
        if let Some(staged) = &mut self.staged {
            staged.revisions = revisions;
        }
    }

    /// What to resume from.
    pub fn held(&self, now: Instant) -> Option<Held> {
        let (head, changed) = self.head.zip(self.changed)?;
        Some(Held {
            digest: (!self.needs_snapshot).then_some(head.digest),
            age: now.saturating_duration_since(changed),
        })
    }

    /// What was staged so far is a difference. It becomes the whole content, if that has the right digest.
    pub fn resume(&mut self, removed: &[EntryId], digest: Digest) -> Result<(), Rejection> {
        self.needs_snapshot = true;
        let (Offer { store: staged, revisions }, summary) =
            self.staged.as_mut().zip(self.store.summary()).ok_or(Rejection::Mismatch)?;
        let removed = removed.iter().filter_map(|&id| summary.find(id));
        let gone: BTreeSet<&[u8]> = removed.chain(staged.entries()).map(Entry::key).collect();
        if summary.digest_after(gone.iter().filter_map(|key| self.store.get(key)), staged.entries()) != digest {
            return Err(Rejection::Mismatch);
        }
        let kept: Vec<&Entry> = self.store.entries().filter(|entry| !gone.contains(entry.key())).collect();
        for entry in kept {
            revisions.note(&entry.as_update(UpdateType::Unknown));
            staged.apply(entry.clone(), 0);
        }
        self.needs_snapshot = false;
        Ok(())
    }

    /// The upstream is in sync: what was staged is complete.
    pub fn complete_resync(&mut self) -> Result<(), Rejection> {
        self.staged.take().map_or(Ok(()), |offer| self.consider(offer))
    }

    /// Takes a complete view, unless it could go back in time. Typha stays in sync after it loses the API server.
    pub(crate) fn consider(&mut self, Offer { store: mut offered, revisions }: Offer) -> Result<(), Rejection> {
        let admit = |offered: &Store| self.history.admit(&self.store, offered, revisions);
        let mut resync = discards::with_kept(&self.store, &mut offered, admit).inspect_err(|_| {
            self.seen_behind += 1;
            self.staged = Some(Offer::default());
        })?;
        self.staged = None;
        self.needs_snapshot = false;
        if self.head.is_none() {
            offered.summarize();
            (self.store, self.completed) = (offered, true);
        } else {
            let format = offered.key_format();
            let is_respelled = |key| KeyFormat::of(key).zip(format).is_some_and(|(old, new)| old != new);
            let mut changes = self.store.become_like(&offered, self.next_seq());
            order_as_difference(&mut changes, self.history.host.as_deref());
            let deleted = changes.iter().filter(|(_, kind)| *kind == UpdateType::Deleted && !revisions.of_scope);
            resync.keys_deleted = deleted.filter(|(entry, _)| !is_respelled(entry.key())).count();
            self.pending.extend(changes);
            self.unordered = self.pending.len();
        }
        self.store.discards = Discards::starting_at(self.history.evidence.revisions.any);
        self.resync = Some(resync);
        Ok(())
    }

    /// The resync that was completed since the last call, if any.
    pub fn take_resync(&mut self) -> Option<Resync> {
        self.resync.take()
    }

    /// Seals everything since the last call into one event. Call it after each read from the upstream.
    pub fn flush(&mut self, now: Instant) -> Option<Event> {
        self.history.now = Some(now);
        let changes = std::mem::take(&mut self.pending);
        let unordered = std::mem::take(&mut self.unordered);
        let first = std::mem::take(&mut self.completed);
        if !first && (changes.is_empty() || self.head.is_none()) {
            return None;
        }
        let key_format = self.store.key_format();
        let format_changed = key_format.zip(self.last_format).is_some_and(|(new, old)| new != old);
        self.last_format = key_format.or(self.last_format);
        let epoch = self.head.map_or(0, |head| head.position.epoch) + u64::from(format_changed);
        let position = Position { epoch, seq: self.next_seq() };
        let head = Head {
            position,
            key_format,
            has_ready_key: self.store.get(key::READY).is_some(),
            horizon: self.store.horizon(),
            digest: self.summary()?.digest(),
            revisions: self.history.evidence.revisions,
            longest_sketch: MAX_SKETCH_SYMBOLS.min(self.store.bytes() / STORE_BYTES_PER_SYMBOL),
        };
        (self.head, self.changed) = (Some(head), Some(now));
        let known = |beacon| self.beacon.filter(|(known, _)| *known == beacon);
        self.beacon = self.history.evidence.beacon.map(|beacon| known(beacon).unwrap_or((beacon, now)));
        let kind = if first || format_changed {
            Kind::Epoch { head, format_changed: format_changed.then_some(now) }
        } else {
            Kind::Batch(Arc::new(Delivery::encode(&changes, head, &Compression::ALL, now)))
        };
        let listed = self.lists_changes.then(|| {
            let (entries, unordered) = match first {
                true => (self.store.entries().cloned().collect(), self.store.len()),
                false => (changes.into_iter().map(|(entry, _)| entry).collect(), unordered),
            };
            Box::new(Changes { entries, unordered, head, created: now })
        });
        Some(Event(kind, listed))
    }

    pub(super) fn host(&self) -> Option<Arc<str>> {
        self.history.host.clone()
    }

    fn next_seq(&self) -> u64 {
        self.head.map_or(0, |head| head.position.seq) + 1
    }

    /// `None` until there is a complete store.
    pub fn store(&self) -> Option<&Store> {
        self.head.map(|_| &self.store)
    }

    /// `None` until there is a complete store.
    pub fn summary(&self) -> Option<&Summary> {
        self.store.summary()
    }

    /// The digest as of the last event.
    pub fn digest(&self) -> Option<Digest> {
        self.head.map(|head| head.digest)
    }

    /// The digest of the store without the beacon, which stands still in a cluster at rest.
    pub fn undated_digest(&self) -> Option<Digest> {
        self.summary().map(|summary| summary.undated_digest(&self.store))
    }

    /// What a view must match to be taken.
    pub fn evidence(&self) -> Evidence {
        self.history.evidence
    }

    /// The beacon, if it has stood still for so long that Typha has lost the API server or the writer has stopped.
    pub fn overdue_beacon(&self, now: Instant) -> Option<Beacon> {
        self.beacon.filter(|(_, came)| *came + BEACON_OVERDUE <= now).map(|(beacon, _)| beacon)
    }

    /// How many views were refused because they could go back in time.
    pub fn seen_behind(&self) -> u64 {
        self.seen_behind
    }

    pub fn last_format(&self) -> Option<KeyFormat> {
        self.last_format
    }

    /// The store and its position, unless the store is ahead of the last event.
    pub(super) fn sealed(&self) -> Option<(&Store, Head)> {
        self.head.filter(|_| self.pending.is_empty()).map(|head| (&self.store, head))
    }
}
