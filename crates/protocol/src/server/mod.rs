//! The server's side of a Typha connection. It owns no queue and, when idle, no buffer.

mod close;
mod cursor;
mod dialogue;
mod questions;
mod reader;
mod reading;
mod resume;
mod source;
mod stage;
mod timers;

use std::time::{Duration, Instant};

pub use close::{CloseReason, WrongName};
use dialogue::{ServerDialogue, SessionPhase};
use reader::{FeedReader, ReaderAction};
use serval_report::{HostQuestion, Reach};
pub use source::{Notice, Source};
pub use timers::Timers;

use crate::{
    Now, WireError,
    codec::Decoder,
    feed::CatchupAnswer,
    limits::{MAX_CLIENT_BYTES_PER_PING, MAX_CLIENT_PINGS_PER_PING},
    message::{Message, SyncStatus, SyncerType},
    websocket::{Deframer, FrameEvent, Transport},
};

/// What is left after [`ServerSession::transmit`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Transmitted {
    /// Nothing, until input, an event, an answer or the deadline.
    Idle,
    /// Call again when the socket has room.
    More,
    /// Send what was written, if the socket takes it at once, and close.
    Closed(CloseReason),
}

#[derive(Debug)]
pub struct ServerSession {
    deframer: Option<Deframer>,
    decoder: Decoder,
    dialogue: ServerDialogue,
}

impl ServerSession {
    pub fn new(id: u64, transport: Transport, timers: Timers, now: Now) -> Self {
        Self {
            deframer: (transport == Transport::WebSocket).then(Deframer::from_client),
            decoder: Decoder::from_client(),
            dialogue: ServerDialogue::new(id, transport, timers, now),
        }
    }

    /// Pings go a whole number of intervals from `at`, so that a caller can serve sessions in groups. Otherwise each
    /// session has a time of its own. Call it before any input.
    pub fn align_pings(&mut self, at: Instant) {
        (self.dialogue.next_ping, self.dialogue.pings_are_aligned) = (at, true);
    }

