//! Reads `felix.env` as it is now.

use std::fs;

use crate::{
    files::{StateDir, StateFile},
    settings::HostSettings,
};

pub struct WrittenEnv(String);

impl WrittenEnv {
    pub fn read(state: &StateDir) -> Self {
        Self(fs::read_to_string(state.path(StateFile::FelixEnv)).unwrap_or_default())
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.trim_matches('"')))
    }

    /// Whether the file has Felix filter IPv6, and does not leave that to the cluster.
    pub fn filters_ipv6(&self) -> bool {
        self.value("FELIX_IPV6SUPPORT") == Some("true")
    }

    /// `host`, with the address, name and TLS of the agent that the file leads to.
    pub fn agent_settings(&self, mut host: HostSettings) -> HostSettings {
        if let Some(address) = self.value("FELIX_TYPHAADDR").and_then(|address| address.parse().ok()) {
            host.listen = address;
            host.plaintext = self.value("FELIX_TYPHACN").is_none();
            host.hostname = host.hostname.or(self.value("FELIX_FELIXHOSTNAME").map(str::to_owned));
        }
        host
    }
}
