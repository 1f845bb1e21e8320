//! Waits until revoked hosts have lost their tunnels.
//!
//! Deleting an account and deleting an endpoint reach a replica by two ways, in either order. A host that is still
//! connected would be sent the deletion of its endpoint, on which Felix drops the firewall unless its agent holds it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use serval_k8s::api::{Api, Failure};
use serval_listing::Roll;

use crate::replicas::{self, Viewer};

/// Between two looks at the replicas. Within this time each replica has heard of a revocation.
const INTERVAL: Duration = Duration::from_secs(1);

/// Returns those of `hosts` that no replica lists, once that is all of them or `patience` is over. It fails if the
/// replicas cannot all be asked by then.
///
/// A host must be absent at two looks in a row, since it may be on its way from one replica to another.
pub async fn wait(
    api: &Api,
    namespace: &str,
    hosts: &BTreeSet<String>,
    patience: Duration,
) -> Result<BTreeSet<String>> {
    let deadline = Instant::now() + patience;
    let mut viewer = None;
    let mut absent_before: Option<BTreeSet<String>> = None;
    loop {
        match connected(api, namespace, &mut viewer, patience).await {
            Ok(connected) => {
                let absent = hosts - &connected;
                if let Some(gone) = absent_before.map(|before| &before & &absent)
                    && (gone.len() == hosts.len() || Instant::now() >= deadline)
                {
                    return Ok(gone);
                }
                absent_before = Some(absent);
            }
            Err(error) if is_forbidden(&error) || Instant::now() >= deadline => return Err(error),
            Err(_) => absent_before = None,
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn is_forbidden(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|failure| failure.code == Some(403))
}

/// With no replica nobody is connected, and one that starts later refuses a revoked host.
async fn connected(
    api: &Api,
    namespace: &str,
    viewer: &mut Option<Viewer>,
    lifetime: Duration,
) -> Result<BTreeSet<String>> {
    let replicas = replicas::running(api, namespace).await?;
    if replicas.is_empty() {
        return Ok(BTreeSet::new());
    }
    let viewer = match viewer {
        Some(viewer) => viewer,
        none => none.insert(Viewer::new(api, lifetime).await?),
    };
    let survey = viewer.ask::<Roll>(api, namespace, &replicas, "/presence").await;
    match survey.failures.into_iter().next() {
        Some(failure) => Err(failure.into()),
        None => Ok(survey.answers.into_iter().flat_map(|(_, roll)| roll.hosts).map(|it| it.host).collect()),
    }
}
