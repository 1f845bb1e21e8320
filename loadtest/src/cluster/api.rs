//! A client for any API server.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use http::{HeaderValue, Method, Request, header};
use http_body_util::BodyExt;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use serval_files::Files;
use serval_kubeconfig::Access;
use serval_net::{Proxy, dial};
use tokio::{runtime::Runtime, task::JoinHandle};

use crate::{
    fleet::{DUE_LABEL, micros},
    progress::ProgressLine,
};

const KEEPALIVE: Duration = Duration::from_secs(30);
const WRITES_AT_ONCE: usize = 50;

/// The path of a collection, and an object to create there.
pub type Creation = (String, Value);

/// One HTTP/2 connection, on a thread of its own. A handshake for each request would be the bottleneck.
pub struct ApiClient {
    runtime: Runtime,
    sender: SendRequest<String>,
    /// Without a slash at its end.
    server: String,
    authorization: Option<HeaderValue>,
}

impl ApiClient {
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
        let server = server.to_string().trim_end_matches('/').to_owned();
        // The API server closes a connection that is idle for 90 s.
        let mut idle = sender.clone();
        let mut request = Request::get(format!("{server}/version")).body(String::new())?;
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
        let uri = format!("{}{path}", self.server);
        let mut sender = self.sender.clone();
        let mut request = Request::builder().method(method).uri(&uri).header(header::CONTENT_TYPE, kind);
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let exchange = async move {
            sender.ready().await?;
            let body = if body.is_null() { String::new() } else { body.to_string() };
            let response = sender.send_request(request.body(body)?).await?;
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

    /// Starts a change to the object at `path` that hosts will time from `due`.
    pub fn mark_due(&self, path: &str, due: SystemTime) -> JoinHandle<Result<String>> {
        self.spawn(Method::PATCH, path, json!({"metadata": {"labels": {DUE_LABEL: micros(due).to_string()}}}))
    }

    /// Returns the answers, and shows its progress as `what`.
    pub fn create_all(&self, what: &'static str, objects: &[Creation]) -> Result<Vec<String>> {
        let mut progress = ProgressLine::new(what, objects.len() as u64);
        let mut answers = Vec::new();
        for some in objects.chunks(WRITES_AT_ONCE) {
            answers.extend(self.finish(some.iter().map(|(path, body)| self.spawn(Method::POST, path, body.clone())))?);
            progress.show(answers.len() as u64);
        }
        Ok(answers)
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
