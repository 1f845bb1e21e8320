//! One thread's view of the recent runs. A change costs work only for the clients that it concerns.

use std::{cell::Cell, collections::VecDeque, ops::Range, sync::Arc};

use serval_scope::{HostId, HostSet};
use smallvec::SmallVec;

use crate::{
    feed::{Delivery, FeedHead, Position},
    limits::MAX_LOG_AGE,
};

/// A wide run is for more hosts than this, which take about 10 ms to send to.
const NARROW_RUN_HOSTS: usize = 512;
/// A wide run is also for more than one host in this many, so a visit to every client costs little beside its sends.
const WIDE_RUN_PARTS: usize = 8;

/// Updates that some hosts all get. Runs have consecutive sequence numbers.
#[derive(Debug)]
pub(super) struct EncodedRun {
    pub(super) hosts: HostSet,
    pub(super) delivery: Arc<Delivery>,
}

/// What a [`Scoper`](super::Scoper) made of one change. Every run log gets each of these, in order.
#[derive(Debug, Clone)]
pub struct RoutedChange {
    pub(super) head: FeedHead,
    pub(super) runs: Vec<Arc<EncodedRun>>,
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
#[derive(Debug)]
pub struct RunLog {
    /// `None` until there is a complete store.
    head: Option<FeedHead>,
    runs: VecDeque<Arc<EncodedRun>>,
    bytes: usize,
    /// The sequence numbers of the newest change whose runs together are larger than the ceiling, and the size of those
    /// that are left. They do not count towards `bytes`, or they would be pushed out before anybody had read them.
    oversize: (Range<u64>, usize),
    ceiling: usize,
    /// By the client's number.
    subscribers: Vec<Option<Subscriber>>,
    /// By the host's number. A host has several clients while it reconnects.
    clients: Vec<SmallVec<[u32; 4]>>,
}

#[derive(Debug)]
struct Subscriber {
    host: HostId,
    longest_sketch: u32,
    /// The newest run for this host, or zero.
    last: u64,
    /// The first run since the client last had them all, or zero.
    first_due: Cell<u64>,
}

/// The part of a run log that concerns one client.
#[derive(Debug, Clone, Copy)]
pub struct ScopeView<'a> {
    log: &'a RunLog,
    /// `None` until its first request has been taken up.
    subscriber: Option<&'a Subscriber>,
}

impl EncodedRun {
    fn seq(&self) -> u64 {
        self.delivery.position().seq
    }

    fn footprint(&self) -> usize {
        self.delivery.footprint() + self.hosts.bytes()
    }
}

impl RunLog {
    /// Keeps `ceiling` bytes of runs.
    pub fn with_ceiling(ceiling: usize) -> Self {
        let (runs, subscribers, clients) = Default::default();
        Self { head: None, runs, bytes: 0, oversize: (0..0, 0), ceiling, subscribers, clients }
    }

    /// Returns whether every client needs a turn, as after a run for a large part of them. Calls `wake` for the clients
    /// of the other runs, which should go first: a change for a few hosts must not wait until a whole fleet is served.
    pub fn apply(&mut self, routed: RoutedChange, mut wake: impl FnMut(usize)) -> bool {
        let before = self.head.replace(routed.head);
        let mut concerns_many = false;
        for run in &routed.runs {
            let seq = run.seq();
            let is_wide = run.hosts.len() > NARROW_RUN_HOSTS.max(self.clients.len() / WIDE_RUN_PARTS);
            concerns_many |= is_wide;
            for &client in run.hosts.iter().filter_map(|host| self.clients.get(host.index())).flatten() {
                let Some(subscriber) = &mut self.subscribers[client as usize] else { continue };
                subscriber.last = seq;
                if subscriber.first_due.get() == 0 {
                    subscriber.first_due.set(seq);
                }
                if !is_wide {
                    wake(client as usize);
                }
            }
        }
        self.push(routed.runs);
        concerns_many || before.is_none_or(|before| before.position.epoch != routed.head.position.epoch)
    }

