//! What the agent keeps beside the kubeconfig: the token, and what it learnt on joining.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serval_enrollment::LegacyTypha;

use crate::{failsafes::Failsafes, settings::Host, state};

/// Empty for a host that has a kubeconfig from elsewhere.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Profile {
    /// The name that it was enrolled under.
    pub enrolled: Option<String>,
    /// The group that it joined through.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Membership>,
    /// The name of the envelope of the last string for this host alone that it joined with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope: Option<String>,
    pub failsafes: Option<Failsafes>,
    pub legacy: Option<LegacyTypha>,
    /// Whether the kernel counted each connection's packets before the host joined. `leave` puts that back.
    pub counted_connections: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Membership {
    pub name: String,
    /// Those that the group granted.
    pub addresses: Vec<String>,
}

pub fn beside(kubeconfig: &Path, extension: &str) -> PathBuf {
    kubeconfig.with_added_extension(extension)
}

/// Copies a kubeconfig that is about to be replaced, and returns where to.
pub fn keep_copy(kubeconfig: &Path) -> Result<PathBuf> {
    let copy = beside(kubeconfig, &format!("before-{}", crate::api::now()));
    std::fs::copy(kubeconfig, &copy)
        .with_context(|| format!("cannot keep the old kubeconfig as {}", copy.display()))?;
    Ok(copy)
}

/// A file of its own, because Felix reads a kubeconfig once and a token file again and again.
pub fn token_file(kubeconfig: &Path) -> PathBuf {
    beside(kubeconfig, "token")
}

/// It exists only while a join through a group is unfinished.
pub fn claim_key_file(kubeconfig: &Path) -> PathBuf {
    beside(kubeconfig, "claim")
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

    /// As [`Self::load`], and fails if the file is gone from beside a token that `join` wrote.
    pub fn load_whole(kubeconfig: &Path) -> Result<Self> {
        let path = beside(kubeconfig, "host");
        ensure!(path.exists() || !token_file(kubeconfig).exists(), "{} is missing", path.display());
        Self::load(kubeconfig)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_the_first_release_opens_whole() {
        let lists = r#""inbound": ["tcp:22"], "outbound": ["udp:53"], "servers": ["10.0.0.1:443"], "typha": []"#;
        let text = format!(r#"{{"enrolled": "db-1", "failsafes": {{{lists}}}, "legacy": null}}"#);
        let profile: Profile = serde_json::from_str(&text).unwrap();
        let (inbound, outbound) = (vec!["tcp:22".to_owned()], vec!["udp:53".to_owned()]);
        let failsafes =
            Failsafes { inbound, outbound, servers: vec![([10, 0, 0, 1], 443).into()], ..Failsafes::default() };
        assert_eq!((profile.enrolled.as_deref(), profile.failsafes), (Some("db-1"), Some(failsafes)));
    }
}
