//! The loopback listener that Felix takes for Typha.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use rustls::ServerConfig;
use serval_files::Live;
use serval_protocol::server::{Close, Notice, Timers};
use serval_relay::Local;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tracing::{info, warn};

use crate::metrics::Metrics;

/// A host has one Felix, and three more clients with all of calico-node. Past this, accepting pauses.
const MAX_CLIENTS: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Server {
    pub local: Local,
    pub tls: Option<Live<ServerConfig>>,
    pub metrics: Arc<Metrics>,
}

impl Server {
    pub async fn run(self, listener: TcpListener) -> Infallible {
        let (server, places, mut id) = (Arc::new(self), Arc::new(Semaphore::new(MAX_CLIENTS)), 0);
        loop {
            let place = places.clone().acquire_owned().await;
            let (server, stream) = (server.clone(), accept(&listener).await);
            id += 1;
            tokio::spawn(async move {
                let _place = place;
                server.metrics.clients.inc();
                let outcome = server.serve(stream, id).await;
                server.metrics.clients.dec();
                let reason = outcome.as_ref().map_or("connection", Close::label);
                server.metrics.clients_closed.get_or_create(&[("reason", reason)]).inc();
                match outcome {
                    Ok(close) if close.is_routine() => info!(id, reason, "a client left: {close}"),
                    Ok(close) => warn!(id, reason, "closed a client: {close}"),
                    Err(error) => warn!(id, reason, "closed a client: {error}"),
                }
            });
        }
    }

    async fn serve(&self, stream: TcpStream, id: u64) -> io::Result<Close> {
        let on_notice = |notice: Notice<'_>| match notice {
            Notice::Hello(hello) => {
                info!(id, syncer = hello.syncer.name(), version = hello.version, "a client connected")
            }
            Notice::InSync(_) => info!(id, "a client is in sync"),
            _ => {}
        };
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return self.local.serve(stream, id, on_notice).await };
        let handshake = timeout(Timers::default().hello_timeout, TlsAcceptor::from(tls.get()).accept(stream));
        let stream = handshake.await?.map_err(|error| {
            let error = serval_tls::explain(error);
            io::Error::new(error.kind(), format!("its TLS handshake failed; does it use felix.env? {error}"))
        })?;
        self.local.serve(stream, id, on_notice).await
    }
}

/// The next connection, with a pause after each failure.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) => warn!(%error, "cannot accept a connection"),
        }
        sleep(ACCEPT_PAUSE).await;
    }
}
