//! What a server says to one client alone: the handshake, pings, the order to exit and the close.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use serval_calico::key;
use serval_report::{HostQuestion, HostReply};

use super::{
    close::CloseReason,
    questions::Questions,
    reader::{ClientKind, FeedReader},
    source::{Notice, Source},
    timers::Timers,
};
use crate::{
    Now, WireError,
    limits::{EARLY_PING_PARTS, FLOW_REPLY_ALLOWANCE, REFUSAL_HOLD, RESTART_HOLD, STALE_AFTER},
    message::{self, ClientHello, Compression, Message, ServerHello, SyncStatus, Timestamp, Update, UpdateType},
    websocket::{self, Transport},
};

/// All of a session but its decoders, so that it can act on a message that borrows from them.
#[derive(Debug)]
pub(super) struct ServerDialogue {
    id: u64,
    pub(super) transport: Transport,
    pub(super) timers: Timers,
    pub(super) phase: SessionPhase,
    /// `None` before the hello.
    pub(super) reader: Option<FeedReader>,
    /// Messages for this client alone, waiting for the end of a shared piece.
    pub(super) private: Vec<u8>,
    /// The latest WebSocket ping that is not answered yet.
    pub(super) websocket_ping: Option<Box<[u8]>>,
    /// When the phase ends, unless the client shows life.
    pub(super) expires: Instant,
    pub(super) next_ping: Instant,
    /// Whether the caller has said when pings go.
    pub(super) pings_are_aligned: bool,
    /// One ping waits at most, however long the socket stays full.
    pub(super) ping_due: bool,
    /// Whether the hello gave no age, or one that made this server look stale.
    age_is_outdated: bool,
    pub(super) bytes_since_ping: usize,
    pub(super) pings_since_ping: u8,
    /// `None` while there is nothing to remember of any question to this client.
    pub(super) questions: Option<Box<Questions>>,
}

#[derive(Debug)]
pub(super) enum SessionPhase {
    AwaitHello,
    /// The client's decoder reads ahead, so nothing may follow a restart until it is acknowledged.
    AwaitAck,
    Streaming,
    /// Felix was told to exit, for this reason. It gets only pings.
    AwaitExit(CloseReason),
    Refusing(CloseReason),
    Closed(CloseReason),
}

impl ServerDialogue {
    pub(super) fn new(id: u64, transport: Transport, timers: Timers, now: Now) -> Self {
        Self {
            id,
            transport,
            timers,
            phase: SessionPhase::AwaitHello,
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
            questions: None,
        }
    }

    pub(super) fn handle(&mut self, message: Message<'_>, now: Now, source: &impl Source) -> Result<(), CloseReason> {
        match (message, &self.phase) {
            (Message::ClientHello(hello), SessionPhase::AwaitHello) => self.greet(&hello, now, source),
            (Message::Ack, SessionPhase::AwaitAck) => self.start_compressing(now),
            (Message::Pong { ping, .. }, SessionPhase::Streaming) => {
                if !self.reader.as_ref().is_some_and(FeedReader::owes_progress) {
                    self.expires = now.instant + self.timers.pong_timeout;
                }
                if let Some((reader, round_trip)) = self.reader.as_ref().zip(Timestamp::from(now.wall).since(ping)) {
                    source.notice(Notice::Pong(reader.syncer, round_trip.min(self.timers.pong_timeout)));
                }
                if let Some(questions) = &mut self.questions {
                    questions.received(ping);
                }
                // A Felix with no agent can say no more than that it has read.
                if self.reader.as_ref().is_some_and(|reader| reader.client == ClientKind::Felix) {
                    self.take_reply(ping, &HostReply::InForce, source);
                }
            }
            (Message::Reply { asked, reply }, SessionPhase::Streaming) => self.take_reply(asked, &reply, source),
            (Message::Report(report), SessionPhase::Streaming) => source.notice(Notice::Report(&report)),
            (Message::Sketch(sketch), SessionPhase::Streaming) => {
                if let Some(reader) = &mut self.reader {
                    reader.take_sketch(sketch)?;
                }
            }
            (_, SessionPhase::Refusing(_)) | (Message::Pong { .. }, SessionPhase::AwaitExit(_)) => {}
            (message, _) => return Err(WireError::Unexpected(message.name()).into()),
        }
        Ok(())
    }

    fn take_reply(&mut self, asked: Timestamp, reply: &HostReply, source: &impl Source) {
        if let Some(number) = self.questions.as_mut().and_then(|questions| questions.replied(asked, reply)) {
            self.questions.take_if(|questions| questions.is_blank());
            source.notice(Notice::Reply(number, reply));
        }
    }

    pub(super) fn is_question_due(&self) -> bool {
        self.questions.as_ref().is_some_and(|questions| questions.is_due())
    }

    /// Sends the question that is due, unless the client still lacks something. Returns whether it did.
    pub(super) fn send_question(&mut self, source: &impl Source, now: Now) -> bool {
        if !self.reader.as_ref().is_some_and(|reader| reader.has_all(source)) {
            return false;
        }
        // An ordinary ping with the same time could have gone ahead of the data.
        let time = Timestamp::from(now.wall + Duration::from_nanos(1));
        let Some(question) = self.questions.as_mut().and_then(|questions| questions.send(time)) else { return false };
        if matches!(question, HostQuestion::Flows(_)) {
            self.bytes_since_ping = self.bytes_since_ping.saturating_sub(FLOW_REPLY_ALLOWANCE);
        }
        self.send(&Message::Question { time, age: self.age(source, now.instant), question });
        true
    }

