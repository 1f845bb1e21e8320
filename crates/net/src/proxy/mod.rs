//! Reaching a server directly or through a proxy.
//!
//! Felix and kubectl read the same settings, so the choice and the credentials are those of Go's `net/http`. Rust's
//! libraries differ from it on ports in `NO_PROXY`, on loopback and on `ALL_PROXY`.

mod exemption;
mod url;

use std::{
    env,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, Result, bail};
use http::Uri;
use rustls::{ClientConfig, pki_types::ServerName};
use serval_tls::{Bundle, Verifier};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_socks::tcp::Socks5Stream;

use self::url::{ProxyUrl, Scheme};
use crate::{Stream, dial, tunnel};

/// All that choose the proxy for an `https://` server. Of two spellings, the first that is not empty counts.
pub const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];

static PUBLIC_TRUST: LazyLock<Option<Arc<ClientConfig>>> =
    LazyLock::new(|| Some(Arc::new(serval_tls::client_config(Verifier::host_name(Bundle::system().ok()?), None))));

/// The proxy for one server, if there is any.
#[derive(Debug, Clone, Default)]
pub struct Proxy(Option<ProxyUrl>);

impl Proxy {
    /// A kubeconfig's `proxy-url`, which holds for any server.
    pub fn from_url(url: &str) -> Result<Self> {
        Ok(Self(Some(ProxyUrl::parse(url).context("the proxy-url cannot be used")?)))
    }

    /// The choice that these values of [`PROXY_VARIABLES`] make.
    pub fn from_variables(value_of: impl Fn(&str) -> Option<String>, server: &Uri) -> Result<Self> {
        let first = |names: &[&'static str]| {
            names.iter().find_map(|name| Some((*name, value_of(name).filter(|value| !value.is_empty())?)))
        };
        let (host, port) = host_and_port(server);
        let exemptions = first(&PROXY_VARIABLES[2..]).unwrap_or_default().1;
        let setting = first(&PROXY_VARIABLES[..2]).filter(|_| !exemption::covers(&exemptions, host, port));
        let parse =
            |(name, url): (&str, String)| ProxyUrl::parse(&url).with_context(|| format!("{name} cannot be used"));
        setting.map(parse).transpose().map(Self)
    }

    /// A kubeconfig's `proxy-url` if it has one, and else the environment's choice.
    pub fn choose(url: Option<&str>, server: &Uri) -> Result<Self> {
        url.map_or_else(|| Self::from_variables(|name| env::var(name).ok(), server), Self::from_url)
    }

    /// The proxy's own host and port.
    pub fn address(&self) -> Option<(&str, u16)> {
        self.0.as_ref().map(|url| (url.host.as_str(), url.port))
    }

    /// As a kubeconfig's `proxy-url`. It holds the password, so it is for no message.
    pub fn secret_url(&self) -> Option<String> {
        self.0.as_ref().map(ProxyUrl::secret_text)
    }

    /// Fails for a proxy that speaks TLS, which only [`Self::open`] takes.
    pub fn check_plain(&self) -> Result<()> {
        let Some(ProxyUrl { scheme: Scheme::Https, host, .. }) = &self.0 else { return Ok(()) };
        bail!("the proxy {host} speaks TLS, and this connection takes only http:// and socks5://")
    }

    /// A TCP connection whose other end is `server`.
    pub async fn connect(&self, server: &Uri) -> Result<TcpStream> {
        let (host, port) = host_and_port(server);
        let Some(proxy) = &self.0 else { return dial::tcp(host, port).await };
        self.check_plain()?;
        let mut stream = reach(proxy).await?;
        ask(proxy, &mut stream, server).await.map(|()| stream)
    }

    /// A connection whose other end is `server`. `tls` is what the caller checks that server with.
    pub async fn open(&self, server: &Uri, tls: &ClientConfig) -> Result<Box<dyn Stream>> {
        let Some(proxy) = self.0.as_ref().filter(|proxy| proxy.scheme == Scheme::Https) else {
            return Ok(Box::new(self.connect(server).await?));
        };
        let mut stream = secure(proxy, tls).await?;
        ask(proxy, &mut stream, server).await?;
        Ok(Box::new(stream))
    }
}

async fn reach(proxy: &ProxyUrl) -> Result<TcpStream> {
    dial::tcp(&proxy.host, proxy.port).await.context("reaching the proxy")
}

/// Go checks a proxy with the server's CAs. A join string has no place for a proxy's, so the system's count too.
async fn secure(proxy: &ProxyUrl, servers: &ClientConfig) -> Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(proxy.host.clone()).context("the proxy's host is no name for TLS")?;
    if let Some(public) = PUBLIC_TRUST.clone()
        && let Ok(stream) = dial::tls(reach(proxy).await?, name.clone(), public).await
    {
        return Ok(stream);
    }
    let mut servers = servers.clone();
    servers.alpn_protocols.clear();
    let handshake = dial::tls(reach(proxy).await?, name, Arc::new(servers)).await;
    handshake.context("reaching the proxy, whose CA must be among the system's or the kubeconfig's")
}

async fn ask(proxy: &ProxyUrl, stream: &mut impl Stream, server: &Uri) -> Result<()> {
    let (host, port) = host_and_port(server);
    let name = || format!("asking the proxy for {host}:{port}");
    if proxy.scheme != Scheme::Socks5 {
        return dial::stage(name, tunnel::connect_through(stream, host, port, proxy.credentials.as_ref())).await;
    }
    let target = (host.trim_matches(['[', ']']), port);
    let exchange = async {
        match &proxy.credentials {
            None => Socks5Stream::connect_with_socket(stream, target).await,
            Some((user, password)) => {
                let [user, password] = [user, password].map(|bytes| String::from_utf8_lossy(bytes));
                Socks5Stream::connect_with_password_and_socket(stream, target, &user, &password).await
            }
        }
    };
    dial::stage(name, exchange).await.map(drop)
}

fn host_and_port(uri: &Uri) -> (&str, u16) {
    let default = if uri.scheme_str() == Some("http") { 80 } else { 443 };
    (uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(default))
}
