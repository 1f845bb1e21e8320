//! The client's side of a Typha connection.

use std::time::Instant;

use crate::{
    Now, WireError,
    codec::Decoder,
    feed::{Publisher, StoreFull},
    limits::{SERVER_HELLO_WAIT, SERVER_SILENCE, SERVER_SYNC_WAIT},
    message::{self, ClientHello, Compression, Message, ServerHello, SyncStatus, SyncerType, Update},
    websocket::{self, Deframer, Event},
};

/// Why a session ended. Each is the server's doing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error(transparent)]
    StoreFull(#[from] StoreFull),
    #[error("the server closed the tunnel: {0}")]
    Closed(String),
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
}

/// Takes what a session receives.
pub trait Sink {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), StoreFull>;
    fn status(&mut self, status: SyncStatus);
}

impl Sink for Publisher {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), StoreFull> {
        self.apply(updates)
    }

    /// A later fall from `InSync` changes nothing: the updates still build on a complete view.
    fn status(&mut self, status: SyncStatus) {
        if status == SyncStatus::InSync {
            self.complete_resync();
        }
    }
}

/// Gives each WebSocket frame its mask.
pub type MaskSource = fn() -> [u8; 4];

impl ClientHello {
    /// The hello of a client that feeds a [`Publisher`]: it takes either key format and any compression.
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
        }
    }
}

#[derive(Debug)]
pub struct ClientSession {
    deframer: Option<Deframer>,
    decoder: Decoder,
    state: State,
}

#[derive(Debug)]
struct State {
    mask: Option<MaskSource>,
    syncer: SyncerType,
    may_restart: bool,
    server: Option<ServerHello>,
    status: SyncStatus,
    output: Vec<u8>,
    last_heard: Instant,
    /// When the session began or, until it is in sync, when updates last came.
    last_progress: Option<Instant>,
}

impl ClientSession {
    /// Starts a session, inside a WebSocket if there is a `mask`. The hello is ready in [`Self::take_output`].
    pub fn new(hello: ClientHello, mask: Option<MaskSource>, now: Now) -> Self {
        let mut state = State {
            mask,
            syncer: hello.syncer,
            may_restart: hello.supports_decoder_restart,
            server: None,
            status: SyncStatus::default(),
            output: Vec::new(),
            last_heard: now.instant,
            last_progress: Some(now.instant),
        };
        let mut preamble = Vec::new();
        message::client_preamble(&mut preamble);
        state.send_after(preamble, &Message::ClientHello(hello));
        Self { deframer: mask.map(|_| Deframer::from_server()), decoder: Decoder::from_server(), state }
    }

    /// Takes received bytes. Write [`Self::take_output`] before the next call: that is what bounds it.
    pub fn receive(&mut self, bytes: &mut [u8], now: Now, sink: &mut impl Sink) -> Result<(), ClientError> {
        let Self { deframer, decoder, state } = self;
        let mut handle = |event: Event<'_>| match event {
            Event::Data(data) => {
                state.last_heard = now.instant;
                decoder.push(data);
                while decoder.next(|message| state.handle(message, now, sink))?.transpose()?.is_some() {}
                Ok(())
            }
            Event::Ping(payload) => {
                websocket::pong(&mut state.output, payload, state.mask.map(|mask| mask()));
                Ok(())
            }
            Event::Close(reason) => Err(ClientError::Closed(reason)),
        };
        match deframer {
            Some(deframer) => deframer.feed(bytes, handle),
            None => handle(Event::Data(bytes)),
        }
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.state.output)
    }

    pub fn server_hello(&self) -> Option<&ServerHello> {
        self.state.server.as_ref()
    }

    pub fn status(&self) -> SyncStatus {
        self.state.status
    }

    /// When the session fails unless more arrives, and with what.
    pub fn deadline(&self) -> (Instant, ClientError) {
        let silence = self.state.last_heard + SERVER_SILENCE;
        match (&self.state.server, self.state.last_progress) {
            (None, Some(start)) => (start + SERVER_HELLO_WAIT, ClientError::NoHello),
            (_, Some(last)) if last + SERVER_SYNC_WAIT < silence => (last + SERVER_SYNC_WAIT, ClientError::NeverInSync),
            _ => (silence, ClientError::Silent),
        }
    }
}

impl State {
    fn handle(&mut self, message: Message<'_>, now: Now, sink: &mut impl Sink) -> Result<(), ClientError> {
        match (message, self.server.is_some()) {
            (Message::ServerHello(hello), false) => {
                if hello.syncer != self.syncer {
                    return Err(ClientError::WrongSyncer(hello.syncer));
                }
                if !hello.supports_node_resource_updates {
                    return Err(ClientError::TooOld);
                }
                self.server = Some(hello);
            }
            (Message::Updates(updates), true) => {
                self.last_progress = self.last_progress.and(Some(now.instant));
                sink.updates(&updates)?;
            }
            (Message::SyncStatus(status), true) => {
                self.status = status;
                self.last_progress.take_if(|_| status == SyncStatus::InSync);
                sink.status(status);
            }
            (Message::Ping(ping), true) => self.send_after(Vec::new(), &Message::Pong { ping, pong: now.wall.into() }),
            (Message::DecoderRestart(_), true) if self.may_restart => self.send_after(Vec::new(), &Message::Ack),
            (message, _) => return Err(WireError::Unexpected(message.name()).into()),
        }
        Ok(())
    }

    fn send_after(&mut self, mut bytes: Vec<u8>, message: &Message<'_>) {
        message.encode(&mut bytes);
        match self.mask {
            Some(mask) => websocket::binary(&mut self.output, &bytes, Some(mask())),
            None => self.output.append(&mut bytes),
        }
    }
}
