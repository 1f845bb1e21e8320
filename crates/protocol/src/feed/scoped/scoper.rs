//! Keeps the index in step with the store, and turns what it says into deliveries.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Instant};

use serval_beacon::Beacon;
use serval_calico::{Key, Rank};
use serval_quarantine::QUARANTINE_KEY;
use serval_scope::{Class, Counts, Fallback, FelixNeeds, HostId, Index, ScopePart, SharedChanges};

use super::{
    chunks::{Chunk, Chunks, Numbered},
    job::{AnswerTarget, HeldScope, ScopeAnswer, ScopeJob, ScopeMaterial, ScopeQuery, UncountedAnswer},
    log::{RoutedChange, Subscription},
    router::RunRouter,
};
use crate::{
    feed::{
        CatchupAnswer, Changes, Delivery, FeedCeilings, FeedHead, Position, ReaderPresence, ledger::LiveDeliveries,
    },
    limits::{FIRST_SKETCH_SYMBOLS, MAX_SKETCH_SYMBOLS, MERGED_LEASE, SCOPE_KEYS_PER_SYMBOL},
    message::{Compression, Revisions},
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
    clients: HashMap<T, AttachedClient>,
    router: RunRouter,
    chunks: Chunks,
    /// The base, and the parts of the classes that have been asked for since the last change.
    parts: HashMap<Option<Class>, Arc<Ranked>>,
    /// How many keys a host of each of those classes has beside its own.
    sizes: HashMap<Class, usize>,
    ceilings: FeedCeilings,
    /// The answers that some client may still be reading.
    answers: LiveDeliveries,
}

