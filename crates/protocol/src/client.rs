//! The client's side of a Typha connection.

use std::{
    mem::discriminant,
    sync::Arc,
    time::{Duration, Instant},
};

use serval_report::{HostQuestion, HostReply, HostReport};

pub use crate::sink::Sink;
use crate::{
    Now, Rejection, WireError,
    codec::Decoder,
    content::Digest,
    limits::{MAX_SKETCHES, SERVER_HELLO_WAIT, SERVER_SILENCE, SERVER_SYNC_WAIT, STALE_AFTER},
    message::{
        self, AdmissionProof, ClientHello, Compression, FelixNeeds, Message, ServerHello, SyncStatus, SyncerType,
        Timestamp,
    },
    websocket::{self, Deframer, FORBIDDEN, FrameEvent, GOING_AWAY, RESTARTING},
};

/// Why a session ended. Each is the server's doing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error("the server closed the tunnel: {0}")]
    Closed(String),
    #[error("the server asks for a new connection: {0}")]
    Moved(String),
    #[error("the server answered for the {} syncer", .0.name())]
    WrongSyncer(SyncerType),
    #[error("the server is too old: it does not send node resource updates")]
    TooOld,
    #[error("no hello from the server within {SERVER_HELLO_WAIT:?}")]
    NoHello,
    #[error("nothing from the server for {SERVER_SILENCE:?}")]
    Silent,
    #[error("the server is not in sync and has sent no update for {SERVER_SYNC_WAIT:?}")]
    NeverInSync,
    #[error("the server asks for one sketch after another, so a snapshot comes next")]
    EndlessResume,
    #[error("the server refuses this host: {0}")]
    Forbidden(String),
}

/// Gives each WebSocket frame its mask.
pub type MaskSource = fn() -> [u8; 4];

impl ClientHello {
    /// The hello of a client that feeds a [`Publisher`](crate::feed::Publisher): it takes either key format, and snappy.
    pub fn relay(hostname: &str, info: &str, syncer: SyncerType) -> Self {
        Self {
            hostname: hostname.to_owned(),
            info: info.to_owned(),
            version: concat!("v", env!("CARGO_PKG_VERSION")).to_owned(),
            syncer,
            supports_decoder_restart: true,
            compression: vec![Compression::Snappy],
            supports_modern_policy_keys: true,
            connection_id: 0,
            stages_resyncs: true,
            skips_ack: false,
            held: None,
            needs: None,
            answers_flows: false,
        }
    }

    /// As [`Self::relay`], for a client of the gateway: it also takes zstd, spares a round trip, and answers
    /// questions about flows. Its Felix has the agent's own settings.
    pub fn agent(hostname: &str, info: &str, syncer: SyncerType) -> Self {
        Self {
            compression: vec![Compression::Snappy, Compression::Zstd],
            skips_ack: true,
            needs: Some(FelixNeeds::TunnelsOff),
            answers_flows: true,
            ..Self::relay(hostname, info, syncer)
        }
    }
}

#[derive(Debug)]
pub struct ClientSession {
    deframer: Option<Deframer>,
    decoder: Decoder,
    dialogue: ClientDialogue,
}

/// All of a session but its decoders, so that it can act on a message that borrows from them.
#[derive(Debug)]
struct ClientDialogue {
    mask: Option<MaskSource>,
    syncer: SyncerType,
    may_restart: bool,
    skips_ack: bool,
    server: Option<ServerHello>,
    status: SyncStatus,
    output: Vec<u8>,
    /// How many more sketches the server may ask for. `None` unless a resume is under way.
    sketches_left: Option<u8>,
    started: Instant,
    last_heard: Instant,
    /// The server's last in-sync contact with Typha, by its own account.
    server_contact: Option<Instant>,
    /// When the session began or, until it is in sync, when updates last came.
    last_progress: Option<Instant>,
    /// The server's latest question of each kind, until the caller has taken it.
    questions: Vec<(Timestamp, HostQuestion)>,
    /// The same for the server's latest proof.
    proof: Option<AdmissionProof>,
}

