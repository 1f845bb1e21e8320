//! `serval-agent felix`.

use std::{env, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    machine::{felix_process, firewall},
    settings::FelixSettings,
};

/// Replaces this process with Felix.
pub fn run(settings: FelixSettings) -> Result<()> {
    ensure!(
        env::var_os("FELIX_TYPHAADDR").is_some(),
        "Felix's settings are not in the environment: run `serval-agent join`, and start serval-felix.service"
    );
    ensure!(firewall::has_tools(), "{}: install both", firewall::NO_TOOLS);
    let program = settings
        .program
        .or_else(felix_process::installed)
        .context("none of calico-felix, calico-node and calico is installed: see hosts.md")?;
    let error = Command::new(&program).args(felix_process::arguments(&program).unwrap_or_default()).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
