//! The loopback listener that Felix takes for Typha, and for the Kubernetes API.
//!
//! Both are on one port, so that a HostEndpoint for loopback has only one to leave open.

use std::{convert::Infallible, io, sync::Arc, time::Instant};

use rustls::server::Acceptor;
use serval_net::Stream;
use serval_protocol::{
    message::SyncerType,
    server::{CloseReason, Notice, Timers},
};
use serval_relay::{ClientCommand, UplinkCommand};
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

/// What a connection is for.
enum ConnectionPurpose {
    Stream(Box<dyn Stream>),
    Datastore(Box<dyn Stream>),
}

pub async fn run(listener: TcpListener, agent: Arc<RunningAgent>, tls: Option<LoopbackTls>) -> Infallible {
    let tls = tls.map(Arc::new);
    let mut id = 0;
    let serve_next = |stream| {
        id += 1;
        serve(stream, id, agent.clone(), tls.clone())
    };
    service::serve_each(MAX_CLIENTS, || listener.accept(), serve_next).await
}

async fn serve(stream: TcpStream, id: u64, agent: Arc<RunningAgent>, tls: Option<Arc<LoopbackTls>>) {
    let greeted = timeout(Timers::default().hello_timeout, greet(stream, tls.as_deref())).await;
    let outcome = match greeted.unwrap_or_else(|late| Err(late.into())) {
        Ok(ConnectionPurpose::Datastore(stream)) => return datastore::serve(stream, &agent).await,
        Ok(ConnectionPurpose::Stream(stream)) => serve_stream(stream, id, &agent).await,
        Err(error) => Err(error),
    };
    let reason = outcome.as_ref().map_or("connection", CloseReason::label);
    agent.metrics.clients_closed.get_or_create(&[("reason", reason)]).inc();
    match outcome {
        Ok(close) if close.is_routine() => info!(id, reason, "a client left: {close}"),
        Ok(close) => warn!(id, reason, "closed a client: {close}"),
        Err(error) => warn!(id, reason, "closed a client: {error}"),
    }
}

async fn greet(stream: TcpStream, tls: Option<&LoopbackTls>) -> io::Result<ConnectionPurpose> {
    stream.set_nodelay(true)?;
    let Some(tls) = tls else {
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

async fn serve_stream(stream: impl Stream, id: u64, agent: &RunningAgent) -> io::Result<CloseReason> {
    let (orders, received) = mpsc::channel(MAX_ORDERS);
    let felix_in_sync = Notify::new();
    let on_notice = |notice: Notice<'_>| {
        note(notice, id, &orders, agent);
        if matches!(notice, Notice::InSync(SyncerType::Felix)) {
            felix_in_sync.notify_one();
        }
    };
    let bridge = async {
        felix_in_sync.notified().await;
        tracking::bridge(&orders, || agent.tell_gateway(&UplinkCommand::Heartbeat)).await;
        std::future::pending().await
    };
    agent.sessions.client_came();
    let outcome = tokio::select! {
        outcome = agent.local.serve(stream, id, on_notice, received) => outcome,
        never = bridge => never,
    };
    agent.sessions.left(id, outcome.as_ref().is_ok_and(CloseReason::is_ordered_restart), Instant::now());
    outcome
}

fn note(notice: Notice<'_>, id: u64, orders: &mpsc::Sender<ClientCommand>, agent: &RunningAgent) {
    match notice {
        Notice::Hello(hello) => {
            info!(id, syncer = hello.syncer.name(), version = hello.version, "a client connected");
            if hello.syncer == SyncerType::Felix {
                agent.base_report.lock().felix_version = Some(hello.version.clone());
                agent.policy.felix_connected(&hello.hostname);
                agent.refresh_feed();
                agent.sessions.connected(id, orders.clone(), Instant::now());
            }
        }
        Notice::InSync(syncer) => {
            info!(id, "a client is in sync");
            if syncer == SyncerType::Felix {
                agent.policy.felix_in_sync();
                agent.sessions.in_sync(id, Instant::now());
            }
        }
        Notice::Pong(..) => agent.sessions.heard(id, Instant::now()),
        _ => {}
    }
}