#[derive(Debug)]
struct AttachedClient {
    host: HostId,
    needs: FelixNeeds,
    log: u16,
    _presence: ReaderPresence,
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
            index: Index::new(Beacon::KEYS.into_iter().chain([QUARANTINE_KEY])),
            serial: 0,
            head: None,
            clients: HashMap::new(),
            router: RunRouter::default(),
            chunks: Chunks::default(),
            parts: HashMap::new(),
            sizes: HashMap::new(),
            ceilings,
            answers: LiveDeliveries::default(),
        }
    }

    /// See [`Index::limit_selector_bytes`].
    pub fn limit_selector_bytes(&mut self, bytes: usize) {
        self.index.limit_selector_bytes(bytes);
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
        self.forget_classes();
        self.head.map(|head| RoutedChange { head, runs: Arc::default(), logs: None })
    }

    /// Takes from each host what has lingered in its scope. Call it every
    /// [`LINGER_INTERVAL`](crate::limits::LINGER_INTERVAL), with the least [`first_due`](super::RunLog::first_due) that
    /// the run logs have lately given.
    pub fn tick(&mut self, first_due: Option<u64>, now: Instant) -> Option<RoutedChange> {
        self.age_chunks(now);
        self.router.history.trim(first_due);
        let runs = self.index.release();
        self.route(runs, now)
    }

    fn route(&mut self, runs: Vec<SharedChanges<Numbered>>, now: Instant) -> Option<RoutedChange> {
        self.forget_classes();
        let head = self.head.as_mut().filter(|_| !runs.is_empty())?;
        Some(self.router.route(runs, head, self.ceilings, now))
    }

    /// Starts to follow the scope of `host` for a client of the run log with the number `log`, unless that has been done.
    /// The change is for the earlier clients of that name, if this one needs more than they do, and must go out before
    /// the subscription.
    pub fn attach(
        &mut self,
        client: T,
        log: usize,
        host: &str,
        needs: FelixNeeds,
        compression: Compression,
        now: Instant,
    ) -> Option<(Option<RoutedChange>, Subscription)> {
        if self.clients.contains_key(&client) {
            return None;
        }
        let (host, widened) = self.index.attach(host, needs);
        let widened = if widened.is_empty() { None } else { self.route(widened, now) };
        let log = log as u16;
        let _presence = self.router.add_client(host, log, compression);
        self.clients.insert(client, AttachedClient { host, needs, log, _presence });
        let (own, class) = (self.index.part(host, ScopePart::Own)?.len(), self.index.class(host)?);
        let keys = own + *self.sizes.entry(class).or_insert_with(|| self.index.size(host).map_or(0, |all| all - own));
        let longest_sketch = (keys / SCOPE_KEYS_PER_SYMBOL).clamp(FIRST_SKETCH_SYMBOLS, MAX_SKETCH_SYMBOLS);
        Some((widened, Subscription { host, keys, longest_sketch }))
    }

    pub fn detach(&mut self, client: &T) {
        if let Some(AttachedClient { host, needs, log, .. }) = self.clients.remove(client) {
            self.index.detach(host, needs);
            self.router.remove_client(host, log);
        }
    }

    /// The work that answers a client of the attached host `name`. With `None`, the answer is [`CatchupAnswer::Busy`].
    pub fn request(&mut self, name: &str, ask: ScopeQuery, now: Instant) -> Option<ScopeJob> {
        let (host, to) = self.index.find(name).zip(self.head)?;
        self.age_chunks(now);
        let ceiling = self.ceilings.snapshots;
        let is_overdue = |answer: &Delivery, bytes| bytes >= ceiling && answer.created() + MERGED_LEASE < now;
        self.router.has_abandoned |= self.answers.abandon_while(is_overdue);
        // A host that is up to date never waits for those that are not.
        if self.answers.bytes() >= ceiling && !matches!(ask.holding, HeldScope::UpTo(_)) {
            return None;
        }
        let mut chunks = || {
            if ask.stages { self.shared_chunks(host, name) } else { Some(self.chunks.cut(&self.index.scope(host)?)) }
        };
        let material = match ask.holding {
            HeldScope::Nothing => ScopeMaterial::Snapshot(chunks()?),
            HeldScope::Digest(digest) => ScopeMaterial::Digest(chunks()?, digest),
            HeldScope::Sketch(sketch) => ScopeMaterial::Sketch(chunks()?, sketch),
            // Its log is about to hear of the new epoch.
            HeldScope::Position(from) if from.epoch != to.position.epoch => return None,
            HeldScope::Position(from) => match self.router.history.backlog_since(host, from.seq) {
                Some(backlog) => ScopeMaterial::Backlog { backlog, answers: self.answers.total(), ceiling },
                None => ScopeMaterial::Known(CatchupAnswer::TooFarBehind),
            },
            HeldScope::UpTo(run) => match run.known_encoding(ask.compression) {
                Some(encoding) => ScopeMaterial::Known(CatchupAnswer::Ready(encoding)),
                None => ScopeMaterial::Large(run),
            },
        };
        let target = AnswerTarget { host: name.into(), compression: ask.compression, to, created: now };
        Some(ScopeJob { material, target })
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

    fn forget_classes(&mut self) {
        self.parts.clear();
        self.sizes.clear();
    }

    fn age_chunks(&mut self, now: Instant) {
        if self.chunks.age(self.index.keys(), &self.answers, now) {
            self.forget_classes();
        }
    }

    /// Counts the memory of a job's answer.
    pub fn answered(&mut self, ScopeAnswer(answer): ScopeAnswer) -> CatchupAnswer {
        match answer {
            UncountedAnswer::Own(delivery) => {
                self.answers.enter(&delivery);
                CatchupAnswer::Ready(delivery)
            }
            UncountedAnswer::Run(delivery) => {
                self.router.count(&delivery, self.ceilings);
                CatchupAnswer::Ready(delivery)
            }
            UncountedAnswer::Counted(answer) => answer,
        }
    }

    /// As [`Catchups::take_abandoned`](crate::feed::Catchups::take_abandoned).
    pub fn take_abandoned(&mut self) -> bool {
        std::mem::take(&mut self.router.has_abandoned)
    }

    /// What the runs take that are kept for slow clients.
    pub fn history_bytes(&self) -> usize {
        self.router.history.bytes()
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

/// `records` are in the order of their ranks for `host`.
fn cut_by_rank(chunks: &mut Chunks, mut records: &[&Numbered], host: Option<&str>) -> Ranked {
    [Rank::Context, Rank::Member, Rank::Rules, Rank::OwnEndpoint].map(|rank| {
        let same;
        (same, records) = records.split_at(records.partition_point(|it| Key::parse(it.entry.key()).rank(host) <= rank));
        chunks.cut(same)
    })
}
