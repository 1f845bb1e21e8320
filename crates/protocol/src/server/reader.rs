//! A client's place in a feed, and the rules for what it may get next.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Close, Notice, Source,
    resume::{Resume, Step},
};
use crate::{
    WireError,
    content::Undecoded,
    feed::{Answer, Delivery, Head, Log, Origin, Position, Want},
    keys::KeyFormat,
    limits::{REDIAL_SUSPICION, STALE_AFTER},
    message::{ClientHello, Compression, Message, SyncerType},
    websocket::Transport,
};

/// How long a client waits before it asks a busy or stale feed again.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Reader {
    pub(super) syncer: SyncerType,
    pub(super) compression: Compression,
    reads_modern_keys: bool,
    pub(super) stages_resyncs: bool,
    /// When it connected, if it is a Felix that holds state from an earlier connection.
    redialled: Option<Instant>,
    /// Where the client stands once it has all that was started. `None` before its snapshot.
    position: Option<Position>,
    /// When what the client has been sent whole was last known to be all that there is.
    current_at: Instant,
    pub(super) has_ready_key: bool,
    sync: Sync,
    /// Until then, a stale view is not called in sync.
    hold_until: Option<Instant>,
    catchup: Catchup,
    /// Until the client has a position, or must take a snapshot.
    resume: Option<Box<Resume>>,
    /// A delivery that is partly sent: the piece, and the offset in it.
    sending: Option<(Arc<Delivery>, u32, u32)>,
    /// Whether this send has asked for joined batches in vain. Asking again at each batch would crowd out what
    /// others have asked for.
    found_no_span: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sync {
    Unknown,
    /// The head of the log when the client got its snapshot.
    DueAt(u64),
    Sent,
}

#[derive(Debug)]
enum Catchup {
    None,
    Asked,
    RetryAt(Instant),
    Answered(Answer),
}

/// What the session does next for its client.
pub(super) enum Next {
    Idle,
    /// Bytes were appended, or the state moved on. Ask again.
    Progress,
    SendInSync,
    Send(Box<Message<'static>>),
    /// The key format changed under a Felix. It must exit; with `then_in_sync` it only notices once it is in sync.
    Restart {
        then_in_sync: bool,
    },
    Close(Close),
}

impl Reader {
    pub(super) fn new(hello: &ClientHello, stale_hold: Duration, now: Instant) -> Self {
        let offered = hello.compression.iter().copied().filter(|_| hello.supports_decoder_restart);
        Self {
            syncer: hello.syncer,
            compression: offered.max_by_key(|&compression| compression as u8).unwrap_or_default(),
            reads_modern_keys: hello.supports_modern_policy_keys,
            stages_resyncs: hello.stages_resyncs,
            redialled: (hello.is_redial() && !hello.stages_resyncs).then_some(now),
            position: None,
            current_at: now,
            has_ready_key: true,
            sync: Sync::Unknown,
            hold_until: (!hello.is_redial() && !stale_hold.is_zero()).then(|| now + stale_hold),
            catchup: Catchup::None,
            resume: hello.held.filter(|_| hello.stages_resyncs).map(|held| Box::new(Resume::new(held, now))),
            sending: None,
            found_no_span: false,
        }
    }

    pub(super) fn can_read(&self, log: &Log) -> bool {
        self.reads_modern_keys || log.head.is_none_or(|head| head.key_format != Some(KeyFormat::Modern))
    }

    pub(super) fn answer(&mut self, answer: Answer) {
        self.catchup = Catchup::Answered(answer);
    }

    pub(super) fn take_sketch(&mut self, sketch: &[u8]) -> Result<(), WireError> {
        let taken = self.resume.as_mut().is_some_and(|resume| resume.receive(sketch));
        taken.then_some(()).ok_or(WireError::Resume("it is not the sketch that was asked for"))
    }

    pub(super) fn is_in_sync(&self) -> bool {
        self.sync == Sync::Sent
    }

