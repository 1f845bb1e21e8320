//! Runs the leader's loops side by side, and connects them.

use std::time::Duration;

use serval_fleet::{discarded::DiscardedList, replicas::ReplicaClient};
use serval_k8s::api::Api;
use serval_plan::site::Site;
use tokio::sync::watch;

use crate::{
    beacon,
    cache::ClusterCache,
    context::{LeaderContext, LoopOutputs},
    discards, fleet, joins,
    metrics::Metrics,
    reconcile::Reconciler,
    scope_move, signer,
};

/// A cluster may cap a token's life at an hour.
const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

pub async fn run(api: &Api, metrics: &Metrics, site: &Site, interruptions: watch::Receiver<()>) {
    let cache = ClusterCache::new(api.client.clone());
    let replicas = ReplicaClient::viewer(api, &site.typha_namespace).with_token_lifetime(TOKEN_LIFETIME);
    let context = LeaderContext { api, metrics, site, cache, replicas, outputs: LoopOutputs::default() };
    let outputs = &context.outputs;
    let mut has_gateway = outputs.has_gateway.subscribe();
    let beside_gateway = async {
        while has_gateway.wait_for(|has_gateway| *has_gateway).await.is_ok() {
            tokio::select! {
                _ = fleet::run(&context) => {}
                _ = discards::run(&context) => {}
                _ = has_gateway.wait_for(|has_gateway| !has_gateway) => metrics.discarded(&DiscardedList::default()),
            }
        }
    };
    tokio::join!(
        beacon::run(&context, interruptions),
        beside_gateway,
        joins::run(api.clone(), outputs.joins.subscribe()),
        signer::run(api.clone(), outputs.requests.subscribe(), outputs.calico.subscribe()),
        scope_move::run(&context),
        Reconciler::new(&context).run(),
    );
}
