//! Asks the other replicas for their load.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    task::JoinSet,
    time::timeout,
};
use tracing::debug;

use super::load::Load;

/// Peers that are asked in a round. Beyond it, each replica looks at its own part of the fleet.
const MAX_PEERS: usize = 32;
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER: u64 = 4096;

/// The loads of those that answer, which may include the `replica` that asks.
pub async fn ask_all(names: &[(String, u16)], replica: u32) -> Vec<Load> {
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

async fn ask(address: SocketAddr) -> Result<Load> {
    let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
    stream.write_all(b"GET /load HTTP/1.0\r\n\r\n").await?;
    stream.take(MAX_ANSWER).read_to_string(&mut answer).await?;
    Ok(serde_json::from_str(answer.split_once("\r\n\r\n").context("the answer is not HTTP")?.1)?)
}
