//! The settings that attach Felix to this agent, as a file for systemd's `EnvironmentFile` or a shell.

use std::{fs, path};

use anyhow::Result;
use serde_json::json;
use serval_net::PROXY_VARIABLES;
use serval_protocol::message::FelixNeeds;

use super::{
    backend, failsafes,
    felix_needs::{OverrideNeeds, StoreSupply},
    fixed_settings::FIXED,
    mode::PolicySource,
    overrides::Overrides,
    profile::HostProfile,
};
use crate::{
    files::{self, StateDir, StateFile},
    machine::network,
    settings::HostSettings,
};

/// The path of one of Felix's start-up reads may start with this and the fingerprint of the reader's settings.
pub const SETTINGS_PREFIX: &str = "/settings/";
pub const FINGERPRINT_LENGTH: usize = 16;

/// What `felix.env` should hold.
pub struct FelixEnv {
    text: String,
    /// `None` where Felix reads the API through the operator's kubeconfig.
    kubeconfig: Option<String>,
    /// Differs for any two sets of variables.
    pub fingerprint: String,
}

impl FelixEnv {
    /// `host.listen` is where the agent listens. `iptables` is the [chosen](backend::chosen) back end.
    pub fn new(
        state: &StateDir,
        host: &HostSettings,
        profile: &HostProfile,
        overrides: &Overrides,
        iptables: &str,
    ) -> Result<Self> {
        let source = profile.mode.policy_source(host, profile.failsafes.as_ref())?;
        let mut variables = connection(state, &source, profile.given_name(host));
        variables.extend(FIXED.iter().map(|(name, value)| (*name, value.to_string())));
        // A cluster without IPv6 turns this off, which would leave the host open on its IPv6 addresses.
        variables.push(("FELIX_IPV6SUPPORT", network::has_ipv6().to_string()));
        // The operator has a say in these, but the agent has the last word.
        let is_decided = |name: &str| failsafes::VARIABLES.contains(&name) || name == backend::VARIABLE;
        variables.retain(|(name, _)| is_decided(name) || !overrides.values.contains_key(&name.to_ascii_uppercase()));
        variables.push((backend::VARIABLE, iptables.to_owned()));
        if let Some(lists) = profile.mode.felix_failsafes(&profile.failsafe_inputs(overrides, host.listen)) {
            variables.retain(|(name, _)| !failsafes::VARIABLES.contains(name));
            variables.extend(failsafes::VARIABLES.into_iter().zip(lists));
        }
        let own = overrides.values.iter().filter(|(key, (_, value))| !value.is_empty() && !is_decided(key));
        variables.extend(own.map(|(_, (name, value))| (name.as_str(), value.clone())));
        let has_own_kubeconfig = source.kubeconfig.is_some() || overrides.values.contains_key("KUBECONFIG");

        let mut lines: String = variables.iter().map(|(name, value)| line(name, value)).collect();
        if has_own_kubeconfig {
            lines += &fs::read_to_string(state.path(StateFile::ProxyEnv)).unwrap_or_default();
        }
        let fingerprint = blake3::hash(lines.as_bytes()).to_hex()[..FINGERPRINT_LENGTH].to_owned();
        let server = format!("{}://{}", if host.plaintext { "http" } else { "https" }, host.listen);
        if !has_own_kubeconfig {
            // Felix puts this before the path of each read, which tells the agent what settings it was started with.
            lines += &line("K8S_API_ENDPOINT", &format!("{server}{}{fingerprint}", SETTINGS_PREFIX));
        }
        let yours = path::absolute(files::overrides(&host.kubeconfig))?.display().to_string();
        Ok(Self {
            text: format!(
                "# serval-agent rewrites this file. Put your own settings into {}.\n{lines}",
                yours.escape_debug()
            ),
            kubeconfig: (!has_own_kubeconfig).then(|| kubeconfig(state, &server, host.plaintext)),
            fingerprint,
        })
    }

    /// Whether a Felix with these settings shows their fingerprint when it starts.
    pub fn are_traceable(&self) -> bool {
        self.kubeconfig.is_some()
    }

    pub fn write(&self, state: &StateDir) -> Result<()> {
        if let Some(kubeconfig) = &self.kubeconfig {
            state.write(StateFile::FelixKubeconfig, kubeconfig)?;
        }
        state.write(StateFile::FelixEnv, &self.text)
    }
}

/// Writes the file for a command that runs once. Returns what is wrong with the operator's overrides, if anything.
pub fn write(state: &StateDir, host: &HostSettings, profile: &HostProfile) -> Result<Option<String>> {
    let mut overrides = Overrides::load(&host.kubeconfig, state);
    if profile.mode.direct_typha(state).is_none() {
        restrict(state, &mut overrides, StoreSupply { covers: FelixNeeds::TunnelsOff, view: None, host: "" });
    }
    FelixEnv::new(state, host, profile, &overrides, backend::chosen(state, &overrides))?.write(state)?;
    Ok(overrides.problem)
}

