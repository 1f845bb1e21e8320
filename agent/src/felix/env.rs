//! The settings that attach Felix to this agent, as a file for systemd's `EnvironmentFile` or a shell.

use std::{fs, path};

use anyhow::{Context, Result};
use serde_json::json;
use serval_enrollment::certificate::SERVER_NAME;
use serval_net::PROXY_VARIABLES;

use super::{
    backend, datastore, host_settings,
    overrides::{self, Overrides},
};
use crate::{
    certificate,
    failsafes::{self, Essentials},
    keys,
    profile::Profile,
    settings::Host,
    state::State,
};

pub const FILE: &str = "felix.env";
/// Leads Felix's start-up reads to the agent.
pub const KUBECONFIG: &str = "felix.kubeconfig";
/// The proxy's variables as the running agent has them. Commands, which also write `felix.env`, have other ones.
pub const PROXY: &str = "proxy.env";

/// What `felix.env` should hold.
pub struct Settings {
    text: String,
    /// `None` where Felix reads the API through the operator's kubeconfig.
    kubeconfig: Option<String>,
    /// Differs for any two sets of variables.
    pub fingerprint: String,
}

impl Settings {
    /// `host.listen` is where the agent listens. In legacy mode Felix goes to Typha instead.
    pub fn new(state: &State, host: &Host, profile: &Profile, overrides: &Overrides) -> Result<Self> {
        let mut variables = connection(state, host, profile)?;
        variables.extend(host_settings::variables().map(|(name, value)| (name, value.to_owned())));
        // The operator has a say in these, but the agent has the last word.
        let is_decided = |name: &str| failsafes::VARIABLES.contains(&name) || name == backend::VARIABLE;
        variables.retain(|(name, _)| is_decided(name) || !overrides.values.contains_key(&name.to_ascii_uppercase()));
        variables.push((backend::VARIABLE, backend::chosen(state, overrides).to_owned()));
        if profile.legacy.is_some() {
            variables.retain(|(name, _)| !failsafes::VARIABLES.contains(name));
            let lists = Essentials::new(profile.failsafes.as_ref(), overrides, host.listen).for_legacy_mode();
            variables.extend(failsafes::VARIABLES.into_iter().zip(lists));
        }
        let own = overrides.values.iter().filter(|(key, (_, value))| !value.is_empty() && !is_decided(key));
        variables.extend(own.map(|(_, (name, value))| (name.as_str(), value.clone())));
        let has_own_kubeconfig = profile.legacy.is_some() || overrides.values.contains_key("KUBECONFIG");

        let mut lines: String = variables.iter().map(|(name, value)| line(name, value)).collect();
        if has_own_kubeconfig {
            lines += &fs::read_to_string(state.path(PROXY)).unwrap_or_default();
        }
        let fingerprint = blake3::hash(lines.as_bytes()).to_hex()[..datastore::FINGERPRINT_LENGTH].to_owned();
        let server = format!("{}://{}", if host.plaintext { "http" } else { "https" }, host.listen);
        if !has_own_kubeconfig {
            // Felix puts this before the path of each read, which tells the agent what settings it was started with.
            lines += &line("K8S_API_ENDPOINT", &format!("{server}{}{fingerprint}", datastore::SETTINGS_PREFIX));
        }
        let yours = path::absolute(overrides::path(&host.kubeconfig))?.display().to_string();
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

    pub fn write(&self, state: &State) -> Result<()> {
        if let Some(kubeconfig) = &self.kubeconfig {
            state.write(KUBECONFIG, kubeconfig)?;
        }
        state.write(FILE, &self.text)
    }
}

/// Writes the file for a command that runs once. Returns what is wrong with the operator's overrides, if anything.
pub fn write(state: &State, host: &Host, profile: &Profile) -> Result<Option<String>> {
    let overrides = Overrides::load(&host.kubeconfig, state);
    Settings::new(state, host, profile, &overrides)?.write(state)?;
    Ok(overrides.problem)
}

/// Passes this process's proxy on to a Felix that reads the API itself.
pub fn share_proxy(state: &State) {
    let value = |name| std::env::var(name).ok().filter(|value| !value.contains(char::is_control));
    let lines = String::from_iter(PROXY_VARIABLES.into_iter().filter_map(|name| Some(line(name, &value(name)?))));
    // A disk that cannot be written is reported for felix.env.
    match lines.is_empty() {
        true => _ = fs::remove_file(state.path(PROXY)),
        false => _ = state.write(PROXY, &lines),
    }
}

/// Looks variables up in the file as it is now.
fn written(state: &State) -> impl Fn(&str) -> Option<String> {
    let text = fs::read_to_string(state.path(FILE)).unwrap_or_default();
    move |name| {
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.trim_matches('"').to_owned()))
    }
}

/// Whether the file has Felix filter IPv6, and does not leave that to the cluster.
pub fn filters_ipv6(state: &State) -> bool {
    written(state)("FELIX_IPV6SUPPORT").is_some_and(|value| value == "true")
}

/// `host`, with the address, name and TLS that a running agent was started with.
pub fn as_started(state: &State, mut host: Host) -> Host {
    let value = written(state);
    if let Some(address) = value("FELIX_TYPHAADDR").and_then(|address| address.parse().ok()) {
        host.listen = address;
        host.plaintext = value("FELIX_TYPHACN").is_none();
        host.hostname = host.hostname.or(value("FELIX_FELIXHOSTNAME"));
    }
    host
}

/// The variables that say where Felix gets its policy.
fn connection<'a>(state: &State, host: &Host, profile: &Profile) -> Result<Vec<(&'a str, String)>> {
    let mut address = host.listen;
    let mut kubeconfig = state.path(KUBECONFIG);
    let mut tls = (!host.plaintext).then_some(([keys::CA, keys::FELIX_CERT, keys::FELIX_KEY], keys::AGENT_CN));
    if profile.legacy.is_some() {
        // Felix takes no name, so it gets an address that the failsafes let it reach.
        let known = profile.failsafes.as_ref().and_then(|failsafes| failsafes.typha.first());
        address = *known.context("Typha's address is unknown: run `serval-agent failsafes`")?;
        kubeconfig = path::absolute(&host.kubeconfig)?;
        tls = Some(([certificate::CA, certificate::CERT, certificate::KEY], SERVER_NAME));
    }
    let mut variables = vec![
        ("KUBECONFIG", kubeconfig.display().to_string()),
        ("FELIX_DATASTORETYPE", "kubernetes".to_owned()),
        ("FELIX_TYPHAADDR", address.to_string()),
    ];
    variables.extend(profile.given_name(host).map(|name| ("FELIX_FELIXHOSTNAME", name)));
    if let Some((files, server)) = tls {
        let names = ["FELIX_TYPHACAFILE", "FELIX_TYPHACERTFILE", "FELIX_TYPHAKEYFILE"];
        variables.extend(names.into_iter().zip(files.map(|name| state.path(name).display().to_string())));
        variables.push(("FELIX_TYPHACN", server.to_owned()));
    }
    Ok(variables)
}

fn kubeconfig(state: &State, server: &str, plaintext: bool) -> String {
    let path = |name| state.path(name).display().to_string();
    let (cluster, user) = match plaintext {
        true => (json!({"server": server}), json!({})),
        false => (
            json!({"server": server, "certificate-authority": path(keys::DATASTORE_CERT)}),
            json!({"client-certificate": path(keys::FELIX_CERT), "client-key": path(keys::FELIX_KEY)}),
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
