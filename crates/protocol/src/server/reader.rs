//! A client's place in a feed, and the rules for what it may get next.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serval_calico::KeyFormat;

use super::{
    close::CloseReason,
    cursor::SendCursor,
    reading::ClientFeed,
    resume::{Resume, ResumeAction},
    source::{Notice, Source},
    stage::SyncStage,
};
use crate::{
    WireError,
    content::Undecoded,
    feed::{
        CatchupAnswer, CatchupRequest, CatchupStart, Delivery, FeedHead, Log, Position, ReaderPresence,
        scoped::{HeldScope, ScopeQuery},
    },
    limits::STALE_AFTER,
    message::{ClientHello, Compression, Message, Revisions, SyncerType},
    websocket::Transport,
};

/// How long a client waits before it asks a busy or stale feed again.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct FeedReader {
    pub(super) client: ClientKind,
    pub(super) syncer: SyncerType,
    pub(super) compression: Compression,
    reads_modern_keys: bool,
    /// Has the batches of a whole log encoded for this client. It is `None` until its first request.
    presence: Option<ReaderPresence>,
    stage: SyncStage,
    catchup: Catchup,
    /// A delivery that is partly sent.
    sending: Option<SendCursor>,
    /// When what the client has been sent whole was last known to be all that there is.
    current_at: Instant,
    pub(super) has_ready_key: bool,
    /// What the client's first complete view has seen.
    pub(super) revisions: Revisions,
    /// Whether this send has asked for joined batches in vain. Asking again at each batch would crowd out what
    /// others have asked for.
    found_no_span: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ClientKind {
    /// It stages each snapshot, knows our messages, and handles a change of key format by itself.
    Agent,
    /// It applies updates as they come. Every stock client of Typha counts as one.
    Felix,
}

/// The client's one request for what the log cannot give it: a snapshot, a difference or a merged backlog.
#[derive(Debug)]
enum Catchup {
    None,
    Asked,
    RetryAt(Instant),
    Answered(CatchupAnswer),
}

/// What the session does next for its client.
pub(super) enum ReaderAction {
    Idle,
    /// Bytes were appended, or the state moved on. Ask again.
    Progress,
    SendInSync,
    Send(Box<Message<'static>>),
    /// No safe difference leads on from what a Felix holds. It must exit; with `then_in_sync` it only notices once it is
    /// in sync.
    Restart {
        reason: CloseReason,
        then_in_sync: bool,
    },
    Close(CloseReason),
}

impl FeedReader {
    pub(super) fn new(hello: &ClientHello, stale_hold: Duration, now: Instant) -> Self {
        let client = if hello.stages_resyncs { ClientKind::Agent } else { ClientKind::Felix };
        let offered = hello.compression.iter().copied().filter(|_| hello.supports_decoder_restart);
        let hold_until = (!hello.is_redial() && !stale_hold.is_zero()).then(|| now + stale_hold);
        let stage = match (client, hello.held) {
            (ClientKind::Agent, Some(held)) => {
                SyncStage::Resuming { resume: Box::new(Resume::new(held, now)), hold_until }
            }
            (ClientKind::Agent, None) => SyncStage::AwaitSnapshot { redialled: None, hold_until },
            (ClientKind::Felix, _) => {
                SyncStage::AwaitSnapshot { redialled: hello.is_redial().then_some(now), hold_until }
            }
        };
        Self {
            client,
            syncer: hello.syncer,
            compression: offered.max_by_key(|&compression| compression as u8).unwrap_or_default(),
            reads_modern_keys: hello.supports_modern_policy_keys,
            presence: None,
            stage,
            catchup: Catchup::None,
            sending: None,
            current_at: now,
            has_ready_key: true,
            revisions: Revisions::default(),
            found_no_span: false,
        }
    }

    pub(super) fn can_read(&self, log: &Log) -> bool {
        self.reads_modern_keys || log.head.is_none_or(|head| head.key_format != Some(KeyFormat::Modern))
    }

    pub(super) fn answer(&mut self, answer: CatchupAnswer) {
        self.catchup = Catchup::Answered(answer);
    }

    pub(super) fn take_sketch(&mut self, sketch: &[u8]) -> Result<(), WireError> {
        let taken =
            if let SyncStage::Resuming { resume, .. } = &mut self.stage { resume.receive(sketch) } else { false };
        taken.then_some(()).ok_or(WireError::Resume("it is not the sketch that was asked for"))
    }

