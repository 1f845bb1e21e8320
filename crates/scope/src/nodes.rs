//! The pools and settings that put the addresses of Nodes into a firewall.
//!
//! | Felix's set | What uses it | When |
//! |---|---|---|
//! | `all-hosts-net` | The rules for IPIP packets | `IpInIpEnabled`, which by default says whether a pool has IPIP |
//! | `all-vxlan-net` for IPv4 | The rules for VXLAN packets | `VXLANEnabled`, likewise |
//! | `all-vxlan-net` for IPv6 | The same | An IPv6 pool has VXLAN |
//! | `all-hosts-net` | The rule for outgoing NAT, from Calico 3.32 | `NATOutgoingExclusions=IPPoolsAndHostIPs` |
//!
//! A setting on the host beats the cluster's setting for that host, and that beats the global one.

use serval_calico::value::{self, IpPool};

use crate::FelixNeeds;

/// A bit for each row of the table.
pub(crate) type NodeUses = u8;

const IPIP: NodeUses = 1;
const VXLAN: NodeUses = 2;
const VXLAN_V6: NodeUses = 4;
const NAT: NodeUses = 8;

const FALSE: &[&str] = &["false", "0", "no", "n", "f"];
/// Each setting, with the values that turn its use off. Felix ignores case in both. Any other value counts as on.
const SETTINGS: [(&str, NodeUses, &[&str]); 3] =
    [("IpInIpEnabled", IPIP, FALSE), ("VXLANEnabled", VXLAN, FALSE), ("NATOutgoingExclusions", NAT, &["IPPoolsOnly"])];

/// What one pool or setting says, or several together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct NodeSwitch {
    by_default: NodeUses,
    on: NodeUses,
    off: NodeUses,
}

impl NodeSwitch {
    pub(crate) fn of_pool(value: &[u8]) -> Self {
        let uses = |pool: IpPool| {
            let vxlan = if pool.cidr.addr().to_canonical().is_ipv6() { VXLAN_V6 } else { VXLAN };
            (if pool.ipip_mode.is_empty() { 0 } else { IPIP }) | if pool.vxlan_mode.is_empty() { 0 } else { vxlan }
        };
        Self { by_default: value::object(value).map_or(IPIP | VXLAN | VXLAN_V6, uses), ..Self::default() }
    }

    /// `None` for a setting that has no bearing on Nodes.
    pub(crate) fn of_setting(name: &str, value: &[u8]) -> Option<Self> {
        let &(_, uses, off) = SETTINGS.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name))?;
        let is_off = off.iter().any(|word| word.as_bytes().eq_ignore_ascii_case(value));
        Some(if is_off { Self { off: uses, ..Self::default() } } else { Self { on: uses, ..Self::default() } })
    }

    pub(crate) fn merge(self, other: Self) -> Self {
        Self { by_default: self.by_default | other.by_default, on: self.on | other.on, off: self.off | other.off }
    }

    /// What is in use, if these take precedence over `uses`.
    pub(crate) fn over(self, uses: NodeUses) -> NodeUses {
        ((uses | self.by_default) & !self.off) | self.on
    }
}

/// Whether a Felix needs the Nodes, if the cluster calls for these uses on its host.
pub(crate) fn are_needed(felix: FelixNeeds, uses: NodeUses) -> bool {
    match felix {
        FelixNeeds::TunnelsOff => uses & (VXLAN_V6 | NAT) != 0,
        FelixNeeds::Unstated => uses != 0,
        FelixNeeds::Nodes | FelixNeeds::Everything => true,
    }
}
