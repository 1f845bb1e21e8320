//! Which of iptables's two back ends Felix writes to.
//!
//! Left to itself, Felix chooses again at each start, by the number of rules in each. Its old rules then stay in the other
//! back end, and deny for ever. So the agent always names one, and keeps to it until the next boot.

use std::fs;

use serval_netfilter::{Backend, Reading};

use super::overrides::Overrides;
use crate::{
    firewall, machine,
    state::{self, State},
};

pub const VARIABLE: &str = "FELIX_IPTABLESBACKEND";
/// In the runtime folder.
const FILE: &str = "iptables-backend";
const LEGACY: &str = "legacy";
const NFT: &str = "nft";

/// The one that Felix has used in this boot, else the operator's, else the one behind the host's own `iptables`.
pub fn chosen(state: &State, overrides: &Overrides) -> &'static str {
    let named = |text: &str| [LEGACY, NFT].into_iter().find(|name| name.eq_ignore_ascii_case(text));
    let used = fs::read_to_string(state.runtime_folder().join(FILE)).unwrap_or_default();
    named(&used).or(overrides.value(VARIABLE).and_then(named)).unwrap_or_else(|| {
        let program = machine::program("iptables").and_then(|path| path.canonicalize().ok());
        let is_nft = program.is_none_or(|path| path.file_name().is_some_and(|it| it.to_string_lossy().contains(NFT)));
        if is_nft { NFT } else { LEGACY }
    })
}

/// A runtime folder that cannot be written is reported for the note of what Felix was given.
pub fn keep(state: &State, name: &str) {
    let _ = state.open_runtime().and_then(|folder| state::replace(&folder.join(FILE), name));
}

/// Keeps to the back end that has Felix's rules, if only one has.
pub fn follow(state: &State, reading: &Reading) {
    let hooked = firewall::hooked(reading);
    match (hooked.contains(&Backend::Legacy), hooked.contains(&Backend::Nft)) {
        (true, false) => keep(state, LEGACY),
        (false, true) => keep(state, NFT),
        _ => {}
    }
}
