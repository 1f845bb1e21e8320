//! One thread's view of the recent runs. A change costs work only for the clients that it concerns.

use std::{cell::Cell, collections::VecDeque, ops::RangeInclusive, sync::Arc};

use serval_scope::{HostId, HostSet};
use smallvec::SmallVec;

use super::large::LargeRun;
use crate::{
    feed::{Delivery, FeedHead, Position, spans::Spans},
    limits::MAX_LOG_AGE,
    message::Compression,
};

/// Updates that some hosts all get.
#[derive(Debug, Clone)]
pub(super) struct EncodedRun {
    pub(super) seq: u64,
    pub(super) hosts: Arc<HostSet>,
    /// Whether it is for so large a part of the fleet that it is sent as a broadcast.
    pub(super) is_wide: bool,
    /// That of a large run has no encoding.
    pub(super) delivery: Arc<Delivery>,
    pub(super) large: Option<Arc<LargeRun>>,
    /// What it adds to a log's memory.
    pub(super) footprint: usize,
}

/// What a [`Scoper`](super::Scoper) made of one change. A run log must get, in order, each of these that concerns it.
#[derive(Debug, Clone)]
pub struct RoutedChange {
    pub(super) head: FeedHead,
    pub(super) runs: Arc<[EncodedRun]>,
    /// The numbers of the logs whose clients it concerns. `None` stands for all.
    pub(super) logs: Option<SmallVec<[u16; 8]>>,
}

/// Ties a client to its host. It must reach the client's run log in the same order as the runs.
#[derive(Debug, Clone, Copy)]
pub struct Subscription {
    pub(super) host: HostId,
    /// The size of the host's scope.
    pub keys: usize,
    pub(super) longest_sketch: usize,
}

/// The caller gives each client a small number, which it may use again after [`RunLog::unsubscribe`].
#[derive(Debug, Default)]
pub struct RunLog {
    /// `None` until there is a complete store.
    head: Option<FeedHead>,
    /// A client looks through the wide runs for its own, and has a list of its narrow ones.
    wide: VecDeque<EncodedRun>,
    narrow: VecDeque<EncodedRun>,
    /// Wide runs as one, with the hosts that get exactly those of them.
    spans: Spans<(Arc<Delivery>, Arc<HostSet>)>,
    /// The newest run that has left the log.
    dropped: u64,
    bytes: usize,
    /// The newest change whose runs together are larger than the ceiling, and the size of those that are left. They do
    /// not count towards `bytes`, or they would be pushed out before anybody had read them.
    oversize: Option<(RangeInclusive<u64>, usize)>,
    ceiling: usize,
    /// By the client's number.
    subscribers: Vec<Option<Subscriber>>,
    /// By the host's number. A host has several clients while it reconnects.
    clients: Vec<SmallVec<[u32; 4]>>,
    /// False once every client has been seen to have all its runs.
    may_be_due: bool,
}

#[derive(Debug)]
struct Subscriber {
    host: HostId,
    longest_sketch: u32,
    /// The newest run for this host, or zero.
    last: u64,
    /// The client lacks no run before this one. It is zero while the client has them all.
    first_due: Cell<u64>,
    /// Its narrow runs. The first few may be older than `first_due`.
    narrow: SmallVec<[u64; 2]>,
}

/// The part of a run log that concerns one client.
#[derive(Debug, Clone, Copy)]
pub struct ScopeView<'a> {
    log: &'a RunLog,
    /// `None` until its first request has been taken up.
    subscriber: Option<&'a Subscriber>,
}

impl RoutedChange {
    /// Whether the run log with this number, as given to [`Scoper::attach`](super::Scoper::attach), must get it.
    pub fn concerns(&self, log: usize) -> bool {
        self.logs.as_ref().is_none_or(|logs| logs.contains(&(log as u16)))
    }

    /// How many times a run goes to a host.
    pub fn deliveries(&self) -> usize {
        self.runs.iter().map(|run| run.hosts.len()).sum()
    }
}

