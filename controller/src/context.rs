//! What the leader's loops share, for one term.

use std::{collections::BTreeSet, sync::Arc};

use serval_calico::api::CalicoApi;
use serval_enrollment::{DeniedConnections, FlowLogging};
use serval_fleet::{discarded::DiscardedList, replicas::ReplicaClient};
use serval_k8s::api::Api;
use serval_plan::site::Site;
use tokio::sync::watch;

use crate::{cache::ClusterCache, joins::PendingJoin, metrics::Metrics, signer::SigningQueue};

pub struct LeaderContext<'a> {
    pub api: &'a Api,
    pub metrics: &'a Metrics,
    pub site: &'a Site,
    pub cache: ClusterCache,
    pub replicas: ReplicaClient,
    pub outputs: LoopOutputs,
}

/// What one loop finds out for the others.
#[derive(Default)]
pub struct LoopOutputs {
    /// Where Calico's objects are. `None` until a plan has found that out.
    pub calico: watch::Sender<Option<CalicoApi>>,
    pub has_gateway: watch::Sender<bool>,
    pub moves_to_scopes: watch::Sender<bool>,
    pub joins: watch::Sender<Vec<Arc<PendingJoin>>>,
    pub requests: watch::Sender<Option<SigningQueue>>,
    /// The announcement of the directions.
    pub directions: watch::Sender<Option<String>>,
    /// `None` until a plan has said, and until then what the beacon says stays.
    pub flow_logging: watch::Sender<Option<FlowLogging>>,
    /// The same holds for this.
    pub denied_connections: watch::Sender<Option<DeniedConnections>>,
    /// The hosts whose credential is on more than one machine.
    pub cloned: watch::Sender<BTreeSet<String>>,
    /// The objects that Typha discards. `None` until an earlier leader's list has been read, and until then what the
    /// beacon says of them stays. Each value that is sent has a beacon written.
    pub discarded: watch::Sender<Option<DiscardedList>>,
}