    /// When the store first held something that the client is still to be sent.
    pub(super) fn behind_since(&self, log: &Log) -> Option<Instant> {
        match (&self.sending, self.position?.seq) {
            (None, seq) if seq >= log.position()?.seq => None,
            (None, seq) => Some(log.after(seq).map_or(self.current_at, |batch| batch.created())),
            (Some(_), _) => Some(self.current_at),
        }
    }

    /// Whether the client is holding something up, so that a pong is not enough to keep it.
    pub(super) fn owes_progress(&self) -> bool {
        self.sending.is_some() || self.resume.as_ref().is_some_and(|resume| resume.awaits_sketch())
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        if let Catchup::RetryAt(at) = self.catchup { Some(at) } else { None }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if self.retry_at().is_some_and(|at| at <= now) {
            self.catchup = Catchup::None;
        }
    }

    pub(super) fn begin_send(&mut self) {
        self.found_no_span = false;
    }

    /// Whether a message for this client alone may go here.
    pub(super) fn at_boundary(&self) -> bool {
        self.sending.as_ref().is_none_or(|&(_, _, offset)| offset == 0)
    }

    /// Appends at most `room` bytes, and never more than the rest of one piece.
    pub(super) fn next(
        &mut self,
        source: &impl Source,
        transport: Transport,
        now: Instant,
        out: &mut Vec<u8>,
        room: usize,
    ) -> Next {
        if let Some((delivery, piece, offset)) = &mut self.sending {
            if *offset == 0 && delivery.is_abandoned() {
                return Next::Close(Close::TooFarBehind);
            }
            let pieces = delivery.pieces(self.compression);
            if let Some(current) = pieces.get(*piece as usize) {
                let rest = &current.bytes(transport)[*offset as usize..];
                out.extend_from_slice(&rest[..rest.len().min(room)]);
                (*piece, *offset) = if rest.len() <= room { (*piece + 1, 0) } else { (*piece, *offset + room as u32) };
            }
            if *piece as usize >= pieces.len() {
                source.notice(Notice::Delivered { syncer: self.syncer, delivery, in_sync: self.sync == Sync::Sent });
                self.current_at = self.current_at.max(delivery.created());
                self.sending = None;
            }
            return Next::Progress;
        }

        let log = source.log(self.syncer);
        let Some(full_head @ Head { position: head, .. }) = &log.head else { return Next::Idle };
        let head = *head;
        if self.holds_other_format(log, head) {
            return match (self.can_read(log), self.stages_resyncs) {
                (false, _) => Next::Close(Close::OldClient),
                (true, true) => Next::Close(Close::FormatChanged),
                (true, false) => Next::Restart { then_in_sync: matches!(self.sync, Sync::DueAt(_)) },
            };
        }
        if let Some(Position { seq, .. }) = self.position {
            // Whatever ends the staleness must reach a client that was held before its InSync does.
            if matches!(self.sync, Sync::DueAt(due) if due <= seq && (self.hold_until.is_none_or(|until| until <= now) || seq >= head.seq))
            {
                let stale = || source.contact(self.syncer).is_some_and(|contact| contact + STALE_AFTER < now);
                if self.hold_until.is_none_or(|until| until <= now || !stale()) {
                    self.sync = Sync::Sent;
                    return Next::SendInSync;
                }
                if matches!(self.catchup, Catchup::None) && seq >= head.seq {
                    self.catchup = Catchup::RetryAt(now + RETRY);
                }
            }
            if seq >= head.seq {
                self.current_at = now;
                return Next::Idle;
            }
            if let Some(batch) = log.after(seq) {
                self.current_at = batch.created();
                if self.is_in_sync() && !self.found_no_span {
                    match log.span_after(seq, self.compression) {
                        Some(span) if self.reads_modern_keys || !span.has_modern_keys => return self.start(span),
                        _ => self.found_no_span = true,
                    }
                }
                // Most batches are one small piece. Copying that out spares two atomic operations on a count that
                // every worker shares.
                if let [piece] = batch.pieces(self.compression)
                    && piece.bytes(transport).len() <= room
                {
                    return match self.advance(batch) {
                        Ok(()) => {
                            out.extend_from_slice(piece.bytes(transport));
                            source.notice(Notice::Delivered {
                                syncer: self.syncer,
                                delivery: batch,
                                in_sync: self.is_in_sync(),
                            });
                            Next::Progress
                        }
                        Err(close) => Next::Close(close),
                    };
                }
                return self.start(batch.clone());
            }
        }
        self.catch_up(source, full_head, now)
    }

