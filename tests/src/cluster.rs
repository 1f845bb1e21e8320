//! A real kube-apiserver and etcd on loopback.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use serval_loadtest::cluster;
use tempfile::{NamedTempFile, TempDir};

use crate::{
    process::{Process, eventually, free_port, run},
    tools,
};

pub struct Cluster {
    api_server: Option<Process>,
    _etcd: Process,
    api_command: Command,
    kubectl: PathBuf,
    pub url: String,
    dir: TempDir,
}

impl Cluster {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts with more flags for kube-apiserver.
    pub fn start_with(flags: &[&str]) -> Self {
        let (etcd, api_server) = (tools::program("etcd"), tools::program("kube-apiserver"));
        let kubectl = tools::program("kubectl");
        let dir = TempDir::new().unwrap();
        let ports = [free_port(), free_port(), free_port()];
        let [mut etcd, mut api_command] = cluster::commands([etcd, api_server], dir.path(), ports).unwrap();
        api_command.args(flags);
        let (etcd, url) = (Process::spawn("etcd", &mut etcd), format!("https://127.0.0.1:{}", ports[2]));
        let mut cluster = Self { api_server: None, _etcd: etcd, api_command, kubectl, url, dir };
        cluster.start_api_server();
        cluster
    }

    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn start_api_server(&mut self) {
        self.api_server = Some(Process::spawn("kube-apiserver", &mut self.api_command));
        eventually("the API server is ready", || self.try_kubectl(&["get", "--raw", "/readyz"]).is_ok());
    }

    /// A scratch folder that lives as long as the cluster. It holds `sa.key`, which signs tokens.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn ca(&self) -> PathBuf {
        self.dir().join("apiserver.crt")
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.dir().join("admin.kubeconfig")
    }

    /// kubectl with any kubeconfig.
    pub fn kubectl_command(&self, kubeconfig: &Path) -> Command {
        let mut command = Command::new(&self.kubectl);
        command.env_clear().env("HOME", self.dir()).env("KUBECONFIG", kubeconfig);
        command
    }

    /// kubectl as the administrator.
    pub fn try_kubectl(&self, args: &[&str]) -> Result<String, String> {
        run(self.kubectl_command(&self.admin_kubeconfig()).args(args))
    }

    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        self.try_kubectl(args).unwrap_or_else(|error| panic!("kubectl {args:?}: {error}"))
    }

    #[track_caller]
    pub fn get(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.kubectl(&[&["get", "-o", "json"], args].concat())).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        let file = NamedTempFile::new().unwrap();
        // An older kubectl takes a file that starts with a brace for JSON.
        fs::write(&file, format!("---\n{yaml}")).unwrap();
        self.apply_file(file.path());
    }

    #[track_caller]
    pub fn apply_file(&self, path: &Path) {
        self.kubectl(&["apply", "--server-side", "--force-conflicts", "-f", path.to_str().unwrap()]);
    }

    /// Applies a file of CRDs and waits until every CRD is served.
    pub fn install_crds(&self, path: &Path) {
        self.apply_file(path);
        eventually("the CRDs are established", || {
            cluster::are_established(&self.kubectl(&["get", "--raw", cluster::CRDS]))
        });
    }

    /// A fresh token of a service account.
    pub fn token(&self, namespace: &str, account: &str) -> String {
        self.kubectl(&["create", "token", "-n", namespace, account]).trim().to_owned()
    }
}

pub fn write_kubeconfig(path: &Path, server: &str, ca: &Path, token: &str) {
    cluster::write_kubeconfig(path, server, ca, token).unwrap();
}
