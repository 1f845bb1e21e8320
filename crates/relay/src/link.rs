//! One connection to an upstream, with its session.

use std::{io::ErrorKind, time::Duration};

use anyhow::{Context, Result, anyhow};
use serval_net::{Stream, tunnel::TunnelRefused};
use serval_protocol::{
    client::{ClientError, ClientSession, MaskSource, Sink},
    failover::{ConnectionLoss, PreparedHello},
    message::AdmissionProof,
    websocket::Transport,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{timeout, timeout_at},
};

use crate::now;

const READ_SIZE: usize = 64 * 1024;
/// Felix's own limit on a write.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const MASK: MaskSource = rand::random;

pub struct UpstreamConnection {
    pub stream: Box<dyn Stream>,
    pub transport: Transport,
    /// Bytes of the stream that were read along with the upgrade.
    pub received: Vec<u8>,
}

pub trait Upstream: Send + Sync {
    fn connect(&self) -> impl Future<Output = Result<UpstreamConnection>> + Send;

    /// As [`Self::connect`]. A tunnel that can send its first bytes before it is open gets them from `opening`.
    fn connect_early(
        &self,
        _opening: impl FnOnce() -> Vec<u8> + Send,
    ) -> impl Future<Output = Result<UpstreamConnection>> + Send {
        self.connect()
    }

    /// Takes what the server has given for later connections to show.
    fn keep_proof(&self, _proof: AdmissionProof) {}
}

/// Why a link ended, or could not be opened.
#[derive(Debug)]
pub(crate) enum LinkError {
    Dial(anyhow::Error),
    Session(ClientError),
    /// A read or a write failed, or the server hung up.
    Stream(anyhow::Error),
}

impl LinkError {
    /// What the failover rules go by.
    pub(crate) fn loss(&self) -> ConnectionLoss {
        match self {
            // An `Upstream` may fail in any way, so a refusal has to be looked for.
            Self::Dial(error) => {
                let asked = error.downcast_ref::<TunnelRefused>().and_then(|refused| refused.retry_after);
                asked.map_or(ConnectionLoss::Failed, ConnectionLoss::RetryAfter)
            }
            Self::Session(error) => error.into(),
            Self::Stream(_) => ConnectionLoss::Failed,
        }
    }

    /// What a person is told.
    pub(crate) fn into_cause(self) -> anyhow::Error {
        match self {
            Self::Dial(error) | Self::Stream(error) => error,
            Self::Session(error) => error.into(),
        }
    }
}

pub(crate) struct UpstreamLink {
    pub(crate) session: ClientSession,
    stream: Box<dyn Stream>,
    unread: Vec<u8>,
}

impl UpstreamLink {
    pub(crate) async fn open(upstream: &impl Upstream, opening: &PreparedHello) -> Result<Self, LinkError> {
        let start = |transport| {
            let now = now();
            let mask = (transport == Transport::WebSocket).then_some(MASK);
            ClientSession::new(opening.hello(transport, now.instant), mask, now)
        };
        let mut early = None;
        let connecting = upstream.connect_early(|| early.insert(start(Transport::WebSocket)).take_output());
        let UpstreamConnection { stream, transport, received } = connecting.await.map_err(LinkError::Dial)?;
        let session = early.unwrap_or_else(|| start(transport));
        Ok(Self { session, stream, unread: received })
    }

    /// Gives what was read to `sink`.
    pub(crate) fn receive(&mut self, sink: &mut impl Sink) -> Result<(), LinkError> {
        let outcome = self.session.receive(&mut self.unread, now(), sink);
        self.unread.clear();
        outcome.map_err(LinkError::Session)
    }

    /// Writes what the session has to say, then reads once, unless `interruption` comes first.
    pub(crate) async fn exchange(&mut self, interruption: impl Future<Output = ()>) -> Result<(), LinkError> {
        let (output, stream) = (self.session.take_output(), &mut self.stream);
        let write = async { stream.write_all(&output).await.and(stream.flush().await) };
        let written = timeout(WRITE_TIMEOUT, write).await.context("writing").and_then(|done| done.context("writing"));
        written.map_err(LinkError::Stream)?;

        self.unread.reserve(READ_SIZE);
        let (deadline, late) = self.session.deadline();
        let late = LinkError::Session(late);
        let read = tokio::select! {
            biased;
            read = timeout_at(deadline.into(), stream.read_buf(&mut self.unread)) => read.map_err(|_| late)?,
            () = interruption => return Ok(()),
        };
        Err(LinkError::Stream(match read {
            Ok(1..) => return Ok(()),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => anyhow!(error).context("reading"),
            _ if self.session.server_hello().is_some() => anyhow!("the server closed the connection"),
            _ => anyhow!("the server closed the connection without a hello; check that both ends agree on TLS"),
        }))
    }
}
