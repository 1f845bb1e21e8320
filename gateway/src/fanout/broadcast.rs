//! The broadcast: it takes streams in, reads what they say, and sends each what it lacks.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    time::{Duration, Instant},
};

use serval_protocol::{
    Now,
    feed::{
        self, CatchupAnswer,
        scoped::{RoutedChange, Subscription},
    },
    message::SyncerType,
    server::{CloseReason, ServerSession, Timers, Transmitted},
};
use serval_report::HostQuestion;

use super::{
    admission::JoinAdmission,
    client::Client,
    feeds::Feeds,
    mail::{Arrival, PageRequest, StreamId},
    schedule::{SendQueue, Spent},
    scopes::Scopes,
    stream::{HostStream, SEND_SIZE, SHARES_A_SEND, StreamEnd, Turn},
    table::StreamTable,
};
use crate::{
    driver::{Driver, SocketEvent, SocketKey, Transfer},
    metrics::TyphaSummary,
};

/// Timers are looked at this often in a ping interval.
const TIMER_SLOTS: u32 = 20;
/// Streams with neighbouring keys that are pinged together. They lie close in memory, ours and the kernel's, and
/// most of a ping's cost is in fetching that.
const PING_GROUP: usize = 512;
/// A stream that lags by more than this shares the turns of the joiners. Otherwise a broadcast would carry a full send
/// for each such stream, and the hosts that are up to date would wait for all of them.
const STRAGGLER_LAG: Duration = Duration::from_secs(5);

pub struct Fanout {
    pub(super) worker: usize,
    pub(super) driver: Box<dyn Driver>,
    pub(super) feeds: Feeds,
    pub(super) table: StreamTable,
    timers: Timers,
    arrivals: u64,
    started: Instant,
    pub(super) timers_due: Instant,
    joiners: JoinAdmission<StreamId, CatchupAnswer>,
    /// This worker's part of the metric.
    joiners_waiting: i64,
    /// Streams whose greeting waits, until the next tick at most, so that it shares a send with their scope.
    holding: Vec<SocketKey>,
    /// Plaintext of the one stream that is being served.
    scratch: Vec<u8>,
    /// Ciphertext of one round, with where it goes and what follows.
    arena: Vec<u8>,
    transfers: Vec<Transfer>,
    flows: Vec<Transmitted>,
}

fn contain<T>(work: impl FnOnce() -> Result<T, StreamEnd>) -> Result<T, StreamEnd> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(StreamEnd::Panic))
}

impl Fanout {
    pub fn new(worker: usize, driver: Box<dyn Driver>, feeds: Feeds, timers: Timers) -> Self {
        Self {
            worker,
            driver,
            feeds,
            table: StreamTable::default(),
            timers,
            arrivals: 0,
            started: Instant::now(),
            timers_due: Instant::now(),
            joiners: JoinAdmission::default(),
            joiners_waiting: 0,
            holding: Vec::new(),
            scratch: Vec::new(),
            arena: Vec::new(),
            transfers: Vec::new(),
            flows: Vec::new(),
        }
    }

    /// Adds an event to this worker's log, and gives every stream that reads it a turn.
    pub(super) fn publish(&mut self, syncer: SyncerType, event: feed::FeedEvent) {
        self.feeds.logs[syncer as usize].apply(event);
        match &self.feeds.scopes {
            None => self.table.sweep(),
            Some(scopes) => scopes.unscoped.borrow().iter().for_each(|&key| self.table.wake(SendQueue::Urgent, key)),
        }
    }

    /// Adds runs to this worker's log of them, and gives a turn to the streams that they concern.
    pub(super) fn route(&mut self, routed: RoutedChange) {
        let Some(scopes) = &mut self.feeds.scopes else { return };
        if scopes.log.apply(routed, |key| self.table.wake(SendQueue::Urgent, key)) {
            self.table.sweep();
        }
    }

    pub(super) fn subscribe(&mut self, ticket: StreamId, subscription: Subscription) {
        if let (Some(scopes), Some(_)) = (&mut self.feeds.scopes, self.table.holder(ticket)) {
            scopes.log.subscribe(ticket.key, subscription);
        }
    }

    /// Gives a stream what it asked its hub for. An answer that takes more than one send waits for admission.
    pub(super) fn answer(&mut self, ticket: StreamId, answer: CatchupAnswer) {
        match &answer {
            CatchupAnswer::Ready(delivery) if delivery.encoded_bytes() > SEND_SIZE => self.joiners.push(ticket, answer),
            _ => self.deliver(ticket, answer, SendQueue::Urgent),
        }
    }

