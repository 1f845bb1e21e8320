//! What the controller keeps of the watched objects that several of its loops read.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::api::core::v1::{ContainerState, PodStatus};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serval_fleet::{discarded::TyphaNaming, endpoints::EndpointConfig};
use serval_k8s::object::{self, Object, label};
use serval_plan::names;

/// One of the gateway's pods.
#[derive(Debug, Clone, PartialEq)]
pub struct ReplicaSummary {
    pub name: String,
    pub uid: String,
    pub ip: Option<IpAddr>,
    /// Whether it runs, and is not shutting down.
    pub is_running: bool,
    /// A replica that becomes ready has news of Typha, so that must count as a change.
    is_ready: bool,
    /// The state of the gateway's container. It is empty until the kubelet has reported one.
    pub container: ContainerState,
}

impl ReplicaSummary {
    pub fn of(pod: Object) -> Self {
        let status = pod.data.get("status").and_then(|status| PodStatus::deserialize(status).ok()).unwrap_or_default();
        let gateway =
            status.container_statuses.into_iter().flatten().find(|container| container.name == names::GATEWAY);
        Self {
            name: pod.metadata.name.unwrap_or_default(),
            uid: pod.metadata.uid.unwrap_or_default(),
            ip: status.pod_ip.and_then(|ip| ip.parse().ok()),
            is_running: status.phase.as_deref() == Some("Running") && pod.metadata.deletion_timestamp.is_none(),
            is_ready: gateway.as_ref().is_some_and(|container| container.ready),
            container: gateway.and_then(|container| container.state).unwrap_or_default(),
        }
    }
}

/// An object that people write for Typha.
#[derive(Debug, Clone, PartialEq)]
pub struct WrittenObject {
    pub version: u64,
    /// Whether it is a staged deletion, which Typha never passes on.
    pub is_withheld: bool,
    pub naming: TyphaNaming,
}

impl WrittenObject {
    pub fn of(metadata: &ObjectMeta, is_withheld: bool) -> Self {
        let version = metadata.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or(u64::MAX);
        Self { version, is_withheld, naming: TyphaNaming::of(metadata) }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct EndpointSummary {
    pub host: String,
    pub addresses: Box<[IpAddr]>,
    pub is_labelled: bool,
    /// Whether the API server sees that label too, so that `kubectl -l` gives the same count.
    pub is_counted: bool,
    pub group: Option<Box<str>>,
    pub written: WrittenObject,
}

/// By the HostEndpoint's name.
pub type EndpointSummaries = BTreeMap<String, EndpointSummary>;

impl EndpointSummary {
    pub fn of(stored: Object) -> Self {
        let mut written = WrittenObject::of(&stored.metadata, false);
        if stored.data["spec"]["node"].as_str().is_none_or(str::is_empty) {
            written.naming = TyphaNaming::Broken;
        }
        let endpoint = EndpointConfig::of(object::parse(&stored).unwrap_or_default());
        Self {
            is_labelled: endpoint.is_labelled(),
            is_counted: label(&stored.metadata, names::HOST_SELECTOR.0) == Some(names::HOST_SELECTOR.1),
            group: endpoint.labels.get(names::GROUP_LABEL).map(|group| group.as_str().into()),
            host: endpoint.node,
            addresses: endpoint.addresses.into(),
            written,
        }
    }
}
