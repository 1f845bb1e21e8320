//! From the tunnel into the agent's own store, which Felix is served from.

use std::{convert::Infallible, sync::Arc, time::Duration};

use serval_backoff::Backoff;
use serval_protocol::{
    feed::Publisher,
    message::{ClientHello, SyncerType},
};
use serval_relay::{Hub, Local, LocalAudience};
use tokio::task::JoinSet;

use super::{gateway::GatewayDialer, metrics::AgentMetrics, policy::state::HostPolicy, sync_state::SyncState};
use crate::{
    files::StateDir,
    machine::{clock, network},
};

/// At its ceiling, 10,000 hosts make about 500 attempts a second, which one core can greet.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
/// Felix is on loopback and rarely behind. If it is, it gets its backlog merged.
const LOG_BYTES: usize = 1024 * 1024;

/// What serves clients, and a hub for each syncer type, in the order of [`SyncerType::ALL`].
pub fn local(
    state: &StateDir,
    policy: Arc<HostPolicy>,
    sync: Arc<SyncState>,
    metrics: Arc<AgentMetrics>,
) -> (Local, Vec<Hub<LocalAudience>>) {
    let host = &policy.host.clone();
    let served_before = state.key_format();
    let publisher = |syncer| match syncer {
        SyncerType::Felix => Publisher::new(served_before).for_host(host).listing_changes(),
        _ => Publisher::default().for_host(host),
    };
    let standing = policy.standing();
    let (local, hubs) = Local::new(publisher, LOG_BYTES, move |syncer, report| {
        sync.record(syncer, report);
        metrics.record(syncer, report);
        if syncer == SyncerType::Felix {
            policy.record(report);
        }
    });
    local.open(SyncerType::Felix);
    (local.with_standing(standing).for_host(host), hubs)
}

/// Follows the gateway on tasks in `services`.
pub fn follow(
    hubs: Vec<Hub<LocalAudience>>,
    gateway: &Arc<GatewayDialer>,
    hostname: &str,
    state: &StateDir,
    services: &mut JoinSet<Infallible>,
) {
    for (hub, syncer) in hubs.into_iter().zip(SyncerType::ALL) {
        let gateway = gateway.clone();
        let hello =
            ClientHello { connection_id: tunnel_id(state), ..ClientHello::agent(hostname, "serval-agent", syncer) };
        services.spawn(async move { serval_relay::follow(hub, &*gateway, hello, BACKOFF).await });
    }
}

/// The upper half names this agent in this boot, and the lower half is the uptime in tenths of a second. So a listing
/// can tell a tunnel that the agent has replaced, even by restarting, from another machine with the same name.
fn tunnel_id(state: &StateDir) -> u64 {
    let agent = blake3::keyed_hash(network::boot_id().as_bytes(), state.id().as_bytes());
    let agent = u32::from_le_bytes(agent.as_bytes().as_chunks().0[0]).max(1);
    u64::from(agent) << 32 | u64::from((clock::uptime().as_millis() / 100) as u32)
}
