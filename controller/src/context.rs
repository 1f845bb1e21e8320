//! What the leader's loops share, for one term.

use serval_calico::api::CalicoApi;
use serval_fleet::replicas::ReplicaClient;
use serval_k8s::api::Api;
use serval_plan::site::Site;
use tokio::sync::watch;

use crate::{cache::ClusterCache, metrics::Metrics};

pub struct LeaderContext<'a> {
    pub api: &'a Api,
    pub metrics: &'a Metrics,
    pub site: &'a Site,
    pub cache: ClusterCache,
    pub replicas: ReplicaClient,
    /// Where Calico's objects are. `None` until a plan has found that out.
    pub calico: watch::Sender<Option<CalicoApi>>,
}
