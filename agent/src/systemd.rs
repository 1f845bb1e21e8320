//! The units that run the agent and Felix.

use std::path::Path;

use anyhow::Result;

use crate::{machine, state::State};

pub const AGENT: &str = "serval-agent.service";
/// Serval's unit for a bare binary, and that of Calico's package. A host uses one.
pub const FELIX: [&str; 2] = ["serval-felix.service", "calico-felix.service"];

/// Whether the packaged units are the ones that run this agent. They know only the default state folder.
pub fn manages(state: &State) -> bool {
    state.is_systems() && Path::new("/run/systemd/system").is_dir()
}

/// Whether it starts at the next boot.
pub async fn is_enabled(unit: &str) -> bool {
    machine::run("systemctl", &["is-enabled", unit], "").await.is_ok_and(|state| state.trim() == "enabled")
}

pub async fn is_installed(unit: &str) -> bool {
    machine::run("systemctl", &["cat", unit], "").await.is_ok()
}

/// The unit that fits the Felix that is installed.
pub async fn felix_unit() -> &'static str {
    FELIX[usize::from(is_installed(FELIX[1]).await)]
}

pub async fn stop_and_disable(unit: &str) -> Result<()> {
    machine::run("systemctl", &["disable", "--now", unit], "").await.map(drop)
}
