//! Which of Calico's API groups a plan reads and writes. [`StorageSigns`] has the rule.

use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use serval_calico::api::{CalicoApi, GROUP_VARIABLE, StorageSigns, V3_REGISTRATION};
use serval_k8s::{
    calico,
    kinds::{self, Kind},
};

use super::{
    inputs::{ClusterView, ReadError},
    outcome::Obstacle,
    typha::TyphaDeployment,
};
use crate::names;

/// Reads one of Calico's kinds in the group that Typha uses. The inner error is that of the read.
pub fn read<T>(
    cluster: &ClusterView,
    versions: [Kind; 2],
    read: impl Fn(Kind) -> Result<T, ReadError>,
) -> Result<Result<(CalicoApi, T), ReadError>, Obstacle> {
    let signs = signs(cluster)?;
    let attempt = |signs: &StorageSigns| {
        let api = signs.decide().ok_or(ReadError::Unserved)?;
        read(kinds::stored(api, versions)).map(|answer| (api, answer))
    };
    Ok(match attempt(&signs) {
        Err(ReadError::Unserved) => attempt(&StorageSigns { has_v1: false, has_v3: true, ..signs }),
        outcome => outcome,
    })
}

/// It takes the v1 group to exist.
fn signs(cluster: &ClusterView) -> Result<StorageSigns, Obstacle> {
    let registration = cluster.find::<APIService>(&kinds::API_SERVICE.named(V3_REGISTRATION))?;
    let is_aggregated = registration.as_ref().is_some_and(calico::is_aggregated);
    let mut signs =
        StorageSigns { has_v1: true, has_v3: registration.is_some(), is_aggregated, ..StorageSigns::default() };
    if signs.has_two_stores() {
        for (kind, is_ready) in kinds::CLUSTER_INFORMATIONS.into_iter().zip(&mut signs.is_ready) {
            *is_ready = cluster.find(&kind.named("default"))?.and_then(calico::is_datastore_ready);
        }
        if cluster.has(&cluster.key(kinds::DEPLOYMENT, names::TYPHA))? {
            signs.typha_group = TyphaDeployment::find(cluster)?.variable(cluster, GROUP_VARIABLE)?;
        }
    }
    Ok(signs)
}
