//! Asks the other replicas for their load.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use http::{Request, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpStream, lookup_host},
    task::JoinSet,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::debug;

use super::load::ReplicaLoad;
use crate::backend::read_body;

/// Peers that are asked in a round. Beyond it, each replica looks at its own part of the fleet.
const MAX_PEERS: usize = 32;
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// The smallest buffer that hyper takes.
const MAX_HEAD: usize = 8192;
const MAX_BODY: usize = 4096;

/// The loads of those that answer, which may include the `replica` that asks.
pub async fn ask_all(names: &[(String, u16)], replica: u32) -> Vec<ReplicaLoad> {
    let mut addresses = Vec::new();
    for (host, port) in names {
        match timeout(PEER_TIMEOUT, lookup_host((host.trim_matches(['[', ']']), *port))).await {
            Ok(Ok(found)) => addresses.extend(found),
            _ => debug!(host, "cannot resolve a name of SERVAL_PEERS"),
        }
    }
    // The same part in every round, so that a peer does not look new each time.
    addresses.sort();
    let first = replica as usize % addresses.len().max(1);
    addresses.rotate_left(first);
    let ask = |address| async move {
        let answer = timeout(PEER_TIMEOUT, ask(address)).await.context("no answer").flatten();
        answer.inspect_err(|error| debug!(%address, "cannot ask a peer for its load: {error:#}")).ok()
    };
    let asking: JoinSet<_> = addresses.into_iter().take(MAX_PEERS).map(ask).collect();
    asking.join_all().await.into_iter().flatten().collect()
}

async fn ask(address: SocketAddr) -> Result<ReplicaLoad> {
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = http1::Builder::new().max_buf_size(MAX_HEAD).handshake(stream).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::get("/load").header(header::HOST, address.to_string()).body(String::new())?;
    let response = sender.send_request(request).await?;
    ensure!(response.status().is_success(), "it answered {}", response.status());
    Ok(serde_json::from_slice(&read_body(response.into_body(), MAX_BODY).await?)?)
}
