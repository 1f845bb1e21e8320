//! One worker's established streams, and the loop that broadcasts to them.

mod admission;
mod client;
mod feeds;
mod schedule;
mod stream;
mod table;

use std::{
    io,
    net::SocketAddr,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use admission::Admission;
use client::Client;
use feeds::Feeds;
use prometheus_client::metrics::gauge::Gauge;
use schedule::{Lane, Spent};
use serval_listing::Connection;
use serval_protocol::{
    Now,
    feed::{self, Answer},
    message::SyncerType,
    server::{Close, Flow, ServerSession, Timers},
    websocket::Transport,
};
use stream::{End, SEND_SIZE, Stream, Turn};
use table::Table;
use tokio::{
    sync::{mpsc, oneshot},
    time::MissedTickBehavior,
};

use crate::{
    auth::Grant,
    balance::SHED_TIME,
    driver::{Driver, Event, Key, Transfer, doorbell},
    metrics::Summary,
    quota::Permit,
    tls::TlsStream,
    worker::Shared,
};

/// Mail that waits for a worker. When it is full, the hubs wait and so hold Typha back.
pub const MAILBOX: usize = 1024;
/// The pace of draining, shedding and metrics.
const TICK: Duration = Duration::from_millis(100);
/// Timers are looked at this often in a ping interval.
const TIMER_SLOTS: u32 = 20;
/// Streams with neighbouring keys that are pinged together. They lie close in memory, ours and the kernel's, and
/// most of a ping's cost is in fetching that.
const PING_GROUP: usize = 512;
/// After input that needed no answer, more of the kind is let gather for this long. Waking for each pong would cost
/// as much as the pings do.
const NAP: Duration = Duration::from_millis(3);
/// The slowest that a worker drains, in streams a tick.
const MIN_DRAIN_RATE: usize = 5;

pub enum Mail {
    Event(SyncerType, feed::Event),
    Answer(Ticket, Answer),
    Arrival(Box<Arrival>),
    Drain,
    /// Send this share of the streams to other replicas.
    Shed(f64),
    List(oneshot::Sender<Vec<Connection>>),
}

/// Names a stream to a hub.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    pub worker: usize,
    key: Key,
    id: u64,
}

/// An authenticated connection that speaks Typha's protocol from here on.
pub struct Arrival {
    pub stream: TlsStream,
    /// What was decrypted beyond the HTTP request.
    pub early: Vec<u8>,
    pub transport: Transport,
    pub peer: SocketAddr,
    pub grant: Option<Arc<Grant>>,
    pub permit: Permit,
}

pub struct Fanout {
    worker: usize,
    driver: Box<dyn Driver>,
    inbox: mpsc::Receiver<Mail>,
    feeds: Feeds,
    table: Table,
    gauge: Gauge,
    arrivals: u64,
    started: Instant,
    timers_due: Instant,
    /// While draining, when the last stream must be gone.
    drain_by: Option<Instant>,
    /// Streams that are still to be shed, and by when.
    shedding: (usize, Instant),
    /// How many revocations have been acted on.
    revocations: u64,
    joiners: Admission<Ticket, Answer>,
    /// This worker's part of the metric.
    joiners_waiting: i64,
    /// Plaintext of the one stream that is being served.
    scratch: Vec<u8>,
    /// Ciphertext of one round, with where it goes and what follows.
    arena: Vec<u8>,
    transfers: Vec<Transfer>,
    flows: Vec<Flow>,
}

fn contain<T>(work: impl FnOnce() -> Result<T, End>) -> Result<T, End> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(End::Panic))
}

impl Fanout {
    pub fn new(worker: usize, shared: Arc<Shared>, driver: Box<dyn Driver>, inbox: mpsc::Receiver<Mail>) -> Self {
        let gauge = shared.metrics.worker_streams.get_or_create(&[("worker", worker)]).clone();
        let feeds = Feeds::new(shared);
        let (table, scratch, arena, transfers, flows) = Default::default();
        Self {
            worker,
            driver,
            inbox,
            feeds,
            table,
            gauge,
            arrivals: 0,
            started: Instant::now(),
            timers_due: Instant::now(),
            drain_by: None,
            shedding: (0, Instant::now()),
            revocations: 0,
            joiners: Admission::default(),
            joiners_waiting: 0,
            scratch,
            arena,
            transfers,
            flows,
        }
    }

