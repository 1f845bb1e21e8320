//! The kinds of object that Serval reads or writes, and how one object is addressed.

use std::fmt;

use k8s_openapi::{
    Resource,
    api::{
        admissionregistration, apps, authentication, authorization, certificates, coordination, core::v1, events,
        networking, policy, rbac,
    },
    apiextensions_apiserver::pkg::apis::apiextensions,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
    kube_aggregator::pkg::apis::apiregistration,
};
use kube::api::{ApiResource, GroupVersionKind, TypeMeta};
use serde::Serialize;
use serval_calico::api::{CalicoApi, V1, V3};

use crate::object::{self, Object};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

const fn kind(api_version: &'static str, name: &'static str, plural: &'static str) -> Kind {
    Kind { api_version, name, plural }
}

const fn built_in<K: Resource>() -> Kind {
    kind(K::API_VERSION, K::KIND, K::URL_PATH_SEGMENT)
}

pub const ACCESS_REVIEW: Kind = built_in::<authorization::v1::SubjectAccessReview>();
pub const ADMISSION_BINDING: Kind = built_in::<admissionregistration::v1::ValidatingAdmissionPolicyBinding>();
pub const ADMISSION_POLICY: Kind = built_in::<admissionregistration::v1::ValidatingAdmissionPolicy>();
pub const API_SERVICE: Kind = built_in::<apiregistration::v1::APIService>();
pub const CLUSTER_ROLE: Kind = built_in::<rbac::v1::ClusterRole>();
pub const CLUSTER_ROLE_BINDING: Kind = built_in::<rbac::v1::ClusterRoleBinding>();
pub const CONFIG_MAP: Kind = built_in::<v1::ConfigMap>();
pub const CRD: Kind = built_in::<apiextensions::v1::CustomResourceDefinition>();
pub const CSR: Kind = built_in::<certificates::v1::CertificateSigningRequest>();
pub const DAEMON_SET: Kind = built_in::<apps::v1::DaemonSet>();
pub const DEPLOYMENT: Kind = built_in::<apps::v1::Deployment>();
pub const DISRUPTION_BUDGET: Kind = built_in::<policy::v1::PodDisruptionBudget>();
pub const EVENT: Kind = built_in::<events::v1::Event>();
pub const KUBERNETES_POLICY: Kind = built_in::<networking::v1::NetworkPolicy>();
pub const LEASE: Kind = built_in::<coordination::v1::Lease>();
pub const NAMESPACE: Kind = built_in::<v1::Namespace>();
pub const NODE: Kind = built_in::<v1::Node>();
pub const POD: Kind = built_in::<v1::Pod>();
pub const ROLE: Kind = built_in::<rbac::v1::Role>();
pub const ROLE_BINDING: Kind = built_in::<rbac::v1::RoleBinding>();
pub const SECRET: Kind = built_in::<v1::Secret>();
pub const SELF_REVIEW: Kind = built_in::<authentication::v1::SelfSubjectReview>();
pub const SERVICE: Kind = built_in::<v1::Service>();
pub const SERVICE_ACCOUNT: Kind = built_in::<v1::ServiceAccount>();
pub const TOKEN_REVIEW: Kind = built_in::<authentication::v1::TokenReview>();

pub const HOST_CLAIM: Kind = kind("serval.internal/v1", "HostClaim", "hostclaims");
pub const HOST_GROUP: Kind = kind("serval.internal/v1", "HostGroup", "hostgroups");

pub const INSTALLATION: Kind = kind("operator.tigera.io/v1", "Installation", "installations");
pub const NON_CLUSTER_HOST: Kind = kind("operator.tigera.io/v1", "NonClusterHost", "nonclusterhosts");
pub const TIGERA_STATUS: Kind = kind("operator.tigera.io/v1", "TigeraStatus", "tigerastatuses");

