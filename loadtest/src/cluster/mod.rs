//! A real etcd and kube-apiserver on loopback, which the test suites use too, and a client for any API server.

mod api;

use std::{
    env, fs,
    net::{Ipv4Addr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
pub use api::{ApiClient, Creation};
use http::Method;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::{
    process::{Process, find_program},
    usage::Usage,
};

pub const ADMIN_TOKEN: &str = "admin-token";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// Finds a program in `KUBEBUILDER_ASSETS` or `PATH`.
pub fn program(name: &str) -> Option<PathBuf> {
    find_program(name, env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from))
}

/// Loopback ports that nothing listens on, below those that outgoing connections take.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let free = (rand::random_range(10_000..19_000)..20_000)
        .filter(|&port| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err());
    Vec::from_iter(free.take(N)).try_into().ok().context("no loopback port is free")
}

pub fn write_kubeconfig(path: &Path, server: &str, ca: &Path, token: &str) -> Result<()> {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": ca}}],
        "users": [{"name": "test", "user": {"token": token}}],
    });
    Ok(fs::write(path, config.to_string())?)
}

/// Commands for etcd and the API server, which listens on the last of `ports`.
fn commands(dir: &Path, [client, peer, port]: [u16; 3]) -> Result<[Command; 2]> {
    let key = rcgen::KeyPair::generate()?;
    fs::write(dir.join("sa.key"), key.serialize_pem())?;
    fs::write(dir.join("sa.pub"), key.public_key_pem())?;
    fs::write(dir.join("tokens.csv"), format!("{ADMIN_TOKEN},admin,admin,system:masters\n"))?;

    let [client, peer] = [client, peer].map(|port| format!("http://127.0.0.1:{port}"));
    let mut etcd = Command::new(required("etcd")?);
    etcd.current_dir(dir)
        .args(["--unsafe-no-fsync", "--logger=zap", "--log-level=error"])
        .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
        .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
        .arg(format!("--initial-cluster=default={peer}"));
    let mut api_server = Command::new(required("kube-apiserver")?);
    api_server
        .current_dir(dir)
        .args([format!("--etcd-servers={client}"), format!("--secure-port={port}")])
        .args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"])
        .args(["--cert-dir=.", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"])
        .args(["--service-account-key-file=sa.pub", "--service-account-signing-key-file=sa.key"])
        .args(["--service-account-issuer=https://kubernetes.default.svc", "--service-cluster-ip-range=10.96.0.0/16"]);
    Ok([etcd, api_server])
}

/// Whether every CRD in this answer from [`CRDS`] is served.
///
/// A new CRD's conditions are null for a moment, and both `kubectl wait` and a JSONPath filter fail on that.
fn are_established(list: &str) -> bool {
    let is_met = |condition: &Value| condition["type"] == "Established" && condition["status"] == "True";
    let is_served = |crd: &Value| crd["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_met));
    let list: Value = serde_json::from_str(list).unwrap_or_default();
    list["items"].as_array().is_some_and(|crds| crds.iter().all(is_served))
}

pub struct LocalCluster {
    pub api: ApiClient,
    /// The administrator's.
    pub kubeconfig: PathBuf,
    pub url: String,
    api_server: Option<Process>,
    api_command: Command,
    etcd: Option<Process>,
    etcd_command: Command,
    /// Comes last, so that the folder outlives the processes.
    dir: TempDir,
}

fn required(name: &str) -> Result<PathBuf> {
    program(name).with_context(|| format!("{name} is in neither KUBEBUILDER_ASSETS nor PATH"))
}

/// Starts the API server, and connects once it is ready.
fn serve(command: &mut Command, kubeconfig: &Path) -> Result<(Process, ApiClient)> {
    let api_server = Process::start(command)?;
    let ready = |api: &ApiClient| {
        ["/readyz", "/api/v1/namespaces/default"].iter().all(|path| api.call(Method::GET, path, Value::Null).is_ok())
    };
    let api = api_server.wait_for(|_| ApiClient::connect(kubeconfig).ok().filter(ready))?;
    Ok((api_server, api))
}

impl LocalCluster {
    /// Keeps its files in a temporary folder. The API server gets `flags`, and listens on the last of `ports`.
    pub fn temporary(ports: [u16; 3], flags: &[&str]) -> Result<Self> {
        let dir = TempDir::new()?;
        let url = format!("https://127.0.0.1:{}", ports[2]);
        let kubeconfig = dir.path().join("admin.kubeconfig");
        write_kubeconfig(&kubeconfig, &url, &dir.path().join("apiserver.crt"), ADMIN_TOKEN)?;
        let [mut etcd_command, mut api_command] = commands(dir.path(), ports)?;
        let etcd = Some(Process::start(&mut etcd_command)?);
        let (api_server, api) = serve(api_command.args(flags), &kubeconfig)?;
        Ok(Self { api, kubeconfig, url, api_server: Some(api_server), api_command, etcd, etcd_command, dir })
    }

    /// A cluster in which every service account may do everything.
    pub fn for_hosts() -> Result<Self> {
        let cluster = Self::temporary(free_ports()?, &[])?;
        let rights = ["--clusterrole=cluster-admin", "--group=system:serviceaccounts"];
        cluster.kubectl(&[["create", "clusterrolebinding", "hosts"].as_slice(), &rights].concat())?;
        Ok(cluster)
    }

    pub fn api_server_usage(&self) -> Result<Usage> {
        Ok(Usage::of(self.api_server.as_ref().context("the API server is stopped")?.id()))
    }

    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn start_api_server(&mut self) -> Result<()> {
        let (api_server, api) = serve(&mut self.api_command, &self.kubeconfig)?;
        self.api_server = Some(api_server);
        self.api = api;
        Ok(())
    }

    /// Stops etcd and the API server for as long as `work` takes. etcd's data is `default.etcd` in [`Self::dir`].
    pub fn while_stopped(&mut self, work: impl FnOnce()) -> Result<()> {
        self.stop_api_server();
        self.etcd = None;
        work();
        self.etcd = Some(Process::start(&mut self.etcd_command)?);
        self.start_api_server()
    }

    /// The folder of the cluster's files. It holds `sa.key`, which signs tokens.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn ca(&self) -> PathBuf {
        self.dir().join("apiserver.crt")
    }

    /// Applies a file of CRDs and waits until every CRD is served.
    pub fn install_crds(&self, file: &Path) -> Result<()> {
        self.apply_file(file)?;
        let served = |_: &str| are_established(&self.api.call(Method::GET, CRDS, Value::Null).ok()?).then_some(());
        let api_server = self.api_server.as_ref().context("the API server is stopped")?;
        api_server.wait_for(served).with_context(|| format!("the CRDs of {} are not served", file.display()))
    }

    /// A command for kubectl with any kubeconfig.
    pub fn kubectl_command(&self, kubeconfig: &Path) -> Result<Command> {
        let mut command = Command::new(required("kubectl")?);
        command.env_clear().env("KUBECONFIG", kubeconfig).env("HOME", self.dir().join("home"));
        Ok(command)
    }

    /// Runs kubectl as the administrator, and returns its output without the space around it.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let output = self.kubectl_command(&self.kubeconfig)?.args(arguments).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "kubectl {}: {complaint}", arguments.join(" "));
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    pub fn get(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&[&["get", "-o", "json"], arguments].concat())?)?)
    }

    pub fn apply(&self, yaml: &str) -> Result<()> {
        let file = NamedTempFile::new_in(&self.dir)?;
        // An older kubectl takes a file that starts with a brace for JSON.
        fs::write(&file, format!("---\n{yaml}"))?;
        self.apply_file(file.path())
    }

    pub fn apply_file(&self, file: &Path) -> Result<()> {
        // The server refuses unknown fields all the same. To validate, kubectl would have it build its whole OpenAPI document.
        let file = file.display().to_string();
        self.kubectl(&["apply", "--server-side", "--force-conflicts", "--validate=false", "-f", &file]).map(drop)
    }

    /// A fresh token of a service account.
    pub fn token(&self, namespace: &str, account: &str) -> Result<String> {
        self.kubectl(&["create", "token", "-n", namespace, account])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crds_are_established_only_once_each_says_so() {
        let crd = |conditions| json!({"status": {"conditions": conditions}});
        let said = |kind, status| crd(json!([{"type": kind, "status": status}]));
        let beside_one_served = |crd| json!({"items": [said("Established", "True"), crd]}).to_string();
        assert!(are_established(&beside_one_served(said("Established", "True"))));
        for pending in [crd(Value::Null), said("NamesAccepted", "True"), said("Established", "False")] {
            assert!(!are_established(&beside_one_served(pending)));
        }
        assert!(!are_established("no list"));
    }
}