    /// Returns when it has drained.
    pub async fn run(mut self) -> io::Result<()> {
        self.driver.start()?;
        let wake = doorbell(&*self.driver)?;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut naps = false;
        while self.drain_by.is_none() || self.table.len() > 0 || self.driver.is_busy() {
            let busy = !self.table.schedule.is_empty() || !naps && self.driver.is_busy();
            if !busy {
                self.driver.set_awaited(!naps)?;
            }
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(serval_relay::now()),
                Some(mail) = self.inbox.recv() => self.read_mail(mail),
                () = tokio::task::yield_now(), if busy => {}
                () = async { tokio::time::sleep(NAP).await }, if !busy && naps => {}
                ready = wake.readable(), if !busy && !naps => ready?.clear_ready(),
            }
            let now = serval_relay::now();
            naps = self.poll(now)? && self.table.schedule.is_empty() && !self.driver.is_busy();
            self.send_round(now)?;
            self.remove_ended();
            self.admit_joiners(now);
        }
        Ok(())
    }

    /// Takes all that is waiting, so that one send carries it.
    fn read_mail(&mut self, first: Mail) {
        let (now, mut next) = (serval_relay::now(), Some(first));
        let mut waiting = self.inbox.len();
        while let Some(mail) = next {
            match mail {
                Mail::Event(syncer, event) => {
                    self.feeds.logs[syncer as usize].apply(event);
                    self.table.sweep();
                }
                Mail::Answer(ticket, answer) => match &answer {
                    Answer::Ready(delivery) if delivery.encoded_bytes() > SEND_SIZE => {
                        self.joiners.push(ticket, answer)
                    }
                    _ => self.answer(ticket, answer, Lane::Urgent),
                },
                Mail::Shed(share) => {
                    self.shedding = ((self.table.len() as f64 * share).round() as usize, now.instant + SHED_TIME);
                }
                Mail::List(reply) => {
                    let describe = |stream: &mut Stream| {
                        let lag = stream.session.lag(&self.feeds.view(stream.ticket, &mut stream.client), now.instant);
                        stream.client.describe(stream.session.is_in_sync(), lag)
                    };
                    let _ = reply.send(self.table.streams().filter_map(describe).collect());
                }
                Mail::Arrival(arrival) => {
                    if let Err(error) = self.adopt(*arrival, now) {
                        tracing::error!(%error, "cannot take over a connection");
                    }
                }
                Mail::Drain => self.drain_by = Some(now.instant + self.feeds.shared.limits.drain_timeout),
            }
            next = waiting.checked_sub(1).and_then(|left| {
                waiting = left;
                self.inbox.try_recv().ok()
            });
        }
    }

    fn answer(&mut self, ticket: Ticket, answer: Answer, lane: Lane) {
        if let Some(stream) = self.table.holder(ticket) {
            stream.session.answer(answer);
            self.table.wake(lane, ticket.key);
        }
    }

    fn admit_joiners(&mut self, now: Now) {
        let is_joining = |ticket| self.table.holder(ticket).is_some_and(|stream| stream.turn != Turn::Idle);
        for (ticket, answer) in self.joiners.admit(now.instant, is_joining) {
            self.answer(ticket, answer, Lane::Bulk);
        }
    }

    fn adopt(&mut self, arrival: Arrival, now: Now) -> io::Result<()> {
        let Arrival { stream, mut early, transport, peer, grant, permit } = arrival;
        let (parts, key, limits) = (stream.into_parts()?, self.table.next_key(), &self.feeds.shared.limits);
        self.driver.attach(key, parts.socket)?;
        self.arrivals += 1;
        let id = (self.worker as u64) << 48 | self.arrivals;
        let timers = Timers {
            hello_timeout: limits.header_timeout,
            ping_interval: limits.ping_interval,
            pong_timeout: limits.pong_timeout,
            ..Timers::default()
        };
        let mut stream = Stream {
            session: ServerSession::new(id, transport, timers, now),
            tls: parts.tls,
            unsent: parts.unsent,
            turn: Turn::Idle,
            ticket: Ticket { worker: self.worker, key, id },
            client: Box::new(Client { peer, transport, grant, since: now.instant, greeting: None, _permit: permit }),
        };
        stream.session.align_pings(self.started + timers.ping_offset((key / PING_GROUP) as u64));
        self.feeds.shared.metrics.streams_opened.inc();
        if stream.client.is_revoked() {
            stream.session.close(Close::Revoked);
        }
        early.extend(parts.unread);
        let received = contain(|| Ok(stream.receive_plain(&mut early, &self.feeds, now)));
        self.table.insert(stream);
        self.table.after_input(key, received.map(|_| true));
        Ok(())
    }

    fn tick(&mut self, now: Now) {
        self.feeds.hand_over_samples();
        let (shared, table, waiting) = (&self.feeds.shared, &mut self.table, self.joiners.waiting() as i64);
        shared.health.beat(self.worker, table.len());
        self.gauge.set(table.len() as i64);
        shared.metrics.joins_waiting.inc_by(waiting - std::mem::replace(&mut self.joiners_waiting, waiting));
        if self.timers_due <= now.instant {
            self.timers_due = now.instant + (shared.limits.ping_interval / TIMER_SLOTS).saturating_sub(TICK / 2);
            table.tick(now);
        }

        let revocations = shared.front.revocations();
        if std::mem::replace(&mut self.revocations, revocations) != revocations {
            table.close_some(usize::MAX, &Close::Revoked, |stream| stream.client.is_revoked());
        }
        let share_of_this_tick = |count: usize, deadline: Instant| {
            count.div_ceil((deadline.saturating_duration_since(now.instant).div_duration_f64(TICK) as usize).max(1))
        };
        if let Some(deadline) = self.drain_by {
            table.close_some(share_of_this_tick(table.len(), deadline).max(MIN_DRAIN_RATE), &Close::Shutdown, |_| true);
        }
        let count = share_of_this_tick(self.shedding.0, self.shedding.1);
        self.shedding.0 -= count;
        table.close_some(count, &Close::Rebalanced, |stream| stream.client.is_agent() && stream.session.is_in_sync());
    }

    /// Returns whether there was any input.
    fn poll(&mut self, now: Now) -> io::Result<bool> {
        let (Self { driver, table, feeds, scratch, .. }, mut any) = (self, false);
        driver.poll(&mut |key, event| {
            let Some(stream) = table.get(key) else { return };
            match event {
                Event::Received(input) => {
                    let received = contain(|| stream.receive(input, scratch, feeds, now));
                    table.after_input(key, received);
                    any = true;
                }
                Event::Writable => {
                    stream.turn = Turn::Idle;
                    table.wake(Lane::Bulk, key);
                }
                Event::Ended(error) => table.end(key, error.unwrap_or(rustix::io::Errno::PIPE).into()),
            }
        })?;
        Ok(any)
    }

    /// Encrypts for a bounded number of streams, then sends to all of them at once.
    fn send_round(&mut self, now: Now) -> io::Result<()> {
        let Self { driver, table, feeds, scratch, arena, transfers, flows, .. } = self;
        arena.clear();
        for visits in 0.. {
            let Some(key) = table.next(Spent { visits, sends: transfers.len(), bytes: arena.len() }) else { break };
            let (Some(key), start) = (key, arena.len()) else { continue };
            let Some(stream) = table.get(key) else { continue };
            match contain(|| stream.prepare(arena, scratch, feeds, now)) {
                Ok(Flow::Idle) if arena.len() == start => table.rest(key, Turn::Idle),
                Ok(flow) => {
                    transfers.push(Transfer::new(key, start..arena.len()));
                    flows.push(flow);
                }
                Err(end) => table.end(key, end),
            }
        }
        if transfers.is_empty() {
            return Ok(());
        }

        let started = Instant::now();
        driver.send(arena, transfers)?;
        if let Some(syncer) = table.get(transfers[0].key).and_then(|stream| stream.session.syncer()) {
            feeds.sample((Summary::WriteLatency, syncer, started.elapsed().as_secs_f64() / transfers.len() as f64));
        }
        let mut total = 0;
        for (Transfer { key, bytes, result }, flow) in transfers.drain(..).zip(flows.drain(..)) {
            total += result.unwrap_or(0);
            match (result, flow) {
                (_, Flow::Closed(close)) => table.end(key, End::Session(close)),
                (Err(error), _) => table.end(key, error.into()),
                (Ok(sent), Flow::Idle) if sent == bytes.len() => table.rest(key, Turn::Idle),
                // Waiting for room before encrypting more means that a stalled client holds next to nothing here.
                (Ok(sent), _) => {
                    table.get(key).into_iter().for_each(|stream| stream.unsent = arena[bytes.clone()][sent..].to_vec());
                    match driver.await_writable(key) {
                        Ok(()) => table.rest(key, Turn::AwaitingRoom),
                        Err(error) => table.end(key, End::Socket(error)),
                    }
                }
            }
        }
        feeds.shared.metrics.stream_sent_bytes.inc_by(total as u64);
        feeds.shared.metrics.updates_delivered.inc_by(feeds.delivered.take());
        Ok(())
    }

    fn remove_ended(&mut self) {
        while let Some((key, stream, end)) = self.table.pop_ended() {
            self.driver.detach(key);
            stream.finish(end, &self.feeds.shared.metrics);
        }
    }
}
