//! Where hosts connect, and how they get in.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use http::{HeaderValue, Uri};
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use rustls::{ClientConfig, client::Resumption, pki_types::ServerName};
use serval_net::{Proxy, Stream, dial, tunnel};
use serval_protocol::{message::AdmissionProof, websocket::Transport};
use serval_tls::{Bundle, Verifier};
use tokio::net::{TcpSocket, TcpStream};
use tokio_util::io::{InspectReader, InspectWriter};

use super::meter::Meter;

/// Linux doubles it.
const SMALL_BUFFER: u32 = 32 * 1024;

/// What hosts check the server with.
struct ServerTrust {
    server_name: ServerName<'static>,
    tls: ClientConfig,
}

/// One host's copy of that, with its own session cache.
pub(super) struct OwnTls {
    source: Arc<ServerTrust>,
    config: Arc<ClientConfig>,
}

pub struct FleetTarget {
    /// Each connection goes to one of them at random, as through a Service.
    servers: Mutex<Vec<Uri>>,
    trust: Mutex<Arc<ServerTrust>>,
    /// Hosts take these in turn. With none, they speak Typha's protocol straight after the handshake.
    authorizations: Vec<HeaderValue>,
    /// Whether the kernel holds little for each host, so that a server soon notices one that reads slowly.
    pub(super) has_small_buffers: bool,
}

impl FleetTarget {
    pub fn new(
        server: Uri,
        server_name: ServerName<'static>,
        tls: ClientConfig,
        authorization: Option<HeaderValue>,
    ) -> Self {
        Self {
            servers: Mutex::new(vec![server]),
            trust: Mutex::new(Arc::new(ServerTrust { server_name, tls })),
            authorizations: authorization.into_iter().collect(),
            has_small_buffers: false,
        }
    }

    /// Gateways on loopback.
    pub fn tunnel(addresses: impl IntoIterator<Item = SocketAddr>, ca: Bundle, token: &str) -> Result<Self> {
        let target = Self::direct(addresses, serval_tls::client_config(Verifier::host_name(ca), None))?;
        target.with_tokens(&[token.to_owned()])
    }

    pub fn with_tokens(self, tokens: &[String]) -> Result<Self> {
        let authorizations = tokens.iter().map(|token| format!("Bearer {token}").try_into());
        Ok(Self { authorizations: authorizations.collect::<Result<_, _>>()?, ..self })
    }

    /// Typha, or something that passes for it, on loopback.
    pub fn direct(addresses: impl IntoIterator<Item = SocketAddr>, tls: ClientConfig) -> Result<Self> {
        let target = Self::new(Uri::default(), "127.0.0.1".try_into()?, tls, None);
        target.move_to(addresses).map(|()| target)
    }

    /// For new connections.
    pub fn move_to(&self, addresses: impl IntoIterator<Item = SocketAddr>) -> Result<()> {
        let servers = addresses.into_iter().map(|address| format!("https://{address}").parse());
        *self.servers.lock() = servers.collect::<Result<_, _>>()?;
        Ok(())
    }

    /// For new connections, as when agents have followed a new endpoint or a new CA.
    pub fn redirect(&self, server: Uri, server_name: ServerName<'static>, tls: ClientConfig) {
        let mut servers = self.servers.lock();
        (*servers, *self.trust.lock()) = (vec![server], Arc::new(ServerTrust { server_name, tls }));
    }

    pub(super) fn transport(&self) -> Transport {
        if !self.authorizations.is_empty() { Transport::WebSocket } else { Transport::Raw }
    }

    /// Real hosts share no session cache, and Felix has none.
    pub(super) fn tls_for_one_host(&self) -> OwnTls {
        let source = self.trust.lock().clone();
        let mut tls = source.tls.clone();
        (tls.resumption, tls.alpn_protocols) = match self.transport() {
            Transport::WebSocket => (Resumption::in_memory_sessions(16), tunnel::protocols()),
            Transport::Raw => (Resumption::disabled(), Vec::new()),
        };
        OwnTls { source, config: Arc::new(tls) }
    }

    async fn dial(&self, server: &Uri) -> Result<TcpStream> {
        if !self.has_small_buffers {
            return Proxy::default().connect(server).await;
        }
        // The window is agreed on while connecting.
        let socket = TcpSocket::new_v4()?;
        socket.set_recv_buffer_size(SMALL_BUFFER)?;
        let stream = socket.connect(server.authority().context("the server has no address")?.as_str().parse()?).await?;
        Ok(stream.set_nodelay(true).map(|()| stream)?)
    }

    /// Also returns what arrived behind the upgrade. `meter` starts there.
    pub(super) async fn connect<'b>(
        &self,
        host: usize,
        tls: &mut OwnTls,
        proof: Option<&AdmissionProof>,
        meter: &'b Meter,
        opening: impl FnOnce() -> Vec<u8>,
    ) -> Result<(Box<dyn Stream + 'b>, Vec<u8>)> {
        let server = self.servers.lock().choose(&mut rand::rng()).context("there is no server")?.clone();
        if !Arc::ptr_eq(&tls.source, &self.trust.lock()) {
            *tls = self.tls_for_one_host();
        }
        let tcp = InspectReader::new(self.dial(&server).await?, |wire| meter.received(wire));
        let tcp = InspectWriter::new(tcp, |wire| meter.sent(wire));
        let mut stream = dial::tls(tcp, tls.source.server_name.clone(), tls.config.clone()).await?;
        let mut sent = 0;
        let opening = || {
            let opening = opening();
            sent = opening.len();
            opening
        };
        let proof = proof.map(AdmissionProof::as_str);
        let received = match self.authorizations.get(host % self.authorizations.len().max(1)) {
            Some(authorization) => tunnel::upgrade_early(&mut stream, &server, authorization, proof, opening).await?,
            None => Vec::new(),
        };
        let unread = stream.get_mut().1.process_new_packets()?.plaintext_bytes_to_read();
        meter.start(sent + received.len() + unread);
        Ok((Box::new(stream), received))
    }
}
