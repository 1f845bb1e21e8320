//! The parts of a Deployment and its Service that several workloads share.

use aws_lc_rs::digest;
use serde_json::{Value, json};
use serval_k8s::kinds::{self, text};

use super::{Cluster, Hold, Reason};
use crate::{
    address::Address,
    names,
    pki::Keypair,
    resource::{SeccompProfile, Spec},
};

/// The time that a replica has to shed its hosts.
pub const GRACE_SECONDS: u32 = 300;

pub fn labels(app: &str) -> Value {
    json!({"k8s-app": app, "app.kubernetes.io/name": app, "app.kubernetes.io/part-of": "serval"})
}

pub fn selector(app: &str) -> Value {
    json!({"k8s-app": app})
}

/// The number of replicas is never in here: the autoscaler or the user owns it, and a new render must not reset it.
pub fn deployment(app: &str, max_unavailable: u32, annotations: Value, pod: Value) -> Value {
    json!({
        "metadata": {"labels": labels(app)},
        "spec": {
            "selector": {"matchLabels": selector(app)},
            "revisionHistoryLimit": 2,
            // With every new replica up before an old one sheds, a host moves once in a rollout.
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": max_unavailable, "maxSurge": "100%"}},
            "template": {"metadata": {"labels": labels(app), "annotations": annotations}, "spec": pod},
        },
    })
}

pub(super) fn service(app: &str, spec: &Spec, port_name: &str, port: u16, target_port: u16) -> Value {
    let service = spec.service.clone().unwrap_or_default();
    json!({
        "metadata": {"labels": labels(app), "annotations": service.annotations},
        "spec": {
            "type": service.r#type.unwrap_or_default(),
            "selector": selector(app),
            "ports": [{"name": port_name, "port": port, "targetPort": target_port, "protocol": "TCP"}],
        },
    })
}

pub fn probe(path: &str, port: u16, period_seconds: u32) -> Value {
    json!({"httpGet": {"path": path, "port": port}, "periodSeconds": period_seconds, "timeoutSeconds": 5})
}

pub fn scrape_annotations() -> Value {
    json!({
        "prometheus.io/scrape": "true",
        "prometheus.io/port": names::HEALTH_PORT.to_string(),
        "prometheus.io/path": "/metrics",
    })
}

/// Meets the `restricted` Pod Security Standard, unless the profile is Unconfined.
pub fn security_context(seccomp: &SeccompProfile) -> Value {
    json!({
        "runAsNonRoot": true,
        "runAsUser": names::USER,
        "runAsGroup": names::USER,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": seccomp,
    })
}

pub fn control_plane_tolerations() -> Vec<Value> {
    vec![
        json!({"key": "node-role.kubernetes.io/control-plane", "operator": "Exists", "effect": "NoSchedule"}),
        json!({"key": "node-role.kubernetes.io/master", "operator": "Exists", "effect": "NoSchedule"}),
        json!({"key": "CriticalAddonsOnly", "operator": "Exists"}),
    ]
}

pub fn pull_secrets<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Option<Vec<Value>> {
    let unique: std::collections::BTreeSet<_> = secrets.into_iter().collect();
    (!unique.is_empty()).then(|| unique.into_iter().map(|name| json!({"name": name})).collect())
}

/// A container's variables and files, gathered as the settings that need them are decided.
#[derive(Default)]
pub struct Wiring {
    pub env: Vec<Value>,
    pub mounts: Vec<Value>,
    pub volumes: Vec<Value>,
    /// Every certificate and shared secret that the container loads.
    certificates: String,
}

impl Wiring {
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.env.push(json!({"name": name, "value": value.to_string()}));
    }

    /// Mounts a TLS Secret, and points the variables for its certificate and its key at it.
    pub(super) fn keypair(&mut self, volume: &str, secret: &str, pair: &Keypair, variables: [&str; 2]) {
        let folder = self.mount(volume, json!({"secret": {"secretName": secret}}), &pair.chain_pem);
        self.set(variables[0], format!("{folder}/tls.crt"));
        self.set(variables[1], format!("{folder}/tls.key"));
    }

    /// Mounts a ConfigMap, and points a variable at the bundle `pem` that it holds under `key`.
    pub(super) fn bundle(&mut self, volume: &str, config_map: &str, key: &str, pem: &str, variable: &str) {
        let folder = self.mount(volume, json!({"configMap": {"name": config_map}}), pem);
        self.set(variable, format!("{folder}/{key}"));
    }

    /// Mounts a Secret, and points a variable at the `content` that it holds under `key`.
    pub(super) fn secret(&mut self, volume: &str, secret: &str, key: &str, content: &str, variable: &str) {
        let folder = self.mount(volume, json!({"secret": {"secretName": secret}}), content);
        self.set(variable, format!("{folder}/{key}"));
    }

    /// Whole volumes, never a `subPath`: the kubelet updates only those.
    fn mount(&mut self, name: &str, mut volume: Value, certificates: &str) -> String {
        let folder = format!("/etc/serval/{name}");
        if !self.volumes.iter().any(|volume| volume["name"] == name) {
            volume["name"] = json!(name);
            self.volumes.push(volume);
            self.mounts.push(json!({"name": name, "mountPath": folder, "readOnly": true}));
            self.certificates += certificates;
        }
        folder
    }

    pub(super) fn api_server(&mut self, address: Option<&Address>) {
        if let Some(address) = address {
            self.set("KUBERNETES_SERVICE_HOST", &address.host);
            self.set("KUBERNETES_SERVICE_PORT", address.port);
        }
    }

    /// Marks the pod so that a changed certificate rolls it, and so that the cluster autoscaler may move it.
    pub(super) fn annotate(&self, annotations: &mut Value) {
        let digest = digest::digest(&digest::SHA256, self.certificates.as_bytes());
        annotations["hash.operator.tigera.io/serval-certificates"] = json!(hex::encode(&digest.as_ref()[..16]));
        annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = json!("true");
    }
}

/// The operator's Installation, or null.
pub(super) fn installation(cluster: &Cluster) -> Result<std::sync::Arc<Value>, Hold> {
    let key = cluster.site.operator_namespace().map(|_| kinds::INSTALLATION.named("default"));
    Ok(key.map(|key| cluster.find(&key)).transpose()?.flatten().unwrap_or_default())
}

/// The API server's address for pods, where the cluster overrides it.
///
/// The ConfigMap's plain entries are for the host network. They often name a proxy on the node's loopback.
pub(super) fn api_override(cluster: &Cluster) -> Result<Option<Address>, Hold> {
    let namespace = cluster.site.operator_namespace().unwrap_or(&cluster.site.typha_namespace);
    let key = kinds::CONFIG_MAP.within(namespace, names::API_ENDPOINT_CONFIG_MAP);
    let Some(map) = cluster.find(&key)? else { return Ok(None) };
    let [host, port] =
        ["HOST", "PORT"].map(|part| text(&map["data"][format!("KUBERNETES_SERVICE_{part}_POD_NETWORK")]));
    if host.is_empty() || port.is_empty() {
        return Ok(None);
    }
    let authority = if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    };
    let invalid = || Reason::ResourceValidationError.hold(format!("{key} gives pods the invalid address {authority}"));
    Address::parse(&authority, None).map(Some).ok_or_else(invalid)
}
