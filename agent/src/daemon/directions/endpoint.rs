//! One way into the gateway: an endpoint, and the CAs that may vouch for it.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use serval_enrollment::{Directions, Trust};
use serval_files::Files;
use serval_kubeconfig::{Access, ApiServer};
use serval_net::Proxy;
use serval_tls::Bundle;
use tracing::warn;

use crate::{
    cluster::{ApiClient, Hop},
    config::profile,
    files::{self, KubeconfigFile},
};

/// Among a kubeconfig's CAs. A kubeconfig that pins any CA has no other way to trust the public ones too.
const PUBLIC_FROM_HERE: &str = "# This host's public CAs follow, until the cluster has changed its CA.\n";

#[derive(Clone, PartialEq)]
pub struct TrustedCas {
    pub pinned: Trust,
    /// A public certificate can be renewed under another chain at any time, so a pin does not do for it.
    pub also_public: bool,
}

impl TrustedCas {
    pub const PUBLIC: Self = Self { pinned: Trust(Vec::new()), also_public: false };

    fn parse(pem: &str) -> Result<Self> {
        let own = pem.split_once(PUBLIC_FROM_HERE).map(|(own, _)| own);
        let pinned = serval_tls::certificates(own.unwrap_or(pem))?.iter().map(|der| der.to_vec()).collect();
        Ok(Self { pinned: Trust(pinned), also_public: own.is_some() })
    }

    /// What they should become.
    pub fn under(&self, directions: &Directions) -> Self {
        let needs_public = directions.goes_public || self.also_public || self.pinned.0.is_empty();
        Self { pinned: directions.trust_for(&self.pinned), also_public: directions.is_changing && needs_public }
    }

    fn pem(&self) -> Option<String> {
        let pinned = self.pinned.pem()?;
        if !self.also_public {
            return Some(pinned);
        }
        let public = Trust(Bundle::system().iter().flat_map(Bundle::authorities).map(|der| der.to_vec()).collect());
        Some(pinned + PUBLIC_FROM_HERE + &public.pem().unwrap_or_default())
    }
}

#[derive(Clone, PartialEq)]
pub struct TrustedEndpoint {
    pub server: String,
    pub trust: TrustedCas,
    proxy_url: Option<String>,
}

impl TrustedEndpoint {
    pub fn load(kubeconfig: &Path) -> Result<Self> {
        let ApiServer { url, authority, proxy_url } = ApiServer::from_kubeconfig(&mut Files::default(), kubeconfig)?;
        let trust = authority.as_deref().map_or(Ok(TrustedCas::PUBLIC), TrustedCas::parse)?;
        Ok(Self { server: url, trust, proxy_url })
    }

    pub fn with(&self, server: &str, trust: &TrustedCas) -> Self {
        Self { server: server.to_owned(), trust: trust.clone(), ..self.clone() }
    }

    /// A client that comes this way, with the credential that `join` wrote beside `kubeconfig`.
    pub fn api(&self, kubeconfig: &Path) -> Result<ApiClient> {
        let token = Files::default().text(&KubeconfigFile::Token.beside(kubeconfig))?;
        ApiClient::new(Access::with_token(&self.server, self.trust.pem(), &token, self.proxy_url.clone())?)
    }

    /// What this machine would connect to, on its way to `server`.
    pub fn first_hop_to(&self, server: &str) -> Result<Hop> {
        let server = server.parse()?;
        Ok(Hop::first(&Proxy::choose(self.proxy_url.as_deref(), &server)?, &server))
    }

    /// Fails unless a tunnel opens this way, and the cluster behind it is the one that gave the directions.
    pub async fn try_out(&self, kubeconfig: &Path) -> Result<()> {
        let api = self.api(kubeconfig)?;
        api.open_tunnel().await?;
        ensure!(fetch_directions(&api).await?.is_some(), "it has no ConfigMap {}", Directions::NAME);
        Ok(())
    }

    /// Replaces the kubeconfig, which holds `old`.
    pub fn save(&self, kubeconfig: &Path, old: &Self) -> Result<()> {
        let kubeconfig = &std::path::absolute(kubeconfig)?;
        ensure!(Self::load(kubeconfig)? == *old, "{} has just been replaced", kubeconfig.display());
        if fs::read(kubeconfig)? != old.text(kubeconfig).as_bytes() {
            let copy = profile::keep_copy(kubeconfig)?;
            warn!("the kubeconfig is not as the agent would have written it, and is kept as {}", copy.display());
        }
        files::replace(kubeconfig, &self.text(kubeconfig))
    }

    fn text(&self, kubeconfig: &Path) -> String {
        let token_file = KubeconfigFile::Token.beside(kubeconfig);
        serval_kubeconfig::print(&self.server, self.trust.pem(), &token_file, self.proxy_url.as_deref())
    }
}

/// `None` from an install that has no directions, or does not show them.
pub async fn fetch_directions(api: &ApiClient) -> Result<Option<Directions>> {
    let answer = api.get(Directions::PATH).await?;
    let stored = if answer.status == 403 { None } else { answer.found()? };
    stored.map(|map| Directions::parse(map["data"][Directions::KEY].as_str().unwrap_or_default())).transpose()
}
