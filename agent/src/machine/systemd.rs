//! The units that run the agent and Felix.

use std::path::Path;

use super::{felix_process, program};
use crate::files::StateDir;

pub const AGENT: &str = "serval-agent.service";
/// The agent's unit pulls it in, so it is never enabled.
pub const NETFILTER: &str = "serval-netfilter.service";
/// Serval's unit for a bare binary, and that of Calico's package. A host uses one.
pub const FELIX: [&str; 2] = ["serval-felix.service", "calico-felix.service"];

/// Whether the packaged units are the ones that run this agent. They know only the default state folder.
pub fn manages(state: &StateDir) -> bool {
    state.is_systems() && Path::new("/run/systemd/system").is_dir()
}

/// Whether it starts at the next boot.
pub async fn is_enabled(unit: &str) -> bool {
    program::run("systemctl", &["is-enabled", unit], "").await.is_ok_and(|state| state.trim() == "enabled")
}

pub async fn is_installed(unit: &str) -> bool {
    program::run("systemctl", &["cat", unit], "").await.is_ok()
}

/// What an operator types so that the agent and Felix run now and after each boot.
pub async fn commands_to_start() -> String {
    // Serval's unit starts earlier in a boot. The other is for a Felix that only that unit can find.
    let keeps_calicos = felix_process::installed().is_none() && is_installed(FELIX[1]).await;
    let (wanted, other) =
        if keeps_calicos { ("calico-felix", "serval-felix") } else { ("serval-felix", "calico-felix") };
    let first = if is_enabled(other).await { format!("systemctl disable --now {other} && ") } else { String::new() };
    format!("{first}systemctl enable serval-agent {wanted} && systemctl restart serval-agent {wanted}")
}