impl ClientSession {
    /// Starts a session, inside a WebSocket if there is a `mask`. The hello is ready in [`Self::take_output`].
    pub fn new(hello: ClientHello, mask: Option<MaskSource>, now: Now) -> Self {
        let mut dialogue = ClientDialogue {
            mask,
            syncer: hello.syncer,
            may_restart: hello.supports_decoder_restart,
            skips_ack: hello.skips_ack,
            server: None,
            status: SyncStatus::default(),
            output: Vec::new(),
            sketches_left: hello.held.and_then(|held| held.digest).map(|_| MAX_SKETCHES),
            started: now.instant,
            last_heard: now.instant,
            server_contact: None,
            last_progress: Some(now.instant),
            questions: Vec::new(),
            proof: None,
        };
        let mut preamble = Vec::new();
        message::client_preamble(&mut preamble);
        dialogue.send_after(preamble, &Message::ClientHello(hello));
        Self { deframer: mask.map(|_| Deframer::from_server()), decoder: Decoder::from_server(), dialogue }
    }

    /// Takes received bytes. Write [`Self::take_output`] before the next call: that is what bounds it.
    pub fn receive(&mut self, bytes: &mut [u8], now: Now, sink: &mut impl Sink) -> Result<(), ClientError> {
        let Self { deframer, decoder, dialogue } = self;
        let mut handle = |event: FrameEvent<'_>| match event {
            // A call with nothing to read is no sign of life.
            FrameEvent::Data([]) => Ok(()),
            FrameEvent::Data(data) => {
                dialogue.last_heard = now.instant;
                decoder.push(data);
                while decoder.next(|message| dialogue.handle(message, now, sink))?.transpose()?.is_some() {}
                Ok(())
            }
            FrameEvent::Ping(payload) => {
                websocket::pong(&mut dialogue.output, payload, dialogue.mask.map(|mask| mask()));
                Ok(())
            }
            FrameEvent::Close(GOING_AWAY | RESTARTING, reason) => Err(ClientError::Moved(reason)),
            FrameEvent::Close(FORBIDDEN, reason) => Err(ClientError::Forbidden(reason)),
            FrameEvent::Close(_, reason) => Err(ClientError::Closed(reason)),
        };
        match deframer {
            Some(deframer) => deframer.feed(bytes, handle),
            None => handle(FrameEvent::Data(bytes)),
        }
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.dialogue.output)
    }

    pub fn server_hello(&self) -> Option<&ServerHello> {
        self.dialogue.server.as_ref()
    }

    pub fn status(&self) -> SyncStatus {
        self.dialogue.status
    }

    /// The last moment at which what was received is known to have been current. `None` until it is in sync.
    pub fn contact(&self) -> Option<Instant> {
        let ClientDialogue { status, server, server_contact, last_heard, .. } = &self.dialogue;
        let contact = if server.as_ref()?.extended { *server_contact } else { Some(*last_heard) };
        contact.filter(|_| *status == SyncStatus::InSync)
    }

    /// Whether the server is a relay that has said that it is in touch with Typha.
    pub fn server_is_fresh(&self, now: Instant) -> bool {
        self.dialogue.server_contact.is_some_and(|contact| now <= contact + STALE_AFTER)
    }

    /// Whether the server is a relay that has been out of touch with Typha for so long that another may be better.
    pub fn server_is_stale(&self, now: Instant) -> bool {
        let ClientDialogue { server, server_contact, started, .. } = &self.dialogue;
        server.as_ref().is_some_and(|hello| hello.extended) && server_contact.unwrap_or(*started) + STALE_AFTER < now
    }

    /// Returns false, and sends nothing, unless the server is a gateway and the stream flows.
    pub fn report(&mut self, report: Arc<HostReport>) -> bool {
        self.tell_gateway(&Message::Report(report))
    }

    /// A question, and when it was asked. [`Self::reply`] needs that time. Of each kind, only the latest is kept.
    pub fn take_question(&mut self) -> Option<(Timestamp, HostQuestion)> {
        self.dialogue.questions.pop()
    }

    /// The latest proof since the last call. It replaces any that came before, also on another connection.
    pub fn take_proof(&mut self) -> Option<AdmissionProof> {
        self.dialogue.proof.take()
    }

    pub fn reply(&mut self, asked: Timestamp, reply: HostReply) {
        self.tell_gateway(&Message::Reply { asked, reply });
    }

    fn tell_gateway(&mut self, message: &Message<'_>) -> bool {
        let ready = self.status() == SyncStatus::InSync && self.server_hello().is_some_and(|hello| hello.extended);
        if ready {
            self.dialogue.send_after(Vec::new(), message);
        }
        ready
    }

    /// Sends a few bytes that need no answer, if this is a tunnel.
    pub fn heartbeat(&mut self) {
        if let Some(mask) = self.dialogue.mask {
            websocket::pong(&mut self.dialogue.output, &[], Some(mask()));
        }
    }

    /// When the session fails unless more arrives, and with what.
    pub fn deadline(&self) -> (Instant, ClientError) {
        let silence = self.dialogue.last_heard + SERVER_SILENCE;
        match (&self.dialogue.server, self.dialogue.last_progress) {
            (None, Some(start)) => (start + SERVER_HELLO_WAIT, ClientError::NoHello),
            (_, Some(last)) if last + SERVER_SYNC_WAIT < silence => (last + SERVER_SYNC_WAIT, ClientError::NeverInSync),
            _ => (silence, ClientError::Silent),
        }
    }
}

