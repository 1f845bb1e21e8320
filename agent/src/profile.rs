//! What the agent keeps beside the kubeconfig: the token, and what it learnt on joining.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serval_enrollment::LegacyTypha;

use crate::{failsafes::Failsafes, settings::Host, state};

/// Empty for a host that has a kubeconfig from elsewhere.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Profile {
    /// The name that it was enrolled under.
    pub enrolled: Option<String>,
    pub failsafes: Option<Failsafes>,
    pub legacy: Option<LegacyTypha>,
    /// Whether the kernel counted each connection's packets before the host joined. `leave` puts that back.
    pub counted_connections: Option<bool>,
}

pub fn beside(kubeconfig: &Path, extension: &str) -> PathBuf {
    kubeconfig.with_added_extension(extension)
}

/// A file of its own, because Felix reads a kubeconfig once and a token file again and again.
pub fn token_file(kubeconfig: &Path) -> PathBuf {
    beside(kubeconfig, "token")
}

impl Profile {
    pub fn load(kubeconfig: &Path) -> Result<Self> {
        let path = beside(kubeconfig, "host");
        let loaded = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        loaded.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn save(&self, kubeconfig: &Path) -> Result<()> {
        state::replace(&beside(kubeconfig, "host"), &(serde_json::to_string_pretty(self)? + "\n"))
    }

    /// `None` leaves it to Felix.
    pub fn given_name(&self, host: &Host) -> Option<String> {
        host.hostname.clone().or(self.enrolled.clone())
    }

    /// The name that Felix goes by.
    pub fn name(&self, host: &Host) -> String {
        self.given_name(host).unwrap_or_else(|| serval_relay::hostname().to_lowercase())
    }
}
