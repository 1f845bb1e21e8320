//! What a cluster holds before Serval arrives: CRDs, and Typha as each kind of install runs it.

use serde_json::{Value, json};

use super::keys::Pair;

/// A file of real CRDs, and the few of them that the controller needs, for when that file is absent.
pub struct Crds {
    pub(super) file: &'static str,
    api_version: &'static str,
    /// Kind, plural and scope.
    kinds: &'static [(&'static str, &'static str, &'static str)],
}

const CALICO: &[(&str, &str, &str)] = &[
    ("FelixConfiguration", "felixconfigurations", "Cluster"),
    ("HostEndpoint", "hostendpoints", "Cluster"),
    ("NetworkPolicy", "networkpolicies", "Namespaced"),
    ("Tier", "tiers", "Cluster"),
];
pub const V1: &str = "crd.projectcalico.org/v1";
pub const V3: &str = "projectcalico.org/v3";

pub const CALICO_3_30: Crds = Crds { file: "calico-3.30-crds.yaml", api_version: V1, kinds: CALICO };
pub const CALICO_3_32: Crds = Crds { file: "calico-3.32-crds.yaml", api_version: V1, kinds: CALICO };
pub const CALICO_3_33: Crds = Crds { file: "calico-3.33-crds.yaml", api_version: V1, kinds: CALICO };
pub const CALICO_V3: Crds = Crds { file: "calico-3.32-v3-crds.yaml", api_version: V3, kinds: CALICO };
pub const OPERATOR: Crds = Crds {
    file: "operator-crds.yaml",
    api_version: "operator.tigera.io/v1",
    kinds: &[("Installation", "installations", "Cluster"), ("TigeraStatus", "tigerastatuses", "Cluster")],
};
pub const GATEWAY_API: Crds = Crds {
    file: "gateway-api-1.6-crds.yaml",
    api_version: "gateway.networking.k8s.io/v1",
    kinds: &[("Gateway", "gateways", "Namespaced"), ("TLSRoute", "tlsroutes", "Namespaced")],
};

impl Crds {
    /// For when the file is absent. They accept any field.
    pub(super) fn stand_ins(&self) -> Vec<Value> {
        self.kinds.iter().map(|(kind, plural, scope)| minimal_crd(self.api_version, kind, plural, scope)).collect()
    }
}

pub fn minimal_crd(api_version: &str, kind: &str, plural: &str, scope: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}],
        },
    })
}

pub fn object(api_version: &str, kind: &str, namespace: Option<&str>, name: &str, mut body: Value) -> Value {
    (body["apiVersion"], body["kind"], body["metadata"]["name"]) = (json!(api_version), json!(kind), json!(name));
    if let Some(namespace) = namespace {
        body["metadata"]["namespace"] = json!(namespace);
    }
    body
}

pub fn config_map(namespace: &str, name: &str, data: Value) -> Value {
    object("v1", "ConfigMap", Some(namespace), name, json!({"data": data}))
}

pub fn service(namespace: &str, name: &str, port: u16) -> Value {
    let spec = json!({"selector": {"k8s-app": name}, "ports": [{"name": name, "port": port}]});
    object("v1", "Service", Some(namespace), name, json!({"spec": spec}))
}

pub fn tier(api_version: &str) -> Value {
    object(api_version, "Tier", None, "calico-system", json!({"spec": {"order": 100}}))
}

pub fn host_endpoint(api_version: &str, name: &str, labelled: bool) -> Value {
    let labels = json!({"hostendpoint.projectcalico.org/type": if labelled { "nonclusterhost" } else { "other" }});
    let body = json!({"metadata": {"labels": labels}, "spec": {"node": name, "interfaceName": "eth0"}});
    object(api_version, "HostEndpoint", None, name, body)
}

