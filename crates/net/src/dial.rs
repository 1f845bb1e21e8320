//! Making a connection. Each stage has a deadline and names itself when it fails.

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use rand::seq::SliceRandom;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

/// A connection of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// The deadline of each stage: resolving, connecting to one address, the handshake, the upgrade.
pub const STAGE_TIMEOUT: Duration = Duration::from_secs(10);

/// The addresses of one name that one attempt tries.
const MAX_ADDRESSES: usize = 4;

pub(crate) async fn stage<T, E: Into<anyhow::Error>>(
    name: impl FnOnce() -> String,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    match tokio::time::timeout(STAGE_TIMEOUT, work).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(anyhow!("no answer within {STAGE_TIMEOUT:?}")),
    }
    .with_context(name)
}

/// Resolves the name anew, and tries its addresses in random order so that a fleet spreads over them.
pub async fn tcp(host: &str, port: u16) -> Result<TcpStream> {
    let host = host.trim_matches(['[', ']']);
    let mut addresses: Vec<_> = stage(|| format!("resolving {host}"), lookup_host((host, port))).await?.collect();
    addresses.shuffle(&mut rand::rng());
    let mut failure = anyhow!("resolving {host}: it has no address");
    let mut tried = 0;
    for address in addresses {
        match stage(|| format!("connecting to {address}"), TcpStream::connect(address)).await {
            Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
            Err(error) => failure = error,
        }
        // An address family with no route fails at once, and costs no try.
        tried += usize::from(failure.downcast_ref::<io::Error>().is_none());
        if tried == MAX_ADDRESSES {
            break;
        }
    }
    Err(failure)
}

pub async fn tls<S: Stream>(stream: S, name: ServerName<'static>, config: Arc<ClientConfig>) -> Result<TlsStream<S>> {
    let handshake =
        async { TlsConnector::from(config).connect(name.clone(), stream).await.map_err(serval_tls::explain) };
    stage(|| format!("TLS handshake with {}", name.to_str()), handshake).await
}
