//! The way to the gateway.

use std::{
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, ensure};
use http::Uri;
use parking_lot::Mutex;
use serval_files::Live;
use serval_kubeconfig::Access;
use serval_net::tunnel;
use serval_protocol::{message::AdmissionProof, websocket::Transport};
use serval_relay::{Upstream, UpstreamConnection};

use crate::cluster::ApiClient;

/// It follows the kubeconfig, so a new token, CA or address is used from the next connection on.
pub struct GatewayDialer {
    kubeconfig: PathBuf,
    /// Empty until the kubeconfig has been sound once.
    client: OnceLock<Live<ApiClient>>,
    is_fronted: AtomicBool,
    /// It is never stored, so a disk holds nothing that outlasts its credential.
    proof: Mutex<Option<AdmissionProof>>,
}

impl GatewayDialer {
    pub fn new(kubeconfig: PathBuf) -> Self {
        Self { kubeconfig, client: OnceLock::new(), is_fronted: false.into(), proof: Mutex::default() }
    }

    /// Whether the last handshake was with something in front of the gateway, which has a certificate of its own.
    pub fn is_fronted(&self) -> bool {
        self.is_fronted.load(Relaxed)
    }

    fn client(&self) -> Result<Arc<ApiClient>> {
        if let Some(client) = self.client.get() {
            return Ok(client.get());
        }
        let kubeconfig = self.kubeconfig.clone();
        let client = Live::new("the kubeconfig", move |files| {
            let mut api = ApiClient::new(Access::from_kubeconfig(files, std::slice::from_ref(&kubeconfig))?)?;
            let has_token = api.access.authorization.is_some();
            ensure!(has_token, "{}: the user has no token, and the gateway takes nothing else", kubeconfig.display());
            api.access.tls.alpn_protocols = tunnel::protocols();
            Ok(api)
        });
        let client = client.context("--kubeconfig")?;
        Ok(self.client.get_or_init(|| client).get())
    }

    pub fn server(&self) -> Result<Uri> {
        Ok(self.client()?.access.server.clone())
    }
}

impl Upstream for GatewayDialer {
    async fn connect(&self) -> Result<UpstreamConnection> {
        self.connect_early(Vec::new).await
    }

    async fn connect_early(&self, opening: impl FnOnce() -> Vec<u8> + Send) -> Result<UpstreamConnection> {
        let api = self.client()?;
        let mut stream = api.connect().await?;
        self.is_fronted.store(stream.get_ref().1.alpn_protocol() != Some(tunnel::ALPN), Relaxed);
        let proof = self.proof.lock().clone();
        let proof = proof.as_ref().map(AdmissionProof::as_str);
        let received = tunnel::upgrade_early(&mut stream, &api.access.server, api.token()?, proof, opening).await?;
        Ok(UpstreamConnection { stream: Box::new(stream), transport: Transport::WebSocket, received })
    }

    fn keep_proof(&self, proof: AdmissionProof) {
        *self.proof.lock() = Some(proof);
    }
}
