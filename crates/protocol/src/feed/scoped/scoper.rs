//! Keeps the index in step with the store, and turns what it says into deliveries.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Instant};

use serval_beacon::Beacon;
use serval_calico::{Key, Rank};
use serval_scope::{Class, Counts, Fallback, FelixNeeds, HostId, Index, ScopeChange, ScopePart};

use super::{
    chunks::{Chunk, Chunks, Numbered},
    job::{ScopeJob, ScopeQuery},
    log::{EncodedRun, RoutedChange, Subscription},
};
use crate::{
    feed::{
        CatchupAnswer, Changes, Delivery, FeedCeilings, FeedHead, Position, ledger::LiveDeliveries, pinned::Pinned,
    },
    limits::{FIRST_SKETCH_SYMBOLS, MAX_SKETCH_SYMBOLS, MERGED_LEASE, SCOPE_KEYS_PER_SYMBOL},
    message::{Compression, Revisions, UpdateType},
    store::Change,
};

/// A part of a scope, by [`Rank`].
type Ranked = [Vec<Arc<Chunk>>; 4];

/// `T` names a client. Calls take time in proportion to the keys that they move, so it belongs on a thread of its own.
#[derive(Debug)]
pub struct Scoper<T> {
    index: Index<Numbered>,
    serial: u64,
    /// Its sequence number is that of the last run. `None` until there is a complete store.
    head: Option<FeedHead>,
    clients: HashMap<T, (HostId, FelixNeeds, Compression)>,
    /// How many clients read each compression.
    readers: [usize; Compression::ALL.len()],
    chunks: Chunks,
    /// The base, and the parts of the classes that have been asked for since the last change.
    parts: HashMap<Option<Class>, Arc<Ranked>>,
    ceilings: FeedCeilings,
    runs: Pinned,
    /// The answers that some client may still be reading.
    answers: LiveDeliveries,
    has_abandoned: bool,
}

/// One host's scope, for people.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScopeDescription {
    pub keys: usize,
    pub class: Class,
    /// Each reason once.
    pub fallbacks: Vec<Fallback>,
}

impl<T: Eq + Hash> Scoper<T> {
    pub fn new(ceilings: FeedCeilings) -> Self {
        Self {
            index: Index::new(Beacon::KEYS),
            serial: 0,
            head: None,
            clients: HashMap::new(),
            readers: Default::default(),
            chunks: Chunks::default(),
            parts: HashMap::new(),
            ceilings,
            runs: Pinned::default(),
            answers: LiveDeliveries::default(),
            has_abandoned: false,
        }
    }

    /// Takes the changes of each event, in order. `None` if they concern no client.
    pub fn apply(&mut self, Changes { entries, unordered, head, created }: Changes) -> Option<RoutedChange> {
        let mut records = entries.into_iter().map(|entry| {
            self.serial += 1;
            Numbered { entry, serial: self.serial }
        });
        let mut runs = self.index.apply_difference(records.by_ref().take(unordered));
        runs.extend(self.index.apply(records));

        let before = self.head.map(|head| head.position);
        let position = Position { seq: before.map_or(0, |before| before.seq), ..head.position };
        self.head = Some(FeedHead { position, revisions: Revisions { of_scope: true, ..head.revisions }, ..head });
        if before.is_some_and(|before| before.epoch == position.epoch) {
            return self.route(runs, created);
        }
        // No difference leads into another epoch, so every client starts afresh.
        self.parts.clear();
        self.head.map(|head| RoutedChange { head, runs: Vec::new() })
    }

    /// Takes from each host what has lingered in its scope. Call it every
    /// [`LINGER_INTERVAL`](crate::limits::LINGER_INTERVAL).
    pub fn tick(&mut self, now: Instant) -> Option<RoutedChange> {
        self.age_chunks(now);
        let runs = self.index.release();
        self.route(runs, now)
    }

    fn route(&mut self, runs: Vec<serval_scope::SharedChanges<Numbered>>, now: Instant) -> Option<RoutedChange> {
        self.parts.clear();
        let mut head = self.head.filter(|_| !runs.is_empty())?;
        let compressions = Vec::from_iter(Compression::ALL.into_iter().filter(|&kind| self.readers[kind as usize] > 0));
        let encode = |serval_scope::SharedChanges { hosts, steps, .. }| {
            head.position.seq += 1;
            let changes = Vec::from_iter(steps.into_iter().map(as_change));
            let delivery = Arc::new(Delivery::encode(&changes, head, &compressions, now));
            self.has_abandoned |= self.runs.enter(&delivery, self.ceilings);
            Arc::new(EncodedRun { hosts, delivery })
        };
        let runs = runs.into_iter().map(encode).collect();
        self.head = Some(head);
        Some(RoutedChange { head, runs })
    }

