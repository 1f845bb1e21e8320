//! One packet, as far as it is known, and what can be said of a test on it.

use std::{ops::RangeInclusive, sync::Arc};

use ipnet::IpNet;
use serval_calico::Protocol;

use crate::endpoint::LabelledEndpoint;

/// What Linux picks a source port from, unless it is told otherwise.
pub(crate) const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
/// A flow does not record its source port, and a program may choose any.
pub(crate) const ANY_PORT: RangeInclusive<u16> = 0..=u16::MAX;

#[derive(Debug, Clone)]
pub(crate) struct Packet<'m> {
    pub(crate) is_ipv6: bool,
    pub(crate) protocol: Protocol,
    /// The type and the code. `None` for another protocol, and where they are not known.
    pub(crate) icmp: Option<(u8, u8)>,
    pub(crate) source: PacketEnd<'m>,
    pub(crate) destination: PacketEnd<'m>,
}

#[derive(Debug, Clone)]
pub(crate) struct PacketEnd<'m> {
    /// The address is one of these.
    pub(crate) addresses: IpNet,
    /// The port is one of these. `None` for a protocol that has no ports.
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) members: &'m SetMembers,
}

/// All that can put an end's address into a selector's set.
#[derive(Debug, Default)]
pub(crate) struct SetMembers {
    /// Each with whether it has every address that the end may have.
    pub(crate) listed: Vec<(Arc<LabelledEndpoint>, bool)>,
    /// More than those have some of the addresses.
    pub(crate) has_more: bool,
}

impl SetMembers {
    /// Whether the address belongs to a member that passes `test`.
    pub(crate) fn any(&self, test: impl Fn(&LabelledEndpoint) -> Match) -> Match {
        let of_listed = self.listed.iter().map(|(member, has_all)| match test(member) {
            Match::Yes if !has_all => Match::Unknown(Doubt::Address),
            found => found,
        });
        Match::any(of_listed.chain(self.has_more.then_some(Match::Unknown(Doubt::Address))))
    }
}

/// The type of ICMP that answers `kind`. `None` if that asks for nothing, and so opens no connection.
pub(crate) fn icmp_answer(is_ipv6: bool, kind: u8) -> Option<u8> {
    match (is_ipv6, kind) {
        (false, 8) => Some(0),
        (false, 13 | 15 | 17) | (true, 128 | 139) => Some(kind + 1),
        _ => None,
    }
}

impl Packet<'_> {
    /// The answer to it. `None` for a type of ICMP that asks for nothing.
    pub(crate) fn reply(&self) -> Option<Self> {
        let icmp = match self.icmp {
            Some((kind, code)) => Some((icmp_answer(self.is_ipv6, kind)?, code)),
            None => None,
        };
        // Or else one doNotTrack rule for a service's port would cast doubt on every flow of the other direction.
        let ports = self.source.ports.clone().map(|ports| if ports == ANY_PORT { EPHEMERAL_PORTS } else { ports });
        let destination = PacketEnd { ports, ..self.source };
        Some(Self { icmp, source: self.destination.clone(), destination, ..*self })
    }
}

/// What is not known, although a packet's way depends on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
pub(crate) enum Doubt {
    #[strum(to_string = "it depends on a port that is not recorded")]
    Port,
    #[strum(to_string = "it depends on an address that is not recorded")]
    Address,
    #[strum(to_string = "it depends on a type of ICMP that is not recorded")]
    IcmpType,
    #[strum(to_string = "it depends on the interface")]
    Interface,
    #[strum(to_string = "two policies have the same order, and Felix's version decides which comes first")]
    Tie,
    #[strum(to_string = "no rule allows it out, so Felix may hold it to the rules for the host's own traffic")]
    Held,
    #[strum(
        to_string = "it has three or more long lists of ports and nets, and Felix's rules check only the first two"
    )]
    ThirdList,
}

impl Doubt {
    /// For one who has asked about a connection, and not for the reader of a flow.
    pub(crate) fn for_asker(self) -> String {
        match self {
            Self::Port => "it depends on the sender's port: give --source-port".to_owned(),
            Self::Address => "it depends on an address that no HostEndpoint lists in its expectedIPs".to_owned(),
            other => other.to_string(),
        }
    }
}

/// Whether a packet passes a test.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Match {
    Yes,
    No,
    Unknown(Doubt),
}

impl From<bool> for Match {
    fn from(is_so: bool) -> Self {
        if is_so { Self::Yes } else { Self::No }
    }
}

impl std::ops::Not for Match {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::Yes => Self::No,
            Self::No => Self::Yes,
            unknown => unknown,
        }
    }
}

impl Match {
    pub(crate) fn all(tests: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::Yes;
        for test in tests {
            match test {
                Self::No => return test,
                _ if all == Self::Yes => all = test,
                _ => {}
            }
        }
        all
    }

    pub(crate) fn any(tests: impl IntoIterator<Item = Self>) -> Self {
        !Self::all(tests.into_iter().map(|test| !test))
    }
}

impl PacketEnd<'_> {
    pub(crate) fn has_port(&self, port: u16) -> Match {
        self.has_port_in(&(port..=port))
    }

    pub(crate) fn has_port_in(&self, range: &RangeInclusive<u16>) -> Match {
        match &self.ports {
            Some(own) if range.contains(own.start()) && range.contains(own.end()) => Match::Yes,
            Some(own) if own.start() <= range.end() && range.start() <= own.end() => Match::Unknown(Doubt::Port),
            _ => Match::No,
        }
    }

    pub(crate) fn is_in(&self, network: &IpNet) -> Match {
        match network.contains(&self.addresses) {
            false if self.addresses.contains(network) => Match::Unknown(Doubt::Address),
            found => found.into(),
        }
    }
}
