//! Waits until revoked hosts have lost their tunnels.
//!
//! Deleting an account and deleting an endpoint reach a replica by two ways, in either order. A host that is still
//! connected would be sent the deletion of its endpoint, on which Felix drops the firewall unless its agent holds it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use serval_k8s::api::ApiFailure;
use serval_listing::Roll;

use crate::replicas::ReplicaClient;

/// Between two looks at the replicas. Within this time each replica has heard of a revocation.
const INTERVAL: Duration = Duration::from_secs(1);

/// Returns those of `hosts` that no replica lists, once that is all of them or `patience` is over. It fails if the
/// replicas cannot all be asked by then.
///
/// A host must be absent at two looks in a row, since it may be on its way from one replica to another.
pub async fn wait(replicas: &ReplicaClient, hosts: &BTreeSet<String>, patience: Duration) -> Result<BTreeSet<String>> {
    let deadline = Instant::now() + patience;
    let mut absent_before: Option<BTreeSet<String>> = None;
    loop {
        match connected(replicas).await {
            Ok(connected) => {
                let absent = hosts - &connected;
                if let Some(gone) = absent_before.map(|before| &before & &absent)
                    && (gone.len() == hosts.len() || Instant::now() >= deadline)
                {
                    return Ok(gone);
                }
                absent_before = Some(absent);
            }
            Err(failure) if failure.code == Some(403) || Instant::now() >= deadline => return Err(failure.into()),
            Err(_) => absent_before = None,
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// With no replica nobody is connected, and one that starts later refuses a revoked host.
async fn connected(replicas: &ReplicaClient) -> Result<BTreeSet<String>, ApiFailure> {
    let survey = replicas.survey::<Roll>("/presence").await?;
    match survey.failures.into_iter().next() {
        Some(failure) => Err(failure),
        None => Ok(survey.answers.into_iter().flat_map(|(_, roll)| roll.hosts).map(|it| it.host).collect()),
    }
}