/// Calico's kinds, each in both groups. [`stored`] and [`written`] pick one.
pub const CLUSTER_INFORMATIONS: [Kind; 2] = calico("ClusterInformation", "clusterinformations");
pub const GLOBAL_NETWORK_SETS: [Kind; 2] = calico("GlobalNetworkSet", "globalnetworksets");
pub const GLOBAL_POLICIES: [Kind; 2] = calico("GlobalNetworkPolicy", "globalnetworkpolicies");
pub const HOST_ENDPOINTS: [Kind; 2] = calico("HostEndpoint", "hostendpoints");
pub const NETWORK_SETS: [Kind; 2] = calico("NetworkSet", "networksets");
pub const POLICIES: [Kind; 2] = calico("NetworkPolicy", "networkpolicies");
pub const TIERS: [Kind; 2] = calico("Tier", "tiers");
/// All that rules are written in or refer to, but for endpoints.
pub const RULES: [[Kind; 2]; 5] = [TIERS, GLOBAL_POLICIES, POLICIES, GLOBAL_NETWORK_SETS, NETWORK_SETS];
pub const STAGED_POLICIES: [[Kind; 2]; 3] = [
    calico("StagedGlobalNetworkPolicy", "stagedglobalnetworkpolicies"),
    calico("StagedNetworkPolicy", "stagednetworkpolicies"),
    calico("StagedKubernetesNetworkPolicy", "stagedkubernetesnetworkpolicies"),
];

const fn calico(name: &'static str, plural: &'static str) -> [Kind; 2] {
    [kind(V1, name, plural), kind(V3, name, plural)]
}

pub fn stored(calico: CalicoApi, versions: [Kind; 2]) -> Kind {
    Kind { api_version: calico.stored, ..versions[0] }
}

pub fn written(calico: CalicoApi, versions: [Kind; 2]) -> Kind {
    Kind { api_version: calico.written, ..versions[0] }
}

pub const GATEWAY: Kind = kind("gateway.networking.k8s.io/v1", "Gateway", "gateways");
/// Newest first.
pub const TLS_ROUTES: [Kind; 3] = [
    kind("gateway.networking.k8s.io/v1", "TLSRoute", "tlsroutes"),
    kind("gateway.networking.k8s.io/v1alpha3", "TLSRoute", "tlsroutes"),
    kind("gateway.networking.k8s.io/v1alpha2", "TLSRoute", "tlsroutes"),
];

impl Kind {
    pub fn named(self, name: &str) -> ObjectKey {
        ObjectKey { kind: self, namespace: None, name: name.to_owned() }
    }

    pub fn within(self, namespace: &str, name: &str) -> ObjectKey {
        ObjectKey { namespace: Some(namespace.to_owned()), ..self.named(name) }
    }

    /// The address of the stored object that has this metadata.
    pub fn at(self, metadata: &ObjectMeta) -> ObjectKey {
        ObjectKey { namespace: metadata.namespace.clone(), ..self.named(metadata.name.as_deref().unwrap_or_default()) }
    }

    /// What makes Kubernetes delete an object together with `owner`.
    pub fn as_owner(self, owner: &ObjectMeta) -> Option<Vec<OwnerReference>> {
        Some(vec![OwnerReference {
            api_version: self.api_version.into(),
            kind: self.name.into(),
            name: owner.name.clone().unwrap_or_default(),
            uid: owner.uid.clone().unwrap_or_default(),
            ..Default::default()
        }])
    }

    /// In any group and version.
    pub fn is_kind_of(self, object: &Object) -> bool {
        object.types.as_ref().is_some_and(|types| types.kind == self.name)
    }

    pub fn group(self) -> &'static str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn api_resource(self) -> ApiResource {
        let version = self.api_version.rsplit('/').next().unwrap_or_default();
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(self.group(), version, self.name), self.plural)
    }
}

/// The address of one object.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ObjectKey {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectKey {
    /// Adds this address to `body`, which holds the rest of the object.
    pub fn object(&self, body: &impl Serialize) -> Object {
        let mut object = object::untyped(body);
        object.types = Some(TypeMeta { api_version: self.kind.api_version.into(), kind: self.kind.name.into() });
        object.metadata.name = Some(self.name.clone());
        object.metadata.namespace.clone_from(&self.namespace);
        object
    }

    pub fn is(&self, object: &Object) -> bool {
        object.types.as_ref().is_some_and(|types| types.api_version == self.kind.api_version)
            && self.kind.is_kind_of(object)
            && object.metadata.name.as_ref() == Some(&self.name)
            && object.metadata.namespace == self.namespace
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind.name, self.name),
            None => write!(f, "{} {}", self.kind.name, self.name),
        }
    }
}
