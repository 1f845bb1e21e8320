//! Spreading hosts over replicas after a scale-up. Replicas ask each other's health port, and need no cluster.

mod plan;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
pub use plan::Load;
use plan::Plan;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use crate::{fanout::Mail, worker::Shared};

/// The hosts of a round are shed over its first half, so they have landed when the next one counts them.
const ROUND: Duration = Duration::from_secs(5);
pub const SHED_TIME: Duration = Duration::from_millis(2500);
/// Peers that are asked in a round. Beyond it, each replica looks at its own part of the fleet.
const MAX_PEERS: usize = 32;
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER: u64 = 4096;

pub async fn run(shared: Arc<Shared>, names: Vec<(String, u16)>) -> Infallible {
    let mut plan = Plan::default();
    loop {
        sleep(ROUND.mul_f64(rand::random_range(0.8..1.2))).await;
        let peers = ask_all(&names, shared.load().replica).await;
        let (own, gave_up) = (shared.load(), plan.has_given_up());
        shared.metrics.peers.set(peers.iter().filter(|peer| peer.replica != own.replica).count() as i64);
        let count = plan.round(own, &peers);
        if plan.has_given_up() && !gave_up {
            warn!("stopped rebalancing until the replicas change: the load balancer sends shed hosts back");
        }
        if count > 0 && !shared.health.is_draining() {
            info!(count, streams = own.streams, "shedding hosts to replicas with more room");
            for mailbox in &shared.mailboxes {
                let _ = mailbox.send(Mail::Shed(count as f64 / own.streams as f64)).await;
            }
        }
    }
}

async fn ask_all(names: &[(String, u16)], replica: u32) -> Vec<Load> {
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