    pub(super) fn ask_page(&mut self, request: PageRequest) {
        let key = request.stream.key;
        let Some(stream) = self.table.holder(request.stream) else { return };
        let question = HostQuestion::Flows(request.question.clone());
        if stream.session.ask(self.feeds.open_pages.get_mut().add(request), question) {
            self.table.wake(SendQueue::Urgent, key);
        }
    }

    fn give_up_on_pages(&mut self, now: Instant) {
        let ended = self.feeds.open_pages.get_mut().give_up(now, |ticket| self.table.holder(ticket).is_some());
        for (number, ticket) in ended {
            if self.table.holder(ticket).is_some_and(|stream| stream.session.withdraw(number)) {
                self.table.wake(SendQueue::Urgent, ticket.key);
            }
        }
    }

    /// Reads what has come, and sends one round. Returns whether there was input and none of it needed an answer.
    pub(super) fn turn(&mut self, now: Now) -> io::Result<bool> {
        let only_listened = self.poll(now)? && self.table.schedule.is_empty() && !self.driver.is_busy();
        self.send_round(now, true)?;
        self.remove_ended();
        self.admit_joiners(now);
        Ok(only_listened)
    }

    /// Sends one round on a thread that is not the worker's.
    pub(super) fn send_from_elsewhere(&mut self, now: Now) -> io::Result<()> {
        self.send_round(now, false)
    }

    /// Whether a turn would find nothing to do.
    pub(super) fn is_idle(&mut self) -> bool {
        self.table.schedule.is_empty()
            && !self.table.has_ended()
            && self.joiners.waiting() == 0
            && !self.driver.is_busy()
    }

    /// Whether something waits for the next tick.
    pub(super) fn awaits_tick(&self) -> bool {
        let has_ended = self.feeds.scopes.as_ref().is_some_and(|scopes| !scopes.ended.is_empty());
        has_ended || !self.holding.is_empty() || self.joiners.waiting() > 0 || self.joiners_waiting > 0
    }

    /// Acts on the streams' timers, and hands over what has been measured.
    pub(super) fn tick(&mut self, now: Now) {
        self.feeds.hand_over_samples();
        self.feeds.scopes.iter_mut().for_each(Scopes::hand_over_ended);
        for key in self.holding.drain(..) {
            if self.table.get(key).is_some_and(|stream| !stream.unsent.is_empty()) {
                self.table.wake(SendQueue::Urgent, key);
            }
        }
        let waiting = self.joiners.waiting() as i64;
        self.feeds.metrics.joins_waiting.inc_by(waiting - std::mem::replace(&mut self.joiners_waiting, waiting));
        if self.timers_due <= now.instant {
            self.timers_due = now.instant + self.timers.ping_interval / TIMER_SLOTS;
            self.table.tick(now);
            self.give_up_on_pages(now.instant);
            if let Some(scopes) = &mut self.feeds.scopes {
                scopes.note_first_due(self.worker);
            }
        }
    }

    pub(super) fn adopt(&mut self, arrival: Arrival, now: Now) -> io::Result<()> {
        let Arrival { stream, mut early, transport, peer, lease, place } = arrival;
        let parts = stream.into_parts()?;
        let key = self.table.next_key();
        self.driver.attach(key, parts.socket)?;
        self.arrivals += 1;
        let id = (self.worker as u64) << 48 | self.arrivals;
        let mut stream = HostStream {
            session: ServerSession::new(id, transport, self.timers, now),
            tls: parts.tls,
            unsent: parts.unsent,
            turn: Turn::Idle,
            ticket: StreamId { worker: self.worker, key, id },
            client: Box::new(Client {
                peer,
                transport,
                lease,
                since: now.instant,
                greeting: None,
                report: None,
                place,
            }),
        };
        stream.session.align_pings(self.started + self.timers.ping_offset((key / PING_GROUP) as u64));
        self.feeds.metrics.streams_opened.inc();
        if stream.client.is_revoked() {
            stream.session.close(CloseReason::Revoked);
        }
        early.extend(parts.unread);
        let received = contain(|| Ok(stream.receive_plain(&mut early, &self.feeds, now)));
        self.table.insert(stream);
        self.table.after_input(key, received.map(|_| true));
        Ok(())
    }

    /// Ends every stream whose grant is revoked, so that it is sent no more policy.
    pub(super) fn end_revoked(&mut self) {
        let revoked = self.table.streams().filter(|stream| stream.client.is_revoked());
        for key in Vec::from_iter(revoked.map(|stream| stream.ticket.key)) {
            let Some(stream) = self.table.get(key) else { continue };
            stream.session.close(CloseReason::Revoked);
            if stream.turn == Turn::AwaitingRoom || !stream.unsent.is_empty() {
                // The close frame could only go behind the policy that is waiting, here or in the kernel.
                self.driver.discard_on_close(key);
                self.table.end(key, StreamEnd::Session(CloseReason::Revoked));
            } else {
                self.table.wake(SendQueue::Urgent, key);
            }
        }
    }

