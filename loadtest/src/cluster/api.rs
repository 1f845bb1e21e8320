//! A client for any API server.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use http::{HeaderValue, Method, Request, Uri, header};
use http_body_util::BodyExt;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use serval_files::Files;
use serval_kubeconfig::Access;
use serval_net::{Proxy, dial};
use tokio::{runtime::Runtime, task::JoinHandle};

const KEEPALIVE: Duration = Duration::from_secs(30);

/// One HTTP/2 connection, on a thread of its own. A handshake for each request would be the bottleneck.
pub struct ApiClient {
    runtime: Runtime,
    sender: SendRequest<String>,
    server: Uri,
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