/// As [`StoreSupply::restrict`], by the file as it is now.
pub fn restrict(state: &StateDir, overrides: &mut Overrides, mut supply: StoreSupply<'_>) -> OverrideNeeds {
    if !state.path(StateFile::StoredCopy).exists() {
        // The first store will come with the Nodes if the agent asks for them.
        supply.covers = supply.covers.max(FelixNeeds::Nodes);
    }
    let has_file = state.path(StateFile::FelixEnv).exists();
    supply.restrict(overrides, has_file.then_some(|name: &str| written(state, name)))
}

/// A variable's value in the file as it is now. Felix ignores the case of a name.
fn written(state: &StateDir, name: &str) -> Option<String> {
    let text = fs::read_to_string(state.path(StateFile::FelixEnv)).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once('=')).find(|it| it.0.eq_ignore_ascii_case(name))?;
    Some(value.trim_matches('"').to_owned())
}

/// Whether the file has Felix filter IPv6, and does not leave that to the cluster.
pub fn filters_ipv6(state: &StateDir) -> bool {
    written(state, "FELIX_IPV6SUPPORT").as_deref() == Some("true")
}

/// `host`, with the address, name and TLS that a running agent was started with, if the file leads to an agent.
pub fn as_started(state: &StateDir, profile: &HostProfile, mut host: HostSettings) -> HostSettings {
    if profile.mode.direct_typha(state).is_none()
        && let Some(address) = written(state, "FELIX_TYPHAADDR").and_then(|address| address.parse().ok())
    {
        host.listen = address;
        host.plaintext = written(state, "FELIX_TYPHACN").is_none();
        host.hostname = host.hostname.or(written(state, "FELIX_FELIXHOSTNAME"));
    }
    host
}

/// Passes this process's proxy on to a Felix that reads the API itself.
pub fn share_proxy(state: &StateDir) {
    let value = |name| std::env::var(name).ok().filter(|value| !value.contains(char::is_control));
    let lines = String::from_iter(PROXY_VARIABLES.into_iter().filter_map(|name| Some(line(name, &value(name)?))));
    // A disk that cannot be written is reported for felix.env.
    match lines.is_empty() {
        true => _ = fs::remove_file(state.path(StateFile::ProxyEnv)),
        false => _ = state.write(StateFile::ProxyEnv, &lines),
    }
}

/// The variables that say where Felix gets its policy.
fn connection<'a>(state: &StateDir, source: &PolicySource, name: Option<String>) -> Vec<(&'a str, String)> {
    let kubeconfig = source.kubeconfig.clone().unwrap_or_else(|| state.path(StateFile::FelixKubeconfig));
    let mut variables = vec![
        ("KUBECONFIG", kubeconfig.display().to_string()),
        ("FELIX_DATASTORETYPE", "kubernetes".to_owned()),
        ("FELIX_TYPHAADDR", source.address.to_string()),
    ];
    variables.extend(name.map(|name| ("FELIX_FELIXHOSTNAME", name)));
    if let Some((files, server)) = source.tls {
        let names = ["FELIX_TYPHACAFILE", "FELIX_TYPHACERTFILE", "FELIX_TYPHAKEYFILE"];
        variables.extend(names.into_iter().zip(files.map(|name| state.path(name).display().to_string())));
        variables.push(("FELIX_TYPHACN", server.to_owned()));
    }
    variables
}

fn kubeconfig(state: &StateDir, server: &str, plaintext: bool) -> String {
    let path = |name| state.path(name).display().to_string();
    let (cluster, user) = match plaintext {
        true => (json!({"server": server}), json!({})),
        false => (
            json!({"server": server, "certificate-authority": path(StateFile::DatastoreCert)}),
            json!({"client-certificate": path(StateFile::FelixCert), "client-key": path(StateFile::FelixKey)}),
        ),
    };
    let document = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "agent",
        "contexts": [{"name": "agent", "context": {"cluster": "agent", "user": "felix"}}],
        "clusters": [{"name": "agent", "cluster": cluster}],
        "users": [{"name": "felix", "user": user}],
    });
    format!("{document:#}\n")
}

/// In double quotes, systemd and the shell escape the same four characters.
fn line(name: &str, value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:,".contains(c)) {
        return format!("{name}={value}\n");
    }
    let escaped: String =
        value.chars().flat_map(|c| "\"\\$`".contains(c).then_some('\\').into_iter().chain([c])).collect();
    format!("{name}=\"{escaped}\"\n")
}
