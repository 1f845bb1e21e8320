//! The server's side of a Typha connection. It owns no queue and, when idle, no buffer.

mod close;
mod reader;
mod resume;

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

pub use close::Close;
use reader::{Next, Reader};

use crate::{
    Now, WireError,
    codec::Decoder,
    feed::{Answer, Delivery, Log, Want},
    health::Faults,
    keys,
    limits::{
        EARLY_PING_PARTS, MAX_CLIENT_BYTES_PER_PING, MAX_CLIENT_PINGS_PER_PING, REFUSAL_HOLD, RESTART_HOLD, STALE_AFTER,
    },
    message::{
        self, ClientHello, Compression, Message, ServerHello, SyncStatus, SyncerType, Timestamp, Update, UpdateType,
    },
    websocket::{self, Deframer, Event, Transport},
};

#[derive(Debug, Clone, Copy)]
pub struct Timers {
    pub hello_timeout: Duration,
    pub ping_interval: Duration,
    /// How long a client may show no life: no pong, no ACK and no progress through a backlog.
    pub pong_timeout: Duration,
    /// How long a client that has just started waits for InSync while the view is stale. It keeps its old rules
    /// meanwhile, which may be newer.
    pub stale_hold: Duration,
}

impl Default for Timers {
    /// Typha's own, but for the pong: 50 s notices a black hole within a minute.
    fn default() -> Self {
        Self {
            hello_timeout: Duration::from_secs(10),
            ping_interval: Duration::from_secs(10),
            pong_timeout: Duration::from_secs(50),
            stale_hold: Duration::ZERO,
        }
    }
}

impl Timers {
    /// A part of the ping interval. Multiplying by the golden ratio spreads consecutive numbers evenly over it.
    pub fn ping_offset(&self, number: u64) -> Duration {
        self.ping_interval.mul_f64((number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as f64 / 65_536.0)
    }
}

/// What a session reads from and reports to.
pub trait Source {
    fn log(&self, syncer: SyncerType) -> &Log;
    /// The answer comes back through [`ServerSession::answer`]. A session has one request open at most.
    fn request(&self, syncer: SyncerType, want: Want);
    /// False where the content comes from here, as in a stand-in for Typha. It then announces no extension.
    fn is_relay(&self) -> bool {
        true
    }

    /// The last in-sync contact with Typha, if there was any.
    fn contact(&self, syncer: SyncerType) -> Option<Instant>;

    fn notice(&self, notice: Notice<'_>);
}

#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// Also the cue to open that syncer's upstream.
    Hello(&'a ClientHello),
    Delivered {
        syncer: SyncerType,
        delivery: &'a Delivery,
        in_sync: bool,
    },
    /// The client is getting a difference from what it held, or else a snapshot.
    Joined {
        resumed: bool,
    },
    InSync(SyncerType),
    /// An agent has said which Felix it serves.
    FelixVersion(&'a str),
    /// The round trip of a ping.
    Pong(SyncerType, Duration),
    /// An agent has said what keeps its host from enforcing policy. This replaces what it said before.
    Health(Faults),
}

/// What is left after [`ServerSession::transmit`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Flow {
    /// Nothing, until input, an event, an answer or the deadline.
    Idle,
    /// Call again when the socket has room.
    More,
    /// Send what was written, if the socket takes it at once, and close.
    Closed(Close),
}

#[derive(Debug)]
pub struct ServerSession {
    deframer: Option<Deframer>,
    decoder: Decoder,
    state: State,
}

#[derive(Debug)]
struct State {
    id: u64,
    transport: Transport,
    timers: Timers,
    phase: Phase,
    /// `None` before the hello.
    reader: Option<Reader>,
    /// Messages for this client alone, waiting for the end of a shared piece.
    private: Vec<u8>,
    /// The latest WebSocket ping that is not answered yet.
    websocket_ping: Option<Box<[u8]>>,
    /// When the phase ends, unless the client shows life.
    expires: Instant,
    next_ping: Instant,
    /// Whether the caller has said when pings go.
    pings_are_aligned: bool,
    /// One ping waits at most, however long the socket stays full.
    ping_due: bool,
    /// Whether the hello gave no age, or one that made this server look stale.
    age_is_outdated: bool,
    bytes_since_ping: usize,
    pings_since_ping: u8,
}

#[derive(Debug)]
enum Phase {
    AwaitHello,
    /// The client's decoder reads ahead, so nothing may follow a restart until it is acknowledged.
    AwaitAck,
    Streaming,
    /// Felix was told to exit, for this reason. It gets only pings.
    AwaitExit(Close),
    Refusing(Close),
    Closed(Close),
}

impl ServerSession {
    pub fn new(id: u64, transport: Transport, timers: Timers, now: Now) -> Self {
        Self {
            deframer: (transport == Transport::WebSocket).then(Deframer::from_client),
            decoder: Decoder::from_client(),
            state: State {
                id,
                transport,
                timers,
                phase: Phase::AwaitHello,
                reader: None,
                private: Vec::new(),
                websocket_ping: None,
                expires: now.instant + timers.hello_timeout,
                next_ping: now.instant,
                pings_are_aligned: false,
                ping_due: false,
                age_is_outdated: false,
                bytes_since_ping: 0,
                pings_since_ping: 0,
            },
        }
    }