    pub(super) fn is_in_sync(&self) -> bool {
        matches!(self.stage, SyncStage::InSync { .. })
    }

    /// Whether the client has been sent all that there is. A store that is withheld has no head.
    pub(super) fn has_all(&self, source: &impl Source) -> bool {
        self.is_in_sync() && ClientFeed::of(source, self.syncer).head().is_some() && self.behind_since(source).is_none()
    }

    /// When the store first held something that the client is still to be sent.
    pub(super) fn behind_since(&self, source: &impl Source) -> Option<Instant> {
        let reading = ClientFeed::of(source, self.syncer);
        match (&self.sending, self.stage.position()?.seq) {
            (None, seq) if seq >= reading.head()?.1.seq => None,
            (None, seq) => Some(reading.after(seq).map_or(self.current_at, |batch| batch.created())),
            (Some(_), _) => Some(self.current_at),
        }
    }

    /// Whether the client is holding something up, so that a pong is not enough to keep it.
    pub(super) fn owes_progress(&self) -> bool {
        self.sending.is_some() || matches!(&self.stage, SyncStage::Resuming { resume, .. } if resume.awaits_sketch())
    }

    /// Whether it is a Felix that can exit now with a whole view programmed. An agent would store the order to exit.
    pub(super) fn may_restart(&self) -> bool {
        self.client == ClientKind::Felix && self.is_in_sync() && self.sending.is_none()
    }

    /// When to call [`Self::tick`].
    pub(super) fn deadline(&self) -> Option<Instant> {
        match (&self.catchup, self.stage.deadline()) {
            (&Catchup::RetryAt(retry), hold) => Some(hold.map_or(retry, |hold| hold.min(retry))),
            (_, hold) => hold,
        }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        if matches!(self.catchup, Catchup::RetryAt(at) if at <= now) {
            self.catchup = Catchup::None;
        }
        self.stage.tick(now);
    }

    /// Drops an answer that has been taken back. Returns whether the client is in the middle of such a delivery.
    pub(super) fn release_abandoned(&mut self) -> bool {
        if matches!(&self.catchup, Catchup::Answered(CatchupAnswer::Ready(delivery)) if delivery.is_abandoned()) {
            self.catchup = Catchup::None;
        }
        self.sending.as_ref().is_some_and(|cursor| cursor.delivery.is_abandoned())
    }

    pub(super) fn begin_send(&mut self) {
        self.found_no_span = false;
    }

    /// Whether a message for this client alone may go here.
    pub(super) fn at_boundary(&self) -> bool {
        self.sending.as_ref().is_none_or(SendCursor::at_boundary)
    }

    /// Appends at most `room` bytes, and never more than the rest of one piece.
    pub(super) fn next(
        &mut self,
        source: &impl Source,
        transport: Transport,
        now: Instant,
        out: &mut Vec<u8>,
        room: usize,
    ) -> ReaderAction {
        if self.sending.is_some() {
            return self.send_more(source, transport, out, room);
        }
        let reading = ClientFeed::of(source, self.syncer);
        let Some((head, newest)) = reading.head() else { return ReaderAction::Idle };
        if self.stage.holds_other_format(reading, newest) {
            return self.leave_format(source.log(self.syncer));
        }
        let Some(Position { seq, .. }) = self.stage.position() else {
            if self.stage.has_redialled() && head.revisions.of_scope {
                return ReaderAction::Restart { reason: CloseReason::Redialled, then_in_sync: false };
            }
            return self.catch_up(source, head, newest, now);
        };
        if self.stage.finish_loading(newest, now, || is_stale(source, self.syncer, now)) {
            return ReaderAction::SendInSync;
        }
        if seq >= newest.seq {
            reading.caught_up();
            self.current_at = now;
            return ReaderAction::Idle;
        }
        // A batch from before this client came may lack its compression, and a large run has none.
        let batch = reading.after(seq).filter(|batch| !batch.pieces(self.compression).is_empty());
        let Some(batch) = batch else { return self.catch_up(source, head, newest, now) };
        self.current_at = batch.created();
        match self.span_from(reading, batch) {
            Some(span) => self.start(span),
            None => self.send_batch(batch, source, transport, out, room),
        }
    }

