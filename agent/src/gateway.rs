//! The way to the gateway.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
use http::{HeaderValue, Uri};
use rustls::{ClientConfig, pki_types::ServerName};
use serval_files::Live;
use serval_kubeconfig::Access;
use serval_protocol::websocket::Transport;
use serval_relay::{Backoff, Connection, Proxy, Upstream, dial, tunnel};

/// At its ceiling, 10,000 hosts make about 500 attempts a second, which one core can greet.
pub const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));

/// It follows the kubeconfig, so a new token, CA or address is used from the next connection on.
pub struct Gateway {
    kubeconfig: PathBuf,
    /// Empty until the kubeconfig has been sound once.
    route: OnceLock<Live<Route>>,
}

struct Route {
    server: Uri,
    server_name: ServerName<'static>,
    tls: Arc<ClientConfig>,
    authorization: HeaderValue,
    proxy: Proxy,
}

impl Gateway {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, route: OnceLock::new() }
    }

    fn route(&self) -> Result<Arc<Route>> {
        if let Some(route) = self.route.get() {
            return Ok(route.get());
        }
        let kubeconfig = self.kubeconfig.clone();
        let route = Live::new("the kubeconfig", move |files| {
            let access = Access::from_kubeconfig(files, std::slice::from_ref(&kubeconfig))?;
            let Access { server, server_name, mut tls, authorization, proxy_url } = access;
            let no_token =
                || format!("{}: the user has no token, and the gateway takes nothing else", kubeconfig.display());
            let proxy = match proxy_url {
                Some(url) => Proxy::from_url(&url, &server)?,
                None => Proxy::from_environment(&server).context("HTTPS_PROXY")?,
            };
            tls.alpn_protocols = tunnel::protocols();
            Ok(Route {
                server,
                server_name,
                tls: Arc::new(tls),
                authorization: authorization.with_context(no_token)?,
                proxy,
            })
        });
        let route = route.context("--kubeconfig")?;
        Ok(self.route.get_or_init(|| route).get())
    }

    pub fn server(&self) -> Result<Uri> {
        Ok(self.route()?.server.clone())
    }
}

impl Upstream for Gateway {
    async fn connect(&self) -> Result<Connection> {
        self.connect_early(Vec::new).await
    }

    async fn connect_early(&self, opening: impl FnOnce() -> Vec<u8> + Send) -> Result<Connection> {
        let route = self.route()?;
        let tcp = route.proxy.connect(&route.server).await?;
        let mut stream = dial::tls(tcp, route.server_name.clone(), route.tls.clone()).await?;
        let received = tunnel::upgrade_early(&mut stream, &route.server, &route.authorization, opening).await?;
        Ok(Connection { stream: Box::new(stream), transport: Transport::WebSocket, received })
    }
}