    /// Pings go a whole number of intervals from `at`, so that a caller can serve sessions in groups. Otherwise each
    /// session has a time of its own. Call it before any input.
    pub fn align_pings(&mut self, at: Instant) {
        (self.state.next_ping, self.state.pings_are_aligned) = (at, true);
    }

    /// Takes received bytes. Returns whether there is now something to transmit.
    pub fn receive(&mut self, bytes: &mut [u8], now: Now, source: &impl Source) -> bool {
        self.charge(bytes.len());
        let Self { deframer, decoder, state } = self;
        if matches!(state.phase, Phase::Refusing(_) | Phase::Closed(_)) {
            return true;
        }
        let mut handle = |event: Event<'_>| match event {
            Event::Data(data) => {
                decoder.push(data);
                while decoder.next(|message| state.handle(message, now, source))?.transpose()?.is_some() {}
                Ok(())
            }
            Event::Ping(_) if state.pings_since_ping == MAX_CLIENT_PINGS_PER_PING => Err(Close::Flood),
            Event::Ping(payload) => {
                state.pings_since_ping += 1;
                state.websocket_ping = Some(payload.into());
                Ok(())
            }
            Event::Close(..) => Err(Close::ByClient),
        };
        let result = match deframer {
            Some(deframer) => deframer.feed(bytes, handle),
            None => handle(Event::Data(bytes)),
        };
        match result {
            Err(close @ Close::Wire(WireError::Unknown { .. })) => state.refuse(close, now),
            Err(close) => state.close(close),
            Ok(()) => {
                let joining = state.reader.as_ref().is_some_and(|reader| !reader.is_in_sync());
                return joining || !state.private.is_empty() || state.websocket_ping.is_some();
            }
        }
        true
    }

    /// Counts received bytes that never reach the session, such as TLS records, against the client's allowance.
    pub fn charge(&mut self, bytes: usize) {
        self.state.bytes_since_ping += bytes;
        if self.state.bytes_since_ping > MAX_CLIENT_BYTES_PER_PING {
            self.state.close(Close::Flood);
        }
    }

    pub fn answer(&mut self, answer: Answer) {
        if let Some(reader) = &mut self.state.reader {
            reader.answer(answer);
        }
    }

    /// Ends the session. The next [`Self::transmit`] tells the client why.
    pub fn close(&mut self, reason: Close) {
        self.state.close(reason);
    }

    /// Makes a Felix that is in sync exit with its rules in place, so that its next process reads its settings anew.
    /// Returns false, and does nothing, while part of a delivery is still to be sent: Felix would program half of it.
    pub fn restart_client(&mut self, now: Now) -> bool {
        let is_whole = self.state.reader.as_ref().is_some_and(|reader| reader.is_in_sync() && !reader.owes_progress());
        let may_restart = is_whole && matches!(self.state.phase, Phase::Streaming);
        if may_restart {
            self.state.tell_to_exit(Close::NewSettings, now);
        }
        may_restart
    }

