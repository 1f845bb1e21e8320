//! Calico in the Kubernetes API: which of its two groups is in use, and the labels and annotations that it reads.

pub const V1_GROUP: &str = "crd.projectcalico.org";
pub const V3_GROUP: &str = "projectcalico.org";
/// The `apiVersion` of each group.
pub const V1: &str = "crd.projectcalico.org/v1";
pub const V3: &str = "projectcalico.org/v3";
/// The APIService of [`V3`].
pub const V3_REGISTRATION: &str = "v3.projectcalico.org";
/// The variable that tells Calico's components which group to use while both exist.
pub const GROUP_VARIABLE: &str = "CALICO_API_GROUP";

/// Calico's own labels and annotations start so.
pub const OWN_PREFIX: &str = "projectcalico.org/";
/// In [`V1`], Calico's own clients keep most labels and annotations in this annotation, as JSON.
pub const METADATA_ANNOTATION: &str = "projectcalico.org/metadata";
/// On a FelixConfiguration, an annotation that starts so is a setting, spelt as the stream spells it.
pub const CONFIG_ANNOTATION_PREFIX: &str = "config.projectcalico.org/";
/// The label on the HostEndpoint of a host that is no node.
pub const NON_CLUSTER_HOST_LABEL: (&str, &str) = ("hostendpoint.projectcalico.org/type", "nonclusterhost");
/// The label of a HostEndpoint that Calico has made for a Node.
pub const AUTOMATIC_ENDPOINT_LABEL: (&str, &str) = ("projectcalico.org/created-by", "calico-kube-controllers");
/// The profile of a ServiceAccount has the account's labels, each with this in front.
pub const ACCOUNT_LABEL_PREFIX: &str = "pcsa.";
/// The same for the profile of a Namespace.
pub const NAMESPACE_LABEL_PREFIX: &str = "pcns.";
/// A pod's label with the name of its ServiceAccount.
pub const ACCOUNT_LABEL: &str = "projectcalico.org/serviceaccount";
/// Every pod has this label.
pub const ORCHESTRATOR_LABEL: (&str, &str) = ("projectcalico.org/orchestrator", "k8s");

/// What shows which group holds the data that Typha serves.
#[derive(Debug, Clone, Default)]
pub struct StorageSigns {
    pub has_v1: bool,
    pub has_v3: bool,
    /// Whether Calico's own API server stands behind [`V3`], and no CRDs.
    pub is_aggregated: bool,
    /// Typha's [`GROUP_VARIABLE`].
    pub typha_group: Option<String>,
    /// `datastoreReady` in the v1 ClusterInformation, and in the v3 one.
    pub is_ready: [Option<bool>; 2],
}

/// Where Calico's objects are read and written. Each place is [`V1`] or [`V3`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CalicoApi {
    /// Calico's storage, which stays up while Calico's API server is down.
    pub stored: &'static str,
    /// The public API where there is one, since that validates and keeps Calico's own metadata.
    pub written: &'static str,
    /// Whether a migration is copying the objects just now, and could miss a write.
    pub is_migrating: bool,
}

impl StorageSigns {
    /// Whether both groups are CRDs, as they are from the start of a migration to v3 until its clean-up. Only then do
    /// Typha's group and the locks matter.
    pub fn has_two_stores(&self) -> bool {
        self.has_v1 && self.has_v3 && !self.is_aggregated
    }

    /// `None` if the cluster has neither group. A migration locks both stores, and then unlocks v3 alone, for good.
    pub fn decide(&self) -> Option<CalicoApi> {
        let has_moved = self.is_ready == [Some(false), Some(true)]
            || self.typha_group.as_ref().is_some_and(|group| group.eq_ignore_ascii_case(V3));
        let stored = if self.has_v1 && !(self.has_v3 && has_moved) { V1 } else { V3 };
        (self.has_v1 || self.has_v3).then(|| CalicoApi {
            stored,
            written: if self.is_aggregated { V3 } else { stored },
            is_migrating: self.has_two_stores() && self.is_ready == [Some(false); 2],
        })
    }
}

#[test]
fn the_group_follows_typha_through_a_migration() {
    let both = StorageSigns { has_v1: true, has_v3: true, is_ready: [Some(true), None], ..StorageSigns::default() };
    let locks = |v1, v3| StorageSigns { is_ready: [Some(v1), Some(v3)], ..both.clone() };
    for (signs, stored, written, is_migrating) in [
        (StorageSigns { has_v3: false, ..both.clone() }, V1, V1, false),
        (StorageSigns { is_aggregated: true, ..both.clone() }, V1, V3, false),
        (both.clone(), V1, V1, false),
        (locks(false, false), V1, V1, true),
        (locks(false, true), V3, V3, false),
        (StorageSigns { typha_group: Some(V3.into()), ..both.clone() }, V3, V3, false),
        (StorageSigns { has_v1: false, ..both.clone() }, V3, V3, false),
    ] {
        assert_eq!(signs.decide(), Some(CalicoApi { stored, written, is_migrating }), "{signs:?}");
    }
    assert_eq!(StorageSigns::default().decide(), None);
}
