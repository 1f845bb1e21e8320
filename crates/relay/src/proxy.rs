//! Reaching a server directly or through an HTTP CONNECT proxy.

use anyhow::{Context, Result, ensure};
use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::net::TcpStream;

use crate::{dial, tunnel};

/// The proxy for one server, if there is any.
#[derive(Debug, Clone, Default)]
pub struct Proxy(Option<Intercept>);

impl Proxy {
    /// A kubeconfig's `proxy-url`.
    pub fn from_url(url: &str, server: &Uri) -> Result<Self> {
        let intercept = Matcher::builder().all(url).build().intercept(server);
        Self::checked(Some(intercept.context("the proxy-url is not a URL")?))
    }

    /// `HTTPS_PROXY` and `NO_PROXY`.
    pub fn from_environment(server: &Uri) -> Result<Self> {
        Self::checked(Matcher::from_env().intercept(server))
    }

    fn checked(intercept: Option<Intercept>) -> Result<Self> {
        if let Some(uri) = intercept.as_ref().map(Intercept::uri) {
            ensure!(uri.scheme_str() == Some("http"), "the proxy {uri} is not an http:// proxy");
        }
        Ok(Self(intercept))
    }

    /// A TCP connection whose other end is `server`.
    pub async fn connect(&self, server: &Uri) -> Result<TcpStream> {
        let (host, port) = host_and_port(server);
        let Some(proxy) = &self.0 else { return dial::tcp(host, port).await };
        let (proxy_host, proxy_port) = host_and_port(proxy.uri());
        let mut stream = dial::tcp(proxy_host, proxy_port).await.context("reaching the proxy")?;
        tunnel::connect_through(&mut stream, (host, port), proxy.basic_auth()).await?;
        Ok(stream)
    }
}

fn host_and_port(uri: &Uri) -> (&str, u16) {
    let default = if uri.scheme_str() == Some("http") { 80 } else { 443 };
    (uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(default))
}
