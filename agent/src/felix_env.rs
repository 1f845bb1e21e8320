//! The settings that attach Felix to this agent, as a file for systemd's `EnvironmentFile` or a shell.

use std::{net::SocketAddr, path};

use anyhow::Result;

use crate::{keys, settings::Run, state::State};

pub const FILE: &str = "felix.env";

pub fn write(state: &State, settings: &Run, address: SocketAddr) -> Result<()> {
    let file = |name: &str| state.path(name).display().to_string();
    let mut variables = vec![
        ("KUBECONFIG", path::absolute(&settings.kubeconfig)?.display().to_string()),
        ("FELIX_DATASTORETYPE", "kubernetes".to_owned()),
        ("FELIX_TYPHAADDR", address.to_string()),
    ];
    variables.extend(settings.hostname.clone().map(|name| ("FELIX_FELIXHOSTNAME", name)));
    if !settings.plaintext {
        variables.extend([
            ("FELIX_TYPHACAFILE", file(keys::CA)),
            ("FELIX_TYPHACERTFILE", file(keys::FELIX_CERT)),
            ("FELIX_TYPHAKEYFILE", file(keys::FELIX_KEY)),
            ("FELIX_TYPHACN", keys::AGENT_CN.to_owned()),
        ]);
    }
    // A host inherits the cluster's FelixConfiguration. With no Node, WireGuard makes Felix panic, and BPF starts a
    // kube-proxy of its own.
    let off = ["FELIX_WIREGUARDENABLED", "FELIX_WIREGUARDENABLEDV6", "FELIX_BPFENABLED"];
    variables.extend(off.map(|name| (name, "false".to_owned())));

    let lines: String = variables.iter().map(|(name, value)| format!("{name}={}\n", quoted(value))).collect();
    state.write(
        FILE,
        &format!("# serval-agent writes this file at each start. Put your own settings elsewhere.\n{lines}"),
    )
}

/// In double quotes, systemd and the shell escape the same four characters.
fn quoted(value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:".contains(c)) {
        return value.to_owned();
    }
    let escaped: String =
        value.chars().flat_map(|c| "\"\\$`".contains(c).then_some('\\').into_iter().chain([c])).collect();
    format!("\"{escaped}\"")
}