    fn deliver(&mut self, ticket: StreamId, answer: CatchupAnswer, queue: SendQueue) {
        if let Some(stream) = self.table.holder(ticket) {
            stream.session.answer(answer);
            self.table.wake(queue, ticket.key);
        }
    }

    fn admit_joiners(&mut self, now: Now) {
        let is_joining = |ticket| self.table.holder(ticket).is_some_and(|stream| stream.turn != Turn::Idle);
        for (ticket, answer) in self.joiners.admit(now.instant, is_joining) {
            self.deliver(ticket, answer, SendQueue::Bulk);
            self.table.exclude_from_sweeps(ticket.key);
        }
    }

    /// Returns whether there was any input.
    fn poll(&mut self, now: Now) -> io::Result<bool> {
        let (Self { driver, table, feeds, scratch, .. }, mut any) = (self, false);
        driver.poll(&mut |key, event| {
            let Some(stream) = table.get(key) else { return };
            match event {
                SocketEvent::Received(input) => {
                    let received = contain(|| stream.receive(input, scratch, feeds, now));
                    table.after_input(key, received);
                    any = true;
                }
                SocketEvent::Writable => {
                    stream.turn = Turn::Idle;
                    let lag = stream.session.lag(&feeds.view(stream.ticket, &mut stream.client), now.instant);
                    table.wake(SendQueue::Bulk, key);
                    if lag > STRAGGLER_LAG {
                        table.exclude_from_sweeps(key);
                    }
                }
                SocketEvent::Ended(error) => table.end(key, error.unwrap_or(rustix::io::Errno::PIPE).into()),
            }
        })?;
        Ok(any)
    }

    /// Encrypts for a bounded number of streams, then sends to all of them at once.
    fn send_round(&mut self, now: Now, is_on_worker: bool) -> io::Result<()> {
        let Self { driver, table, feeds, holding, scratch, arena, transfers, flows, .. } = self;
        arena.clear();
        for visits in 0.. {
            let Some(key) = table.next(Spent { visits, sends: transfers.len(), bytes: arena.len() }) else { break };
            let (Some(key), start) = (key, arena.len()) else { continue };
            let Some(stream) = table.get(key) else { continue };
            let prepared = contain(|| stream.prepare(arena, scratch, feeds, now));
            let has_asked = feeds.scopes.as_ref().is_some_and(|scopes| scopes.has_asked.take());
            let may_hold = has_asked && is_on_worker && !stream.session.is_in_sync();
            match prepared {
                Ok(Transmitted::Idle) if arena.len() == start => table.rest(key, Turn::Idle),
                Ok(Transmitted::Idle) if may_hold && arena.len() - start <= SHARES_A_SEND => {
                    stream.unsent = arena.drain(start..).collect();
                    holding.push(key);
                    table.rest(key, Turn::Idle);
                }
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
        match is_on_worker {
            true => driver.send(arena, transfers)?,
            false => driver.send_each(arena, transfers),
        }
        if let Some(syncer) = table.get(transfers[0].key).and_then(|stream| stream.session.syncer()) {
            feeds.sample((
                TyphaSummary::WriteLatency,
                syncer,
                started.elapsed().as_secs_f64() / transfers.len() as f64,
            ));
        }
        let mut total = 0;
        for (Transfer { key, bytes, result }, flow) in transfers.drain(..).zip(flows.drain(..)) {
            total += result.unwrap_or(0);
            match (result, flow) {
                (_, Transmitted::Closed(close)) => table.end(key, StreamEnd::Session(close)),
                (Err(error), _) => table.end(key, error.into()),
                (Ok(sent), Transmitted::Idle) if sent == bytes.len() => table.rest(key, Turn::Idle),
                // Waiting for room before encrypting more means that a stalled client holds next to nothing here.
                (Ok(sent), _) => {
                    if let Some(stream) = table.get(key) {
                        stream.unsent = arena[bytes][sent..].to_vec();
                    }
                    match driver.await_writable(key) {
                        Ok(()) => table.rest(key, Turn::AwaitingRoom),
                        Err(error) => table.end(key, StreamEnd::Socket(error)),
                    }
                }
            }
        }
        feeds.metrics.stream_sent_bytes.inc_by(total as u64);
        feeds.metrics.updates_delivered.inc_by(feeds.delivered.take());
        Ok(())
    }

    fn remove_ended(&mut self) {
        while let Some((key, stream, end)) = self.table.pop_ended() {
            self.driver.detach(key);
            if let Some(scopes) = &mut self.feeds.scopes {
                scopes.leave(stream.ticket, &stream.client);
            }
            stream.finish(end, &self.feeds.metrics);
        }
    }
}
