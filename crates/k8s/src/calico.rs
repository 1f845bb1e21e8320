//! Which of Calico's two API groups is in use, and the HostEndpoint, which is the same in both.

use std::collections::BTreeMap;

use k8s_openapi::kube_aggregator::pkg::apis::apiregistration::v1::APIService;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    kinds::{CALICO_V1, CALICO_V3, Kind},
    object::annotation,
};

/// The APIService of `projectcalico.org/v3`.
pub const V3_REGISTRATION: &str = "v3.projectcalico.org";
/// The variable that tells Calico's components which group to use while both exist.
pub const GROUP_VARIABLE: &str = "CALICO_API_GROUP";

/// Whether Calico's own API server stands behind it, and no CRDs.
pub fn is_aggregated(registration: &APIService) -> bool {
    registration.spec.as_ref().is_some_and(|spec| spec.service.is_some())
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClusterInformation {
    spec: Value,
}

impl ClusterInformation {
    pub fn is_ready(&self) -> Option<bool> {
        self.spec["datastoreReady"].as_bool()
    }
}

/// What shows which group holds the data that Typha serves.
#[derive(Debug, Clone, Default)]
pub struct Signs {
    pub has_v1: bool,
    pub has_v3: bool,
    pub is_aggregated: bool,
    /// Typha's [`GROUP_VARIABLE`].
    pub typha_group: Option<String>,
    /// `datastoreReady` in the v1 ClusterInformation, and in the v3 one.
    pub is_ready: [Option<bool>; 2],
}

/// Where Calico's objects are read and written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CalicoApi {
    stored: &'static str,
    written: &'static str,
    /// Whether a migration is copying the objects just now, and could miss a write.
    pub is_migrating: bool,
}

impl Signs {
    /// Whether both groups are CRDs, as they are from the start of a migration to v3 until its clean-up. Only then do
    /// Typha's group and the locks matter.
    pub fn has_two_stores(&self) -> bool {
        self.has_v1 && self.has_v3 && !self.is_aggregated
    }

    /// `None` if the cluster has neither group. A migration locks both stores, and then unlocks v3 alone, for good.
    pub fn decide(&self) -> Option<CalicoApi> {
        let has_moved = self.is_ready == [Some(false), Some(true)]
            || self.typha_group.as_ref().is_some_and(|group| group.eq_ignore_ascii_case(CALICO_V3));
        let stored = if self.has_v1 && !(self.has_v3 && has_moved) { CALICO_V1 } else { CALICO_V3 };
        (self.has_v1 || self.has_v3).then(|| CalicoApi {
            stored,
            written: if self.is_aggregated { CALICO_V3 } else { stored },
            is_migrating: self.has_two_stores() && self.is_ready == [Some(false); 2],
        })
    }
}

impl CalicoApi {
    /// In Calico's storage, which stays up while Calico's API server is down.
    pub fn stored(self, versions: [Kind; 2]) -> Kind {
        Kind { api_version: self.stored, ..versions[0] }
    }

    /// In the public API where there is one, since that validates and keeps Calico's own metadata.
    pub fn written(self, versions: [Kind; 2]) -> Kind {
        Kind { api_version: self.written, ..versions[0] }
    }
}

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

#[test]
fn the_group_follows_typha_through_a_migration() {
    let both = Signs { has_v1: true, has_v3: true, is_ready: [Some(true), None], ..Signs::default() };
    let locks = |v1, v3| Signs { is_ready: [Some(v1), Some(v3)], ..both.clone() };
    for (signs, stored, written, is_migrating) in [
        (Signs { has_v3: false, ..both.clone() }, CALICO_V1, CALICO_V1, false),
        (Signs { is_aggregated: true, ..both.clone() }, CALICO_V1, CALICO_V3, false),
        (both.clone(), CALICO_V1, CALICO_V1, false),
        (locks(false, false), CALICO_V1, CALICO_V1, true),
        (locks(false, true), CALICO_V3, CALICO_V3, false),
        (Signs { typha_group: Some(CALICO_V3.into()), ..both.clone() }, CALICO_V3, CALICO_V3, false),
        (Signs { has_v1: false, ..both.clone() }, CALICO_V3, CALICO_V3, false),
    ] {
        assert_eq!(signs.decide(), Some(CalicoApi { stored, written, is_migrating }), "{signs:?}");
    }
    assert_eq!(Signs::default().decide(), None);
}