    fn holds_other_format(&self, log: &Log, head: Position) -> bool {
        match self.position {
            Some(position) => position.epoch != head.epoch,
            None => self.redialled.zip(log.format_changed).is_some_and(|(at, change)| at < change + REDIAL_SUSPICION),
        }
    }

    fn catch_up(&mut self, source: &impl Source, head: &Head, now: Instant) -> Next {
        match (std::mem::replace(&mut self.catchup, Catchup::None), &mut self.resume) {
            (Catchup::Answered(Answer::Ready(delivery)), _)
                if delivery.position().epoch == head.position.epoch && !delivery.is_abandoned() =>
            {
                self.join_at(source, head);
                return self.start(delivery);
            }
            (Catchup::Answered(Answer::Undecoded(Undecoded::TooShort)), Some(resume)) => resume.sketch_was_too_short(),
            (Catchup::Answered(Answer::Undecoded(_)), _) => {
                return Next::Close(WireError::Resume("no content has such a sketch").into());
            }
            (Catchup::Answered(Answer::TooFarBehind), resume @ Some(_)) => *resume = None,
            (Catchup::Answered(Answer::TooFarBehind), None) => return Next::Close(Close::TooFarBehind),
            (Catchup::Answered(Answer::Busy), _) => self.catchup = Catchup::RetryAt(now + RETRY),
            (Catchup::None | Catchup::Answered(Answer::Ready(_)), _) => return self.ask(source, head, now),
            (waiting @ (Catchup::Asked | Catchup::RetryAt(_)), _) => self.catchup = waiting,
        }
        if matches!(self.catchup, Catchup::None) { Next::Progress } else { Next::Idle }
    }

    fn ask(&mut self, source: &impl Source, head: &Head, now: Instant) -> Next {
        let contact = if source.is_relay() { source.contact(self.syncer) } else { Some(now) };
        let from = match self.resume.as_mut().map(|resume| resume.step(head, contact, now)) {
            None => self.position.map_or(Origin::Nothing, Origin::Position),
            Some(Step::Same) => {
                self.join_at(source, head);
                self.position = Some(head.position);
                return Next::Send(Box::new(Message::Resumed { removed: Vec::new(), digest: head.digest }));
            }
            Some(Step::AwaitUpstream) => {
                self.catchup = Catchup::RetryAt(now + RETRY);
                return Next::Idle;
            }
            Some(Step::AskForSketch(symbols)) => return Next::Send(Box::new(Message::SketchWanted(symbols))),
            Some(Step::AwaitSketch) => return Next::Idle,
            Some(Step::Compare(sketch)) => Origin::Sketch(sketch),
            Some(Step::Snapshot) => {
                self.resume = None;
                Origin::Nothing
            }
        };
        source.request(self.syncer, Want { from, compression: self.compression });
        self.catchup = Catchup::Asked;
        Next::Idle
    }

    /// The client is getting its first complete view.
    fn join_at(&mut self, source: &impl Source, head: &Head) {
        if self.sync == Sync::Unknown {
            self.sync = Sync::DueAt(head.position.seq);
            source.notice(Notice::Joined { resumed: self.resume.take().is_some() });
        }
    }

    fn start(&mut self, delivery: Arc<Delivery>) -> Next {
        if let Err(close) = self.advance(&delivery) {
            return Next::Close(close);
        }
        self.sending = Some((delivery, 0, 0));
        Next::Progress
    }

    fn advance(&mut self, delivery: &Delivery) -> Result<(), Close> {
        if delivery.has_modern_keys && !self.reads_modern_keys {
            return Err(Close::OldClient);
        }
        (self.position, self.has_ready_key) = (Some(delivery.position()), delivery.to.has_ready_key);
        Ok(())
    }
}
