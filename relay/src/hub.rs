//! The task that owns one syncer's store. It publishes events and answers requests, in one order for everyone.

use std::{pin::pin, sync::Arc, time::Instant};

use serval_protocol::{
    feed::{Answer, Catchups, Delivery, Event, Publisher, Step, Want},
    message::ServerHello,
};
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
};

/// Whoever serves clients from a hub.
pub trait Audience: Send + 'static {
    /// Says which session asked.
    type Ticket: Send + 'static;

    /// May wait, which holds the upstream back.
    fn publish(&mut self, event: Event) -> impl Future<Output = ()> + Send;
    fn answer(&mut self, ticket: Self::Ticket, answer: Answer) -> impl Future<Output = ()> + Send;
    fn report(&mut self, report: Report<'_>);
}

/// What happened, for metrics and health.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Report<'a> {
    Connected(&'a ServerHello),
    /// Bytes came from an upstream that is in sync.
    InSync,
    /// A connection ended, or an attempt at one failed.
    Lost(&'a anyhow::Error),
    /// This many updates came from the upstream.
    Received(usize),
    /// The store changed. The event is not published yet.
    Changed(&'a Publisher, &'a Event),
    Built(Want, &'a Delivery),
}

/// The way to a [`Hub`] from any thread.
#[derive(Debug)]
pub struct HubHandle<T> {
    /// Bounded by the number of sessions, each of which has one request open at most.
    requests: mpsc::UnboundedSender<(Want, T)>,
    opened: Arc<Notify>,
}

impl<T> HubHandle<T> {
    /// Lets the hub connect to its upstream, if it has not yet.
    pub fn open(&self) {
        self.opened.notify_one();
    }

    pub fn request(&self, want: Want, ticket: T) {
        // The hub is gone only while the process ends.
        let _ = self.requests.send((want, ticket));
    }
}

pub struct Hub<A: Audience> {
    pub publisher: Publisher,
    pub(crate) audience: A,
    pub(crate) opened: Arc<Notify>,
    catchups: Catchups<A::Ticket>,
    requests: mpsc::UnboundedReceiver<(Want, A::Ticket)>,
    builds: JoinSet<(Want, Arc<Delivery>)>,
}

impl<A: Audience> Hub<A> {
    pub fn new(publisher: Publisher, audience: A) -> (Self, HubHandle<A::Ticket>) {
        let ((sender, requests), opened) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
        let handle = HubHandle { requests: sender, opened: opened.clone() };
        (Self { publisher, audience, opened, catchups: Catchups::default(), requests, builds: JoinSet::new() }, handle)
    }

    /// Publishes what the publisher took in since the last call.
    pub async fn flush(&mut self) {
        if let Some(event) = self.publisher.flush(Instant::now()) {
            self.audience.report(Report::Changed(&self.publisher, &event));
            self.audience.publish(event).await;
        }
    }

    /// Waits for `work`, and answers sessions meanwhile.
    pub async fn attend<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                output = &mut work => return output,
                Some((want, ticket)) = self.requests.recv() => self.request(want, ticket).await,
                Some(built) = self.builds.join_next() => match built {
                    Ok((want, delivery)) => self.built(want, delivery).await,
                    Err(error) => tracing::error!(%error, "encoding a snapshot failed"),
                },
            }
        }
    }

    async fn request(&mut self, want: Want, ticket: A::Ticket) {
        match self.catchups.request(&self.publisher, want, ticket, Instant::now()) {
            Step::Answer(ticket, answer) => self.audience.answer(ticket, answer).await,
            Step::Build(job) => _ = self.builds.spawn_blocking(|| job.run()),
            Step::Wait => {}
        }
    }

    async fn built(&mut self, want: Want, delivery: Arc<Delivery>) {
        self.audience.report(Report::Built(want, &delivery));
        for ticket in self.catchups.built(want, &delivery, Instant::now()) {
            self.audience.answer(ticket, Answer::Ready(delivery.clone())).await;
        }
    }
}