    fn greet(&mut self, hello: &ClientHello, now: Now, source: &impl Source) {
        static GREETING_PREAMBLE: LazyLock<Vec<u8>> = LazyLock::new(message::greeting_preamble);
        source.notice(Notice::Hello(hello));
        let reader = self.reader.insert(FeedReader::new(hello, self.timers.stale_hold, now.instant));
        let is_too_old = !reader.can_read(source.log(hello.syncer));
        if let Some(reason) = source.refusal().or(is_too_old.then_some(CloseReason::OldClient)) {
            return self.refuse(reason, now);
        }
        let extended = reader.client == ClientKind::Agent && source.is_relay();
        let age = self.age(source, now.instant);
        let mut greeting = Vec::with_capacity(512);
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
            proof: extended.then(|| source.take_proof()).flatten(),
        })
        .encode(&mut greeting);
        match self.compression() {
            Compression::None => self.start_streaming(now),
            compression => {
                Message::DecoderRestart(compression).encode(&mut greeting);
                (self.phase, self.expires) = (SessionPhase::AwaitAck, now.instant + self.timers.pong_timeout);
            }
        }
        self.queue(&greeting);
        if matches!(self.phase, SessionPhase::AwaitAck) && extended && hello.skips_ack {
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
        (self.phase, self.expires) = (SessionPhase::Streaming, now.instant + self.timers.pong_timeout);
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
    pub(super) fn age(&self, source: &impl Source, now: Instant) -> Option<Duration> {
        let reader = self.reader.as_ref().filter(|reader| reader.client == ClientKind::Agent)?;
        let behind = reader.behind_since(source).filter(|_| reader.is_in_sync());
        let contact = source.contact(reader.syncer)?;
        Some(now.saturating_duration_since(behind.map_or(contact, |since| since.min(contact))))
    }

    /// An agent must not take a view for fresh, or for stale, on the word of a hello that is out of date.
    pub(super) fn announce_in_sync(&mut self, source: &impl Source, now: Now) {
        let age = self.age(source, now.instant);
        if age.is_some_and(|age| self.age_is_outdated || age > STALE_AFTER / 2) {
            self.send(&Message::Ping { time: now.wall.into(), age });
        }
        let agent = self.reader.as_ref().filter(|reader| reader.client == ClientKind::Agent && source.is_relay());
        let revisions = agent.map(|reader| reader.revisions);
        self.send(&revisions.map_or(Message::SyncStatus(SyncStatus::InSync), Message::InSyncAt));
    }

    /// A new proof waits for a ping, so that it costs no send of its own.
    pub(super) fn send_ping(&mut self, source: &impl Source, now: Now) {
        let (time, age) = (now.wall.into(), self.age(source, now.instant));
        let is_agent = self.reader.as_ref().is_some_and(|reader| reader.client == ClientKind::Agent);
        self.send(&match is_agent.then(|| source.take_proof()).flatten() {
            Some(proof) => Message::Renewal { time, age, proof },
            None => Message::Ping { time, age },
        });
    }

    pub(super) fn start_ping(&mut self, now: Instant) {
        // Counted from when it was due, so that one that goes early or late does not change the pace.
        let interval = self.timers.ping_interval;
        self.next_ping = (self.next_ping + interval).max(now + interval / 2);
        (self.bytes_since_ping, self.pings_since_ping, self.ping_due) = (0, 0, true);
    }

    /// Whether a ping is due so soon that it should share a send with what is going out now.
    pub(super) fn ping_may_ride(&self, now: Instant) -> bool {
        let Timers { ping_interval, pong_timeout, .. } = self.timers;
        self.next_ping <= now + ping_interval / EARLY_PING_PARTS
            // The gap to the next one grows, and its pong must still be in time.
            && pong_timeout / 2 >= ping_interval
            && self.reader.as_ref().is_some_and(FeedReader::is_in_sync)
    }

    pub(super) fn pings(&self) -> bool {
        matches!(self.phase, SessionPhase::Streaming | SessionPhase::AwaitExit(_))
    }

    fn compression(&self) -> Compression {
        self.reader.as_ref().map_or(Compression::None, |reader| reader.compression)
    }

    pub(super) fn send(&mut self, message: &Message<'_>) {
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

    pub(super) fn flush_private(&mut self, out: &mut Vec<u8>) {
        if !self.private.is_empty() {
            out.append(&mut std::mem::take(&mut self.private));
        }
        if let Some(payload) = self.websocket_ping.take() {
            websocket::pong(out, &payload, None);
        }
        if let (SessionPhase::Closed(reason), Transport::WebSocket) = (&self.phase, self.transport) {
            websocket::close(out, reason.websocket_code(), &reason.to_string());
        }
    }

    pub(super) fn tell_to_exit(&mut self, reason: CloseReason, now: Now) {
        let has_ready_key = self.reader.as_ref().is_some_and(|reader| reader.has_ready_key);
        let kind = if has_ready_key { UpdateType::Updated } else { UpdateType::New };
        self.send(&Message::Updates(vec![Update { key: key::READY, value: b"false", kind, ..Update::default() }]));
        (self.phase, self.expires) = (SessionPhase::AwaitExit(reason), now.instant + RESTART_HOLD);
    }

    pub(super) fn refuse(&mut self, reason: CloseReason, now: Now) {
        (self.phase, self.expires) = (SessionPhase::Refusing(reason), now.instant + REFUSAL_HOLD);
    }

    /// The first reason stands, also when the client leaves while it is being refused or restarted.
    pub(super) fn close(&mut self, reason: CloseReason) {
        self.phase = SessionPhase::Closed(match &self.phase {
            SessionPhase::Refusing(first) | SessionPhase::Closed(first) => first.clone(),
            SessionPhase::AwaitExit(first) if reason == CloseReason::ByClient => first.clone(),
            _ => reason,
        });
    }
}
