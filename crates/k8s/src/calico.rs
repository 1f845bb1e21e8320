//! Calico's HostEndpoint, as far as Serval reads and writes it. It is the same in both of Calico's API groups.

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostEndpoint {
    pub metadata: ObjectMeta,
    pub spec: HostEndpointSpec,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostEndpointSpec {
    /// The host's name.
    pub node: String,
    pub interface_name: Option<String>,
    #[serde(rename = "expectedIPs")]
    pub expected_ips: Option<Vec<String>>,
    pub profiles: Option<Vec<String>>,
}
