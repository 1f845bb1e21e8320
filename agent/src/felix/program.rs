//! Felix's binary: finding it, starting it as `serval-agent felix`, and seeing whether it runs.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::firewall::{NO_TOOLS, has_tools};
use crate::{machine, settings};

/// Calico's packages install the first. Its node image holds the second, and from Calico 3.33 the third.
const FORMS: [(&str, &[&str]); 3] =
    [("calico-felix", &[]), ("calico-node", &["-felix"]), ("calico", &["component", "felix"])];

/// Replaces this process with Felix.
pub fn run(settings: settings::Felix) -> Result<()> {
    ensure!(
        env::var_os("FELIX_TYPHAADDR").is_some(),
        "Felix's settings are not in the environment: run `serval-agent join`, and start serval-felix.service"
    );
    ensure!(has_tools(), "{NO_TOOLS}: install both");
    let program = settings
        .program
        .or_else(installed)
        .context("none of calico-felix, calico-node and calico is installed: see hosts.md")?;
    let error = Command::new(&program).args(arguments(&program).unwrap_or_default()).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

pub fn installed() -> Option<PathBuf> {
    FORMS.iter().find_map(|(name, _)| machine::program(name))
}

fn arguments(program: &Path) -> Option<&'static [&'static str]> {
    FORMS.iter().find(|(name, _)| program.file_name() == Some(name.as_ref())).map(|(_, arguments)| *arguments)
}

/// The process id of a Felix that writes this network namespace's firewall.
pub fn running() -> Option<u32> {
    let namespace = machine::network_namespace(Path::new("/proc/self"));
    let is_felix = |process: &PathBuf| {
        let line = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
        let words: Vec<&str> = line.split('\0').collect();
        let is_named = arguments(Path::new(words[0])).is_some_and(|wanted| words[1..].starts_with(wanted));
        is_named && machine::network_namespace(process) == namespace
    };
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    processes.filter(is_felix).find_map(|process| process.file_name()?.to_str()?.parse().ok())
}
