//! Hosts' HostEndpoints, in whichever of Calico's API groups the cluster has.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use serval_k8s::{
    api::Api,
    kinds::{self, Kind, text},
};
use serval_plan::names;

use super::list::Host;

const NO_CRD: &str = "the cluster has no HostEndpoints: install Calico's CRDs";

/// The public API where there is one, since it validates and keeps Calico's own metadata.
pub async fn writable(api: &Api) -> Result<Kind> {
    let [v1, v3] = kinds::HOST_ENDPOINTS;
    api.first_served([v3, v1]).await.context("cannot reach Calico's API")?.context(NO_CRD)
}

/// The `spec.node` of every HostEndpoint, and whether one of that node's is labelled as a non-cluster host's.
pub async fn nodes(api: &Api) -> Result<BTreeMap<String, bool>> {
    let (kind, mut nodes) = (api.first_served(kinds::HOST_ENDPOINTS).await?.context(NO_CRD)?, BTreeMap::new());
    let (label, value) = names::HOST_SELECTOR;
    let note = |endpoint: Value| {
        *nodes.entry(text(&endpoint["spec"]["node"]).to_owned()).or_default() |=
            endpoint["metadata"]["labels"][label] == value;
    };
    api.list(kind, None, "", note).await?;
    Ok(nodes)
}

/// `None` for a host with neither an interface nor an address.
pub fn endpoint(kind: Kind, host: &Host) -> Option<Value> {
    let mut labels = json!(host.labels);
    labels[names::HOST_SELECTOR.0] = json!(names::HOST_SELECTOR.1);
    let spec = json!({
        "node": host.name,
        "interfaceName": host.interface,
        "expectedIPs": Some(&host.addresses).filter(|addresses| !addresses.is_empty()),
        // A HostEndpoint with no profile drops whatever no policy allows, from the moment that Felix starts.
        "profiles": (!host.deny).then_some(["projectcalico-default-allow"]),
    });
    host.has_endpoint().then(|| kind.named(&host.name).object(json!({"metadata": {"labels": labels}, "spec": spec})))
}