    /// Makes a ping due at once. The regular ones keep their times.
    pub fn ping(&mut self) {
        let state = &mut self.state;
        (state.bytes_since_ping, state.pings_since_ping, state.ping_due) = (0, 0, true);
    }

    /// Why the session has ended. A caller whose socket is full closes it without another transmit.
    pub fn closed(&self) -> Option<&Close> {
        if let Phase::Closed(reason) = &self.state.phase { Some(reason) } else { None }
    }

    /// `None` before the hello.
    pub fn syncer(&self) -> Option<SyncerType> {
        self.state.reader.as_ref().map(|reader| reader.syncer)
    }

    pub fn is_in_sync(&self) -> bool {
        self.state.reader.as_ref().is_some_and(Reader::is_in_sync)
    }

    /// How long the oldest change that the client is still to be sent has waited.
    pub fn lag(&self, source: &impl Source, now: Instant) -> Duration {
        let since = self.state.reader.as_ref().and_then(|reader| reader.behind_since(source.log(reader.syncer)));
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    /// When to call [`Self::tick`].
    pub fn deadline(&self) -> Instant {
        let state = &self.state;
        let ping = state.pings().then_some(state.next_ping);
        let retry = state.reader.as_ref().and_then(Reader::retry_at);
        [ping, retry].into_iter().flatten().fold(state.expires, Instant::min)
    }

    /// Acts on the timers. Transmit afterwards.
    pub fn tick(&mut self, now: Now) {
        let state = &mut self.state;
        if let Some(reader) = &mut state.reader {
            reader.tick(now.instant);
        }
        if state.expires <= now.instant {
            state.close(match &state.phase {
                Phase::AwaitHello => Close::NoHello,
                Phase::AwaitAck => Close::NoAck,
                Phase::Streaming => Close::NoPong,
                Phase::AwaitExit(reason) | Phase::Refusing(reason) | Phase::Closed(reason) => reason.clone(),
            });
        } else if state.pings() && state.next_ping <= now.instant {
            state.start_ping(now.instant);
        }
    }

    /// Appends what is due: about `budget` bytes at most. Call it only when everything before has been sent.
    pub fn transmit(&mut self, source: &impl Source, now: Now, out: &mut Vec<u8>, budget: usize) -> Flow {
        let (state, start, end) = (&mut self.state, out.len(), out.len() + budget);
        state.reader.iter_mut().for_each(Reader::begin_send);
        let mut ping_may_ride = state.ping_may_ride(now.instant);
        loop {
            if state.reader.as_ref().is_none_or(Reader::at_boundary) {
                if std::mem::take(&mut state.ping_due) && state.pings() {
                    state.send(&Message::Ping { time: now.wall.into(), age: state.age(source, now.instant) });
                }
                state.flush_private(out);
            }
            let reader = match (&state.phase, &mut state.reader) {
                (Phase::Closed(reason), _) => return Flow::Closed(reason.clone()),
                (Phase::Streaming, Some(reader)) => reader,
                _ => return Flow::Idle,
            };
            let Some(room @ 1..) = end.checked_sub(out.len()) else {
                // Pings queue behind a backlog, so taking a whole budget counts as life.
                state.expires = now.instant + state.timers.pong_timeout;
                return Flow::More;
            };
            match reader.next(source, state.transport, now.instant, out, room) {
                Next::Idle if out.len() > start && std::mem::take(&mut ping_may_ride) => state.start_ping(now.instant),
                Next::Idle => return Flow::Idle,
                Next::Progress => {}
                Next::Send(message) => state.send(&message),
                Next::SendInSync => {
                    source.notice(Notice::InSync(reader.syncer));
                    let age = state.age(source, now.instant);
                    if age.is_some_and(|age| state.age_is_outdated || age > STALE_AFTER / 2) {
                        state.send(&Message::Ping { time: now.wall.into(), age });
                    }
                    state.send(&Message::SyncStatus(SyncStatus::InSync));
                }
                Next::Restart { then_in_sync } => {
                    state.tell_to_exit(Close::FormatChanged, now);
                    if then_in_sync {
                        state.send(&Message::SyncStatus(SyncStatus::InSync));
                    }
                }
                Next::Close(Close::OldClient) => state.refuse(Close::OldClient, now),
                Next::Close(reason) => state.close(reason),
            }
        }
    }
}

impl State {
    fn handle(&mut self, message: Message<'_>, now: Now, source: &impl Source) -> Result<(), Close> {
        match (message, &self.phase) {
            (Message::ClientHello(hello), Phase::AwaitHello) => self.greet(&hello, now, source),
            (Message::Ack, Phase::AwaitAck) => self.start_compressing(now),
            (Message::Pong { ping, .. }, Phase::Streaming) => {
                if !self.reader.as_ref().is_some_and(Reader::owes_progress) {
                    self.expires = now.instant + self.timers.pong_timeout;
                }
                if let Some((reader, round_trip)) = self.reader.as_ref().zip(Timestamp::from(now.wall).since(ping)) {
                    source.notice(Notice::Pong(reader.syncer, round_trip.min(self.timers.pong_timeout)));
                }
            }
            (Message::Sketch(sketch), Phase::Streaming) => {
                self.reader.iter_mut().try_for_each(|reader| reader.take_sketch(sketch))?;
            }
            (Message::FelixVersion(version), Phase::Streaming) => source.notice(Notice::FelixVersion(&version)),
            (Message::Health { felix_version, faults }, Phase::Streaming) => {
                if !felix_version.is_empty() {
                    source.notice(Notice::FelixVersion(&felix_version));
                }
                source.notice(Notice::Health(faults));
            }
            (_, Phase::Refusing(_)) | (Message::Pong { .. }, Phase::AwaitExit(_)) => {}
            (message, _) => return Err(WireError::Unexpected(message.name()).into()),
        }
        Ok(())
    }

