//! The sets that IP versions, protocols, ports and types of ICMP stand for.
//!
//! No set tests a port of a protocol that has none, so that equal sets stay one node.

use std::ops::RangeInclusive;

use serval_calico::Protocol;

use super::{
    addresses::{AddressSet, VERSIONS},
    diagram::Field,
    sets::{ConnectionSet, ConnectionSpace},
};
use crate::packet::{EPHEMERAL_PORTS, icmp_of, opens_nothing};

pub(super) const LAST_KIND: u128 = 511;
pub(super) const LAST_PORT: u128 = u16::MAX as u128;
pub(super) const WITH_PORTS: [Protocol; 3] = [Protocol::TCP, Protocol::UDP, Protocol::SCTP];

/// The value of [`Field::Kind`].
pub(super) fn kind_of(is_ipv6: bool, protocol: Protocol) -> u128 {
    u128::from(is_ipv6) << 8 | u128::from(protocol.0)
}

/// The value of [`Field::Port`] for a type and a code of ICMP.
pub(super) fn icmp_port(kind: u8, code: u8) -> u128 {
    u16::from_be_bytes([kind, code]).into()
}

impl ConnectionSpace {
    pub fn version(&self, is_ipv6: bool) -> ConnectionSet {
        self.from(&AddressSet::of_version(is_ipv6))
    }

    pub fn protocol(&self, protocol: Protocol) -> ConnectionSet {
        self.kinds(VERSIONS.map(|is_ipv6| (is_ipv6, protocol)))
    }

    /// Those of TCP, UDP and SCTP that go to these ports.
    pub fn ports(&self, ports: RangeInclusive<u16>) -> ConnectionSet {
        self.with_ports().intersection(&self.in_ports(Field::Port, &ports))
    }

    /// Those of TCP, UDP and SCTP that come from these ports.
    pub fn source_ports(&self, ports: RangeInclusive<u16>) -> ConnectionSet {
        self.with_ports().intersection(&self.in_ports(Field::SourcePort, &ports))
    }

    /// Those from a port that Linux picks, from 32768 to 60999, and all of the protocols that have no ports.
    pub fn usual_source_ports(&self) -> ConnectionSet {
        self.with_ports().complement().union(&self.source_ports(EPHEMERAL_PORTS))
    }

    /// ICMP for IPv4, or ICMPv6 for IPv6. Without a code, any is meant.
    pub fn icmp(&self, is_ipv6: bool, kind: u8, code: Option<u8>) -> ConnectionSet {
        self.icmp_types(is_ipv6, [kind], code)
    }

    /// All but the types of ICMP that open no connection. Those pass only as a part of one, so their verdict is unknown at
    /// nearly every endpoint.
    pub fn openers(&self) -> ConnectionSet {
        let messages = |is_ipv6| self.icmp_types(is_ipv6, (0..=255).filter(|kind| opens_nothing(is_ipv6, *kind)), None);
        messages(false).union(&messages(true)).complement()
    }

    pub(super) fn icmp_types(
        &self,
        is_ipv6: bool,
        kinds: impl IntoIterator<Item = u8>,
        code: Option<u8>,
    ) -> ConnectionSet {
        let ports = |kind| icmp_port(kind, code.unwrap_or(0))..=icmp_port(kind, code.unwrap_or(u8::MAX));
        let kinds = self.within(Field::Port, LAST_PORT, kinds.into_iter().map(ports));
        self.kinds([(is_ipv6, icmp_of(is_ipv6))]).intersection(&kinds)
    }

    pub(super) fn with_ports(&self) -> ConnectionSet {
        self.kinds(VERSIONS.into_iter().flat_map(|is_ipv6| WITH_PORTS.map(|protocol| (is_ipv6, protocol))))
    }

    /// It has a meaning only for the protocols that have ports.
    pub(super) fn in_ports(&self, field: Field, ports: &RangeInclusive<u16>) -> ConnectionSet {
        self.within(field, LAST_PORT, [(*ports.start()).into()..=(*ports.end()).into()])
    }

    fn kinds(&self, kinds: impl IntoIterator<Item = (bool, Protocol)>) -> ConnectionSet {
        let kinds = kinds.into_iter().map(|(is_ipv6, protocol)| kind_of(is_ipv6, protocol));
        self.within(Field::Kind, LAST_KIND, kinds.map(|kind| kind..=kind))
    }
}
