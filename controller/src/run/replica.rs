//! What the controller keeps of one of the gateway's pods.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ContainerState, PodStatus};
use serde::Deserialize;
use serval_k8s::object::Object;
use serval_plan::names;

#[derive(Debug, Clone, PartialEq)]
pub struct Replica {
    pub uid: String,
    pub ip: Option<IpAddr>,
    /// The state of the gateway's container. It is empty until the kubelet has reported one.
    pub container: ContainerState,
}

impl Replica {
    pub fn of(pod: Object) -> Self {
        let status = pod.data.get("status").and_then(|status| PodStatus::deserialize(status).ok()).unwrap_or_default();
        let gateway =
            status.container_statuses.into_iter().flatten().find(|container| container.name == names::GATEWAY);
        Self {
            uid: pod.metadata.uid.unwrap_or_default(),
            ip: status.pod_ip.and_then(|ip| ip.parse().ok()),
            container: gateway.and_then(|container| container.state).unwrap_or_default(),
        }
    }
}
