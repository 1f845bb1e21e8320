//! One packet, as far as it is known, and what can be said of a test on it.

use std::{net::IpAddr, ops::RangeInclusive};

use serval_calico::Protocol;

use crate::endpoint::LabelledEndpoint;

/// What Linux picks a source port from, unless it is told otherwise.
pub(crate) const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

const UNKNOWN_PORT: &str = "it depends on the sender's port: give --source-port";
pub(crate) const UNKNOWN_ADDRESS: &str = "it depends on an address that no HostEndpoint lists in its expectedIPs";

#[derive(Debug, Clone)]
pub(crate) struct Packet<'m> {
    pub(crate) is_ipv6: bool,
    pub(crate) protocol: Protocol,
    /// The type and the code.
    pub(crate) icmp: Option<(u8, u8)>,
    pub(crate) source: PacketEnd<'m>,
    pub(crate) destination: PacketEnd<'m>,
}

#[derive(Debug, Clone)]
pub(crate) struct PacketEnd<'m> {
    pub(crate) address: Option<IpAddr>,
    /// The port is one of these. `None` for a protocol that has no ports.
    pub(crate) ports: Option<RangeInclusive<u16>>,
    /// See [`Cluster::members`](crate::Cluster::members).
    pub(crate) members: &'m [LabelledEndpoint],
}

impl Packet<'_> {
    /// The answer to it. `None` for a type of ICMP that asks for nothing.
    pub(crate) fn reply(&self) -> Option<Self> {
        let icmp = match (self.is_ipv6, self.icmp) {
            (_, None) => None,
            (false, Some((8, code))) => Some((0, code)),
            (false, Some((kind @ (13 | 15 | 17), code))) | (true, Some((kind @ (128 | 139), code))) => {
                Some((kind + 1, code))
            }
            _ => return None,
        };
        Some(Self { icmp, source: self.destination.clone(), destination: self.source.clone(), ..*self })
    }
}

/// Whether a packet passes a test.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Match {
    Yes,
    No,
    /// With the reason.
    Unknown(&'static str),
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
        tests.into_iter().fold(Self::Yes, |all, test| if all == Self::Yes || test == Self::No { test } else { all })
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
            Some(own) if own.start() <= range.end() && range.start() <= own.end() => Match::Unknown(UNKNOWN_PORT),
            _ => Match::No,
        }
    }

    /// `network` is of the packet's IP version.
    pub(crate) fn is_in(&self, network: &ipnet::IpNet) -> Match {
        match self.address {
            Some(address) => network.contains(&address).into(),
            None if network.prefix_len() == 0 => Match::Yes,
            None => Match::Unknown(UNKNOWN_ADDRESS),
        }
    }
}