    /// Takes received bytes. Returns whether there is now something to transmit.
    pub fn receive(&mut self, bytes: &mut [u8], now: Now, source: &impl Source) -> bool {
        self.charge(bytes.len());
        let Self { deframer, decoder, dialogue } = self;
        if matches!(dialogue.phase, SessionPhase::Refusing(_) | SessionPhase::Closed(_)) {
            return true;
        }
        let mut handle = |event: FrameEvent<'_>| match event {
            FrameEvent::Data(data) => {
                decoder.push(data);
                while decoder.next(|message| dialogue.handle(message, now, source))?.transpose()?.is_some() {}
                Ok(())
            }
            FrameEvent::Ping(_) if dialogue.pings_since_ping == MAX_CLIENT_PINGS_PER_PING => Err(CloseReason::Flood),
            FrameEvent::Ping(payload) => {
                dialogue.pings_since_ping += 1;
                dialogue.websocket_ping = Some(payload.into());
                Ok(())
            }
            FrameEvent::Close(..) => Err(CloseReason::ByClient),
        };
        let result = match deframer {
            Some(deframer) => deframer.feed(bytes, handle),
            None => handle(FrameEvent::Data(bytes)),
        };
        match result {
            Err(close @ CloseReason::Wire(WireError::Unknown { .. })) => dialogue.refuse(close, now),
            Err(close) => dialogue.close(close),
            Ok(()) => {
                let joining = dialogue.reader.as_ref().is_some_and(|reader| !reader.is_in_sync());
                return joining
                    || dialogue.is_question_due()
                    || !dialogue.private.is_empty()
                    || dialogue.websocket_ping.is_some();
            }
        }
        true
    }

    /// Counts received bytes that never reach the session, such as TLS records, against the client's allowance.
    pub fn charge(&mut self, bytes: usize) {
        self.dialogue.bytes_since_ping += bytes;
        if self.dialogue.bytes_since_ping > MAX_CLIENT_BYTES_PER_PING {
            self.dialogue.close(CloseReason::Flood);
        }
    }

    pub fn answer(&mut self, answer: CatchupAnswer) {
        if let Some(reader) = &mut self.dialogue.reader {
            reader.answer(answer);
        }
    }

    /// Ends the session. The next [`Self::transmit`] tells the client why.
    pub fn close(&mut self, reason: CloseReason) {
        self.dialogue.close(reason);
    }

    /// Ends the session if it is in the middle of a delivery whose memory has been taken back. A transmit notices that
    /// too, so this is for a session whose socket is full.
    pub fn release_abandoned(&mut self) {
        if self.dialogue.reader.as_mut().is_some_and(FeedReader::release_abandoned) {
            self.dialogue.close(CloseReason::TooFarBehind);
        }
    }

    /// Makes a Felix that is in sync exit with its rules in place, so that its next process reads its settings anew.
    /// Returns false, and does nothing, while part of a delivery is still to be sent: Felix would program half of it.
    /// The same goes for a client that is not in sync, or is an agent.
    pub fn restart_client(&mut self, now: Now) -> bool {
        let is_streaming = matches!(self.dialogue.phase, SessionPhase::Streaming);
        let may_restart = is_streaming && self.dialogue.reader.as_ref().is_some_and(FeedReader::may_restart);
        if may_restart {
            self.dialogue.tell_to_exit(CloseReason::NewSettings, now);
        }
        may_restart
    }

    /// Makes a ping due at once. The regular ones keep their times.
    pub fn ping(&mut self) {
        let dialogue = &mut self.dialogue;
        (dialogue.bytes_since_ping, dialogue.pings_since_ping, dialogue.ping_due) = (0, 0, true);
    }

    /// Puts a question behind all that the source has now. For each kind of question, a new `number` must be higher
    /// than the last, and none zero. The reply is a [`Notice::Reply`]. Returns whether there is now something to transmit.
    ///
    /// A question about flows waits for the earlier ones, and is kept until its reply or [`Self::withdraw`].
    pub fn ask(&mut self, number: u64, question: HostQuestion) -> bool {
        self.dialogue.questions.get_or_insert_default().ask(number, question)
    }

    /// Gives up on a question about flows. Returns whether there is now something to transmit.
    pub fn withdraw(&mut self, number: u64) -> bool {
        if let Some(questions) = &mut self.dialogue.questions {
            questions.withdraw(number);
        }
        self.dialogue.questions.take_if(|questions| questions.is_blank());
        self.dialogue.is_question_due()
    }

    /// How far all that came before the [`HostQuestion::InForce`] with this number has got.
    pub fn reach(&self, number: u64) -> Reach {
        self.dialogue.questions.as_ref().map_or(Reach::Replica, |questions| questions.reach(number))
    }

    /// Why the session has ended. A caller whose socket is full closes it without another transmit.
    pub fn closed(&self) -> Option<&CloseReason> {
        if let SessionPhase::Closed(reason) = &self.dialogue.phase { Some(reason) } else { None }
    }

    /// `None` before the hello.
    pub fn syncer(&self) -> Option<SyncerType> {
        self.dialogue.reader.as_ref().map(|reader| reader.syncer)
    }

    pub fn is_in_sync(&self) -> bool {
        self.dialogue.reader.as_ref().is_some_and(FeedReader::is_in_sync)
    }

    /// How long the oldest change that the client is still to be sent has waited.
    pub fn lag(&self, source: &impl Source, now: Instant) -> Duration {
        let since = self.dialogue.reader.as_ref().and_then(|reader| reader.behind_since(source));
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    /// When to call [`Self::tick`].
    pub fn deadline(&self) -> Instant {
        let dialogue = &self.dialogue;
        let ping = dialogue.pings().then_some(dialogue.next_ping);
        let reader = dialogue.reader.as_ref().and_then(FeedReader::deadline);
        [ping, reader].into_iter().flatten().fold(dialogue.expires, Instant::min)
    }

    /// For how long a client that is being streamed to has shown no life.
    pub fn silence(&self, now: Instant) -> std::time::Duration {
        self.dialogue.timers.pong_timeout.saturating_sub(self.dialogue.expires.saturating_duration_since(now))
    }

    /// Acts on the timers. Transmit afterwards.
    pub fn tick(&mut self, now: Now) {
        self.release_abandoned();
        let dialogue = &mut self.dialogue;
        if let Some(reader) = &mut dialogue.reader {
            reader.tick(now.instant);
        }
        if dialogue.expires <= now.instant {
            dialogue.close(match &dialogue.phase {
                SessionPhase::AwaitHello => CloseReason::NoHello,
                SessionPhase::AwaitAck => CloseReason::NoAck,
                SessionPhase::Streaming => CloseReason::NoPong,
                SessionPhase::AwaitExit(reason) | SessionPhase::Refusing(reason) | SessionPhase::Closed(reason) => {
                    reason.clone()
                }
            });
        } else if dialogue.pings() && dialogue.next_ping <= now.instant {
            dialogue.start_ping(now.instant);
        }
    }

    /// Appends what is due: about `budget` bytes at most. Call it only when everything before has been sent.
    pub fn transmit(&mut self, source: &impl Source, now: Now, out: &mut Vec<u8>, budget: usize) -> Transmitted {
        let dialogue = &mut self.dialogue;
        let (start, end) = (out.len(), out.len() + budget);
        if let Some(reader) = &mut dialogue.reader {
            reader.begin_send();
        }
        let mut ping_may_ride = dialogue.ping_may_ride(now.instant);
        loop {
            if dialogue.reader.as_ref().is_none_or(FeedReader::at_boundary) {
                if std::mem::take(&mut dialogue.ping_due) && dialogue.pings() {
                    dialogue.send_ping(source, now);
                }
                dialogue.flush_private(out);
            }
            let reader = match (&dialogue.phase, &mut dialogue.reader) {
                (SessionPhase::Closed(reason), _) => return Transmitted::Closed(reason.clone()),
                (SessionPhase::Streaming, Some(reader)) => reader,
                _ => return Transmitted::Idle,
            };
            let Some(room @ 1..) = end.checked_sub(out.len()) else {
                // Pings queue behind a backlog, so taking a whole budget counts as life.
                dialogue.expires = now.instant + dialogue.timers.pong_timeout;
                return Transmitted::More;
            };
            match reader.next(source, dialogue.transport, now.instant, out, room) {
                ReaderAction::Idle if out.len() > start && std::mem::take(&mut ping_may_ride) => {
                    dialogue.start_ping(now.instant)
                }
                ReaderAction::Idle => {
                    if !(dialogue.is_question_due() && dialogue.send_question(source, now)) {
                        return Transmitted::Idle;
                    }
                }
                ReaderAction::Progress => {}
                ReaderAction::Send(message) => dialogue.send(&message),
                ReaderAction::SendInSync => {
                    source.notice(Notice::InSync(reader.syncer));
                    dialogue.announce_in_sync(source, now);
                }
                ReaderAction::Restart { reason, then_in_sync } => {
                    dialogue.tell_to_exit(reason, now);
                    if then_in_sync {
                        dialogue.send(&Message::SyncStatus(SyncStatus::InSync));
                    }
                }
                ReaderAction::Close(reason @ (CloseReason::OldClient | CloseReason::NoSnapshot)) => {
                    dialogue.refuse(reason, now)
                }
                ReaderAction::Close(reason) => dialogue.close(reason),
            }
        }
    }
}
