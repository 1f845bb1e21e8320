//! Felix's binary: finding it, and seeing whether it runs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{network, program};

/// Calico's packages install the first. Its node image holds the second, and from Calico 3.33 the third.
const FORMS: [(&str, &[&str]); 3] =
    [("calico-felix", &[]), ("calico-node", &["-felix"]), ("calico", &["component", "felix"])];

pub fn installed() -> Option<PathBuf> {
    FORMS.iter().find_map(|(name, _)| program::find(name))
}

pub fn arguments(program: &Path) -> Option<&'static [&'static str]> {
    FORMS.iter().find(|(name, _)| program.file_name() == Some(name.as_ref())).map(|(_, arguments)| *arguments)
}

/// The process id of a Felix that writes this network namespace's firewall.
pub fn running() -> Option<u32> {
    let namespace = network::namespace(Path::new("/proc/self"));
    let is_felix = |process: &PathBuf| {
        let line = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
        let words: Vec<&str> = line.split('\0').collect();
        let is_named = arguments(Path::new(words[0])).is_some_and(|wanted| words[1..].starts_with(wanted));
        is_named && network::namespace(process) == namespace
    };
    let processes = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    processes.filter(is_felix).find_map(|process| process.file_name()?.to_str()?.parse().ok())
}
