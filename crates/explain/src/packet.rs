//! The tests that rules put to packets, and one packet as far as it is known.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use serval_calico::{Protocol, rule::PolicyRule};

use crate::{
    address_test::{AddressTest, End, MemberFilter, SetMembers},
    matching::{Doubt, Match, PacketSet},
    peer::listed,
};

/// What Linux picks a source port from, unless it is told otherwise.
pub(crate) const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
/// A flow does not record its source port, and a program may choose any.
pub(crate) const ANY_PORT: RangeInclusive<u16> = 0..=u16::MAX;

/// Some packets of one IP version, as a firewall sees them at one point of their way.
///
/// The answers are sets of first packets as they were sent, even if this is the view of their replies.
pub(crate) trait PacketView: Clone {
    type Set: PacketSet;

    fn is_ipv6(&self) -> bool;
    fn has_protocol(&self, protocol: Protocol) -> Self::Set;
    fn has_icmp(&self, kind: u8, code: Option<u8>) -> Match<Self::Set>;
    fn has_port_in(&self, end: End, range: &RangeInclusive<u16>) -> Match<Self::Set>;
    fn has_address(&self, end: End, test: AddressTest<'_>) -> Match<Self::Set>;
    /// Those for whose type of ICMP there is no [answer](icmp_answer).
    fn unanswered(&self) -> Self::Set;
    /// Those whose type of ICMP [opens nothing](opens_nothing).
    fn messages(&self) -> Self::Set;
    /// The view of the replies to those that have one.
    fn replies(&self) -> Self;
    /// The words for a doubt at which a walk ends.
    fn cause_of(doubt: Doubt) -> String;

    fn has_port(&self, end: End, protocol: Protocol, port: u16) -> Match<Self::Set> {
        Match::from(self.has_protocol(protocol)).and(self.has_port_in(end, &(port..=port)))
    }

    /// A view may keep what `work_out` says of a rule, and give that again.
    fn remember(&self, _: &PolicyRule, work_out: impl FnOnce() -> Match<Self::Set>) -> Match<Self::Set> {
        work_out()
    }

    /// Words for the objects by which a packet that matches has passed the rule's selectors.
    fn selected_by(&self, _: &PolicyRule) -> String {
        String::new()
    }
}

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

/// The ICMP of an IP version. The other's is a protocol like any there.
pub(crate) fn icmp_of(is_ipv6: bool) -> Protocol {
    if is_ipv6 { Protocol::ICMPV6 } else { Protocol::ICMP }
}

/// The type of ICMP that answers `kind`. `None` if that asks for nothing, and so opens no connection.
pub(crate) fn icmp_answer(is_ipv6: bool, kind: u8) -> Option<u8> {
    match (is_ipv6, kind) {
        (false, 8) => Some(0),
        (false, 13 | 15 | 17) | (true, 128 | 139) => Some(kind + 1),
        _ => None,
    }
}

/// Whether a type of ICMP passes only as a part of a connection. The kernel lets neighbour discovery and multicast reports
/// pass untracked.
pub(crate) fn opens_nothing(is_ipv6: bool, kind: u8) -> bool {
    icmp_answer(is_ipv6, kind).is_none() && !(is_ipv6 && matches!(kind, 130..=136 | 143))
}

/// Whether a port that is one of `own` is in `range`.
pub(crate) fn is_port_in(own: &RangeInclusive<u16>, range: &RangeInclusive<u16>) -> Match {
    match range.contains(own.start()) && range.contains(own.end()) {
        false if own.start() <= range.end() && range.start() <= own.end() => Match::unknown(Doubt::Port),
        found => found.into(),
    }
}

impl<'m> Packet<'m> {
    fn end(&self, end: End) -> &PacketEnd<'m> {
        if end == End::Source { &self.source } else { &self.destination }
    }
}

impl PacketView for Packet<'_> {
    type Set = bool;

    fn is_ipv6(&self) -> bool {
        self.is_ipv6
    }

    fn has_protocol(&self, protocol: Protocol) -> bool {
        self.protocol == protocol
    }

    fn has_icmp(&self, kind: u8, code: Option<u8>) -> Match {
        let is_it = |own: (u8, u8)| (own.0 == kind && code.is_none_or(|code| own.1 == code)).into();
        self.icmp.map_or(Match::unknown(Doubt::IcmpType), is_it)
    }

    fn has_port_in(&self, end: End, range: &RangeInclusive<u16>) -> Match {
        self.end(end).ports.as_ref().map_or(false.into(), |own| is_port_in(own, range))
    }

    fn has_address(&self, end: End, test: AddressTest<'_>) -> Match {
        let PacketEnd { addresses, members, .. } = self.end(end);
        test.at(*addresses, members, |protocol, port| self.has_port(end, protocol, port))
    }

    fn unanswered(&self) -> bool {
        self.icmp.is_some_and(|(kind, _)| icmp_answer(self.is_ipv6, kind).is_none())
    }

    fn messages(&self) -> bool {
        self.icmp.is_some_and(|(kind, _)| opens_nothing(self.is_ipv6, kind))
    }

    fn replies(&self) -> Self {
        let icmp = self.icmp.and_then(|(kind, code)| Some((icmp_answer(self.is_ipv6, kind)?, code)));
        // Or else one doNotTrack rule for a service's port would cast doubt on every flow of the other direction.
        let ports = self.source.ports.clone().map(|ports| if ports == ANY_PORT { EPHEMERAL_PORTS } else { ports });
        let destination = PacketEnd { ports, ..self.source };
        Self { icmp, source: self.destination.clone(), destination, ..*self }
    }

    fn cause_of(doubt: Doubt) -> String {
        doubt.for_asker()
    }

    fn selected_by(&self, rule: &PolicyRule) -> String {
        let ends = [("source", &rule.source, &self.source), ("destination", &rule.destination, &self.destination)];
        let named = ends.into_iter().filter_map(|(name, criteria, end)| {
            let filter = MemberFilter::of(criteria)?;
            let members = end.members.listed.iter().map(|(member, _)| member).filter(|member| filter.selects(member));
            let members = listed(members.map(|member| format!("the {} {}", member.kind, member.name)));
            (!members.is_empty()).then(|| format!("; the {name}'s selector matches {members}"))
        });
        named.collect()
    }
}