/// Typha's Deployment and Service. `volumes` pairs each mount with its volume.
pub fn typha(namespace: &str, env: &[(&str, &str)], volumes: &[(Value, Value)]) -> Vec<Value> {
    let shared = [
        ("TYPHA_DATASTORETYPE", "kubernetes"),
        ("TYPHA_LOGFILEPATH", "none"),
        ("TYPHA_LOGSEVERITYSYS", "none"),
        ("TYPHA_CONNECTIONREBALANCINGMODE", "kubernetes"),
        ("TYPHA_HEALTHENABLED", "true"),
    ];
    let env: Vec<_> = shared.iter().chain(env).map(|(name, value)| json!({"name": name, "value": value})).collect();
    let (mounts, volumes): (Vec<_>, Vec<_>) = volumes.iter().cloned().unzip();
    let labels = json!({"k8s-app": "calico-typha"});
    let apart = json!([{"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}]);
    let pod = json!({
        "hostNetwork": true,
        "serviceAccountName": "calico-typha",
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}},
        "containers": [{
            "name": "calico-typha",
            "image": "localhost/typha",
            "env": env,
            "envFrom": [{"configMapRef": {"name": "kubernetes-services-endpoint", "optional": true}}],
            "ports": [{"name": "calico-typha", "containerPort": 5473, "hostPort": 5473}],
            "readinessProbe": {"httpGet": {"host": "localhost", "path": "/readiness", "port": 9098}},
            "volumeMounts": mounts,
        }],
        "volumes": volumes,
    });
    let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    vec![
        object("v1", "ServiceAccount", Some(namespace), "calico-typha", json!({})),
        object("apps/v1", "Deployment", Some(namespace), "calico-typha", json!({"spec": spec})),
        service(namespace, "calico-typha", 5473),
    ]
}

/// The operator's Typha, with keys from `ca`. `client` is the variable that says whom it accepts.
pub fn operator_typha(ca: &Pair, client: (&str, &str)) -> Vec<Value> {
    let env = [
        ("TYPHA_CAFILE", "/etc/pki/tls/certs/tigera-ca-bundle.crt"),
        ("TYPHA_SERVERCERTFILE", "/typha-certs/tls.crt"),
        ("TYPHA_SERVERKEYFILE", "/typha-certs/tls.key"),
        ("KUBERNETES_SERVICE_HOST", "127.0.0.1"),
        client,
    ];
    let volumes = [
        (
            json!({"name": "bundle", "mountPath": "/etc/pki/tls/certs"}),
            json!({"name": "bundle", "configMap": {"name": "tigera-ca-bundle"}}),
        ),
        (
            json!({"name": "certs", "mountPath": "/typha-certs"}),
            json!({"name": "certs", "secret": {"secretName": "typha-certs"}}),
        ),
    ];
    let bundle = format!("# certificate name: tigera-operator/tigera-ca-private\n{}\n", ca.cert);
    let mut objects = typha("calico-system", &env, &volumes);
    objects.push(config_map("calico-system", "tigera-ca-bundle", json!({"tigera-ca-bundle.crt": bundle})));
    objects.push(ca.issue("typha-server", &["typha-server"], 825).secret("calico-system", "typha-certs"));
    objects
}

/// A stock install by the operator, with `ca` as its own.
pub fn operator_install(ca: &Pair) -> Vec<Value> {
    let mut objects = operator_typha(ca, ("TYPHA_CLIENTCN", "typha-client"));
    objects.push(ca.secret("tigera-operator", "tigera-ca-private"));
    objects
}

/// Kubespray's `typha_secure`: certificates with only a CN, from the cluster's CA, which is mounted from the node.
pub fn kubespray_typha(cluster_ca: &Pair) -> Vec<Value> {
    let env = [
        ("TYPHA_CAFILE", "/etc/ca/ca.crt"),
        ("TYPHA_CLIENTCN", "typha-client"),
        ("TYPHA_SERVERCERTFILE", "/etc/typha/server_certificate.pem"),
        ("TYPHA_SERVERKEYFILE", "/etc/typha/server_key.pem"),
    ];
    let items =
        json!([{"key": "tls.crt", "path": "server_certificate.pem"}, {"key": "tls.key", "path": "server_key.pem"}]);
    let volumes = [
        (
            json!({"name": "server", "mountPath": "/etc/typha"}),
            json!({"name": "server", "secret": {"secretName": "typha-server", "items": items}}),
        ),
        (
            json!({"name": "ca", "mountPath": "/etc/ca/ca.crt", "subPath": "ca.crt"}),
            json!({"name": "ca", "hostPath": {"path": "/etc/kubernetes/ssl"}}),
        ),
    ];
    let mut objects = typha("kube-system", &env, &volumes);
    // Not the stock name, to show that it is read from the certificate.
    objects.push(cluster_ca.issue("typha-server-1", &[], 365).secret("kube-system", "typha-server"));
    objects
}