impl ClientDialogue {
    fn handle(&mut self, message: Message<'_>, now: Now, sink: &mut impl Sink) -> Result<(), ClientError> {
        match (message, self.server.is_some()) {
            (Message::ServerHello(mut hello), false) => {
                if hello.syncer != self.syncer {
                    return Err(ClientError::WrongSyncer(hello.syncer));
                }
                if !hello.supports_node_resource_updates {
                    return Err(ClientError::TooOld);
                }
                self.skips_ack &= hello.extended;
                self.note_age(hello.age, now);
                self.proof = hello.proof.take();
                self.server = Some(hello);
            }
            (Message::Updates(updates), true) => {
                self.last_progress = self.last_progress.and(Some(now.instant));
                sink.updates(&updates)?;
            }
            (Message::SyncStatus(status), true) => {
                sink.status(status)?;
                self.status = status;
                if status == SyncStatus::InSync {
                    (self.last_progress, self.sketches_left) = (None, None);
                }
            }
            (Message::InSyncAt(revisions), true) => {
                sink.revisions(revisions);
                self.handle(Message::SyncStatus(SyncStatus::InSync), now, sink)?;
            }
            (Message::Ping { time, age }, true) => {
                self.note_age(age, now);
                self.send_after(Vec::new(), &Message::Pong { ping: time, pong: now.wall.into() });
            }
            (Message::Question { time, age, question }, true) => {
                match question {
                    HostQuestion::InForce => self.handle(Message::Ping { time, age }, now, sink)?,
                    // Its reply is its only pong.
                    HostQuestion::Flows(_) => self.note_age(age, now),
                }
                self.questions.retain(|(_, earlier)| discriminant(earlier) != discriminant(&question));
                self.questions.push((time, question));
            }
            (Message::Renewal { time, age, proof }, true) => {
                self.proof = Some(proof);
                self.handle(Message::Ping { time, age }, now, sink)?;
            }
            (Message::SketchWanted(symbols), true) if self.sketches_left.is_some() => {
                self.send_sketch(symbols, sink)?
            }
            (Message::Resumed { removed, digest }, true) if self.sketches_left.is_some() => {
                self.sketches_left = None;
                sink.resumed(&removed, digest)?;
            }
            (Message::DecoderRestart(_), true) if self.skips_ack => {}
            (Message::DecoderRestart(_), true) if self.may_restart => self.send_after(Vec::new(), &Message::Ack),
            (message, _) => return Err(WireError::Unexpected(message.name()).into()),
        }
        Ok(())
    }

    fn send_sketch(&mut self, symbols: usize, sink: &mut impl Sink) -> Result<(), ClientError> {
        let Some(left @ 1..) = self.sketches_left else {
            // No content has this digest, so the sink counts the resume as failed and offers none the next time.
            let _ = sink.resumed(&[], Digest([0; 32]));
            return Err(ClientError::EndlessResume);
        };
        self.sketches_left = Some(left - 1);
        self.send_after(Vec::new(), &Message::Sketch(&sink.sketch(symbols).ok_or(Rejection::Mismatch)?));
        Ok(())
    }

    fn note_age(&mut self, age: Option<Duration>, now: Now) {
        self.server_contact = age.and_then(|age| now.instant.checked_sub(age));
    }

    fn send_after(&mut self, mut bytes: Vec<u8>, message: &Message<'_>) {
        message.encode(&mut bytes);
        match self.mask {
            Some(mask) => websocket::binary(&mut self.output, &bytes, Some(mask())),
            None => self.output.append(&mut bytes),
        }
    }
}
