//! A client's connection from its accept, through TLS and HTTP, until it is handed to the fan-out.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use serval_protocol::websocket::Transport;
use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::{
    connection_limit::{ConnectionLimit, ConnectionPlace},
    fanout::{Arrival, Mail, Mailboxes},
    front::{self, Activity, HttpRouter, UnauthenticatedLimit, UnauthenticatedPermit},
    listener,
    metrics::Metrics,
    origin::TrustedBalancers,
    tls::{HandshakePacer, ServerKeys, TlsStream},
};

/// The direct listener's clients share a certificate's name, so they count as one user. No real user has this name.
const DIRECT_CLIENTS: &str = "";

#[derive(Clone, Copy)]
pub enum ListeningPort {
    Https,
    Direct,
}

/// Takes one worker's new connections.
pub struct Acceptor {
    pub worker: usize,
    pub connections: ConnectionLimit,
    pub unauthenticated: UnauthenticatedLimit,
    pub keys: Arc<ServerKeys>,
    pub proxy_protocol_from: TrustedBalancers,
    pub forwarded_for_from: TrustedBalancers,
    pub pacer: HandshakePacer,
    pub router: Arc<HttpRouter>,
    pub header_timeout: Duration,
    pub mailboxes: Mailboxes,
    pub draining: CancellationToken,
    pub metrics: Arc<Metrics>,
}

impl Acceptor {
    pub async fn run(self: Arc<Self>, listener: TcpListener, port: ListeningPort) {
        loop {
            let (tcp, peer) = listener::accept(&listener, &self.metrics).await;
            let Some(place) = self.connections.take() else {
                self.metrics.turned_away(peer, "connection_limit", "there are too many");
                continue;
            };
            let unauthenticated = self.unauthenticated.admit(place.is_spare()).await;
            tokio::spawn(self.clone().serve(tcp, peer, port, place, unauthenticated));
            self.pacer.wait_for_turn().await;
        }
    }

    async fn serve(
        self: Arc<Self>,
        mut tcp: TcpStream,
        peer: SocketAddr,
        port: ListeningPort,
        place: Arc<ConnectionPlace>,
        unauthenticated: UnauthenticatedPermit,
    ) {
        let deadline = Instant::now() + unauthenticated.patience;
        let Some(peer) = self.client_of(&mut tcp, peer, deadline).await else { return };
        let Some(stream) = self.handshake(tcp, peer, port, deadline).await else { return };
        let arrival = match port {
            ListeningPort::Https => {
                let proxies = self.forwarded_for_from.clone();
                let activity = Activity::new(peer, proxies, place.clone(), unauthenticated, self.header_timeout);
                let upgraded = tokio::select! {
                    biased;
                    upgraded = front::serve(&self.router, stream, activity) => upgraded,
                    () = place.displacement() => None,
                };
                let Some(arrival) = upgraded else { return };
                arrival
            }
            ListeningPort::Direct if self.draining.is_cancelled() => return self.metrics.rejected("draining"),
            ListeningPort::Direct if !place.claim(DIRECT_CLIENTS) => {
                return self.metrics.turned_away(peer, "connection_limit", "there are too many");
            }
            ListeningPort::Direct => {
                Arrival { stream, early: Vec::new(), transport: Transport::Raw, peer, lease: None, place }
            }
        };
        self.mailboxes.send(self.worker, Mail::Arrival(Box::new(arrival))).await;
    }

    /// The address in a trusted balancer's PROXY header, and else `peer`. It counts and logs a failure.
    async fn client_of(&self, tcp: &mut TcpStream, peer: SocketAddr, deadline: Instant) -> Option<SocketAddr> {
        let outcome = timeout_at(deadline, self.proxy_protocol_from.read_header(tcp, peer)).await;
        match outcome.unwrap_or_else(|late| Err(late.into())) {
            Ok(client) => return Some(client),
            Err(error) if has_left(&error) => debug!(%peer, %error, "a client left within its PROXY header"),
            Err(error) => {
                self.metrics.turned_away(peer, "proxy_header", &format!("its PROXY header is of no use: {error}"))
            }
        }
        None
    }

    /// Counts the outcome, and logs a failure.
    async fn handshake(
        &self,
        tcp: TcpStream,
        peer: SocketAddr,
        port: ListeningPort,
        deadline: Instant,
    ) -> Option<TlsStream> {
        let config = match (port, &self.keys.direct) {
            (ListeningPort::Direct, Some(direct)) => direct.get(),
            _ => self.keys.https.get(),
        };
        let outcome = timeout_at(deadline, TlsStream::accept(tcp, config, &self.pacer)).await;
        match outcome.map_err(io::Error::from).and_then(|outcome| outcome.map_err(serval_tls::explain)) {
            Ok(stream) => {
                let kind = if stream.was_resumed() { "resumed" } else { "full" };
                self.metrics.handshakes.get_or_create(&[("kind", kind)]).inc();
                return Some(stream);
            }
            Err(error) if has_left(&error) => {
                debug!(%peer, %error, "a client left before its TLS handshake");
            }
            Err(error) if is_not_tls(&error) => {
                let hint = "it sent plain HTTP, or a PROXY header from outside SERVAL_PROXY_PROTOCOL_FROM";
                self.metrics.turned_away(peer, "tls", &format!("its TLS handshake failed: {error}; {hint}"));
            }
            Err(error) => {
                let reason = if error.kind() == io::ErrorKind::TimedOut { "tls_timeout" } else { "tls" };
                self.metrics.turned_away(peer, reason, &format!("its TLS handshake failed: {error}"));
            }
        }
        None
    }
}

/// Load balancers check a port by connecting and leaving.
fn has_left(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset)
}

fn is_not_tls(error: &io::Error) -> bool {
    let wrong_start = rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType);
    error.get_ref().and_then(|inner| inner.downcast_ref()) == Some(&wrong_start)
}