    fn push(&mut self, runs: Vec<Arc<EncodedRun>>) {
        let Some(first) = runs.first() else { return };
        let (size, created) = (runs.iter().map(|run| run.footprint()).sum(), first.delivery.created());
        self.bytes += match size > self.ceiling {
            true => std::mem::replace(&mut self.oversize, (first.seq()..first.seq() + runs.len() as u64, size)).1,
            false => size,
        };
        self.runs.extend(runs);
        while let Some(oldest) = self
            .runs
            .pop_front_if(|oldest| self.bytes > self.ceiling || oldest.delivery.created() + MAX_LOG_AGE < created)
        {
            let (oversize, its_bytes) = &mut self.oversize;
            *(if oversize.contains(&oldest.seq()) { its_bytes } else { &mut self.bytes }) -= oldest.footprint();
        }
    }

    pub fn subscribe(&mut self, client: usize, Subscription { host, longest_sketch, .. }: Subscription) {
        self.unsubscribe(client);
        self.subscribers.resize_with(self.subscribers.len().max(client + 1), || None);
        self.clients.resize_with(self.clients.len().max(host.index() + 1), SmallVec::new);
        self.subscribers[client] =
            Some(Subscriber { host, longest_sketch: longest_sketch as u32, last: 0, first_due: 0.into() });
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
}

impl<'a> ScopeView<'a> {
    pub fn is_subscribed(self) -> bool {
        self.subscriber.is_some()
    }

    pub(crate) fn head(self) -> Option<(&'a FeedHead, Position)> {
        let head = self.log.head.as_ref()?;
        Some((head, Position { seq: self.subscriber.map_or(0, |subscriber| subscriber.last), ..head.position }))
    }

    /// The client's first run after `seq`. `None` if there is none, or if the log may have dropped it.
    pub(crate) fn after(self, seq: u64) -> Option<&'a Arc<Delivery>> {
        let (subscriber, runs) = (self.subscriber?, &self.log.runs);
        let start = subscriber.first_due.get().max(seq + 1).checked_sub(runs.front()?.seq())?;
        let mut later = runs.range(usize::try_from(start).ok()?.min(runs.len())..);
        later
            .find(|run| run.hosts.contains(subscriber.host))
            .map(|run| &run.delivery)
            .filter(|next| !next.is_abandoned())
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

#[test]
fn the_hosts_of_a_narrow_run_go_ahead_of_those_that_wait_for_a_wide_one() {
    use crate::{
        feed::{FeedCeilings, Publisher, scoped::Scoper},
        message::{Compression, Update},
    };

    let mut publisher = Publisher::default().listing_changes();
    let mut scoper = Scoper::new(FeedCeilings::default());
    let mut log = RunLog::with_ceiling(1 << 20);
    publisher.begin_resync();
    publisher.complete_resync(crate::now()).unwrap();
    let mut change = |scoper: &mut Scoper<usize>, log: &mut RunLog, key: &str| {
        publisher.apply(&[Update { key: key.as_bytes(), value: b"{}", ..Update::default() }]).unwrap();
        let changes = publisher.flush(std::time::Instant::now()).unwrap().take_changes().unwrap();
        let mut woken = Vec::new();
        (log.apply(scoper.apply(changes).unwrap(), |client| woken.push(client)), woken)
    };
    change(&mut scoper, &mut log, "/first");
    for client in 0..=NARROW_RUN_HOSTS {
        let name = format!("host-{client}");
        let attached = scoper.attach(client, &name, Default::default(), Compression::None, std::time::Instant::now());
        log.subscribe(client, attached.unwrap().1);
    }
    assert_eq!(change(&mut scoper, &mut log, "/for/everyone"), (true, vec![]));
    assert_eq!(change(&mut scoper, &mut log, "/calico/v1/host/host-7/endpoint/eth0"), (false, vec![7]));
}
