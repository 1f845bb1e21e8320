//! Hosts' HostEndpoints, in whichever of Calico's API groups the cluster has, and the addresses of Nodes.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::api::ObjectMeta;
use serval_calico::api::{CalicoApi, OWN_PREFIX};
use serval_k8s::{
    api::Api,
    calico::{HostEndpoint, StoredEndpointSpec},
    kinds::{self, Kind},
    object::annotation,
};
use serval_plan::names;

use crate::storage;

/// A HostEndpoint with no profile drops whatever no policy allows, from the moment that Felix starts.
pub const ALLOW_PROFILE: &str = "projectcalico-default-allow";

pub async fn writable(api: &Api) -> Result<Kind> {
    let calico = storage::find(api).await.context("cannot reach Calico's API")?;
    let kind = writable_in(calico)?;
    // Calico's API server may be down.
    api.serves(kind).await.context("cannot reach Calico's API").map(|_| kind)
}

pub fn writable_in(calico: CalicoApi) -> Result<Kind> {
    ensure!(!calico.is_migrating, "Calico is migrating its datastore, and could lose a change: try again afterwards");
    Ok(kinds::written(calico, kinds::HOST_ENDPOINTS))
}

/// What matters of one HostEndpoint.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EndpointConfig {
    pub name: String,
    /// The host's name.
    pub node: String,
    pub interface: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub labels: BTreeMap<String, String>,
    pub profiles: Vec<String>,
}

impl EndpointConfig {
    pub fn of(stored: HostEndpoint) -> Self {
        let labels = stored.labels();
        let StoredEndpointSpec { node, interface_name, expected_ips, profiles } = stored.spec;
        Self {
            name: stored.metadata.name.unwrap_or_default(),
            node,
            interface: interface_name.filter(|name| !name.is_empty()),
            addresses: expected_ips.iter().flatten().filter_map(|address| address.parse().ok()).collect(),
            labels,
            profiles: profiles.unwrap_or_default(),
        }
    }

    /// Whether it is labelled as that of a host outside the cluster.
    pub fn is_labelled(&self) -> bool {
        let (name, value) = names::HOST_SELECTOR;
        self.labels.get(name).is_some_and(|found| found == value)
    }

    /// Whether it is that of `host`, as a member of `group`.
    pub fn is_of_member(&self, host: &str, group: &str) -> bool {
        self.node == host && self.labels.get(names::GROUP_LABEL).is_some_and(|own| own == group)
    }

    /// The object to create, with that label.
    pub fn object(&self) -> HostEndpoint {
        let mut labels = self.labels.clone();
        labels.insert(names::HOST_SELECTOR.0.into(), names::HOST_SELECTOR.1.into());
        let unless_empty = |list: Vec<String>| Some(list).filter(|list| !list.is_empty());
        let spec = StoredEndpointSpec {
            node: self.node.clone(),
            interface_name: self.interface.clone(),
            expected_ips: unless_empty(self.addresses.iter().map(ToString::to_string).collect()),
            profiles: unless_empty(self.profiles.clone()),
        };
        HostEndpoint { metadata: ObjectMeta { labels: Some(labels), ..Default::default() }, spec }
    }
}

/// Every HostEndpoint, those of Nodes too. It reads Calico's storage, which stays up while Calico's API server is down.
pub async fn all(api: &Api) -> Result<Vec<EndpointConfig>> {
    let kind = kinds::stored(storage::find(api).await?, kinds::HOST_ENDPOINTS);
    let mut endpoints = Vec::new();
    api.list(kind, None, "", |stored| endpoints.push(EndpointConfig::of(stored))).await?;
    Ok(endpoints)
}

/// The same in one answer, for a command that must be quick and miss no change.
pub async fn all_now(api: &Api) -> Result<Vec<EndpointConfig>> {
    let kind = kinds::stored(storage::find(api).await?, kinds::HOST_ENDPOINTS);
    Ok(api.list_now(kind, false).await?.0.into_iter().map(EndpointConfig::of).collect())
}

/// The same, for a command that only shows them. It is faster, and may miss a change that was made a moment ago.
pub async fn all_cached(api: &Api) -> Result<Vec<EndpointConfig>> {
    let kind = kinds::stored(storage::find(api).await?, kinds::HOST_ENDPOINTS);
    Ok(api.list_cached(kind).await?.into_iter().map(EndpointConfig::of).collect())
}

/// Deletes the HostEndpoint `name` if `is_meant` holds for it as it is now. Returns whether it did.
pub async fn delete(api: &Api, kind: Kind, name: &str, is_meant: impl Fn(&EndpointConfig) -> bool) -> Result<bool> {
    let key = kind.named(name);
    let Some(stored) = api.get::<HostEndpoint>(&key).await? else { return Ok(false) };
    let uid = stored.metadata.uid.clone();
    if !is_meant(&EndpointConfig::of(stored)) {
        return Ok(false);
    }
    api.delete(&key, uid).await?;
    Ok(true)
}

/// Those that the kubelet reports, and those that Calico has found or made.
pub fn addresses_of(node: &Node) -> Vec<IpAddr> {
    const CALICOS: [&str; 7] = [
        "IPv4Address",
        "IPv6Address",
        "IPv4IPIPTunnelAddr",
        "IPv4VXLANTunnelAddr",
        "IPv6VXLANTunnelAddr",
        "IPv4WireguardInterfaceAddr",
        "IPv6WireguardInterfaceAddr",
    ];
    let calicos = CALICOS.iter().filter_map(|name| annotation(&node.metadata, &format!("{OWN_PREFIX}{name}")));
    let reported = node.status.iter().flat_map(|status| &status.addresses).flatten();
    let all = reported.map(|entry| entry.address.as_str()).chain(calicos);
    all.filter_map(|address| address.split('/').next()?.parse().ok()).collect()
}
