//! One way into the gateway: an endpoint, and the CAs that may vouch for it.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serval_enrollment::{Directions, Trust};
use serval_files::Files;
use serval_kubeconfig::{Access, Server};
use tracing::warn;

use crate::{
    api::{self, Api},
    profile, state,
};

#[derive(Clone, PartialEq)]
pub struct Entry {
    pub server: String,
    pub trust: Trust,
    proxy_url: Option<String>,
}

impl Entry {
    pub fn load(kubeconfig: &Path) -> Result<Self> {
        let Server { url, authority, proxy_url } = Server::from_kubeconfig(&mut Files::default(), kubeconfig)?;
        let pinned = authority.as_deref().map(serval_tls::certificates).transpose()?.unwrap_or_default();
        Ok(Self { server: url, trust: Trust(pinned.iter().map(|der| der.to_vec()).collect()), proxy_url })
    }

    pub fn with(&self, server: &str, trust: &Trust) -> Self {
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
            let copy = profile::beside(kubeconfig, &format!("before-{}", api::now()));
            fs::copy(kubeconfig, &copy).with_context(|| format!("cannot keep the kubeconfig as {}", copy.display()))?;
            warn!("the kubeconfig was edited by hand, and is kept as {}", copy.display());
        }
        state::replace(kubeconfig, &self.text(kubeconfig))
    }

    fn text(&self, kubeconfig: &Path) -> String {
        let token_file = profile::token_file(kubeconfig);
        serval_kubeconfig::print(&self.server, self.trust.pem(), &token_file, self.proxy_url.as_deref())
    }
}
