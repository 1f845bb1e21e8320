//! What the kernel counts by.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serval_calico::Protocol;

use crate::bytes::{address_at, address_length, octets, port_at};

/// The first packet of a connection, before any NAT. In the key of a summary, what is not kept is zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CountedKey {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: Protocol,
    /// For ICMP the type and the code, and 0 for another protocol without ports.
    pub port: u16,
}

/// A part of a key, under which connections are counted together if too many of them have it in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SummaryKind {
    /// One source tries many ports of one address.
    Pair,
    /// Many sources try one port of one address.
    Service,
    /// One source tries one port of many addresses.
    Sweep,
    /// Many sources try many ports of one address.
    Destination,
}

impl SummaryKind {
    /// A packet that fits several summaries counts in the first.
    pub fn in_order(has_ports: bool) -> &'static [Self] {
        if has_ports {
            &[Self::Pair, Self::Service, Self::Sweep, Self::Destination]
        } else {
            &[Self::Sweep, Self::Destination]
        }
    }

    pub fn keeps_source(self) -> bool {
        matches!(self, Self::Pair | Self::Sweep)
    }

    pub fn keeps_destination(self) -> bool {
        self != Self::Sweep
    }

    pub fn keeps_port(self) -> bool {
        matches!(self, Self::Service | Self::Sweep)
    }
}

impl CountedKey {
    /// The key at the start of `bytes`, and what follows it. Each field fills whole registers of four bytes.
    pub fn read(bytes: &[u8], ipv6: bool) -> Option<(Self, &[u8])> {
        let length = address_length(ipv6);
        let key = Self {
            from: address_at(bytes, 0, ipv6)?,
            to: address_at(bytes, length, ipv6)?,
            protocol: Protocol(*bytes.get(2 * length)?),
            port: port_at(bytes, 2 * length + 4)?,
        };
        Some((key, bytes.get(2 * length + 8..)?))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let [high, low] = self.port.to_be_bytes();
        [octets(self.from), octets(self.to), vec![self.protocol.0, 0, 0, 0, high, low, 0, 0]].concat()
    }

    pub fn summary(self, kind: SummaryKind) -> Self {
        let zero = if self.to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        Self {
            from: if kind.keeps_source() { self.from } else { zero },
            to: if kind.keeps_destination() { self.to } else { zero },
            protocol: self.protocol,
            port: if kind.keeps_port() { self.port } else { 0 },
        }
    }

    /// For the key of a summary.
    pub fn kind(&self) -> SummaryKind {
        match (self.from.is_unspecified(), self.to.is_unspecified(), self.port) {
            (_, true, _) => SummaryKind::Sweep,
            (true, _, 0) => SummaryKind::Destination,
            (true, ..) => SummaryKind::Service,
            _ => SummaryKind::Pair,
        }
    }
}
