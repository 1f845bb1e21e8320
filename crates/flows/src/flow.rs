//! One flow.

use std::{net::SocketAddr, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serval_calico::Protocol;

use crate::{Decision, encoding::ProtocolNumber};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flow {
    pub key: FlowKey,
    pub tally: FlowTally,
    pub owner: Option<Arc<FlowOwner>>,
    /// What policy said of its latest connection. `None` if the agent had no policy then.
    pub decision: Option<Arc<Decision>>,
    /// What policy would say with the staged policies enforced. Only an answer about those has it.
    pub staged: Option<Arc<Decision>>,
}

/// What the connections of a flow have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowKey {
    pub direction: FlowDirection,
    #[serde(with = "ProtocolNumber")]
    pub protocol: Protocol,
    /// One address, unless the breadth says otherwise.
    pub from: IpNet,
    /// As the sender addressed it.
    pub to: IpNet,
    pub ports: FlowPorts,
    /// Where a NAT rule of the host sent it instead, as for a container's published port.
    pub translated: Option<SocketAddr>,
    /// Whether the kernel let the first packet through all of the host's firewalls.
    pub allowed: bool,
    pub breadth: FlowBreadth,
}

/// As the counting host sees it.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum FlowDirection {
    In,
    Out,
    /// Through the host, as to or from a container.
    Forward,
}

/// Where a connection goes at its destination.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FlowPorts {
    /// The protocol has no ports.
    None,
    One(u16),
    /// Some of the ports from the first to the last.
    Range(u16, u16),
    Icmp {
        kind: u8,
        code: u8,
    },
}

/// Whether a flow stands for many, whose addresses or ports are not kept one by one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FlowBreadth {
    Single,
    /// Connections that were in use, with many peers or to many ephemeral ports.
    Merged,
    /// One source tried many ports or addresses.
    Scan,
    /// More sources tried than could be told apart.
    Flood,
}

/// Times are in seconds since 1970, by the host's clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowTally {
    /// Connections, or for a denied flow attempts, of which each retry is one.
    pub count: u64,
    /// Those that the receiver took up: it answered other than with a refusal, or a socket of this host was listening.
    pub answered: u64,
    pub first: u64,
    /// A connection that stays open moves this too.
    pub last: u64,
    /// Some were open before counting began.
    pub was_open: bool,
}

/// The host's own end of a flow.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowOwner {
    /// The systemd unit, such as `nginx.service`.
    pub unit: Option<String>,
    /// A name, or a number that has none.
    pub user: Option<String>,
}

impl Flow {
    /// One that nothing is known of but its count.
    pub fn new(key: FlowKey, tally: FlowTally) -> Self {
        Self { key, tally, owner: None, decision: None, staged: None }
    }
}

impl FlowKey {
    /// The addresses that may have a name: both ends, and where a NAT rule sent it.
    pub fn ends(self) -> impl Iterator<Item = IpNet> {
        [self.from, self.to].into_iter().chain(self.translated.map(|to| to.ip().into()))
    }
}

impl FlowPorts {
    /// The first and the last port.
    pub fn range(self) -> Option<(u16, u16)> {
        match self {
            Self::One(port) => Some((port, port)),
            Self::Range(first, last) => Some((first, last)),
            Self::None | Self::Icmp { .. } => None,
        }
    }
}

impl FlowTally {
    pub fn add(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.answered = self.answered.saturating_add(other.answered);
        self.first = self.first.min(other.first);
        self.last = self.last.max(other.last);
        self.was_open |= other.was_open;
    }
}
