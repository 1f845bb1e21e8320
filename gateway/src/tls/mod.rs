//! The server side of TLS.

mod pacer;
mod session;
mod stream;
mod tickets;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
pub use pacer::HandshakePacer;
use rustls::ServerConfig;
use serval_files::Live;
use serval_tls::{Bundle, KeyPair, PeerName, Verifier};
pub use session::TlsSession;
pub use stream::TlsStream;
use tickets::Tickets;

use crate::{
    metrics::Metrics,
    settings::{DirectSettings, ServingSettings},
};

pub const HTTP2: &[u8] = b"h2";
pub const HTTP1: &[u8] = b"http/1.1";

/// What each listener presents and demands.
pub struct ServerKeys {
    pub https: Live<ServerConfig>,
    pub direct: Option<Live<ServerConfig>>,
}

/// A certificate and its key, each with the name of its setting.
type Paths = [(&'static str, PathBuf); 2];

enum Clients {
    /// A session vouches for nobody, so it may be resumed: every request brings its own token.
    Anyone(Arc<Tickets>),
    /// With a certificate from a CA in this bundle.
    Certified(PathBuf, PeerName),
}

impl ServerKeys {
    pub fn new(serving: &ServingSettings, direct: &DirectSettings, metrics: &Arc<Metrics>) -> Result<Self> {
        let own: Paths = [
            ("SERVAL_SERVER_CERT_PATH", serving.server_cert_path.clone()),
            ("SERVAL_SERVER_KEY_PATH", serving.server_key_path.clone()),
        ];
        let tickets = Arc::new(Tickets::new(serving.ticket_secret_path.clone())?);
        let https = live("server", own.clone(), Clients::Anyone(tickets), metrics.clone())?;
        let (Some(_), Some(bundle)) = (direct.direct_port, direct.direct_ca_bundle_path.clone()) else {
            return Ok(Self { https, direct: None });
        };
        let peer = PeerName::new(direct.direct_client_cn.clone(), direct.direct_client_uri_san.clone())
            .context("SERVAL_DIRECT_PORT needs SERVAL_DIRECT_CLIENT_CN or SERVAL_DIRECT_CLIENT_URI_SAN")?;
        let paths = match direct.direct_cert_path.clone().zip(direct.direct_key_path.clone()) {
            Some((cert, key)) => [("SERVAL_DIRECT_CERT_PATH", cert), ("SERVAL_DIRECT_KEY_PATH", key)],
            None => own,
        };
        Ok(Self { https, direct: Some(live("direct", paths, Clients::Certified(bundle, peer), metrics.clone())?) })
    }

    pub fn refresh(&self) {
        self.direct.iter().chain([&self.https]).for_each(|config| _ = config.get());
    }
}

fn live(name: &'static str, [cert, key]: Paths, clients: Clients, metrics: Arc<Metrics>) -> Result<Live<ServerConfig>> {
    Live::new("a listener's keys", move |files| {
        let keys = KeyPair::load(files, (cert.0, &cert.1), (key.0, &key.1))?;
        let config = match &clients {
            Clients::Certified(bundle, peer) => {
                let bundle = Bundle::load(files, "SERVAL_DIRECT_CA_BUNDLE_PATH", bundle)?;
                serval_tls::server_config(&keys, Some(Verifier::peer(bundle, peer.clone())))
            }
            Clients::Anyone(tickets) => {
                let mut config = serval_tls::server_config(&keys, None);
                config.alpn_protocols = [serval_net::tunnel::ALPN, HTTP2, HTTP1].map(<[u8]>::to_vec).into();
                // Every handshake, resumed or not, gives the ticket for the next.
                (config.ticketer, config.send_tls13_tickets) = (tickets.clone(), 1);
                config
            }
        };
        metrics.certificate(name, &keys);
        Ok(config)
    })
}
