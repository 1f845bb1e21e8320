//! What the agent learnt on joining, which it keeps beside the kubeconfig.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    failsafes::{self, FailsafeInputs, Failsafes},
    mode::HostMode,
    overrides::Overrides,
};
use crate::{
    files::{self, KubeconfigFile},
    machine::clock,
    settings::HostSettings,
};

/// Empty for a host that has a kubeconfig from elsewhere.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct HostProfile {
    /// The name that it was enrolled under.
    pub enrolled: Option<String>,
    /// The group that it joined through.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Membership>,
    /// The name of the envelope of the last string for this host alone that it joined with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope: Option<String>,
    pub failsafes: Option<Failsafes>,
    #[serde(default, rename = "legacy")]
    pub mode: HostMode,
    /// Whether the kernel counted each connection's packets before the host joined. `leave` puts that back.
    pub counted_connections: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Membership {
    pub name: String,
    /// Those that the group granted.
    pub addresses: Vec<String>,
}

/// Copies a kubeconfig that is about to be replaced, and returns where to.
pub fn keep_copy(kubeconfig: &Path) -> Result<PathBuf> {
    let copy = files::kubeconfig_copy(kubeconfig, clock::now());
    std::fs::copy(kubeconfig, &copy)
        .with_context(|| format!("cannot keep the old kubeconfig as {}", copy.display()))?;
    Ok(copy)
}

impl HostProfile {
    pub fn load(kubeconfig: &Path) -> Result<Self> {
        let path = KubeconfigFile::Profile.beside(kubeconfig);
        let loaded = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        loaded.with_context(|| format!("cannot read {}", path.display()))
    }

    /// As [`Self::load`], and fails if the file is gone from beside a token that `join` wrote.
    pub fn load_whole(kubeconfig: &Path) -> Result<Self> {
        let path = KubeconfigFile::Profile.beside(kubeconfig);
        ensure!(path.exists() || !KubeconfigFile::Token.beside(kubeconfig).exists(), "{} is missing", path.display());
        Self::load(kubeconfig)
    }

    pub fn save(&self, kubeconfig: &Path) -> Result<()> {
        files::replace(&KubeconfigFile::Profile.beside(kubeconfig), &(serde_json::to_string_pretty(self)? + "\n"))
    }

    /// For an agent that listens on `agent`.
    pub fn failsafe_inputs(&self, overrides: &Overrides, agent: SocketAddr) -> FailsafeInputs {
        let overridden = failsafes::VARIABLES.map(|name| overrides.value(name).map(failsafes::split));
        // An empty value leaves it to the cluster, whose default is to accept.
        let action = overrides.values.get("FELIX_IPTABLESFILTERALLOWACTION");
        let accepts_outright = action.is_some_and(|(_, action)| !action.eq_ignore_ascii_case("return"));
        let failsafes = self.failsafes.clone().unwrap_or_default();
        FailsafeInputs { failsafes, overridden, agent: Some(agent), accepts_outright }
    }

    /// `None` leaves it to Felix.
    pub fn given_name(&self, host: &HostSettings) -> Option<String> {
        host.hostname.clone().or(self.enrolled.clone())
    }

    /// The name that Felix goes by.
    pub fn name(&self, host: &HostSettings) -> String {
        self.given_name(host).unwrap_or_else(|| serval_relay::hostname().to_lowercase())
    }
}
