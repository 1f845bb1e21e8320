//! Calico's HostEndpoint, as far as Serval reads and writes it. It is the same in both of Calico's API groups.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::object::annotation;

/// In `crd.projectcalico.org`, Calico's own clients keep most labels in this annotation, as JSON.
pub const METADATA_ANNOTATION: &str = "projectcalico.org/metadata";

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

impl HostEndpoint {
    /// The metadata that [`METADATA_ANNOTATION`] holds.
    pub fn hidden_metadata(&self) -> Option<Value> {
        serde_json::from_str(annotation(&self.metadata, METADATA_ANNOTATION)?).ok().filter(Value::is_object)
    }

    /// The labels as Calico reads them. Those in the annotation win.
    pub fn labels(&self) -> BTreeMap<String, String> {
        let hidden =
            self.hidden_metadata().and_then(|mut metadata| serde_json::from_value(metadata["labels"].take()).ok());
        let mut labels = self.metadata.labels.clone().unwrap_or_default();
        labels.append(&mut hidden.unwrap_or_default());
        labels
    }
}
