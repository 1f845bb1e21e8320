//! `serval-agent leave`. The rules go first and the files last, so a run that was cut short can be repeated.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serval_cli::printable;

use crate::{
    calico, certificate, directions,
    felix::{self, overrides},
    firewall, keys, machine, netfilter, output, policy,
    profile::{self, Profile},
    say,
    settings::Host,
    state::{self, State},
    status, systemd,
};

pub async fn run(host: Host) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root can remove Felix's rules");
    let state = State::at(&host)?;
    let profile = Profile::load(&host.kubeconfig)?;
    let files = files(&state, &host.kubeconfig, &profile);
    output::record("changed", !files.is_empty());
    // On any other machine, Calico's rules are not Serval's to remove.
    if files.is_empty() {
        say("This host has not joined, so there is nothing to remove.");
        return Ok(());
    }
    stop_services(&state).await?;
    if firewall::remove().await.context("cannot remove Felix's rules")? {
        say("Removed Felix's rules and sets. No Calico policy protects this host now.");
    }
    netfilter::remove_felixs_lines().context("cannot take Felix's rules out of the saved firewall")?;
    if profile.counted_connections == Some(false) && machine::counts_connections() {
        let setting = machine::CONNTRACK_ACCOUNTING;
        fs::write(setting, "0").with_context(|| format!("cannot turn {setting} off again"))?;
    }

    let runtime = state.runtime_folder();
    unless_absent(fs::remove_dir_all(runtime)).with_context(|| format!("cannot remove {}", runtime.display()))?;
    // The services may have written more as they stopped.
    for file in self::files(&state, &host.kubeconfig, &profile) {
        unless_absent(fs::remove_file(&file)).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    match &profile.enrolled {
        Some(name) => say(&format!(
            "Removed the credential and the stored policy. To end the identity too, run `servalctl revoke {} --delete-endpoint`.",
            printable(name)
        )),
        None => {
            say(&format!("Removed the stored policy. Kept {}, which `join` did not write.", host.kubeconfig.display()))
        }
    }
    Ok(())
}

/// A Felix that runs would write its rules again.
async fn stop_services(state: &State) -> Result<()> {
    if systemd::manages(state) {
        for unit in systemd::FELIX.into_iter().chain([systemd::AGENT]) {
            if systemd::is_installed(unit).await {
                systemd::stop_and_disable(unit).await?;
                say(&format!("Stopped and disabled {unit}."));
            }
        }
        if systemd::is_installed(systemd::NETFILTER).await {
            systemd::stop(systemd::NETFILTER).await?;
        }
    }
    if let Some(id) = felix::program::running() {
        bail!("Felix is still running, as process {id}: stop it, and run this again");
    }
    ensure!(status::ask(state).await.is_err(), "the agent is still running: stop it, and run this again");
    Ok(())
}

/// Those of the agent's files that exist. The profile is last, because it says whose the kubeconfig is.
fn files(state: &State, kubeconfig: &Path, profile: &Profile) -> Vec<PathBuf> {
    let names = [
        policy::FILE,
        crate::health::exposure::FILE,
        felix::env::FILE,
        felix::env::KUBECONFIG,
        felix::env::PROXY,
        netfilter::IP_SETS,
        overrides::LAST_GOOD,
        state::KEY_FORMAT,
        status::SOCKET,
    ];
    let names = names.into_iter().chain(keys::FILES).chain([certificate::CA, certificate::CERT, certificate::KEY]);
    let mut files: Vec<_> = names.map(|name| state.path(name)).collect();
    if profile.enrolled.is_some() {
        files.extend([profile::token_file(kubeconfig), profile::beside(kubeconfig, "spent"), kubeconfig.to_owned()]);
    }
    files.push(profile::claim_key_file(kubeconfig));
    files.extend([calico::MOVED, directions::NOTES, "host"].map(|extension| profile::beside(kubeconfig, extension)));
    files.into_iter().flat_map(|file| [state::unfinished(&file), file]).filter(|file| file.exists()).collect()
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
