//! Connects to the cluster, and finds Serval's install there.

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::ClusterRoleBinding};
use serval_enrollment::Directions;
use serval_k8s::{
    api::Api,
    kinds,
    object::{Object, config_text},
};
use serval_plan::{mode::Mode, names, resource::ValidSpec, site};

pub async fn connect() -> Result<Api> {
    Api::connect_with_retries(names::CLI).await
}

#[derive(Debug, Clone, clap::Args)]
pub struct Location {
    /// Where Typha runs, and so the gateway [default: where the install put the gateway's service account]
    #[arg(long, env = "SERVAL_TYPHA_NAMESPACE", value_parser = site::name)]
    typha_namespace: Option<String>,
}

impl Location {
    pub async fn namespace(&self, api: &Api) -> Result<String> {
        if let Some(namespace) = &self.typha_namespace {
            return Ok(namespace.clone());
        }
        let key = kinds::CLUSTER_ROLE_BINDING.named(names::GATEWAY);
        let binding = api.get(&key).await.context("cannot find the gateway's namespace; give --typha-namespace")?;
        let binding: ClusterRoleBinding =
            binding.context("Serval is not installed here: apply the output of `servalctl manifests`")?;
        let namespace = binding.subjects.into_iter().flatten().next().and_then(|account| account.namespace);
        namespace.with_context(|| format!("{key} names no service account; give --typha-namespace"))
    }
}

pub async fn resource(api: &Api) -> Result<Option<Object>> {
    Ok(api.get(&kinds::NON_CLUSTER_HOST.named(names::RESOURCE)).await?)
}

pub fn valid(resource: &Object) -> Result<ValidSpec> {
    ValidSpec::new(resource).map_err(|error| anyhow!("the NonClusterHost is invalid: {error}"))
}

pub async fn mode(api: &Api) -> Result<Mode> {
    let resource = resource(api).await.context("cannot tell whether hosts use the gateway")?;
    Ok(resource.as_ref().map(Mode::of).unwrap_or_default())
}

/// With the ConfigMap that holds them. `None` until the controller has written it.
pub async fn directions(api: &Api) -> Result<Option<(Directions, ConfigMap)>> {
    let Some(map) = api.get::<ConfigMap>(&serval_plan::directions_key()).await? else { return Ok(None) };
    Ok(Some((Directions::parse(config_text(&map, Directions::KEY).unwrap_or_default())?, map)))
}
