//! Which of iptables's two back ends Felix writes to.
//!
//! Left to itself, Felix chooses again at each start, by the number of rules in each. Its old rules then stay in the other
//! back end, and deny for ever. So the agent always names one, and keeps to it until the next boot.

use std::{collections::BTreeSet, fs};

use serval_netfilter::{FirewallBackend, FirewallReading};

use super::overrides::Overrides;
use crate::{
    files::{self, RuntimeFile, StateDir},
    machine::{firewall, program},
};

pub const VARIABLE: &str = "FELIX_IPTABLESBACKEND";
const LEGACY: &str = "legacy";
const NFT: &str = "nft";

/// The one that Felix has used in this boot, else the operator's, else the one behind the host's own `iptables`.
pub fn chosen(state: &StateDir, overrides: &Overrides) -> &'static str {
    let named = |text: &str| [LEGACY, NFT].into_iter().find(|name| name.eq_ignore_ascii_case(text));
    let used = fs::read_to_string(state.runtime_path(RuntimeFile::IptablesBackend)).unwrap_or_default();
    named(&used).or(overrides.value(VARIABLE).and_then(named)).unwrap_or_else(|| {
        let program = program::find("iptables").and_then(|path| path.canonicalize().ok());
        let is_nft = program.is_none_or(|path| path.file_name().is_some_and(|it| it.to_string_lossy().contains(NFT)));
        if is_nft { NFT } else { LEGACY }
    })
}

/// A runtime folder that cannot be written is reported for the note of what Felix was given.
pub fn keep(state: &StateDir, name: &str) {
    let _ = state.prepare(RuntimeFile::IptablesBackend).and_then(|path| files::replace(&path, name));
}

/// The one that has Felix's rules, if only one has.
fn in_use(hooked: &BTreeSet<FirewallBackend>) -> Option<&'static str> {
    match (hooked.contains(&FirewallBackend::Legacy), hooked.contains(&FirewallBackend::Nft)) {
        (true, false) => Some(LEGACY),
        (false, true) => Some(NFT),
        _ => None,
    }
}

/// Keeps to the one that the kernel shows to be in use.
pub fn follow(state: &StateDir, reading: &FirewallReading) {
    if let Some(name) = in_use(&firewall::hooked(reading)) {
        keep(state, name);
    }
}

/// The variables that keep Felix where its rules are. Where they are on both sides of a choice, its settings decide.
pub fn pins(hooked: &BTreeSet<FirewallBackend>) -> String {
    let mode = match (
        hooked.iter().any(|backend| *backend != FirewallBackend::Native),
        hooked.contains(&FirewallBackend::Native),
    ) {
        (true, false) => "FELIX_NFTABLESMODE=Disabled\n",
        (false, true) => "FELIX_NFTABLESMODE=Enabled\n",
        _ => "",
    };
    in_use(hooked).map_or(mode.to_owned(), |name| format!("{mode}{VARIABLE}={name}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_choice_that_the_kernel_settles_is_pinned() {
        let pins = |backends: &[FirewallBackend]| pins(&backends.iter().copied().collect());
        assert_eq!(pins(&[]), "");
        assert_eq!(pins(&[FirewallBackend::Nft]), "FELIX_NFTABLESMODE=Disabled\nFELIX_IPTABLESBACKEND=nft\n");
        assert_eq!(pins(&[FirewallBackend::Legacy, FirewallBackend::Nft]), "FELIX_NFTABLESMODE=Disabled\n");
        assert_eq!(pins(&[FirewallBackend::Legacy, FirewallBackend::Native]), "FELIX_IPTABLESBACKEND=legacy\n");
        assert_eq!(pins(&[FirewallBackend::Native]), "FELIX_NFTABLESMODE=Enabled\n");
    }
}