impl RunLog {
    /// Keeps `ceiling` bytes of runs.
    pub fn with_ceiling(ceiling: usize) -> Self {
        Self { ceiling, ..Self::default() }
    }

    /// Returns whether every client needs a turn, as after a run for a large part of them. Calls `wake` for the clients
    /// of the other runs, which should go first: a change for a few hosts must not wait until a whole fleet is served.
    pub fn apply(&mut self, routed: RoutedChange, mut wake: impl FnMut(usize)) -> bool {
        let before = self.head.replace(routed.head);
        for run in &*routed.runs {
            for host in run.hosts.iter() {
                for &client in self.clients.get(host.index()).into_iter().flatten() {
                    let Some(subscriber) = &mut self.subscribers[client as usize] else { continue };
                    subscriber.note(run, self.dropped);
                    if !run.is_wide {
                        wake(client as usize);
                    }
                }
            }
        }
        self.may_be_due = true;
        self.push(&routed.runs);
        routed.runs.iter().any(|run| run.is_wide)
            || before.is_none_or(|before| before.position.epoch != routed.head.position.epoch)
    }

    fn push(&mut self, runs: &[EncodedRun]) {
        let Some((first, last)) = runs.first().zip(runs.last()) else { return };
        let size = runs.iter().map(|run| run.footprint).sum();
        self.bytes += match size > self.ceiling {
            true => self.oversize.replace((first.seq..=last.seq, size)).map_or(0, |(_, earlier)| earlier),
            false => size,
        };
        for run in runs {
            (if run.is_wide { &mut self.wide } else { &mut self.narrow }).push_back(run.clone());
        }
        let must_go = |oldest: &EncodedRun, bytes| {
            bytes > self.ceiling || oldest.delivery.created() + MAX_LOG_AGE < first.delivery.created()
        };
        while let Some(oldest) = [&mut self.wide, &mut self.narrow]
            .into_iter()
            .min_by_key(|runs| runs.front().map_or(u64::MAX, |oldest| oldest.seq))
            .and_then(|runs| runs.pop_front_if(|oldest| must_go(oldest, self.bytes)))
        {
            let oversize = self.oversize.as_mut().filter(|(runs, _)| runs.contains(&oldest.seq));
            *oversize.map_or(&mut self.bytes, |(_, bytes)| bytes) -= oldest.footprint;
            self.dropped = oldest.seq;
        }
    }

    pub fn subscribe(&mut self, client: usize, Subscription { host, longest_sketch, .. }: Subscription) {
        self.unsubscribe(client);
        self.subscribers.resize_with(self.subscribers.len().max(client + 1), || None);
        self.clients.resize_with(self.clients.len().max(host.index() + 1), SmallVec::new);
        let longest_sketch = longest_sketch as u32;
        self.subscribers[client] =
            Some(Subscriber { host, longest_sketch, last: 0, first_due: 0.into(), narrow: SmallVec::new() });
        self.clients[host.index()].push(client as u32);
    }

    pub fn unsubscribe(&mut self, client: usize) {
        if let Some(subscriber) = self.subscribers.get_mut(client).and_then(Option::take) {
            self.clients[subscriber.host.index()].retain(|other| *other as usize != client);
        }
    }

    pub fn scope(&self, client: usize) -> ScopeView<'_> {
        ScopeView { log: self, subscriber: self.subscribers.get(client).and_then(Option::as_ref) }
    }

    /// The first run that any client may lack, for [`Scoper::tick`](super::Scoper::tick). It looks at every client.
    pub fn first_due(&mut self) -> Option<u64> {
        let subscribers = self.may_be_due.then_some(&self.subscribers)?.iter().flatten();
        let first = subscribers.map(|subscriber| subscriber.first_due.get()).filter(|&due| due != 0).min();
        self.may_be_due = first.is_some();
        first
    }
}

