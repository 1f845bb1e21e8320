//! Single requests to the Kubernetes API: through the gateway or, in legacy mode, straight to the API server.

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use serval_cli::printable;
use serval_files::Files;
use serval_kubeconfig::Access;
use serval_net::{Proxy, Stream, dial, tunnel};
use serval_protocol::websocket::Transport;
use serval_relay::UpstreamConnection;
use tokio::time::{sleep, timeout};
use tokio_rustls::client::TlsStream;

use crate::machine::clock;

/// From the request to the end of the answer.
const DEADLINE: Duration = Duration::from_secs(30);
/// Room for the largest object that etcd holds.
const MAX_BODY: usize = 4 << 20;
/// For a server that says it is busy. A fleet that joins at once meets that.
const TRIES: u32 = 4;
const MAX_MESSAGE_CHARS: usize = 400;

pub struct ApiClient {
    pub access: Access,
    pub proxy: Proxy,
}

pub struct ApiResponse {
    pub status: StatusCode,
    /// The server's clock, in seconds since 1970.
    pub date: Option<i64>,
    /// Null unless it is JSON.
    pub body: Value,
}

/// A host and a port that this machine connects to itself.
#[derive(Debug, Clone, PartialEq)]
pub struct Hop {
    pub host: String,
    pub port: u16,
}

impl ApiClient {
    pub fn load(kubeconfig: &Path) -> Result<Self> {
        Self::new(Access::from_kubeconfig(&mut Files::default(), &[kubeconfig.to_owned()])?)
    }

    pub fn new(mut access: Access) -> Result<Self> {
        let proxy = Proxy::choose(access.proxy_url.as_deref(), &access.server)?;
        access.tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self { access, proxy })
    }

    pub fn first_hop(&self) -> Hop {
        Hop::first(&self.proxy, &self.access.server)
    }

    pub async fn connect(&self) -> Result<TlsStream<Box<dyn Stream>>> {
        let stream = self.proxy.open(&self.access.server, &self.access.tls).await?;
        dial::tls(stream, self.access.server_name.clone(), Arc::new(self.access.tls.clone())).await
    }

    pub fn token(&self) -> Result<&HeaderValue> {
        self.access.authorization.as_ref().context("the kubeconfig has no token")
    }

    /// A tunnel that has not been greeted yet.
    pub async fn open_tunnel(&self) -> Result<UpstreamConnection> {
        let authorization = self.token()?;
        let mut stream = self.connect().await?;
        let received = tunnel::upgrade(&mut stream, &self.access.server, authorization).await?;
        Ok(UpstreamConnection { stream: Box::new(stream), transport: Transport::WebSocket, received })
    }

    pub async fn get(&self, path: &str) -> Result<ApiResponse> {
        self.send(Method::GET, path, &Value::Null).await
    }

    pub async fn send(&self, method: Method, path: &str, body: &Value) -> Result<ApiResponse> {
        let text = if body.is_null() { String::new() } else { body.to_string() };
        let mut tries = 1;
        loop {
            let answer = self.exchange(&method, path, text.clone(), |_| false).await?;
            if tries == TRIES || !matches!(answer.status.as_u16(), 429 | 503) {
                return Ok(answer);
            }
            sleep(Duration::from_secs(1 << tries).mul_f64(rand::random_range(0.25..1.0))).await;
            tries += 1;
        }
    }

    /// For a caller that tries again at its own pace.
    pub async fn post_once(&self, path: &str, body: String) -> Result<ApiResponse> {
        self.exchange(&Method::POST, path, body, |_| false).await
    }

    /// Returns the first watched object for which `is_final` holds.
    pub async fn watch(&self, path: &str, is_final: impl Fn(&Value) -> bool) -> Result<Value> {
        let answer = self.exchange(&Method::GET, path, String::new(), |event| is_final(&event["object"])).await?;
        Some(answer.ok()?["object"].take()).filter(is_final).context("the watch ended")
    }

    /// The body is the first line of JSON that `is_enough`, or else all of it.
    async fn exchange(
        &self,
        method: &Method,
        path: &str,
        body: String,
        is_enough: impl Fn(&Value) -> bool,
    ) -> Result<ApiResponse> {
        let server = &self.access.server;
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", server.path().trim_end_matches('/')))
            .header(header::HOST, server.authority().context("the server has no host")?.as_str())
            .header(header::USER_AGENT, concat!("serval-agent/", env!("CARGO_PKG_VERSION")))
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, "application/json")
            .body(body)?;
        request.headers_mut().extend(self.access.authorization.clone().map(|value| (header::AUTHORIZATION, value)));

        let stream = self.connect().await?;
        let answer = async {
            let (head, body) = send_on(stream, request).await?.into_parts();
            let date =
                head.headers.get(header::DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
            let answer = |body| ApiResponse { status: head.status, date: date.map(clock::seconds), body };
            let (mut body, mut bytes, mut line_start) = (Limited::new(body, MAX_BODY), Vec::new(), 0);
            while let Some(frame) = body.frame().await {
                let known = bytes.len();
                bytes.extend(frame.map_err(|error| anyhow!(error))?.into_data().unwrap_or_default());
                for end in (known..bytes.len()).filter(|at| bytes[*at] == b'\n') {
                    let line = &bytes[std::mem::replace(&mut line_start, end)..end];
                    if let Some(enough) = serde_json::from_slice(line).ok().filter(&is_enough) {
                        return Ok(answer(enough));
                    }
                }
            }
            anyhow::Ok(answer(serde_json::from_slice(&bytes).unwrap_or_default()))
        };
        timeout(DEADLINE, answer).await.map_err(|_| anyhow!("no answer from {server} within {DEADLINE:?}"))?
    }
}

/// Makes the one request of a connection, which ends when the response is dropped.
pub async fn send_on(stream: impl Stream + 'static, request: Request<String>) -> Result<Response<Incoming>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}

impl ApiResponse {
    /// The body of a success.
    pub fn ok(self) -> Result<Value> {
        if self.status.is_success() { Ok(self.body) } else { Err(self.failure()) }
    }

    pub fn failure(&self) -> anyhow::Error {
        let message: String =
            self.body["message"].as_str().unwrap_or_default().chars().take(MAX_MESSAGE_CHARS).collect();
        anyhow!("the server answered {} {}", self.status, printable(&message))
    }

    /// `None` for a 404.
    pub fn found(self) -> Result<Option<Value>> {
        if self.status == StatusCode::NOT_FOUND { Ok(None) } else { self.ok().map(Some) }
    }
}

impl Hop {
    /// On the way to `server`.
    pub fn first(proxy: &Proxy, server: &Uri) -> Self {
        if let Some((host, port)) = proxy.address() {
            return Self { host: host.to_owned(), port };
        }
        let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 });
        Self { host: server.host().unwrap_or_default().trim_matches(['[', ']']).to_owned(), port }
    }

    /// Sorted, so IPv4 comes first, and never empty.
    pub async fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let lookup = timeout(dial::STAGE_TIMEOUT, tokio::net::lookup_host((self.host.as_str(), self.port))).await;
        let found = lookup.unwrap_or_else(|late| Err(late.into()));
        let mut addresses: Vec<_> = found.with_context(|| format!("cannot resolve {}", self.host))?.collect();
        addresses.sort();
        addresses.dedup();
        Some(addresses).filter(|all| !all.is_empty()).with_context(|| format!("{} has no address", self.host))
    }
}
