//! The objects that show which of Calico's API groups is in use, and the HostEndpoint, which is the same in both.

use std::collections::BTreeMap;

use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serval_calico::api::METADATA_ANNOTATION;

use crate::object::{Object, annotation};

/// Whether Calico's own API server stands behind it, and no CRDs.
pub fn is_aggregated(registration: &APIService) -> bool {
    registration.spec.as_ref().is_some_and(|spec| spec.service.is_some())
}

pub fn is_datastore_ready(cluster_information: Object) -> Option<bool> {
    cluster_information.data["spec"]["datastoreReady"].as_bool()
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostEndpoint {
    pub metadata: ObjectMeta,
    pub spec: StoredEndpointSpec,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StoredEndpointSpec {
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
