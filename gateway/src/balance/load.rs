//! What a replica carries, and how much more it would take.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serval_protocol::{limits::STALE_AFTER, message::SyncerType};

use crate::{connection_limit::ConnectionLimit, fanout::Hubs, health::ReplicaHealth};

/// What `/load` says.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaLoad {
    /// Random, and new for each process.
    pub replica: u32,
    pub streams: usize,
    /// How many more connections it takes: none while it is stale, draining or not ready.
    pub room: usize,
}

/// Measures this replica's own [`ReplicaLoad`].
#[derive(Clone)]
pub struct LoadMeter {
    pub replica: u32,
    pub hubs: Hubs,
    pub connections: ConnectionLimit,
    pub health: Arc<ReplicaHealth>,
}

impl LoadMeter {
    pub fn read(&self) -> ReplicaLoad {
        let fresh = self.hubs[SyncerType::Felix as usize].contact().is_some_and(|at| at.elapsed() <= STALE_AFTER);
        let open = fresh && !self.health.draining.is_cancelled();
        let room = if open { self.connections.free() } else { 0 };
        ReplicaLoad { replica: self.replica, streams: self.health.streams(), room }
    }
}
