//! A real etcd and kube-apiserver on loopback, and a client for any API server.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http::{HeaderValue, Method, Request, Uri, header};
use http_body_util::BodyExt;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use serval_files::Files;
use serval_kubeconfig::Access;
use serval_relay::{Proxy, dial};
use tokio::{runtime::Runtime, task::JoinHandle};

use crate::process::Process;

pub const ADMIN_TOKEN: &str = "admin-token";
pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const KEEPALIVE: Duration = Duration::from_secs(30);

/// Finds a program in `KUBEBUILDER_ASSETS` or `PATH`.
pub fn program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from).into_iter().chain(env::split_paths(&path));
    dirs.map(|dir| dir.join(name)).find(|path| path.is_file())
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

/// Commands for etcd and the API server, which listens on the last of `ports`. It writes `admin.kubeconfig` in `dir`.
pub fn commands([etcd, api_server]: [PathBuf; 2], dir: &Path, [client, peer, port]: [u16; 3]) -> Result<[Command; 2]> {
    let key = rcgen::KeyPair::generate()?;
    fs::write(dir.join("sa.key"), key.serialize_pem())?;
    fs::write(dir.join("sa.pub"), key.public_key_pem())?;
    fs::write(dir.join("tokens.csv"), format!("{ADMIN_TOKEN},admin,admin,system:masters\n"))?;
    write_kubeconfig(
        &dir.join("admin.kubeconfig"),
        &format!("https://127.0.0.1:{port}"),
        &dir.join("apiserver.crt"),
        ADMIN_TOKEN,
    )?;

    let [client, peer] = [client, peer].map(|port| format!("http://127.0.0.1:{port}"));
    let (mut etcd, mut api_server) = (Command::new(etcd), Command::new(api_server));
    etcd.current_dir(dir)
        .args(["--unsafe-no-fsync", "--logger=zap", "--log-level=error"])
        .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
        .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
        .arg(format!("--initial-cluster=default={peer}"));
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
pub fn are_established(list: &str) -> bool {
    let is_met = |condition: &Value| condition["type"] == "Established" && condition["status"] == "True";
    let is_served = |crd: &Value| crd["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_met));
    let list: Value = serde_json::from_str(list).unwrap_or_default();
    list["items"].as_array().is_some_and(|crds| crds.iter().all(is_served))
}

pub struct Cluster {
    pub api: Api,
    pub kubeconfig: PathBuf,
    api_server: Process,
    _etcd: Process,
}

fn required(name: &str) -> Result<PathBuf> {
    program(name).with_context(|| format!("{name} is in neither KUBEBUILDER_ASSETS nor PATH"))
}

impl Cluster {
    /// Keeps its files in a new folder in `dir`.
    pub fn start(dir: &Path) -> Result<Self> {
        let dir = &dir.join("cluster");
        fs::create_dir(dir)?;
        let [mut etcd, mut api_server] =
            commands([required("etcd")?, required("kube-apiserver")?], dir, free_ports()?)?;
        let (etcd, mut api_server) = (Process::start(&mut etcd, dir)?, Process::start(&mut api_server, dir)?);
        let kubeconfig = dir.join("admin.kubeconfig");
        let ready = |api: &Api| {
            ["/readyz", "/api/v1/namespaces/default"]
                .iter()
                .all(|path| api.call(Method::GET, path, Value::Null).is_ok())
        };
        let api = api_server.wait_for(|_| Api::connect(&kubeconfig).ok().filter(ready))?;
        Ok(Self { api, kubeconfig, api_server, _etcd: etcd })
    }

    /// Applies a file of CRDs and waits until every CRD is served.
    pub fn install_crds(&mut self, file: &Path) -> Result<()> {
        self.kubectl(&["apply", "--server-side", "-f", &file.display().to_string()])?;
        let served = |_: &str| are_established(&self.api.call(Method::GET, CRDS, Value::Null).ok()?).then_some(());
        self.api_server.wait_for(served).with_context(|| format!("the CRDs of {} are not served", file.display()))
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut command = Command::new(required("kubectl")?);
        command.env_clear().env("KUBECONFIG", &self.kubeconfig).env("HOME", self.kubeconfig.with_file_name("home"));
        let output = command.args(arguments).output()?;
        ensure!(
            output.status.success(),
            "kubectl {}: {}",
            arguments.join(" "),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }
}

/// One HTTP/2 connection, on a thread of its own. A handshake for each request would be the bottleneck.
pub struct Api {
    runtime: Runtime,
    sender: SendRequest<String>,
    server: Uri,
    authorization: Option<HeaderValue>,
}

impl Api {
    pub fn connect(kubeconfig: &Path) -> Result<Self> {
        let Access { server, server_name, mut tls, authorization, .. } =
            Access::from_kubeconfig(&mut Files::default(), &[kubeconfig.to_owned()])?;
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let sender = runtime.block_on(async {
            let stream = dial::tls(Proxy::default().connect(&server).await?, server_name, Arc::new(tls)).await?;
            let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        })?;
        // The API server closes a connection that is idle for 90 s.
        let (mut idle, uri) = (sender.clone(), format!("{}/version", server.to_string().trim_end_matches('/')));
        let mut request = Request::get(uri).body(String::new())?;
        request.headers_mut().extend(authorization.clone().map(|value| (header::AUTHORIZATION, value)));
        runtime.spawn(async move {
            while idle.send_request(request.clone()).await.is_ok() {
                tokio::time::sleep(KEEPALIVE).await;
            }
        });
        Ok(Self { runtime, sender, server, authorization })
    }

    /// Starts a request. The body of a PATCH is a merge patch.
    pub fn spawn(&self, method: Method, path: &str, body: Value) -> JoinHandle<Result<String>> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let (uri, mut sender) =
            (format!("{}{path}", self.server.to_string().trim_end_matches('/')), self.sender.clone());
        let mut request = Request::builder().method(method).uri(&uri).header(header::CONTENT_TYPE, kind);
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let exchange = async move {
            sender.ready().await?;
            let response = sender
                .send_request(request.body(if body.is_null() { String::new() } else { body.to_string() })?)
                .await?;
            let (status, body) = (response.status(), response.into_body().collect().await?.to_bytes());
            let text = String::from_utf8_lossy(&body).into_owned();
            ensure!(status.is_success(), "{uri}: {status} {text}");
            Ok(text)
        };
        self.runtime.spawn(async { tokio::time::timeout(6 * dial::STAGE_TIMEOUT, exchange).await? })
    }

    pub fn finish(&self, requests: impl IntoIterator<Item = JoinHandle<Result<String>>>) -> Result<Vec<String>> {
        Vec::from_iter(requests).into_iter().map(|request| self.runtime.block_on(request)?).collect()
    }

    /// How many requests for these resources the API server has finished.
    pub fn requests(&self, resources: &[&str]) -> Result<f64> {
        let is_wanted = |line: &&str| resources.iter().any(|name| line.contains(&format!(",resource=\"{name}\"")));
        let metrics = self.call(Method::GET, "/metrics", Value::Null)?;
        let counts = metrics.lines().filter(|line| line.starts_with("apiserver_request_total{")).filter(is_wanted);
        counts.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
    }

    pub fn call(&self, method: Method, path: &str, body: Value) -> Result<String> {
        self.runtime.block_on(self.spawn(method, path, body))?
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
