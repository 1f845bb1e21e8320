//! The loopback listener that Felix takes for Typha, and for the Kubernetes API.
//!
//! Both are on one port, so that a HostEndpoint for loopback has only one to leave open.

use std::{convert::Infallible, io, sync::Arc, time::Instant};

use rustls::server::Acceptor;
use serval_net::Stream;
use serval_protocol::{
    message::SyncerType,
    server::{Close, Notice, Timers},
};
use serval_relay::{Order, UplinkCommand};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, mpsc},
    time::timeout,
};
use tokio_rustls::LazyConfigAcceptor;
use tracing::{info, warn};

use super::{datastore, tracking};
use crate::{config::LoopbackTls, daemon::running_agent::RunningAgent, machine::service};

/// A host has one Felix, and three more clients with all of calico-node. Past this, accepting pauses.
const MAX_CLIENTS: usize = 64;
const MAX_ORDERS: usize = 4;

pub struct FelixListener {
    pub agent: Arc<RunningAgent>,
    pub tls: Option<LoopbackTls>,
}

/// What a connection is for.
enum ConnectionPurpose {
    Stream(Box<dyn Stream>),
    Datastore(Box<dyn Stream>),
}

impl FelixListener {
    pub async fn run(self, listener: TcpListener) -> Infallible {
        let server = Arc::new(self);
        let mut id = 0;
        let serve = |stream| {
            id += 1;
            server.clone().serve(stream, id)
        };
        service::serve_each(MAX_CLIENTS, || listener.accept(), serve).await
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, id: u64) {
        let greeted = timeout(Timers::default().hello_timeout, self.greet(stream)).await;
        let outcome = match greeted.unwrap_or_else(|late| Err(late.into())) {
            Ok(ConnectionPurpose::Datastore(stream)) => {
                return datastore::serve(stream, &self.agent).await;
            }
            Ok(ConnectionPurpose::Stream(stream)) => self.stream(stream, id).await,
            Err(error) => Err(error),
        };
        let reason = outcome.as_ref().map_or("connection", Close::label);
        self.agent.metrics.clients_closed.get_or_create(&[("reason", reason)]).inc();
        match outcome {
            Ok(close) if close.is_routine() => info!(id, reason, "a client left: {close}"),
            Ok(close) => warn!(id, reason, "closed a client: {close}"),
            Err(error) => warn!(id, reason, "closed a client: {error}"),
        }
    }

    async fn greet(&self, stream: TcpStream) -> io::Result<ConnectionPurpose> {
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else {
            let mut start = [0; 4];
            stream.peek(&mut start).await?;
            let purpose = if start == *b"GET " { ConnectionPurpose::Datastore } else { ConnectionPurpose::Stream };
            return Ok(purpose(Box::new(stream)));
        };
        let handshake = async {
            let started = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
            // Kubernetes's client offers application protocols, and Typha's offers none.
            let wants_http =
                started.client_hello().alpn().is_some_and(|mut offered| offered.any(|name| name == b"http/1.1"));
            Ok(match tls.datastore.as_ref().filter(|_| wants_http) {
                Some(config) => ConnectionPurpose::Datastore(Box::new(started.into_stream(config.get()).await?)),
                None => ConnectionPurpose::Stream(Box::new(started.into_stream(tls.stream.get()).await?)),
            })
        };
        handshake.await.map_err(|error| {
            let error = serval_tls::explain(error);
            io::Error::new(error.kind(), format!("its TLS handshake failed; does it use felix.env? {error}"))
        })
    }

    async fn stream(&self, stream: impl Stream, id: u64) -> io::Result<Close> {
        let (orders, received) = mpsc::channel(MAX_ORDERS);
        let felix_in_sync = Notify::new();
        let on_notice = |notice: Notice<'_>| {
            self.note(notice, id, &orders);
            if matches!(notice, Notice::InSync(SyncerType::Felix)) {
                felix_in_sync.notify_one();
            }
        };
        let bridge = async {
            felix_in_sync.notified().await;
            tracking::bridge(&orders, || self.agent.tell_gateway(&UplinkCommand::Heartbeat)).await;
            std::future::pending().await
        };
        self.agent.sessions.client_came();
        let outcome = tokio::select! {
            outcome = self.agent.local.serve_with_orders(stream, id, on_notice, received) => outcome,
            never = bridge => never,
        };
        self.agent.sessions.left(id, outcome.as_ref().is_ok_and(Close::is_ordered_restart), Instant::now());
        outcome
    }

    fn note(&self, notice: Notice<'_>, id: u64, orders: &mpsc::Sender<Order>) {
        match notice {
            Notice::Hello(hello) => {
                info!(id, syncer = hello.syncer.name(), version = hello.version, "a client connected");
                if hello.syncer == SyncerType::Felix {
                    *self.agent.felix_version.lock() = Some(hello.version.clone());
                    self.agent.policy.felix_connected(&hello.hostname);
                    self.agent.local.hub(SyncerType::Felix).edit();
                    self.agent.sessions.connected(id, orders.clone(), Instant::now());
                }
            }
            Notice::InSync(syncer) => {
                info!(id, "a client is in sync");
                if syncer == SyncerType::Felix {
                    self.agent.policy.felix_in_sync();
                    self.agent.sessions.in_sync(id, Instant::now());
                }
            }
            Notice::Pong(..) => self.agent.sessions.heard(id, Instant::now()),
            _ => {}
        }
    }
}