    /// Goes on with the delivery that is partly sent.
    #[inline]
    fn send_more(
        &mut self,
        source: &impl Source,
        transport: Transport,
        out: &mut Vec<u8>,
        room: usize,
    ) -> ReaderAction {
        let in_sync = self.is_in_sync();
        let Some(cursor) = &mut self.sending else { return ReaderAction::Progress };
        if cursor.at_boundary() && cursor.delivery.is_abandoned() {
            return ReaderAction::Close(CloseReason::TooFarBehind);
        }
        if cursor.copy(self.compression, transport, out, room) {
            source.notice(Notice::Delivered { syncer: self.syncer, delivery: &cursor.delivery, in_sync });
            self.current_at = self.current_at.max(cursor.delivery.created());
            self.sending = None;
        }
        ReaderAction::Progress
    }

    /// Several batches as one, if this client may have them so.
    #[inline]
    fn span_from(&mut self, reading: ClientFeed<'_>, next: &Delivery) -> Option<Arc<Delivery>> {
        if !self.is_in_sync() || self.found_no_span {
            return None;
        }
        let span = reading.span_from(next, self.compression).filter(|span| self.may_have(span));
        self.found_no_span = span.is_none();
        span
    }

    #[inline]
    fn send_batch(
        &mut self,
        batch: &Arc<Delivery>,
        source: &impl Source,
        transport: Transport,
        out: &mut Vec<u8>,
        room: usize,
    ) -> ReaderAction {
        // Most batches are one small piece. Copying that out spares two atomic operations on a count that every
        // worker shares.
        match batch.pieces(self.compression) {
            [piece] if piece.bytes(transport).len() <= room && self.may_have(batch) => {
                self.advance(batch);
                out.extend_from_slice(piece.bytes(transport));
                source.notice(Notice::Delivered { syncer: self.syncer, delivery: batch, in_sync: self.is_in_sync() });
                ReaderAction::Progress
            }
            _ => self.start(batch.clone()),
        }
    }

    /// No difference leads from the keys that the client holds to those in `log`.
    fn leave_format(&self, log: &Log) -> ReaderAction {
        match self.client {
            _ if !self.can_read(log) => ReaderAction::Close(CloseReason::OldClient),
            ClientKind::Agent => ReaderAction::Close(CloseReason::FormatChanged),
            ClientKind::Felix => ReaderAction::Restart {
                reason: CloseReason::FormatChanged,
                then_in_sync: matches!(self.stage, SyncStage::Loading { .. }),
            },
        }
    }

    fn catch_up(&mut self, source: &impl Source, head: &FeedHead, newest: Position, now: Instant) -> ReaderAction {
        match (std::mem::replace(&mut self.catchup, Catchup::None), &mut self.stage) {
            (Catchup::Answered(CatchupAnswer::Ready(delivery)), _)
                if delivery.position().epoch == head.position.epoch && !delivery.is_abandoned() =>
            {
                self.join(source, delivery.position(), newest, head.revisions);
                return self.start(delivery);
            }
            (Catchup::Answered(CatchupAnswer::Undecoded(Undecoded::TooShort)), SyncStage::Resuming { resume, .. }) => {
                resume.needs_more();
            }
            (Catchup::Answered(CatchupAnswer::Undecoded(_)), _) => {
                return ReaderAction::Close(WireError::Resume("no content has such a sketch").into());
            }
            (Catchup::Answered(CatchupAnswer::TooFarBehind), SyncStage::Resuming { .. }) => self.stage.give_up_resume(),
            (Catchup::Answered(CatchupAnswer::TooFarBehind), SyncStage::AwaitSnapshot { .. }) => {
                return ReaderAction::Close(CloseReason::NoSnapshot);
            }
            (Catchup::Answered(CatchupAnswer::TooFarBehind), _) => {
                return ReaderAction::Close(CloseReason::TooFarBehind);
            }
            (Catchup::Answered(CatchupAnswer::Busy), _) => self.catchup = Catchup::RetryAt(now + RETRY),
            (Catchup::None | Catchup::Answered(CatchupAnswer::Ready(_)), _) => return self.ask(source, head, now),
            (waiting @ (Catchup::Asked | Catchup::RetryAt(_)), _) => self.catchup = waiting,
        }
        if matches!(self.catchup, Catchup::None) { ReaderAction::Progress } else { ReaderAction::Idle }
    }