    fn greet(&mut self, hello: &ClientHello, now: Now, source: &impl Source) {
        static GREETING_PREAMBLE: LazyLock<Vec<u8>> = LazyLock::new(message::greeting_preamble);
        source.notice(Notice::Hello(hello));
        let reader = self.reader.insert(Reader::new(hello, self.timers.stale_hold, now.instant));
        if !reader.can_read(source.log(hello.syncer)) {
            return self.refuse(Close::OldClient, now);
        }
        let (mut greeting, age) = (Vec::with_capacity(512), self.age(source, now.instant));
        let extended = hello.stages_resyncs && source.is_relay();
        match self.compression() {
            Compression::None => message::server_preamble(&mut greeting),
            _ => greeting.extend_from_slice(&GREETING_PREAMBLE),
        }
        self.age_is_outdated = age.is_none_or(|age| age > STALE_AFTER / 2);
        Message::ServerHello(ServerHello {
            version: concat!("serval v", env!("CARGO_PKG_VERSION")).to_owned(),
            syncer: hello.syncer,
            supports_node_resource_updates: true,
            connection_id: self.id,
            extended,
            age,
        })
        .encode(&mut greeting);
        match self.compression() {
            Compression::None => self.start_streaming(now),
            compression => {
                Message::DecoderRestart(compression).encode(&mut greeting);
                (self.phase, self.expires) = (Phase::AwaitAck, now.instant + self.timers.pong_timeout);
            }
        }
        self.queue(&greeting);
        if matches!(self.phase, Phase::AwaitAck) && extended && hello.skips_ack {
            self.start_compressing(now);
        }
    }

    fn start_compressing(&mut self, now: Now) {
        // The same for every client, and for either compression at this size.
        static START: LazyLock<Vec<u8>> = LazyLock::new(|| {
            let (mut preamble, mut payload) = (Vec::new(), Vec::new());
            message::server_preamble(&mut preamble);
            Compression::Snappy.start_stream(&mut payload);
            Compression::Snappy.compress(&preamble, &mut payload);
            payload
        });
        self.queue(&START);
        self.start_streaming(now);
    }

