//! Keeps a hub's store in step with an upstream, through any number of connections.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serval_protocol::{
    client::{ClientSession, MaskSource, Sink},
    feed::{Publisher, StoreFull},
    message::{ClientHello, SyncStatus, Update},
    websocket::Transport,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, timeout, timeout_at},
};
use tracing::{info, warn};

use crate::{Audience, Backoff, Hub, Report, Stream, now, tunnel::Refused};

const READ_SIZE: usize = 64 * 1024;
/// Felix's own limit on a write.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection that ends sooner than this does not reset the backoff.
const STABLE: Duration = Duration::from_secs(10);

pub struct Connection {
    pub stream: Box<dyn Stream>,
    pub transport: Transport,
    /// Bytes of the stream that were read along with the upgrade.
    pub received: Vec<u8>,
}

pub trait Upstream: Send + Sync {
    fn connect(&self) -> impl Future<Output = Result<Connection>> + Send;
}

/// Waits until the hub is opened, then follows `upstream` for ever.
pub async fn follow<A: Audience>(
    mut hub: Hub<A>,
    upstream: &impl Upstream,
    hello: ClientHello,
    mut backoff: Backoff,
) -> Infallible {
    hub.opened.notified().await;
    loop {
        let mut synced = None;
        let Err(error) = match hub.attend(upstream.connect()).await {
            Ok(connection) => stream(&mut hub, connection, hello.clone(), &mut synced).await,
            Err(error) => Err(error),
        };
        // An unfinished resync is of no more use.
        hub.publisher.begin_resync();
        hub.audience.report(Report::Lost(&error));
        if synced.is_some_and(|since: Instant| since.elapsed() >= STABLE) {
            backoff.reset();
        }
        let pause = backoff.pause(error.downcast_ref::<Refused>().and_then(|refused| refused.retry_after));
        warn!(syncer = hello.syncer.name(), error = format!("{error:#}"), retry_in = ?pause, "no upstream connection");
        hub.attend(sleep(pause)).await;
    }
}

async fn stream<A: Audience>(
    hub: &mut Hub<A>,
    Connection { mut stream, transport, received: mut buffer }: Connection,
    hello: ClientHello,
    synced: &mut Option<Instant>,
) -> Result<Infallible> {
    let syncer = hello.syncer.name();
    let mut session = ClientSession::new(hello, (transport == Transport::WebSocket).then_some(MASK), now());
    hub.publisher.begin_resync();
    buffer.reserve(READ_SIZE);
    loop {
        let greeted = session.server_hello().is_some();
        let mut sink = Counting { publisher: &mut hub.publisher, updates: 0 };
        let outcome = session.receive(&mut buffer, now(), &mut sink);
        hub.audience.report(Report::Received(sink.updates));
        hub.flush().await;
        outcome?;
        if let Some(server) = session.server_hello().filter(|_| !greeted) {
            info!(syncer, version = server.version, "connected upstream");
            hub.audience.report(Report::Connected(server));
        }
        if session.status() == SyncStatus::InSync {
            hub.audience.report(Report::InSync);
            if synced.is_none() {
                info!(syncer, keys = hub.publisher.store().map_or(0, |store| store.len()), "in sync with upstream");
                *synced = Some(Instant::now());
            }
        }

        let output = session.take_output();
        let write = async { stream.write_all(&output).await.and(stream.flush().await) };
        hub.attend(timeout(WRITE_TIMEOUT, write)).await.context("writing")?.context("writing")?;

        buffer.clear();
        let (deadline, late) = session.deadline();
        match hub.attend(timeout_at(deadline.into(), stream.read_buf(&mut buffer))).await.map_err(|_| late)? {
            Ok(1..) => {}
            Err(error) if error.kind() != std::io::ErrorKind::UnexpectedEof => return Err(error).context("reading"),
            _ if session.server_hello().is_some() => bail!("the server closed the connection"),
            _ => bail!("the server closed the connection without a hello; check that both ends agree on TLS"),
        }
    }
}

const MASK: MaskSource = rand::random;

struct Counting<'p> {
    publisher: &'p mut Publisher,
    updates: usize,
}

impl Sink for Counting<'_> {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), StoreFull> {
        self.updates += updates.len();
        self.publisher.updates(updates)
    }

    fn status(&mut self, status: SyncStatus) {
        self.publisher.status(status);
    }
}
