//! One thread with its own listeners, connections and ring.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use rustls::ServerConfig;
use serval_protocol::{limits::STALE_AFTER, message::SyncerType, websocket::Transport};
use serval_relay::HubHandle;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::timeout,
};
use tracing::{debug, warn};

use crate::{
    balance::Load,
    driver::Driver,
    fanout::{Arrival, Fanout, Mail, Ticket},
    front::{Door, Front, Stranger},
    gate::Gate,
    health::Health,
    listener,
    metrics::Metrics,
    quota::{Permit, Quota},
    settings::Limits,
    tls::{ServerKeys, TlsStream},
    upstream::Typha,
};

/// How long uploads and other requests get to finish once the last stream is closed.
const LAST_REQUESTS: Duration = Duration::from_secs(5);

/// What every thread uses. Nothing here is locked on the way of an update to a stream.
pub struct Shared {
    pub limits: Limits,
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub connections: Arc<Quota>,
    pub keys: ServerKeys,
    pub typha: Typha,
    pub front: Front,
    /// By syncer type.
    pub hubs: Vec<HubHandle<Ticket>>,
    /// By worker.
    pub mailboxes: Vec<mpsc::Sender<Mail>>,
}

impl Shared {
    pub fn load(&self) -> Load {
        let fresh = self.hubs[SyncerType::Felix as usize].contact().is_some_and(|at| at.elapsed() <= STALE_AFTER);
        let open = fresh && !self.health.is_draining();
        let room = if open { self.connections.limit() - self.connections.used() } else { 0 };
        Load { replica: self.health.replica, streams: self.health.streams(), room }
    }

    pub fn refresh_keys(&self) {
        self.keys.refresh();
        self.typha.refresh_keys();
        self.front.refresh_keys();
    }
}

pub struct Worker {
    pub index: usize,
    pub shared: Arc<Shared>,
    pub https: std::net::TcpListener,
    pub direct: Option<std::net::TcpListener>,
    pub driver: Box<dyn Driver>,
    pub inbox: mpsc::Receiver<Mail>,
}

/// A connection that has finished its TLS handshake.
pub struct Accepted {
    pub stream: TlsStream,
    pub peer: SocketAddr,
    pub permit: Permit,
    pub stranger: Stranger,
}

#[derive(Clone, Copy)]
enum Port {
    Https,
    Direct,
}

impl Worker {
    /// Returns when it has drained, or its driver has failed.
    pub fn run(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let outcome = runtime.block_on(async {
            let door = Arc::new(Door::new(self.shared.clone(), self.index));
            tokio::spawn(accept(TcpListener::from_std(self.https)?, Port::Https, door.clone()));
            if let Some(direct) = self.direct {
                tokio::spawn(accept(TcpListener::from_std(direct)?, Port::Direct, door.clone()));
            }
            // As a task, it takes turns with the requests. The main future would be polled ahead of them.
            tokio::spawn(Fanout::new(self.index, self.shared, self.driver, self.inbox).run()).await??;
            let _ = timeout(LAST_REQUESTS, door.finish_requests()).await;
            Ok(())
        });
        runtime.shutdown_background();
        outcome
    }
}

async fn accept(listener: TcpListener, port: Port, door: Arc<Door>) {
    let shared = &door.shared;
    loop {
        let (tcp, peer) = listener::accept(&listener, &shared.metrics).await;
        let Some(permit) = shared.connections.take() else {
            shared.metrics.rejected("connection_limit");
            warn!(%peer, limit = shared.connections.limit(), "closed a connection: there are too many");
            continue;
        };
        let stranger = shared.front.admit().await;
        tokio::spawn(greet(tcp, peer, port, permit, stranger, door.clone()));
        door.gate.pass().await;
    }
}

async fn greet(tcp: TcpStream, peer: SocketAddr, port: Port, permit: Permit, stranger: Stranger, door: Arc<Door>) {
    let shared = &door.shared;
    let config = match (port, &shared.keys.direct) {
        (Port::Direct, Some(direct)) => direct.get(),
        _ => shared.keys.https.get(),
    };
    let stream = match handshake(tcp, config, stranger.patience(), &door.gate).await {
        Ok(stream) => stream,
        // Load balancers check a port by connecting and leaving.
        Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => {
            return debug!(%peer, %error, "a client left before its TLS handshake");
        }
        Err(error) => {
            shared.metrics.rejected(if error.kind() == io::ErrorKind::TimedOut { "tls_timeout" } else { "tls" });
            return warn!(%peer, %error, "closed a connection: its TLS handshake failed");
        }
    };
    shared.metrics.handshakes.get_or_create(&[("kind", if stream.was_resumed() { "resumed" } else { "full" })]).inc();
    match port {
        Port::Https => door.serve(Accepted { stream, peer, permit, stranger }).await,
        Port::Direct if shared.health.is_draining() => shared.metrics.rejected("draining"),
        Port::Direct => {
            let arrival = Arrival { stream, early: Vec::new(), transport: Transport::Raw, peer, grant: None, permit };
            door.hand_over(arrival).await;
        }
    }
}

async fn handshake(
    tcp: TcpStream,
    config: Arc<ServerConfig>,
    patience: Duration,
    gate: &Gate,
) -> io::Result<TlsStream> {
    timeout(patience, TlsStream::accept(tcp, config, gate)).await?.map_err(serval_tls::explain)
}
