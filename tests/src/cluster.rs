//! A real kube-apiserver and etcd on loopback.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::{
    process::{Process, eventually, free_port, run},
    tools,
};

const ADMIN_TOKEN: &str = "admin-token";

pub struct Cluster {
    api_server: Option<Process>,
    _etcd: Process,
    api_command: Command,
    kubectl: PathBuf,
    pub url: String,
    dir: TempDir,
}

impl Cluster {
    /// `None` when a program is missing, which has then been reported as a skip.
    pub fn start() -> Option<Self> {
        Self::start_with(&[])
    }

    /// Starts with more flags for kube-apiserver.
    pub fn start_with(flags: &[&str]) -> Option<Self> {
        let (etcd, api_server) = (tools::program("etcd")?, tools::program("kube-apiserver")?);
        let kubectl = tools::program("kubectl")?;
        let dir = TempDir::new().unwrap();
        let (client, peer) = (format!("http://127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{}", free_port()));
        let etcd = Process::spawn(
            "etcd",
            Command::new(etcd)
                .current_dir(&dir)
                .args(["--unsafe-no-fsync", "--logger=zap", "--log-level=error"])
                .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
                .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
                .arg(format!("--initial-cluster=default={peer}")),
        );

        let key = rcgen::KeyPair::generate().unwrap();
        fs::write(dir.path().join("sa.key"), key.serialize_pem()).unwrap();
        fs::write(dir.path().join("sa.pub"), key.public_key_pem()).unwrap();
        fs::write(dir.path().join("tokens.csv"), format!("{ADMIN_TOKEN},admin,admin,system:masters\n")).unwrap();
        let port = free_port();
        let mut api_command = Command::new(api_server);
        api_command
            .current_dir(&dir)
            .args([format!("--etcd-servers={client}"), format!("--secure-port={port}")])
            .args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"])
            .args(["--cert-dir=.", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"])
            .args(["--service-account-key-file=sa.pub", "--service-account-signing-key-file=sa.key"])
            .args([
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-cluster-ip-range=10.96.0.0/16",
            ])
            .args(flags);

        let url = format!("https://127.0.0.1:{port}");
        let mut cluster = Self { api_server: None, _etcd: etcd, api_command, kubectl, url, dir };
        write_kubeconfig(&cluster.admin_kubeconfig(), &cluster.url, &cluster.ca(), ADMIN_TOKEN);
        cluster.start_api_server();
        Some(cluster)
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
        fs::write(&file, yaml).unwrap();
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
            let established = r#"jsonpath={.items[*].status.conditions[?(@.type=="Established")].status}"#;
            let all = self.kubectl(&["get", "crds", "-o", "name"]).lines().count();
            self.kubectl(&["get", "crds", "-o", established]).matches("True").count() == all
        });
    }

    /// A fresh token of a service account.
    pub fn token(&self, namespace: &str, account: &str) -> String {
        self.kubectl(&["create", "token", "-n", namespace, account]).trim().to_owned()
    }
}

pub fn write_kubeconfig(path: &Path, server: &str, ca: &Path, token: &str) {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": ca}}],
        "users": [{"name": "test", "user": {"token": token}}],
    });
    fs::write(path, config.to_string()).unwrap();
}