impl Subscriber {
    fn note(&mut self, run: &EncodedRun, dropped: u64) {
        self.last = run.seq;
        if self.first_due.get() == 0 {
            self.first_due.set(run.seq);
            self.narrow = SmallVec::new();
        }
        if !run.is_wide {
            if self.narrow.len() == self.narrow.capacity() {
                self.narrow.retain(|seq| *seq > dropped && *seq >= self.first_due.get());
                self.narrow.reserve(self.narrow.len());
            }
            self.narrow.push(run.seq);
        }
    }

    fn narrow_from(&self, start: u64) -> Option<u64> {
        self.narrow.get(self.narrow.partition_point(|&seq| seq < start)).copied()
    }
}

impl<'a> ScopeView<'a> {
    pub fn is_subscribed(self) -> bool {
        self.subscriber.is_some()
    }

    pub(crate) fn head(self) -> Option<(&'a FeedHead, Position)> {
        let head = self.log.head.as_ref()?;
        Some((head, Position { seq: self.subscriber.map_or(0, |subscriber| subscriber.last), ..head.position }))
    }

    /// The first run that a client at `seq` may lack. Runs for other hosts can lie between the two.
    pub(crate) fn first_due(self, seq: u64) -> u64 {
        self.subscriber.map_or(0, |subscriber| subscriber.first_due.get()).max(seq + 1)
    }

    /// The next run of a client that is at `seq` and lacks one. `None` if the log may have dropped it.
    pub(crate) fn after(self, seq: u64) -> Option<&'a Arc<Delivery>> {
        self.run_after(seq).map(|run| &run.delivery)
    }

    /// The same run, if it is a large one.
    pub(crate) fn large_after(self, seq: u64) -> Option<Arc<LargeRun>> {
        self.run_after(seq)?.large.clone()
    }

    fn run_after(self, seq: u64) -> Option<&'a EncodedRun> {
        let (subscriber, start) = (self.subscriber?, self.first_due(seq));
        subscriber.first_due.set(start);
        let narrow = subscriber.narrow_from(start);
        let mut wide = self.wide_from(start).take_while(|run| narrow.is_none_or(|narrow| run.seq < narrow));
        let next = wide
            .find(|run| run.hosts.contains(subscriber.host))
            .or_else(|| self.log.narrow.get(self.log.narrow.binary_search_by_key(&narrow?, |run| run.seq).ok()?));
        next.filter(|next| start > self.log.dropped && !next.delivery.is_abandoned())
    }

    /// Two or more wide runs as one, if they are the client's next from `start` on, and enough clients lack them.
    pub(crate) fn span_from(self, start: u64, compression: Compression) -> Option<Arc<Delivery>> {
        let subscriber = self.subscriber.filter(|subscriber| subscriber.last > start)?;
        let narrow = subscriber.narrow_from(start);
        let first = self.wide_from(start).next().filter(|first| first.seq == start)?;
        let (span, hosts) = self.log.spans.get(start, compression, |is_compressed| {
            let own = self.wide_from(start).filter(|run| run.hosts.contains(subscriber.host));
            let span = Delivery::join(own.map(|run| &*run.delivery), is_compressed)?;
            let mut hosts = first.hosts.clone();
            for run in self.wide_from(start).take_while(|run| run.seq <= span.position().seq) {
                if !Arc::ptr_eq(&run.hosts, &first.hosts) {
                    Arc::make_mut(&mut hosts).keep(&run.hosts, run.hosts.contains(subscriber.host));
                }
            }
            Some((Arc::new(span), hosts))
        })?;
        (hosts.contains(subscriber.host) && narrow.is_none_or(|narrow| narrow > span.position().seq)).then_some(span)
    }

    fn wide_from(self, start: u64) -> impl Iterator<Item = &'a EncodedRun> {
        self.log.wide.range(self.log.wide.partition_point(|run| run.seq < start)..)
    }

    pub(crate) fn caught_up(self) {
        if let Some(subscriber) = self.subscriber {
            subscriber.first_due.set(0);
        }
    }

    pub(crate) fn longest_sketch(self) -> usize {
        self.subscriber.map_or(0, |subscriber| subscriber.longest_sketch as usize)
    }
}
