//! From the tunnel into the agent's own store, which Felix is served from.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
};

use serval_protocol::{
    feed::Publisher,
    keys::KeyFormat,
    message::{ClientHello, SyncerType},
};
use serval_relay::{Hub, Local, LocalAudience, Report};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::{
    gateway::{self, Gateway},
    metrics::Metrics,
    state::State,
};

/// Felix is on loopback and rarely behind. If it is, it gets its backlog merged.
const LOG_BYTES: usize = 1024 * 1024;

/// Follows the gateway on tasks in `services`.
pub fn start(
    gateway: &Arc<Gateway>,
    hostname: &str,
    state: State,
    metrics: Arc<Metrics>,
    services: &mut JoinSet<Infallible>,
) -> Local {
    let (local, hubs) = local(state, metrics);
    for (hub, syncer) in hubs.into_iter().zip(SyncerType::ALL) {
        let (gateway, hello) = (gateway.clone(), ClientHello::agent(hostname, "serval-agent", syncer));
        services.spawn(async move { serval_relay::follow(hub, &*gateway, hello, gateway::BACKOFF).await });
    }
    local.open(SyncerType::Felix);
    local
}

fn local(state: State, metrics: Arc<Metrics>) -> (Local, Vec<Hub<LocalAudience>>) {
    let served_before = state.key_format();
    let recorded = Mutex::new(served_before);
    let record = move |format: KeyFormat| {
        if recorded.lock().unwrap_or_else(PoisonError::into_inner).replace(format) != Some(format) {
            info!(format = format.name(), "policy keys are in a new format; a Felix that holds the other restarts");
            state.set_key_format(format).unwrap_or_else(|error| warn!("{error:#}"));
        }
    };
    let publisher = |syncer| Publisher::new(served_before.filter(|_| syncer == SyncerType::Felix));
    Local::new(publisher, LOG_BYTES, move |syncer, report| {
        metrics.record(syncer, report);
        if let (SyncerType::Felix, Report::Changed(publisher, _)) = (syncer, report) {
            publisher.last_format().into_iter().for_each(&record);
        }
    })
}
