//! The thread that works out each host's scope, between the hub for Felix and the workers.

use std::{
    convert::Infallible,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serval_listing::ListedScope;
use serval_protocol::{
    feed::{
        CatchupAnswer, Changes,
        scoped::{RoutedChange, ScopeAnswer, ScopeQuery, Scoper},
    },
    limits::LINGER_INTERVAL,
    message::FelixNeeds,
};
use serval_scope::Fallback;
use tokio::{
    runtime::Builder,
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};
use tracing::warn;

use crate::{
    fanout::{FEW_STREAMS, Mail, Mailboxes, ScopeHandle, ScopeRequest, StreamId},
    health::ReplicaHealth,
    memory::{Budget, SELECTORS_SHARE},
    metrics::Metrics,
};

/// Batches that wait for the thread. When there are this many, the hub waits and so holds Typha back.
const BATCHES_WAITING: usize = 64;
/// Threads that encode what is too large for this one.
const BUILDERS: usize = 2;
/// Jobs that are with those threads. When there are this many, requests wait.
const JOBS: usize = 64;
/// Counting looks at every host.
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
/// New reasons to widen a scope that are logged at one count.
const FALLBACKS_LOGGED: usize = 8;

/// The hub's way to the thread.
#[derive(Clone)]
pub struct ScopingInput {
    batches: mpsc::Sender<Changes>,
    pub handle: ScopeHandle,
}

impl ScopingInput {
    pub async fn send(&self, changes: Changes) {
        self.handle.unrouted.lock().push_back(Instant::now());
        // The thread is gone only while the process ends.
        let _ = self.batches.send(changes).await;
    }
}

struct Scoping {
    scoper: Scoper<StreamId>,
    handle: ScopeHandle,
    mailboxes: Mailboxes,
    health: Arc<ReplicaHealth>,
    metrics: Arc<Metrics>,
    builds: JoinSet<(StreamId, ScopeAnswer)>,
    /// The fallbacks as of the last count, in order.
    fallbacks: Vec<(Box<[u8]>, Fallback)>,
}

/// The future panics if the thread does. `on_builder_start` runs on each thread that encodes.
pub fn start(
    budget: Budget,
    mailboxes: Mailboxes,
    health: Arc<ReplicaHealth>,
    metrics: Arc<Metrics>,
    on_builder_start: fn(),
) -> Result<(ScopingInput, impl Future<Output = Infallible>)> {
    let (handle, requests) = ScopeHandle::new(mailboxes.workers());
    let (sender, batches) = mpsc::channel(BATCHES_WAITING);
    let intake = ScopingInput { batches: sender, handle: handle.clone() };
    let (alive, ended) = oneshot::channel::<Infallible>();
    thread::Builder::new().name("scoper".to_owned()).spawn(move || {
        let _alive = alive;
        let mut builder = Builder::new_current_thread();
        let runtime = builder.max_blocking_threads(BUILDERS).on_thread_start(on_builder_start).enable_time().build();
        let (mut scoper, builds) = (Scoper::new(budget.feed_ceilings()), JoinSet::new());
        scoper.limit_selector_bytes(budget.selector_bytes(&metrics));
        let scoping = Scoping { scoper, handle, mailboxes, health, metrics, builds, fallbacks: Vec::new() };
        runtime.expect("a runtime without I/O needs nothing of the system").block_on(scoping.run(batches, requests))
    })?;
    Ok((intake, async { ended.await.expect("the thread that works out scopes has failed") }))
}

impl Scoping {
    async fn run(mut self, mut batches: mpsc::Receiver<Changes>, mut requests: mpsc::UnboundedReceiver<ScopeRequest>) {
        let [mut releases, mut counts] = [LINGER_INTERVAL, COUNT_INTERVAL].map(interval);
        // Ticks that came in a burst would let a key go before it has lingered.
        releases.set_missed_tick_behavior(MissedTickBehavior::Delay);
        counts.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(changes) = batches.recv() => self.apply(changes).await,
                Some(request) = requests.recv(), if self.builds.len() < JOBS => {
                    // The client may come from a replica that has already sent these.
                    for _ in 0..batches.len() {
                        let Ok(changes) = batches.try_recv() else { break };
                        self.apply(changes).await;
                    }
                    self.serve(request).await;
                }
                Some(built) = self.builds.join_next() => {
                    let (ticket, answer) = built.expect("a job only encodes what it is given");
                    self.answer(ticket, answer).await;
                }
                _ = releases.tick() => {
                    let routed = self.scoper.tick(self.handle.first_due(), Instant::now());
                    self.publish(routed).await;
                }
                _ = counts.tick() => self.count(),
            }
            if self.scoper.take_abandoned() {
                self.mailboxes.send_to_all(|| Mail::Reclaim).await;
            }
        }
    }

    async fn apply(&mut self, changes: Changes) {
        let routed = self.scoper.apply(changes);
        self.publish(routed).await;
        let came = self.handle.unrouted.lock().pop_front();
        self.metrics.scope_delay_seconds.observe(came.map_or(0.0, |came| came.elapsed().as_secs_f64()));
        self.health.set_has_store();
    }

    async fn publish(&self, routed: Option<RoutedChange>) {
        let Some(routed) = routed else { return };
        let is_small = routed.deliveries() <= FEW_STREAMS;
        for worker in (0..self.mailboxes.workers()).filter(|&worker| routed.concerns(worker)) {
            let mail = Mail::Routed(routed.clone());
            if is_small {
                self.mailboxes.send_small(worker, mail).await
            } else {
                self.mailboxes.send(worker, mail).await
            }
        }
    }

    async fn serve(&mut self, request: ScopeRequest) {
        match request {
            ScopeRequest::Ask(ticket, host, needs, ask) => self.ask(ticket, &host, needs, ask).await,
            ScopeRequest::Leave(ended) => ended.iter().for_each(|(ticket, _place)| self.scoper.detach(ticket)),
            ScopeRequest::Flush(reply) => _ = reply.send(()),
            ScopeRequest::Describe(hosts, reply) => {
                _ = reply.send(hosts.iter().map(|host| self.describe(host)).collect())
            }
        }
    }

    async fn ask(&mut self, ticket: StreamId, host: &str, needs: FelixNeeds, ask: ScopeQuery) {
        if let Some((widened, subscription)) =
            self.scoper.attach(ticket, ticket.worker, host, needs, ask.compression, Instant::now())
        {
            self.publish(widened).await;
            self.metrics.scope_keys.observe(subscription.keys as f64);
            self.mailboxes.leave(ticket.worker, Mail::Subscribe(ticket, subscription)).await;
        }
        match self.scoper.request(host, ask, Instant::now()) {
            Some(job) if job.is_quick() => self.answer(ticket, job.run()).await,
            Some(job) => _ = self.builds.spawn_blocking(move || (ticket, job.run())),
            None => self.mailboxes.send(ticket.worker, Mail::Answer(ticket, CatchupAnswer::Busy)).await,
        }
    }

    async fn answer(&mut self, ticket: StreamId, answer: ScopeAnswer) {
        let answer = self.scoper.answered(answer);
        self.mailboxes.send_small(ticket.worker, Mail::Answer(ticket, answer)).await;
    }

    fn describe(&self, host: &str) -> Option<ListedScope> {
        let found = self.scoper.describe(host)?;
        let fallbacks = found.fallbacks.iter().map(|reason| reason.name().to_owned()).collect();
        Some(ListedScope { keys: found.keys, class: found.class.to_string(), fallbacks })
    }

    fn count(&mut self) {
        let (metrics, counts) = (&self.metrics, self.scoper.counts());
        metrics.scope_hosts.set(counts.hosts as i64);
        metrics.scope_classes.set(counts.classes as i64);
        metrics.scope_base_keys.set(counts.base_keys as i64);
        metrics.scope_history_bytes.set(self.scoper.history_bytes() as i64);
        metrics.scope_selectors.set(counts.queries as i64);
        metrics.scope_index_bytes.set(counts.bytes as i64);
        metrics.memory_reserved_bytes.get_or_create(&SELECTORS_SHARE).set(counts.selector_bytes as i64);

        let found = Vec::from_iter(self.scoper.fallbacks().into_iter().map(|(key, reason)| (Box::from(key), reason)));
        for &reason in Fallback::ALL {
            let keys = found.iter().filter(|(_, other)| *other == reason).count();
            metrics.scope_fallbacks.get_or_create(&[("reason", reason.name())]).set(keys as i64);
        }
        for (key, reason) in found.iter().filter(|it| self.fallbacks.binary_search(it).is_err()).take(FALLBACKS_LOGGED)
        {
            let key = String::from_utf8_lossy(key);
            warn!(key = &*key, reason = reason.name(), "some hosts get more than they may need: {reason}");
        }
        self.fallbacks = found;
    }
}
