//! A real API server with the shipped RBAC, and a gateway in front of it that holds only that.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::json;

use crate::{
    cluster::{self, LocalCluster},
    gateway::Setup,
};

pub const HOSTS: &str = "serval-hosts";
pub const HOST_ACCOUNT: &str = "tigera-noncluster-host";
pub const HOST_USER: &str = "system:serviceaccount:serval-hosts:tigera-noncluster-host";

pub struct Site {
    pub cluster: LocalCluster,
    pub host_token: String,
}

impl Site {
    pub fn start() -> Self {
        let cluster = cluster::start(&[]);
        for namespace in ["calico-system", "tigera-operator"] {
            cluster.kubectl(&["create", "namespace", namespace]).unwrap();
        }
        cluster.apply_file(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../manifests/install.yaml"))).unwrap();
        // The controller would make it.
        cluster
            .apply("{apiVersion: v1, kind: ServiceAccount, metadata: {name: serval, namespace: calico-system}}")
            .unwrap();
        let site = Self { host_token: cluster.token(HOSTS, HOST_ACCOUNT).unwrap(), cluster };
        fs::write(site.gateway_token_file(), site.cluster.token("calico-system", "serval").unwrap()).unwrap();
        fs::copy(site.cluster.ca(), site.gateway_ca_file()).unwrap();
        site
    }

    pub fn gateway_token_file(&self) -> PathBuf {
        self.cluster.dir().join("gateway.token")
    }

    pub fn gateway_ca_file(&self) -> PathBuf {
        self.cluster.dir().join("gateway-ca.crt")
    }

    /// A gateway whose token and CA are files, as they are in a pod.
    pub fn gateway(&self) -> Setup {
        let config = json!({
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "clusters": [{"name": "c", "cluster": {"server": self.cluster.url, "certificate-authority": self.gateway_ca_file()}}],
            "users": [{"name": "c", "user": {"tokenFile": self.gateway_token_file()}}],
        });
        let setup = Setup::new();
        let kubeconfig = setup.file("own.kubeconfig", &config.to_string());
        setup.env("KUBECONFIG", kubeconfig)
    }

    /// Makes a host's account, and returns a token.
    pub fn enroll(&self, name: &str) -> String {
        self.cluster.kubectl(&["create", "serviceaccount", "-n", HOSTS, name]).unwrap();
        self.cluster.token(HOSTS, name).unwrap()
    }

    /// Gives `subject`, a flag such as `--user=x`, the verbs on a resource everywhere, and waits until it holds.
    pub fn grant(&self, role: &str, subject: &str, verbs: &[&str], (group, resources): (&str, &[&str])) {
        let rules = json!([{"apiGroups": [group], "resources": resources, "verbs": verbs}]);
        let manifest = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": role}, "rules": rules,
        });
        self.cluster.apply(&manifest.to_string()).unwrap();
        self.cluster.kubectl(&["create", "clusterrolebinding", role, "--clusterrole", role, subject]).unwrap();
        // The authorizer's cache is fed by a watch. By the time that a later client has run, it has the binding.
        self.cluster.kubectl(&["get", "clusterrolebinding", role]).unwrap();
    }
}
