//! One connection to an upstream, with its session.

use std::{
    io::ErrorKind,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serval_protocol::{
    client::{ClientError, ClientSession, MaskSource, Sink},
    feed::Rejection,
    message::{ClientHello, Held, SyncStatus, Update},
    websocket::Transport,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{timeout, timeout_at},
};

use crate::{Stream, now};

const READ_SIZE: usize = 64 * 1024;
/// Felix's own limit on a write.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const MASK: MaskSource = rand::random;

pub struct Connection {
    pub stream: Box<dyn Stream>,
    pub transport: Transport,
    /// Bytes of the stream that were read along with the upgrade.
    pub received: Vec<u8>,
}

pub trait Upstream: Send + Sync {
    fn connect(&self) -> impl Future<Output = Result<Connection>> + Send;

    /// As [`Self::connect`]. A tunnel that can send its first bytes before it is open gets them from `opening`.
    fn connect_early(
        &self,
        _opening: impl FnOnce() -> Vec<u8> + Send,
    ) -> impl Future<Output = Result<Connection>> + Send {
        self.connect()
    }
}

pub(crate) struct Link {
    pub(crate) session: ClientSession,
    stream: Box<dyn Stream>,
    unread: Vec<u8>,
}

impl Link {
    /// `held` is what the caller held, and when. Only a tunnel leads to a server that can resume from it.
    pub(crate) async fn open(
        upstream: &impl Upstream,
        hello: ClientHello,
        held: Option<(Held, Instant)>,
    ) -> Result<Self> {
        let start = |tunnel: bool| {
            let held = held.filter(|_| tunnel).map(|(held, then)| Held { age: held.age + then.elapsed(), ..held });
            ClientSession::new(ClientHello { held, ..hello.clone() }, tunnel.then_some(MASK), now())
        };
        let mut early = None;
        let Connection { stream, transport, received } =
            upstream.connect_early(|| early.insert(start(true)).take_output()).await?;
        let session = early.unwrap_or_else(|| start(transport == Transport::WebSocket));
        Ok(Self { session, stream, unread: received })
    }

    /// Gives what was read to `sink`.
    pub(crate) fn receive(&mut self, sink: &mut impl Sink) -> Result<(), ClientError> {
        let outcome = self.session.receive(&mut self.unread, now(), sink);
        self.unread.clear();
        outcome
    }

    /// Writes what the session has to say, then reads once, unless `interruption` comes first.
    pub(crate) async fn exchange(&mut self, interruption: impl Future<Output = ()>) -> Result<()> {
        let (output, stream) = (self.session.take_output(), &mut self.stream);
        let write = async { stream.write_all(&output).await.and(stream.flush().await) };
        timeout(WRITE_TIMEOUT, write).await.context("writing")?.context("writing")?;

        self.unread.reserve(READ_SIZE);
        let (deadline, late) = self.session.deadline();
        let read = tokio::select! {
            biased;
            read = timeout_at(deadline.into(), stream.read_buf(&mut self.unread)) => read.map_err(|_| late)?,
            () = interruption => return Ok(()),
        };
        match read {
            Ok(1..) => Ok(()),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error).context("reading"),
            _ if self.session.server_hello().is_some() => bail!("the server closed the connection"),
            _ => bail!("the server closed the connection without a hello; check that both ends agree on TLS"),
        }
    }

    /// Goes as far as the server's hello. A server that compresses sends no content until it gets an ACK, unless
    /// the hello skipped that.
    pub(crate) async fn greet(&mut self) -> Result<()> {
        loop {
            self.receive(&mut NoContent)?;
            if self.session.server_hello().is_some() {
                return Ok(());
            }
            self.exchange(std::future::pending()).await?;
        }
    }
}

struct NoContent;

impl Sink for NoContent {
    fn updates(&mut self, _: &[Update<'_>]) -> Result<(), Rejection> {
        Err(Rejection::Mismatch)
    }

    fn status(&mut self, _: SyncStatus) -> Result<(), Rejection> {
        Err(Rejection::Mismatch)
    }
}
