//! The way to the gateway.

use std::{
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result};
use http::{HeaderValue, Uri};
use rustls::{ClientConfig, pki_types::ServerName};
use serval_files::Live;
use serval_kubeconfig::Access;
use serval_net::{Proxy, dial, tunnel};
use serval_protocol::websocket::Transport;
use serval_relay::{Connection, Upstream};

/// It follows the kubeconfig, so a new token, CA or address is used from the next connection on.
pub struct GatewayDialer {
    kubeconfig: PathBuf,
    /// Empty until the kubeconfig has been sound once.
    route: OnceLock<Live<GatewayAccess>>,
    is_fronted: AtomicBool,
}

struct GatewayAccess {
    server: Uri,
    server_name: ServerName<'static>,
    tls: Arc<ClientConfig>,
    authorization: HeaderValue,
    proxy: Proxy,
}

impl GatewayDialer {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, route: OnceLock::new(), is_fronted: false.into() }
    }

    /// Whether the last handshake was with something in front of the gateway, which has a certificate of its own.
    pub fn is_fronted(&self) -> bool {
        self.is_fronted.load(Relaxed)
    }

    fn route(&self) -> Result<Arc<GatewayAccess>> {
        if let Some(route) = self.route.get() {
            return Ok(route.get());
        }
        let kubeconfig = self.kubeconfig.clone();
        let route = Live::new("the kubeconfig", move |files| {
            let access = Access::from_kubeconfig(files, std::slice::from_ref(&kubeconfig))?;
            let Access { server, server_name, mut tls, authorization, proxy_url } = access;
            let no_token =
                || format!("{}: the user has no token, and the gateway takes nothing else", kubeconfig.display());
            let proxy = Proxy::choose(proxy_url.as_deref(), &server)?;
            tls.alpn_protocols = tunnel::protocols();
            Ok(GatewayAccess {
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

impl Upstream for GatewayDialer {
    async fn connect(&self) -> Result<Connection> {
        self.connect_early(Vec::new).await
    }

    async fn connect_early(&self, opening: impl FnOnce() -> Vec<u8> + Send) -> Result<Connection> {
        let route = self.route()?;
        let stream = route.proxy.open(&route.server, &route.tls).await?;
        let mut stream = dial::tls(stream, route.server_name.clone(), route.tls.clone()).await?;
        self.is_fronted.store(stream.get_ref().1.alpn_protocol() != Some(tunnel::ALPN), Relaxed);
        let received = tunnel::upgrade_early(&mut stream, &route.server, &route.authorization, opening).await?;
        Ok(Connection { stream: Box::new(stream), transport: Transport::WebSocket, received })
    }
}
