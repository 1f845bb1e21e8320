//! Where Felix gets its policy: from the agent or, in legacy mode, straight from Typha.

use std::{
    net::SocketAddr,
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serval_calico::failsafe::AGENT_DEFAULTS;
use serval_enrollment::{EnvelopeContents, LegacyTypha, certificate::SERVER_NAME};

use super::{
    certificate::{self, DirectTypha},
    failsafes::{self, FailsafeInputs, Failsafes},
    keys,
};
use crate::{
    cluster::{ApiClient, Hop},
    files::{StateDir, StateFile},
    settings::HostSettings,
};

/// In legacy mode nothing adds rules for DHCP, or follows the resolvers.
const LEGACY_DEFAULTS: [&str; 2] = ["tcp:22,udp:68", "udp:53,udp:67"];

/// It holds Typha's address in legacy mode.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HostMode(Option<LegacyTypha>);

/// What Felix connects to.
pub struct PolicySource {
    pub address: SocketAddr,
    /// The CA, Felix's certificate and its key, and the server's common name.
    pub tls: Option<([StateFile; 3], &'static str)>,
    /// `None` where the agent answers Felix's reads from the API.
    pub kubeconfig: Option<PathBuf>,
}

impl HostMode {
    pub fn of(contents: &EnvelopeContents) -> Self {
        Self(contents.legacy.clone())
    }

    /// What the agent looks after in place of a tunnel.
    pub fn direct_typha(&self, state: &StateDir) -> Option<DirectTypha> {
        self.0.clone().map(|typha| DirectTypha { typha, state: state.clone() })
    }

    pub fn ensure_agent_has_policy(&self) -> Result<()> {
        ensure!(self.0.is_none(), "in legacy mode Felix gets its policy from Typha, so the agent has none");
        Ok(())
    }

    /// Does what can fail in the cluster, and returns the step that writes Felix's keys.
    pub async fn obtain_keys(
        &self,
        api: &ApiClient,
        name: &str,
    ) -> Result<impl FnOnce(&StateDir, &HostSettings) -> Result<()> + use<>> {
        let issued = match &self.0 {
            Some(typha) => Some(certificate::request(api, name, typha, rcgen::KeyPair::generate()?).await?),
            None => None,
        };
        Ok(move |state: &StateDir, host: &HostSettings| match issued {
            Some(issued) => issued.save(state),
            None if host.plaintext => Ok(()),
            None => keys::load_or_create(state, host.listen.ip()).map(drop),
        })
    }

    /// `host.listen` is where the agent listens.
    pub fn policy_source(&self, host: &HostSettings, failsafes: Option<&Failsafes>) -> Result<PolicySource> {
        if self.0.is_none() {
            let tls = ([StateFile::FelixCa, StateFile::FelixCert, StateFile::FelixKey], keys::AGENT_CN);
            return Ok(PolicySource { address: host.listen, tls: (!host.plaintext).then_some(tls), kubeconfig: None });
        }
        // Felix takes no name, so it gets an address that the failsafes let it reach.
        let known = failsafes.and_then(|failsafes| failsafes.typha.first());
        Ok(PolicySource {
            address: *known.context("Typha's address is unknown: run `serval-agent failsafes`")?,
            tls: Some(([StateFile::TyphaCa, StateFile::TyphaCert, StateFile::TyphaKey], SERVER_NAME)),
            kubeconfig: Some(path::absolute(&host.kubeconfig)?),
        })
    }

    /// What the failsafes should be now.
    pub async fn find_failsafes(&self, api: &ApiClient, name: &str) -> Result<Failsafes> {
        let Some(typha) = &self.0 else { return Failsafes::find(api, name, AGENT_DEFAULTS).await };
        let found = Failsafes::find(api, name, LEGACY_DEFAULTS).await?;
        let typha = failsafes::addresses_of(Hop { host: typha.host.clone(), port: typha.port }).await?;
        Ok(Failsafes { typha, ..found })
    }

    /// Felix's own failsafes, where there is no stream to put them into.
    pub fn felix_failsafes(&self, inputs: &FailsafeInputs) -> Option<[String; 2]> {
        self.0.as_ref().map(|_| inputs.for_felix())
    }

    /// Says how failsafes that have just been saved take effect.
    pub fn describe_new_failsafes(&self, felix_env: &Path) -> String {
        match self.0 {
            None => "Noted new failsafe ports, which the agent applies.".to_owned(),
            Some(_) => format!("Wrote new failsafe ports into {}. Restart Felix to apply them.", felix_env.display()),
        }
    }

    /// Whether a policy can still cut the way to `servers`, since Felix's own failsafes lack neighbour discovery.
    pub fn needs_neighbour_policy(&self, servers: &[SocketAddr]) -> bool {
        self.0.is_some() && servers.iter().all(|server| server.is_ipv6() && !server.ip().is_loopback())
    }
}
