//! From the tunnel into the agent's own store, which Felix is served from.

use std::{convert::Infallible, sync::Arc};

use serval_protocol::{
    feed::Publisher,
    message::{ClientHello, SyncerType},
};
use serval_relay::{Hub, Local, LocalAudience};
use tokio::task::JoinSet;

use crate::{
    gateway::{self, Gateway},
    machine,
    metrics::Metrics,
    policy::Policy,
    state::State,
};

/// Felix is on loopback and rarely behind. If it is, it gets its backlog merged.
const LOG_BYTES: usize = 1024 * 1024;

/// What serves clients, and a hub for each syncer type, in the order of [`SyncerType::ALL`].
pub fn local(
    state: &State,
    host: &str,
    policy: Arc<Policy>,
    metrics: Arc<Metrics>,
) -> (Local, Vec<Hub<LocalAudience>>) {
    let served_before = state.key_format();
    let publisher = |syncer| match syncer {
        SyncerType::Felix => Publisher::new(served_before).for_host(host).listing_changes(),
        _ => Publisher::default().for_host(host),
    };
    let standing = policy.standing();
    let (local, hubs) = Local::new(publisher, LOG_BYTES, move |syncer, report| {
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
    gateway: &Arc<Gateway>,
    hostname: &str,
    state: &State,
    services: &mut JoinSet<Infallible>,
) {
    for (hub, syncer) in hubs.into_iter().zip(SyncerType::ALL) {
        let gateway = gateway.clone();
        let hello =
            ClientHello { connection_id: tunnel_id(state), ..ClientHello::agent(hostname, "serval-agent", syncer) };
        services.spawn(async move { serval_relay::follow(hub, &*gateway, hello, gateway::BACKOFF).await });
    }
}

/// The upper half names this agent in this boot, and the lower half is the uptime in tenths of a second. So a listing
/// can tell a tunnel that the agent has replaced, even by restarting, from another machine with the same name.
fn tunnel_id(state: &State) -> u64 {
    let agent = blake3::keyed_hash(machine::boot_id().as_bytes(), state.id().as_bytes());
    let agent = u32::from_le_bytes(agent.as_bytes().as_chunks().0[0]).max(1);
    u64::from(agent) << 32 | u64::from((machine::uptime().as_millis() / 100) as u32)
}