    fn start_streaming(&mut self, now: Now) {
        (self.phase, self.expires) = (Phase::Streaming, now.instant + self.timers.pong_timeout);
        let interval = self.timers.ping_interval;
        if !self.pings_are_aligned {
            // Hosts that join together must not all be pinged together for ever.
            self.next_ping = now.instant + self.timers.ping_offset(self.id);
        } else if let Some(since) = now.instant.checked_duration_since(self.next_ping) {
            let passed = since.as_nanos().checked_rem(interval.as_nanos()).unwrap_or(0);
            self.next_ping = now.instant + interval - Duration::from_nanos_u128(passed);
        }
    }

    /// How old this client's view is, or will be once it is in sync. Only an agent is told.
    fn age(&self, source: &impl Source, now: Instant) -> Option<Duration> {
        let reader = self.reader.as_ref().filter(|reader| reader.stages_resyncs)?;
        let behind = reader.behind_since(source.log(reader.syncer)).filter(|_| reader.is_in_sync());
        let contact = source.contact(reader.syncer)?;
        Some(now.saturating_duration_since(behind.map_or(contact, |since| since.min(contact))))
    }

    fn start_ping(&mut self, now: Instant) {
        // Counted from when it was due, so that one that goes early or late does not change the pace.
        let interval = self.timers.ping_interval;
        self.next_ping = (self.next_ping + interval).max(now + interval / 2);
        (self.bytes_since_ping, self.pings_since_ping, self.ping_due) = (0, 0, true);
    }

    /// Whether a ping is due so soon that it should share a send with what is going out now.
    fn ping_may_ride(&self, now: Instant) -> bool {
        let Timers { ping_interval, pong_timeout, .. } = self.timers;
        self.next_ping <= now + ping_interval / EARLY_PING_PARTS
            // The gap to the next one grows, and its pong must still be in time.
            && pong_timeout / 2 >= ping_interval
            && self.reader.as_ref().is_some_and(Reader::is_in_sync)
    }

    fn pings(&self) -> bool {
        matches!(self.phase, Phase::Streaming | Phase::AwaitExit(_))
    }

    fn compression(&self) -> Compression {
        self.reader.as_ref().map_or(Compression::None, |reader| reader.compression)
    }

    fn send(&mut self, message: &Message<'_>) {
        let (mut plain, mut payload) = (Vec::with_capacity(128), Vec::with_capacity(128));
        message.encode(&mut plain);
        self.compression().compress(&plain, &mut payload);
        self.queue(&payload);
    }

    fn queue(&mut self, payload: &[u8]) {
        match self.transport {
            Transport::WebSocket => websocket::binary(&mut self.private, payload, None),
            Transport::Raw => self.private.extend_from_slice(payload),
        }
    }

    fn flush_private(&mut self, out: &mut Vec<u8>) {
        if !self.private.is_empty() {
            out.append(&mut std::mem::take(&mut self.private));
        }
        if let Some(payload) = self.websocket_ping.take() {
            websocket::pong(out, &payload, None);
        }
        if let (Phase::Closed(reason), Transport::WebSocket) = (&self.phase, self.transport) {
            websocket::close(out, reason.websocket_code(), &reason.to_string());
        }
    }

    fn tell_to_exit(&mut self, reason: Close, now: Now) {
        let has_ready_key = self.reader.as_ref().is_some_and(|reader| reader.has_ready_key);
        let kind = if has_ready_key { UpdateType::Updated } else { UpdateType::New };
        self.send(&Message::Updates(vec![Update { key: keys::READY, value: b"false", kind, ..Update::default() }]));
        (self.phase, self.expires) = (Phase::AwaitExit(reason), now.instant + RESTART_HOLD);
    }

    fn refuse(&mut self, reason: Close, now: Now) {
        (self.phase, self.expires) = (Phase::Refusing(reason), now.instant + REFUSAL_HOLD);
    }

    /// The first reason stands, also when the client leaves while it is being refused or restarted.
    fn close(&mut self, reason: Close) {
        self.phase = Phase::Closed(match &self.phase {
            Phase::Refusing(first) | Phase::Closed(first) => first.clone(),
            Phase::AwaitExit(first) if reason == Close::ByClient => first.clone(),
            _ => reason,
        });
    }
}
