//! Runs the leader's loops side by side, and connects them.

use std::time::Duration;

use serval_fleet::{discarded::DiscardedList, replicas::ReplicaClient};
use serval_k8s::api::Api;
use serval_plan::site::Site;
use tokio::sync::watch;

use crate::{
    beacon,
    cache::ClusterCache,
    context::LeaderContext,
    discards, fleet, joins,
    metrics::Metrics,
    reconcile::{PassOutputs, Reconciler},
    signer,
};

/// A cluster may cap a token's life at an hour.
const TOKEN_LIFETIME: Duration = Duration::from_secs(3600);

pub async fn run(api: &Api, metrics: &Metrics, site: &Site, interruptions: watch::Receiver<()>) {
    let cache = ClusterCache::new(api.client.clone());
    let replicas = ReplicaClient::viewer(api, &site.typha_namespace).with_token_lifetime(TOKEN_LIFETIME);
    let context = LeaderContext { api, metrics, site, cache, replicas, calico: watch::Sender::default() };
    let outputs = PassOutputs::default();
    let cloned = watch::Sender::default();
    let discarded = watch::Sender::default();
    let news = beacon::BeaconLabels {
        cloned: cloned.subscribe(),
        discarded: discarded.subscribe(),
        directions: outputs.directions.subscribe(),
    };
    let mut has_gateway = outputs.has_gateway.subscribe();
    let beside_gateway = async {
        while has_gateway.wait_for(|has_gateway| *has_gateway).await.is_ok() {
            tokio::select! {
                _ = fleet::run(&context, &cloned) => {}
                _ = discards::run(&context, &discarded) => {}
                _ = has_gateway.wait_for(|has_gateway| !has_gateway) => metrics.discarded(&DiscardedList::default()),
            }
        }
    };
    tokio::join!(
        beacon::run(api.clone(), outputs.has_gateway.subscribe(), interruptions, news),
        beside_gateway,
        joins::run(api.clone(), outputs.joins.subscribe()),
        signer::run(api.clone(), outputs.requests.subscribe(), context.calico.subscribe()),
        Reconciler::new(&context, &outputs).run(),
    );
}
