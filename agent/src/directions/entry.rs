//! One way into the gateway: an endpoint, and the CAs that may vouch for it.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use serval_enrollment::{Directions, Trust};
use serval_files::Files;
use serval_kubeconfig::{Access, Server};
use serval_tls::Bundle;
use tracing::warn;

use crate::{api::Api, profile, state};

/// Among a kubeconfig's CAs. A kubeconfig that pins any CA has no other way to trust the public ones too.
const PUBLIC_FROM_HERE: &str = "# This host's public CAs follow, until the cluster has changed its CA.\n";

#[derive(Clone, PartialEq)]
pub struct Authorities {
    pub pinned: Trust,
    /// A public certificate can be renewed under another chain at any time, so a pin does not do for it.
    pub also_public: bool,
}

impl Authorities {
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
pub struct Entry {
    pub server: String,
    pub trust: Authorities,
    proxy_url: Option<String>,
}

impl Entry {
    pub fn load(kubeconfig: &Path) -> Result<Self> {
        let Server { url, authority, proxy_url } = Server::from_kubeconfig(&mut Files::default(), kubeconfig)?;
        let trust = authority.as_deref().map_or(Ok(Authorities::PUBLIC), Authorities::parse)?;
        Ok(Self { server: url, trust, proxy_url })
    }

    pub fn with(&self, server: &str, trust: &Authorities) -> Self {
        Self { server: server.to_owned(), trust: trust.clone(), ..self.clone() }
    }

    /// A client that comes this way, with the credential that `join` wrote beside `kubeconfig`.
    pub fn api(&self, kubeconfig: &Path) -> Result<Api> {
        let token = Files::default().text(&profile::token_file(kubeconfig))?;
        Api::new(Access::with_token(&self.server, self.trust.pem(), &token, self.proxy_url.clone())?)
    }

    /// Fails unless a tunnel opens this way, and the cluster behind it is the one that gave the directions.
    pub async fn try_out(&self, kubeconfig: &Path) -> Result<()> {
        let api = self.api(kubeconfig)?;
        api.open_tunnel().await?;
        ensure!(super::fetch(&api).await?.is_some(), "it has no ConfigMap {}", Directions::NAME);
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
        state::replace(kubeconfig, &self.text(kubeconfig))
    }

    fn text(&self, kubeconfig: &Path) -> String {
        let token_file = profile::token_file(kubeconfig);
        serval_kubeconfig::print(&self.server, self.trust.pem(), &token_file, self.proxy_url.as_deref())
    }
}
