//! `serval-agent leave`. The rules go first and the files last, so a run that was cut short can be repeated.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serval_cli::printable;

use super::{felix_rules, output::Output};
use crate::{
    config::HostProfile,
    files::{self, KubeconfigFile, StateDir, StateFile},
    machine::{felix_process, network, program, saved_firewall, systemd},
    settings::HostSettings,
    status::client,
};

pub async fn run(host: HostSettings, out: &mut Output) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "only root can remove Felix's rules");
    let state = StateDir::at(&host)?;
    let profile = HostProfile::load(&host.kubeconfig)?;
    let has_joined = !existing_files(&state, &host.kubeconfig, &profile).is_empty();
    out.record("changed", has_joined);
    // On any other machine, Calico's rules are not Serval's to remove.
    if !has_joined {
        out.say("This host has not joined, so there is nothing to remove.");
        return Ok(());
    }
    stop_services(&state, out).await?;
    if felix_rules::remove().await.context("cannot remove Felix's rules")? {
        out.say("Removed Felix's rules and sets. No Calico policy protects this host now.");
    }
    saved_firewall::remove_felixs_lines(|file, copy| {
        out.say(&format!("Took Felix's lines out of {}. The file as it was is {}.", file.display(), copy.display()));
    })
    .context("cannot take Felix's rules out of the saved firewall")?;
    if profile.counted_connections == Some(false) && network::counts_connections() {
        let setting = network::CONNTRACK_ACCOUNTING;
        fs::write(setting, "0").with_context(|| format!("cannot turn {setting} off again"))?;
    }

    let runtime = &state.runtime;
    unless_absent(fs::remove_dir_all(runtime)).with_context(|| format!("cannot remove {}", runtime.display()))?;
    // A `serval-agent netfilter` that still runs makes no new table once that folder is gone.
    if serval_netfilter::remove_counting_tables().context("cannot remove the table that counts connections")? {
        out.say("Removed the table that counted connections.");
    }
    serval_netfilter::remove_barring_tables().context("cannot remove the table that bars ended connections")?;
    // The services may have written more as they stopped.
    for file in existing_files(&state, &host.kubeconfig, &profile) {
        let removed =
            if file == state.path(StateFile::LogSpool) { fs::remove_dir_all(&file) } else { fs::remove_file(&file) };
        unless_absent(removed).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    match &profile.enrolled {
        Some(name) => out.say(&format!(
            "Removed the credential and the stored policy. To end the identity too, run `servalctl revoke {} --delete-endpoint`.",
            printable(name)
        )),
        None => {
            out.say(&format!("Removed the stored policy. Kept {}, which `join` did not write.", host.kubeconfig.display()))
        }
    }
    Ok(())
}

/// A Felix that runs would write its rules again.
async fn stop_services(state: &StateDir, out: &mut Output) -> Result<()> {
    if systemd::manages(state) {
        for unit in systemd::FELIX.into_iter().chain([systemd::AGENT]) {
            if systemd::is_installed(unit).await {
                program::run("systemctl", &["disable", "--now", unit], "").await?;
                // Felix exits with 1 when it is stopped, which would leave systemd degraded. Any other unit is unloaded.
                let _ = program::run("systemctl", &["reset-failed", unit], "").await;
                out.say(&format!("Stopped and disabled {unit}."));
            }
        }
        if systemd::is_installed(systemd::NETFILTER).await {
            program::run("systemctl", &["stop", systemd::NETFILTER], "").await?;
        }
    }
    if let Some(id) = felix_process::running() {
        bail!("Felix is still running, as process {id}: stop it, and run this again");
    }
    ensure!(client::status(state).await.is_err(), "the agent is still running: stop it, and run this again");
    Ok(())
}

/// Those of the agent's lasting files that exist, in the order in which to remove them.
fn existing_files(state: &StateDir, kubeconfig: &Path, profile: &HostProfile) -> Vec<PathBuf> {
    // A kubeconfig that `join` did not write stays, and so does its token.
    let is_enrolled = profile.enrolled.is_some();
    let beside = KubeconfigFile::ALL.iter().filter(|file| is_enrolled || **file != KubeconfigFile::Token);
    let paths = (StateFile::ALL.iter().map(|file| state.path(*file)))
        .chain(is_enrolled.then(|| kubeconfig.to_owned()))
        .chain(beside.map(|file| file.beside(kubeconfig)));
    paths.flat_map(|path| [files::unfinished(&path), path]).filter(|path| path.exists()).collect()
}

fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
