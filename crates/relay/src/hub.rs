//! The task that owns one syncer's store. It publishes events and answers requests, in one order for everyone.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::{Duration, Instant},
};

use serval_protocol::{
    Entry,
    feed::{
        CatchupAnswer, CatchupJob, CatchupPlan, CatchupRequest, CatchupStart, Catchups, Delivery, FeedCeilings,
        FeedEvent, FrozenStore, Publication, Publisher, Received,
    },
    limits::MAX_MERGES_WAITING,
    message::ServerHello,
};
use tokio::{
    sync::{Notify, mpsc, oneshot},
    task::JoinSet,
};

/// Whoever serves clients from a hub.
pub trait Audience: Send + 'static {
    /// Says which session asked.
    type Ticket: Send + 'static;

    /// May wait, which holds the upstream back.
    fn publish(&mut self, event: FeedEvent) -> impl Future<Output = ()> + Send;
    fn answer(&mut self, ticket: Self::Ticket, answer: CatchupAnswer) -> impl Future<Output = ()> + Send;
    fn report(&mut self, report: HubEvent<'_>);

    /// Some deliveries have been abandoned. Sessions whose sockets are full should be made to let go of them.
    fn reclaim(&mut self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// Makes the store that clients are served from out of the one that follows the upstream.
pub trait StoreEditor: Send + 'static {
    /// Takes each event of `upstream`, or with `None` looks for changes of its own. Returns the event for clients.
    fn edit(&mut self, upstream: &Publisher, event: Option<FeedEvent>) -> Option<FeedEvent>;
    fn served(&self) -> &Publication;
}

/// What happened, for metrics and health.
#[derive(Debug, Clone, Copy)]
pub enum HubEvent<'a> {
    Connected(&'a ServerHello),
    /// Bytes came from an upstream that is in sync. `contact` is as in [`HubHandle::contact`].
    InSync {
        contact: Option<Instant>,
    },
    /// A stale upstream was left for a fresh one.
    LeftStale,
    /// A connection ended, or an attempt at one failed.
    Lost(&'a anyhow::Error),
    /// There was a read from the upstream.
    Received(Received),
    /// The store changed. The event is not published yet.
    Changed(&'a Publisher, &'a FeedEvent),
    Built(&'a CatchupRequest, &'a Delivery),
    /// Whether Typha's beacon has stood still for so long that others are being tried.
    BeaconOverdue(bool),
}

/// The way to a [`Hub`] from any thread.
#[derive(Debug)]
pub struct HubHandle<T> {
    /// Bounded by the number of sessions, each of which has one request open at most.
    requests: mpsc::UnboundedSender<(CatchupRequest, T)>,
    freezes: mpsc::Sender<oneshot::Sender<Option<FrozenStore>>>,
    shared: Arc<HubSignals>,
}

/// What a hub and its handles both see.
#[derive(Debug)]
pub(crate) struct HubSignals {
    pub(crate) opened: Notify,
    /// Milliseconds from `started`. Every ping of every worker reads it, so it is no lock.
    contact: AtomicI64,
    started: Instant,
    edit_due: Notify,
}

const NEVER: i64 = i64::MIN;

impl HubSignals {
    pub(crate) fn contact(&self) -> Option<Instant> {
        let millis = Some(self.contact.load(Ordering::Acquire)).filter(|millis| *millis != NEVER)?;
        let apart = Duration::from_millis(millis.unsigned_abs());
        if millis < 0 { self.started.checked_sub(apart) } else { Some(self.started + apart) }
    }

    /// An earlier contact than the last one changes nothing.
    pub(crate) fn note_contact(&self, at: Instant) {
        let millis = |later: Instant, earlier| later.saturating_duration_since(earlier).as_millis() as i64;
        self.contact.fetch_max(millis(at, self.started) - millis(self.started, at), Ordering::Release);
    }
}

impl<T> HubHandle<T> {
    /// The last moment at which the store is known to have matched Typha's.
    pub fn contact(&self) -> Option<Instant> {
        self.shared.contact()
    }

    /// Has the hub's [`StoreEditor`] look for changes of its own.
    pub fn edit(&self) {
        self.shared.edit_due.notify_one();
    }

    /// The store, all of which the audience has been given. `None` until there is one.
    pub async fn freeze(&self) -> Option<FrozenStore> {
        let (reply, frozen) = oneshot::channel();
        self.freezes.send(reply).await.ok()?;
        frozen.await.ok()?
    }

    /// Lets the hub connect to its upstream, if it has not yet.
    pub fn open(&self) {
        self.shared.opened.notify_one();
    }

    pub fn request(&self, want: CatchupRequest, ticket: T) {
        // The hub is gone only while the process ends.
        let _ = self.requests.send((want, ticket));
    }
}

pub struct Hub<A: Audience> {
    pub publisher: Publisher,
    editor: Option<Box<dyn StoreEditor>>,
    pub(crate) audience: A,
    pub(crate) shared: Arc<HubSignals>,
    catchups: Catchups<A::Ticket>,
    requests: mpsc::UnboundedReceiver<(CatchupRequest, A::Ticket)>,
    freezes: mpsc::Receiver<oneshot::Sender<Option<FrozenStore>>>,
    /// Requests that found every builder busy, oldest first.
    waiting: VecDeque<(CatchupRequest, A::Ticket)>,
    /// A build that panicked has no delivery.
    builds: JoinSet<(CatchupRequest, Option<Arc<Delivery>>)>,
    /// [`CatchupJob::run`], but for a test of builds that hang or panic.
    build: fn(CatchupJob) -> (CatchupRequest, Arc<Delivery>),
    /// What builds have yielded. A crowd gets it one by one, between reads of the upstream.
    answers: VecDeque<(A::Ticket, CatchupAnswer)>,
}

impl<A: Audience> Hub<A> {
    /// The audience's logs should have `ceilings.log` as theirs.
    pub fn new(publisher: Publisher, audience: A, ceilings: FeedCeilings) -> (Self, HubHandle<A::Ticket>) {
        let (sender, requests) = mpsc::unbounded_channel();
        let shared = Arc::new(HubSignals {
            opened: Notify::new(),
            contact: NEVER.into(),
            started: Instant::now(),
            edit_due: Notify::new(),
        });
        let (freezer, freezes) = mpsc::channel(1);
        let handle = HubHandle { requests: sender, freezes: freezer, shared: shared.clone() };
        let hub = Self {
            publisher,
            editor: None,
            audience,
            shared,
            catchups: Catchups::new(ceilings),
            requests,
            freezes,
            waiting: VecDeque::new(),
            builds: JoinSet::new(),
            build: CatchupJob::run,
            answers: VecDeque::new(),
        };
        (hub, handle)
    }

    /// Call it before the hub has a store.
    pub fn set_editor(&mut self, editor: impl StoreEditor) {
        self.editor = Some(Box::new(editor));
    }

    /// Publishes a view that an earlier process held. See [`Publisher::restore`].
    pub async fn restore(&mut self, entries: impl IntoIterator<Item = Entry>, changed: Instant) {
        let event = self.publisher.restore(entries, changed);
        self.publish(event).await;
    }

    /// Publishes what the publisher took in since the last call.
    pub async fn flush(&mut self) {
        let event = self.publisher.flush(Instant::now());
        self.publish(event).await;
    }

    async fn publish(&mut self, event: Option<FeedEvent>) {
        if let Some(event) = event {
            self.audience.report(HubEvent::Changed(&self.publisher, &event));
            self.edit(Some(event)).await;
        }
    }

    async fn edit(&mut self, mut event: Option<FeedEvent>) {
        if let Some(editor) = &mut self.editor {
            event = editor.edit(&self.publisher, event);
        }
        if let Some(event) = event {
            self.catchups.published(&event);
            self.audience.publish(event).await;
            self.reclaim().await;
        }
    }

    /// Waits for `work`, and answers sessions meanwhile.
    pub async fn attend<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                output = &mut work => return output,
                Some((want, ticket)) = self.requests.recv() => self.request(want, ticket).await,
                () = self.shared.edit_due.notified(), if self.editor.is_some() => self.edit(None).await,
                Some(reply) = self.freezes.recv() => drop(reply.send(self.publisher.store().map(|store| store.freeze()))),
                Some(Ok((want, delivery))) = self.builds.join_next() => self.built(want, delivery),
                Some((want, ticket)) = async { self.waiting.pop_front() }, if self.catchups.has_free_builder() => {
                    self.request(want, ticket).await;
                }
                Some((ticket, answer)) = async { self.answers.pop_front() } => self.audience.answer(ticket, answer).await,
            }
        }
    }

    async fn request(&mut self, want: CatchupRequest, ticket: A::Ticket) {
        let has_sketch = matches!(want.from, CatchupStart::Sketch(_));
        let served = self.editor.as_ref().map_or(self.publisher.publication(), |editor| editor.served());
        match self.catchups.request(served, want.clone(), ticket, Instant::now()) {
            CatchupPlan::Answer(ticket, CatchupAnswer::Busy)
                if !self.catchups.has_free_builder() && self.waiting.len() < MAX_MERGES_WAITING =>
            {
                self.waiting.push_back((want, ticket));
            }
            CatchupPlan::Answer(ticket, answer) => self.audience.answer(ticket, answer).await,
            CatchupPlan::Build(job) => {
                let build = self.build;
                // The job only reads what it shares with the store, so a panic leaves that whole.
                self.builds.spawn_blocking(move || (want, catch_unwind(AssertUnwindSafe(|| build(job).1)).ok()));
            }
            CatchupPlan::Wait => {}
        }
        self.reclaim().await;
        if has_sketch {
            // The longest takes milliseconds to decode, so the thread's sockets get a turn after each.
            tokio::task::yield_now().await;
        }
    }

    fn built(&mut self, want: CatchupRequest, delivery: Option<Arc<Delivery>>) {
        let (tickets, answer) = match delivery {
            Some(delivery) => {
                self.audience.report(HubEvent::Built(&want, &delivery));
                (self.catchups.built(want, &delivery, Instant::now()), CatchupAnswer::Ready(delivery))
            }
            None => {
                tracing::error!(kind = want.from.label(), "a bug kept catch-up data from being encoded");
                // If it fails again, their best chance is another replica.
                (self.catchups.failed(&want), CatchupAnswer::TooFarBehind)
            }
        };
        self.answers.extend(tickets.into_iter().map(|ticket| (ticket, answer.clone())));
    }

    async fn reclaim(&mut self) {
        if self.catchups.take_abandoned() {
            self.audience.reclaim().await;
        }
    }
}

#[cfg(test)]
mod tests;
