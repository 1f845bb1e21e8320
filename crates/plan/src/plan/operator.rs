//! What the cluster's install of Calico says about every pod of its own, which holds for ours too.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, LocalObjectReference, Toleration};
use serde::Deserialize;
use serval_k8s::{kinds, object::config_text};

use super::{
    inputs::ClusterView,
    outcome::{Obstacle, ProblemReason},
};
use crate::{address::Address, names};

/// The operator's Installation, as far as it concerns us.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Installation {
    pub spec: InstallationSpec,
    status: InstallationStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstallationSpec {
    variant: String,
    pub control_plane_node_selector: BTreeMap<String, String>,
    pub control_plane_tolerations: Vec<Toleration>,
    pub image_pull_secrets: Vec<LocalObjectReference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct InstallationStatus {
    variant: String,
}

impl Installation {
    /// It is empty where there is no operator.
    pub fn find(cluster: &ClusterView) -> Result<Self, Obstacle> {
        let key = cluster.site.operator_namespace().map(|_| kinds::INSTALLATION.named("default"));
        Ok(key.map(|key| cluster.find(&key)).transpose()?.flatten().unwrap_or_default())
    }

    /// False while Calico Enterprise is either wanted or still running.
    pub fn is_open_source(&self) -> bool {
        [&self.spec.variant, &self.status.variant].iter().all(|variant| ["", "Calico"].contains(&variant.as_str()))
    }
}

/// The API server's address for pods, where the cluster overrides it.
///
/// The ConfigMap's plain entries are for the host network. They often name a proxy on the node's loopback.
pub fn api_override(cluster: &ClusterView) -> Result<Option<Address>, Obstacle> {
    let namespace = cluster.site.operator_namespace().unwrap_or(&cluster.site.typha_namespace);
    let key = kinds::CONFIG_MAP.within(namespace, names::API_ENDPOINT_CONFIG_MAP);
    let Some(map) = cluster.find::<ConfigMap>(&key)? else { return Ok(None) };
    let [host, port] = ["HOST", "PORT"]
        .map(|part| config_text(&map, &format!("KUBERNETES_SERVICE_{part}_POD_NETWORK")).unwrap_or_default());
    if host.is_empty() || port.is_empty() {
        return Ok(None);
    }
    let authority = if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    let invalid =
        || ProblemReason::ResourceValidationError.obstacle(format!("{key} gives pods the invalid address {authority}"));
    Address::parse(&authority, None).map(Some).ok_or_else(invalid)
}
