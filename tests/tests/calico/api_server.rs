//! Calico's real aggregated API server.

use std::{fs, process::Command};

use http::Method;
use serde_json::{Value, json};
use serval_tests::{
    cluster::LocalCluster,
    installed::{calico::object, keys::Pair, world::list},
    process::{Process, eventually, free_port},
    tools,
};
use tempfile::TempDir;

pub struct CalicoApiServer {
    command: Command,
    flags: Vec<String>,
    dir: TempDir,
}

impl CalicoApiServer {
    pub fn new(version: &str) -> Self {
        // The aggregator vouches for the caller with a client certificate, and Calico then checks the tier for that caller.
        let (dir, front) = (TempDir::new().unwrap(), Pair::ca("front-proxy"));
        let proxy = front.issue("aggregator", &[], 1);
        let files = [
            ("requestheader-client-ca-file", &front.cert),
            ("proxy-client-cert-file", &proxy.cert),
            ("proxy-client-key-file", &proxy.key),
        ];
        let flags = files.map(|(flag, content)| {
            fs::write(dir.path().join(flag), content).unwrap();
            format!("--{flag}={}", dir.path().join(flag).display())
        });
        Self { command: tools::calico(version, "apiserver"), flags: flags.into(), dir }
    }

    /// What kube-apiserver must be started with.
    pub fn cluster_flags(&self) -> Vec<&str> {
        let headers =
            ["--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group"];
        self.flags.iter().map(String::as_str).chain(headers).collect()
    }

    /// The cluster must have the Namespace calico-system.
    pub fn register(&mut self, cluster: &LocalCluster) {
        let (port, admin) = (free_port(), &cluster.kubeconfig);
        let roles = ["", "authentication-", "authorization-"];
        self.command
            .current_dir(&self.dir)
            .envs([("DATASTORE_TYPE", "kubernetes"), ("K8S_CLIENT_QPS", "1000")])
            .env("KUBECONFIG", admin)
            .args(["--bind-address=127.0.0.1", &format!("--secure-port={port}"), "--cert-dir=."])
            .args(roles.map(|role| format!("--{role}kubeconfig={}", admin.display())));
        let service = json!({"spec": {"type": "ExternalName", "externalName": "localhost"}});
        let registration = json!({"spec": {
            "group": "projectcalico.org",
            "version": "v3",
            "service": {"namespace": "calico-system", "name": "calico-api", "port": port},
            "insecureSkipTLSVerify": true,
            "groupPriorityMinimum": 1500,
            "versionPriority": 200,
        }});
        let objects = vec![
            object("v1", "Service", Some("calico-system"), "calico-api", service),
            object("apiregistration.k8s.io/v1", "APIService", None, "v3.projectcalico.org", registration),
        ];
        cluster.apply(&list(objects)).unwrap();
    }

    pub fn start(&mut self, cluster: &LocalCluster) -> Process {
        let server = Process::spawn("calico-apiserver", &mut self.command).unwrap();
        let tiers = || cluster.api.call(Method::GET, "/apis/projectcalico.org/v3/tiers", Value::Null);
        eventually("v3 is served", || tiers().is_ok());
        server
    }
}