    fn ask(&mut self, source: &impl Source, head: &FeedHead, now: Instant) -> ReaderAction {
        let scope = source.scope();
        if scope.is_none() && self.presence.is_none() {
            self.presence = Some(source.log(self.syncer).readers.enter(self.compression));
        }
        let from = match &mut self.stage {
            SyncStage::AwaitSnapshot { .. } => CatchupStart::Nothing,
            SyncStage::Loading { position, .. } | SyncStage::InSync { position } => CatchupStart::Position(*position),
            SyncStage::Resuming { resume, .. } => {
                let digest = scope.is_none().then_some(head.digest);
                let longest = scope.map_or(head.longest_sketch, |scope| scope.longest_sketch());
                match resume.step(digest, longest, contact(source, self.syncer, now), now) {
                    ResumeAction::Same => {
                        self.join(source, head.position, head.position, head.revisions);
                        return ReaderAction::Send(Box::new(Message::Resumed {
                            removed: Vec::new(),
                            digest: head.digest,
                        }));
                    }
                    ResumeAction::CompareDigest(digest) => {
                        return self.ask_for_scope(source, HeldScope::Digest(digest));
                    }
                    ResumeAction::AwaitUpstream => {
                        self.catchup = Catchup::RetryAt(now + RETRY);
                        return ReaderAction::Idle;
                    }
                    ResumeAction::AskForSketch(symbols) => {
                        return ReaderAction::Send(Box::new(Message::SketchWanted(symbols)));
                    }
                    ResumeAction::AwaitSketch => return ReaderAction::Idle,
                    ResumeAction::Compare(sketch) => CatchupStart::Sketch(sketch),
                    ResumeAction::Snapshot => {
                        self.stage.give_up_resume();
                        CatchupStart::Nothing
                    }
                }
            }
        };
        match (from, scope) {
            (from, None) => {
                source.request(self.syncer, CatchupRequest { from, compression: self.compression });
                self.catchup = Catchup::Asked;
                ReaderAction::Idle
            }
            (CatchupStart::Nothing, _) => self.ask_for_scope(source, HeldScope::Nothing),
            (CatchupStart::Sketch(sketch), _) => self.ask_for_scope(source, HeldScope::Sketch(sketch)),
            (CatchupStart::Position(from), Some(scope)) => {
                let behind = HeldScope::Position(Position { seq: scope.first_due(from.seq) - 1, ..from });
                self.ask_for_scope(source, scope.large_after(from.seq).map_or(behind, HeldScope::UpTo))
            }
        }
    }

    fn ask_for_scope(&mut self, source: &impl Source, holding: HeldScope) -> ReaderAction {
        source.request_scope(ScopeQuery {
            holding,
            compression: self.compression,
            stages: self.client == ClientKind::Agent,
        });
        self.catchup = Catchup::Asked;
        ReaderAction::Idle
    }

    /// Starts the client's first complete view, which leads to `position`. A client that has had one stays as it is.
    fn join(&mut self, source: &impl Source, position: Position, newest: Position, revisions: Revisions) {
        if self.stage.position().is_none() {
            source.notice(Notice::Joined { resumed: matches!(self.stage, SyncStage::Resuming { .. }) });
            self.stage.start_loading(position, newest);
            self.revisions = revisions;
        }
    }

    fn start(&mut self, delivery: Arc<Delivery>) -> ReaderAction {
        if !self.may_have(&delivery) {
            return ReaderAction::Close(CloseReason::OldClient);
        }
        self.advance(&delivery);
        self.sending = Some(SendCursor::new(delivery));
        ReaderAction::Progress
    }

    fn may_have(&self, delivery: &Delivery) -> bool {
        self.reads_modern_keys || !delivery.has_modern_keys
    }

    fn advance(&mut self, delivery: &Delivery) {
        self.stage.advance(delivery.position());
        if !self.is_in_sync() {
            self.revisions = delivery.to.revisions;
        }
        self.has_ready_key = delivery.to.has_ready_key;
    }
}

/// When the source's view was last known to be current. Where the content comes from here, that is always.
fn contact(source: &impl Source, syncer: SyncerType, now: Instant) -> Option<Instant> {
    if source.is_relay() { source.contact(syncer) } else { Some(now) }
}

/// A store that was restored from a copy has had no contact, and is stale until it has.
fn is_stale(source: &impl Source, syncer: SyncerType, now: Instant) -> bool {
    contact(source, syncer, now).is_none_or(|contact| contact + STALE_AFTER < now)
}