    /// Starts to follow the scope of `host` for a client, unless that has been done. The change is for the earlier
    /// clients of that name, if this one needs more than they do, and must go out before the subscription.
    pub fn attach(
        &mut self,
        client: T,
        host: &str,
        needs: FelixNeeds,
        compression: Compression,
        now: Instant,
    ) -> Option<(Option<RoutedChange>, Subscription)> {
        let std::collections::hash_map::Entry::Vacant(vacant) = self.clients.entry(client) else { return None };
        let (host, widened) = self.index.attach(host, needs);
        vacant.insert((host, needs, compression));
        let widened = if widened.is_empty() { None } else { self.route(widened, now) };
        self.readers[compression as usize] += 1;
        let keys = self.index.size(host)?;
        let longest_sketch = (keys / SCOPE_KEYS_PER_SYMBOL).clamp(FIRST_SKETCH_SYMBOLS, MAX_SKETCH_SYMBOLS);
        Some((widened, Subscription { host, keys, longest_sketch }))
    }

    pub fn detach(&mut self, client: &T) {
        if let Some((host, needs, compression)) = self.clients.remove(client) {
            self.index.detach(host, needs);
            self.readers[compression as usize] -= 1;
        }
    }

    /// The work that answers a client of the attached host `name`. With `None`, the answer is [`CatchupAnswer::Busy`].
    pub fn request(&mut self, name: &str, ask: ScopeQuery, now: Instant) -> Option<ScopeJob> {
        let (host, to) = self.index.find(name).zip(self.head)?;
        self.age_chunks(now);
        let ceiling = self.ceilings.snapshots;
        let is_overdue = |answer: &Delivery, bytes| bytes >= ceiling && answer.created() + MERGED_LEASE < now;
        self.has_abandoned |= self.answers.abandon_while(is_overdue);
        if self.answers.bytes() >= ceiling {
            return None;
        }
        let chunks =
            if ask.stages { self.shared_chunks(host, name)? } else { self.chunks.cut(&self.index.scope(host)?) };
        Some(ScopeJob { ask, host: name.into(), chunks, to, created: now })
    }

    /// In the order of the ranks, except that an endpoint of the host's own that its class has too stays among those.
    fn shared_chunks(&mut self, host: HostId, name: &str) -> Option<Vec<Arc<Chunk>>> {
        let mut shared = |class: Option<Class>, part| {
            let cut =
                || Arc::new(cut_by_rank(&mut self.chunks, &self.index.part(host, part).unwrap_or_default(), None));
            self.parts.entry(class).or_insert_with(cut).clone()
        };
        let (base, class) = (shared(None, ScopePart::Base), shared(self.index.class(host), ScopePart::Class));
        let own = cut_by_rank(&mut self.chunks, &self.index.part(host, ScopePart::Own)?, Some(name));
        Some((0..own.len()).flat_map(|rank| [&base[rank], &class[rank], &own[rank]]).flatten().cloned().collect())
    }

    fn age_chunks(&mut self, now: Instant) {
        if self.chunks.age(self.index.keys(), &self.answers, now) {
            self.parts.clear();
        }
    }

    /// Counts the memory of a job's answer.
    pub fn answered(&mut self, answer: &CatchupAnswer) {
        if let CatchupAnswer::Ready(delivery) = answer {
            self.answers.enter(delivery);
        }
    }

    /// As [`Catchups::take_abandoned`](crate::feed::Catchups::take_abandoned).
    pub fn take_abandoned(&mut self) -> bool {
        std::mem::take(&mut self.has_abandoned)
    }

    pub fn counts(&self) -> Counts {
        self.index.counts()
    }

    /// The keys that widen some host's scope, each with a reason.
    pub fn fallbacks(&self) -> Vec<(&[u8], Fallback)> {
        self.index.fallbacks()
    }

    /// `None` unless the host is attached.
    pub fn describe(&self, name: &str) -> Option<ScopeDescription> {
        let host = self.index.find(name)?;
        let found = self.index.fallbacks_of(host)?;
        let fallbacks = Fallback::ALL.iter().copied().filter(|reason| found.iter().any(|(_, other)| other == reason));
        Some(ScopeDescription {
            keys: self.index.size(host)?,
            class: self.index.class(host)?,
            fallbacks: fallbacks.collect(),
        })
    }
}

fn as_change(step: ScopeChange<Numbered>) -> Change {
    match step {
        ScopeChange::Add(new) => (new.entry, UpdateType::New),
        ScopeChange::Update { new, .. } => (new.entry, UpdateType::Updated),
        // Without the revision, the host would take the key back from a replica that has yet to see the write.
        ScopeChange::Remove { cause: Some(cause), .. } => (cause.entry.dated_deletion(), UpdateType::Deleted),
        ScopeChange::Remove { old, cause: None } => (old.entry.deletion(), UpdateType::Deleted),
    }
}

/// `records` are in the order of their ranks for `host`.
fn cut_by_rank(chunks: &mut Chunks, mut records: &[&Numbered], host: Option<&str>) -> Ranked {
    [Rank::Context, Rank::Member, Rank::Rules, Rank::OwnEndpoint].map(|rank| {
        let same;
        (same, records) = records.split_at(records.partition_point(|it| Key::parse(it.entry.key()).rank(host) <= rank));
        chunks.cut(same)
    })
}
