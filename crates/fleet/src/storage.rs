//! Asks the API server which of Calico's API groups is in use. [`StorageSigns`] has the rule.

use anyhow::{Context, Result};
use k8s_openapi::{api::apps::v1::Deployment, kube_aggregator::pkg::apis::apiregistration::v1::APIService};
use serde::de::DeserializeOwned;
use serval_calico::api::{CalicoApi, GROUP_VARIABLE, StorageSigns, V3_REGISTRATION};
use serval_k8s::{
    api::{Api, ApiFailure},
    calico,
    kinds::{self, ObjectKey},
};
use serval_plan::names;

const NO_CRD: &str = "the cluster has no HostEndpoints: install Calico's CRDs";
/// Where the operator and the manifests put Typha. Anywhere else, the locks of a migration still tell.
const TYPHA_NAMESPACES: [&str; 2] = ["calico-system", "kube-system"];

pub async fn find(api: &Api) -> Result<CalicoApi> {
    let [v1, v3] = kinds::HOST_ENDPOINTS;
    let registration = kinds::API_SERVICE.named(V3_REGISTRATION);
    let (has_v1, has_v3) = tokio::join!(api.serves(v1), api.serves(v3));
    let mut signs = StorageSigns { has_v1: has_v1?, ..StorageSigns::default() };
    // Only an aggregated API can fail by itself.
    signs.has_v3 = if signs.has_v1 { has_v3.clone().unwrap_or(true) } else { has_v3.clone()? };
    if signs.has_v1 && signs.has_v3 {
        let registration = if_allowed::<APIService>(api, &registration).await?;
        signs.is_aggregated = registration.as_ref().is_none_or(calico::is_aggregated);
        if has_v3.is_err() || registration.is_some() && signs.is_aggregated {
            return signs.decide().context(NO_CRD);
        }
        for (kind, is_ready) in kinds::CLUSTER_INFORMATIONS.into_iter().zip(&mut signs.is_ready) {
            *is_ready = if_allowed(api, &kind.named("default")).await?.and_then(calico::is_datastore_ready);
        }
        for namespace in TYPHA_NAMESPACES {
            let typha = if_allowed::<Deployment>(api, &kinds::DEPLOYMENT.within(namespace, names::TYPHA)).await?;
            let containers =
                typha.and_then(|typha| typha.spec?.template.spec).into_iter().flat_map(|pod| pod.containers);
            let mut variables = containers.flat_map(|container| container.env.unwrap_or_default());
            signs.typha_group =
                signs.typha_group.or(variables.find(|it| it.name == GROUP_VARIABLE).and_then(|it| it.value));
        }
    }
    signs.decide().context(NO_CRD)
}

/// `None` also for somebody who may not read it.
async fn if_allowed<T: DeserializeOwned>(api: &Api, key: &ObjectKey) -> Result<Option<T>, ApiFailure> {
    match api.get(key).await {
        Err(ApiFailure { code: Some(403), .. }) => Ok(None),
        found => found,
    }
}
