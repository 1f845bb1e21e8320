//! Hosts' HostEndpoints, in whichever of Calico's API groups the cluster has.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kube::api::ObjectMeta;
use serval_k8s::{
    api::Api,
    calico::{HostEndpoint, HostEndpointSpec},
    kinds::{self, Kind},
    object::label,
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
    let kind = api.first_served(kinds::HOST_ENDPOINTS).await?.context(NO_CRD)?;
    let mut nodes = BTreeMap::new();
    let (name, value) = names::HOST_SELECTOR;
    let note = |endpoint: HostEndpoint| {
        *nodes.entry(endpoint.spec.node).or_default() |= label(&endpoint.metadata, name) == Some(value);
    };
    api.list(kind, None, "", note).await?;
    Ok(nodes)
}

/// The HostEndpoint of a host that has an interface or an address.
pub fn endpoint(host: &Host) -> HostEndpoint {
    let mut labels = host.labels.clone();
    labels.insert(names::HOST_SELECTOR.0.into(), names::HOST_SELECTOR.1.into());
    let addresses: Vec<_> = host.addresses.iter().map(ToString::to_string).collect();
    let spec = HostEndpointSpec {
        node: host.name.clone(),
        interface_name: host.interface.clone(),
        expected_ips: Some(addresses).filter(|addresses| !addresses.is_empty()),
        // A HostEndpoint with no profile drops whatever no policy allows, from the moment that Felix starts.
        profiles: (!host.deny).then(|| vec!["projectcalico-default-allow".into()]),
    };
    HostEndpoint { metadata: ObjectMeta { labels: Some(labels), ..Default::default() }, spec }
}
