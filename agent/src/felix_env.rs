//! The settings that attach Felix to this agent, as a file for systemd's `EnvironmentFile` or a shell.

use std::{
    fs,
    net::SocketAddr,
    path::{self, PathBuf},
};

use anyhow::{Context, Result};
use serval_enrollment::certificate::SERVER_NAME;

use crate::{certificate, keys, profile::Profile, settings::Host, state::State};

pub const FILE: &str = "felix.env";

/// `address` is where the agent listens. In legacy mode Felix goes to Typha instead.
pub fn write(state: &State, host: &Host, profile: &Profile, mut address: SocketAddr) -> Result<()> {
    let mut tls = (!host.plaintext).then_some(([keys::CA, keys::FELIX_CERT, keys::FELIX_KEY], keys::AGENT_CN));
    // In legacy mode too: on moving to the gateway, Felix must reach the agent through the rules that it has.
    let agent = address;
    if profile.legacy.is_some() {
        // Felix takes no name, so it gets an address that the failsafes let it reach.
        let known = profile.failsafes.as_ref().and_then(|failsafes| failsafes.typha.first());
        address = *known.context("Typha's address is unknown: run `serval-agent failsafes`")?;
        tls = Some(([certificate::CA, certificate::CERT, certificate::KEY], SERVER_NAME));
    }
    let mut variables = vec![
        ("KUBECONFIG", path::absolute(&host.kubeconfig)?.display().to_string()),
        ("FELIX_DATASTORETYPE", "kubernetes".to_owned()),
        ("FELIX_TYPHAADDR", address.to_string()),
    ];
    variables.extend(profile.given_name(host).map(|name| ("FELIX_FELIXHOSTNAME", name)));
    if let Some((files, server)) = tls {
        let names = ["FELIX_TYPHACAFILE", "FELIX_TYPHACERTFILE", "FELIX_TYPHAKEYFILE"];
        variables.extend(names.into_iter().zip(files.map(|name| state.path(name).display().to_string())));
        variables.push(("FELIX_TYPHACN", server.to_owned()));
    }
    // A host inherits the cluster's FelixConfiguration. With no Node, WireGuard makes Felix panic, and BPF starts a
    // kube-proxy of its own.
    let off = ["FELIX_WIREGUARDENABLED", "FELIX_WIREGUARDENABLEDV6", "FELIX_BPFENABLED"];
    variables.extend(off.map(|name| (name, "false".to_owned())));
    variables.extend(profile.failsafes.iter().flat_map(|failsafes| failsafes.variables(agent)));

    let lines: String = variables.iter().map(|(name, value)| format!("{name}={}\n", quoted(value))).collect();
    state.write(
        FILE,
        &format!("# serval-agent writes this file at each start. Put your own settings elsewhere.\n{lines}"),
    )
}

/// Writes the profile's failsafes, and keeps the address, name and TLS that a running agent was started with.
pub fn update_failsafes(state: &State, host: &Host, profile: &Profile) -> Result<PathBuf> {
    let (mut host, old) = (host.clone(), fs::read_to_string(state.path(FILE)).unwrap_or_default());
    let value =
        |name: &str| old.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.trim_matches('"')));
    if let Some(address) =
        value("FELIX_TYPHAADDR").filter(|_| profile.legacy.is_none()).and_then(|address| address.parse().ok())
    {
        (host.listen, host.plaintext) = (address, value("FELIX_TYPHACN").is_none());
        host.hostname = host.hostname.or(value("FELIX_FELIXHOSTNAME").map(str::to_owned));
    }
    write(state, &host, profile, host.listen).map(|()| state.path(FILE))
}

/// In double quotes, systemd and the shell escape the same four characters.
fn quoted(value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:,".contains(c)) {
        return value.to_owned();
    }
    let escaped: String =
        value.chars().flat_map(|c| "\"\\$`".contains(c).then_some('\\').into_iter().chain([c])).collect();
    format!("\"{escaped}\"")
}
