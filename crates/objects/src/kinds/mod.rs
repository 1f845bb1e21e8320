//! The kinds of object that files may hold, and how each is read.

mod endpoint;
mod felix;
mod kubernetes_policy;
mod policy;
mod pool;
mod rule;

use serval_calico::api::{V1, V3};

use crate::{
    findings::{quoted, suggestion},
    object::{Conversion, FileObject},
};

pub(crate) struct ReadKind {
    versions: &'static [&'static str],
    /// As the stream knows it.
    pub(crate) name: &'static str,
    pub(crate) is_namespaced: bool,
    pub(crate) convert: fn(&FileObject<'_>) -> Conversion,
}

impl ReadKind {
    /// As a file spells it.
    fn written_name(&self) -> &'static str {
        self.name.strip_prefix("Kubernetes").unwrap_or(self.name)
    }
}

const CALICO: &[&str] = &[V3, V1];

const fn global(versions: &'static [&str], name: &'static str, convert: fn(&FileObject<'_>) -> Conversion) -> ReadKind {
    ReadKind { versions, name, is_namespaced: false, convert }
}

const fn namespaced(
    versions: &'static [&str],
    name: &'static str,
    convert: fn(&FileObject<'_>) -> Conversion,
) -> ReadKind {
    ReadKind { is_namespaced: true, ..global(versions, name, convert) }
}

static READ: [ReadKind; 15] = [
    global(CALICO, "GlobalNetworkPolicy", policy::policy),
    global(CALICO, "StagedGlobalNetworkPolicy", policy::policy),
    namespaced(CALICO, "NetworkPolicy", policy::policy),
    namespaced(CALICO, "StagedNetworkPolicy", policy::policy),
    namespaced(&["networking.k8s.io/v1"], "KubernetesNetworkPolicy", kubernetes_policy::policy),
    namespaced(CALICO, "StagedKubernetesNetworkPolicy", kubernetes_policy::policy),
    global(CALICO, "Tier", policy::tier),
    global(CALICO, "HostEndpoint", endpoint::host_endpoint),
    global(CALICO, "GlobalNetworkSet", endpoint::network_set),
    namespaced(CALICO, "NetworkSet", endpoint::network_set),
    global(CALICO, "IPPool", pool::pool),
    global(CALICO, "FelixConfiguration", felix::configuration),
    global(&["v1"], "Namespace", endpoint::namespace),
    namespaced(&["v1"], "ServiceAccount", endpoint::account),
    namespaced(&["v1"], "Pod", endpoint::pod),
];

/// The kinds that are kept beside policies and hold no rule, by API group.
const SKIPPED: [(&str, &str); 18] = [
    ("", "ConfigMap Endpoints LimitRange Node PersistentVolume PersistentVolumeClaim ResourceQuota Secret Service"),
    (
        "admissionregistration.k8s.io",
        "MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration ValidatingAdmissionPolicy \
         ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration",
    ),
    ("apiextensions.k8s.io", "CustomResourceDefinition"),
    ("apiregistration.k8s.io", "APIService"),
    ("apps", "DaemonSet Deployment ReplicaSet StatefulSet"),
    ("autoscaling", "HorizontalPodAutoscaler"),
    ("batch", "CronJob Job"),
    ("discovery.k8s.io", "EndpointSlice"),
    ("gateway.networking.k8s.io", "Gateway GatewayClass GRPCRoute HTTPRoute ReferenceGrant TCPRoute TLSRoute UDPRoute"),
    ("monitoring.coreos.com", "PodMonitor PrometheusRule ServiceMonitor"),
    ("networking.k8s.io", "Ingress IngressClass"),
    ("operator.tigera.io", "APIServer GatewayAPI Goldmane ImageSet Installation NonClusterHost Whisker"),
    ("policy", "PodDisruptionBudget"),
    (
        "projectcalico.org",
        "BGPConfiguration BGPFilter BGPPeer CalicoNodeStatus ClusterInformation IPAMConfig IPAMConfiguration IPReservation \
         KubeControllersConfiguration Node",
    ),
    ("rbac.authorization.k8s.io", "ClusterRole ClusterRoleBinding Role RoleBinding"),
    ("scheduling.k8s.io", "PriorityClass"),
    ("serval.internal", "HostGroup"),
    ("storage.k8s.io", "CSIDriver StorageClass"),
];

/// `Ok(None)` for a kind that is skipped, and a message for one that is refused.
pub(crate) fn find(api_version: &str, kind: &str) -> Result<Option<&'static ReadKind>, String> {
    let named = || READ.iter().filter(|known| known.written_name() == kind);
    if let Some(known) = named().find(|known| known.versions.contains(&api_version)) {
        return Ok(Some(known));
    }
    let group = api_version.rsplit_once('/').map_or("", |(group, _)| group.trim_start_matches("crd."));
    if SKIPPED.iter().any(|(own, kinds)| *own == group && kinds.split(' ').any(|name| name == kind)) {
        return Ok(None);
    }
    let versions = Vec::from_iter(named().flat_map(|known| known.versions).copied()).join(" or ");
    Err(match (group, kind) {
        _ if !versions.is_empty() => {
            format!("the apiVersion of a {kind} is {versions}, and not {}", quoted(api_version))
        }
        ("projectcalico.org", "Profile") => "Calico on Kubernetes takes no Profile; label a Namespace instead".into(),
        ("policy.networking.k8s.io", _) => {
            format!("a policy of the kind {} is judged only in the cluster, and not in a file", quoted(kind))
        }
        _ => {
            let known = READ.iter().map(ReadKind::written_name);
            format!("unknown kind {} of {}{}", quoted(kind), quoted(api_version), suggestion(kind, known))
        }
    })
}
