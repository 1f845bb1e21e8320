//! What a reading of the kernel's firewall finds.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serval_report::Translation;

/// The key of the comment `serval-stamp=V`. In nftables mode Felix may cut a V of more than 40 digits short.
pub const STAMP_KEY: &str = "serval-stamp";

/// One of the places where Felix can keep its rules.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FirewallBackend {
    /// iptables-legacy.
    Legacy,
    /// iptables-nft.
    Nft,
    /// Felix's nftables mode.
    Native,
}

impl FirewallBackend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Legacy => "iptables-legacy",
            Self::Nft => "iptables-nft",
            Self::Native => "nftables",
        }
    }
}

/// The kernel's firewall at one moment.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FirewallReading {
    /// One for each back end and IP version that has any of Felix's chains, in that order.
    pub felix: Vec<FelixRules>,
    /// Each DNAT, REDIRECT and NETMAP that an arriving packet can reach. Sorted, without repeats, and at most 1,024.
    pub translations: Vec<Translation>,
    pub has_more_translations: bool,
    /// Whether a connection that the host opens can reach such a rule.
    #[serde(default)]
    pub translates_own: bool,
}

/// Felix's rules in one back end, for one IP version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FelixRules {
    pub backend: FirewallBackend,
    pub ipv6: bool,
    /// Whether some base chain of the filter table leads to Felix's chains.
    pub is_hooked: bool,
    /// The first few ways in which these rules do not enforce, such as "filter INPUT does not lead to cali-INPUT".
    pub defects: Vec<String>,
    /// The interfaces whose incoming packets reach their endpoint's chain from filter INPUT. `*` stands for the
    /// endpoint of all interfaces.
    pub interfaces: BTreeSet<String>,
    /// The values of the [`STAMP_KEY`] comments in the chains that a base chain leads to.
    pub stamps: BTreeSet<String>,
}
