//! The kinds of object that the controller reads or writes, and how one object is addressed.

use std::fmt;

use kube::api::{ApiResource, GroupVersionKind};
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

const fn kind(api_version: &'static str, name: &'static str, plural: &'static str) -> Kind {
    Kind { api_version, name, plural }
}

pub const ACCESS_REVIEW: Kind = kind("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews");
pub const API_SERVICE: Kind = kind("apiregistration.k8s.io/v1", "APIService", "apiservices");
pub const CLUSTER_ROLE_BINDING: Kind =
    kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings");
pub const CONFIG_MAP: Kind = kind("v1", "ConfigMap", "configmaps");
pub const CRD: Kind = kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions");
pub const CSR: Kind = kind("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests");
pub const DEPLOYMENT: Kind = kind("apps/v1", "Deployment", "deployments");
pub const DISRUPTION_BUDGET: Kind = kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets");
pub const EVENT: Kind = kind("events.k8s.io/v1", "Event", "events");
pub const LEASE: Kind = kind("coordination.k8s.io/v1", "Lease", "leases");
pub const NODE: Kind = kind("v1", "Node", "nodes");
pub const POD: Kind = kind("v1", "Pod", "pods");
pub const SECRET: Kind = kind("v1", "Secret", "secrets");
pub const SERVICE: Kind = kind("v1", "Service", "services");
pub const SERVICE_ACCOUNT: Kind = kind("v1", "ServiceAccount", "serviceaccounts");

pub const INSTALLATION: Kind = kind("operator.tigera.io/v1", "Installation", "installations");
pub const NON_CLUSTER_HOST: Kind = kind("operator.tigera.io/v1", "NonClusterHost", "nonclusterhosts");
pub const TIGERA_STATUS: Kind = kind("operator.tigera.io/v1", "TigeraStatus", "tigerastatuses");

pub const CALICO_V1: &str = "crd.projectcalico.org/v1";
pub const CALICO_V3: &str = "projectcalico.org/v3";

/// Calico's kinds, each in the order in which Calico itself looks for its storage.
pub const HOST_ENDPOINTS: [Kind; 2] = calico("HostEndpoint", "hostendpoints");
pub const POLICIES: [Kind; 2] = calico("NetworkPolicy", "networkpolicies");
pub const TIERS: [Kind; 2] = calico("Tier", "tiers");

const fn calico(name: &'static str, plural: &'static str) -> [Kind; 2] {
    [kind(CALICO_V1, name, plural), kind(CALICO_V3, name, plural)]
}

pub const GATEWAY: Kind = kind("gateway.networking.k8s.io/v1", "Gateway", "gateways");
/// Newest first.
pub const TLS_ROUTES: [Kind; 3] = [
    kind("gateway.networking.k8s.io/v1", "TLSRoute", "tlsroutes"),
    kind("gateway.networking.k8s.io/v1alpha3", "TLSRoute", "tlsroutes"),
    kind("gateway.networking.k8s.io/v1alpha2", "TLSRoute", "tlsroutes"),
];

impl Kind {
    pub fn named(self, name: &str) -> Key {
        Key { kind: self, namespace: None, name: name.to_owned() }
    }

    pub fn within(self, namespace: &str, name: &str) -> Key {
        Key { namespace: Some(namespace.to_owned()), ..self.named(name) }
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
pub struct Key {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

impl Key {
    /// Adds this address to `body`, which holds the rest of the object.
    pub fn object(&self, mut body: Value) -> Value {
        body["apiVersion"] = json!(self.kind.api_version);
        body["kind"] = json!(self.kind.name);
        body["metadata"]["name"] = json!(self.name);
        if let Some(namespace) = &self.namespace {
            body["metadata"]["namespace"] = json!(namespace);
        }
        without_nulls(&mut body);
        body
    }

    pub fn is(&self, object: &Value) -> bool {
        object["apiVersion"] == self.kind.api_version
            && object["kind"] == self.kind.name
            && object["metadata"]["name"] == self.name
            && object["metadata"]["namespace"].as_str() == self.namespace.as_deref()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind.name, self.name),
            None => write!(f, "{} {}", self.kind.name, self.name),
        }
    }
}

/// Lets a template write an absent field as `None`. Applied, a null would claim the field.
pub fn without_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(without_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(without_nulls),
        _ => {}
    }
}

/// The items of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A string that may be absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
