//! Answers the tests of rules with sets of connections.

use std::{ops::RangeInclusive, ptr, rc::Rc};

use ipnet::IpNet;
use serval_calico::{Protocol, Selector, rule::PolicyRule};

use super::{
    addresses::VERSIONS,
    diagram::Field,
    inventory::{Inventory, OwnAddress, STEPS_FOR_A_KEPT_CLASS},
    memo::{Memo, grouped},
    sets::{ConnectionSet, ConnectionSpace},
};
use crate::{
    address_test::{AddressTest, End, MemberFilter, ServiceAddresses, ServiceBackends, SetMembers},
    matching::{Doubt, Match},
    networks::everywhere,
    packet::{PacketView, icmp_answer, icmp_of, is_port_in},
    rule,
};

/// What it costs to meet a rule, besides the operations on its sets.
const STEPS_FOR_A_RULE: u64 = 4;

/// The addresses that pass a test, in groups that each need one protocol and port, or none.
type PassingAddresses = Rc<[(ConnectionSet, Option<(Protocol, u16)>)]>;

/// The sets that one store's rules stand for. Rules are known by their place in memory, so each must outlive this.
pub(super) struct RuleSets {
    pub(super) space: ConnectionSpace,
    pub(super) inventory: Inventory,
    /// These have one set for each IP version.
    pub(super) versions: [ConnectionSet; 2],
    unanswered: [ConnectionSet; 2],
    pub(super) openers: ConnectionSet,
    with_ports: ConnectionSet,
    protocols: Memo<Protocol, ConnectionSet>,
    ports: Memo<(Field, RangeInclusive<u16>), ConnectionSet>,
    of_rules: Memo<(*const PolicyRule, ViewShape), Match<ConnectionSet>>,
    of_tests: Memo<(TestPlace, Field, bool), PassingAddresses>,
    of_classes: Memo<(Vec<u32>, Field, bool), ConnectionSet>,
}

/// Tells an [`AddressTest`] from every other.
#[derive(PartialEq, Eq, Hash)]
enum TestPlace {
    In(*const [IpNet]),
    Member(*const Selector, Option<*const Selector>, Option<*const str>),
    Backend(*const ServiceBackends, bool),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ViewShape {
    pub(super) is_ipv6: bool,
    pub(super) is_reply: bool,
    /// The first and the last port that a translation may give the destination.
    pub(super) to_ports: Option<(u16, u16)>,
}

/// An address that is the same for all connections, and that their sets therefore do not test.
pub(super) struct FixedAddress {
    addresses: IpNet,
    members: Rc<SetMembers>,
}

/// All connections of one IP version.
#[derive(Clone, Copy)]
pub(super) struct SetView<'v> {
    pub(super) sets: &'v RuleSets,
    pub(super) shape: ViewShape,
    /// For the source of the first packet, and for its destination.
    pub(super) fixed: [Option<&'v FixedAddress>; 2],
}

impl RuleSets {
    pub(super) fn new(space: &ConnectionSpace, inventory: Inventory) -> Self {
        let unanswered = |is_ipv6| (0..=u8::MAX).filter(move |kind| icmp_answer(is_ipv6, *kind).is_none());
        Self {
            space: space.clone(),
            inventory,
            versions: VERSIONS.map(|is_ipv6| space.version(is_ipv6)),
            unanswered: VERSIONS.map(|is_ipv6| space.icmp_types(is_ipv6, unanswered(is_ipv6), None)),
            openers: space.openers(),
            with_ports: space.with_ports(),
            protocols: Memo::default(),
            ports: Memo::default(),
            of_rules: Memo::default(),
            of_tests: Memo::default(),
            of_classes: Memo::default(),
        }
    }

    /// The view in which no address is fixed.
    pub(super) fn view(&self, is_ipv6: bool) -> SetView<'_> {
        SetView { sets: self, shape: ViewShape { is_ipv6, is_reply: false, to_ports: None }, fixed: [None; 2] }
    }

    pub(super) fn fix(&self, own: OwnAddress) -> FixedAddress {
        let addresses = own.address.map_or(everywhere(own.is_ipv6), IpNet::from);
        FixedAddress { addresses, members: self.inventory.members(own) }
    }

    fn passing(&self, test: AddressTest<'_>, field: Field, is_ipv6: bool) -> PassingAddresses {
        let of_members = |filter: MemberFilter<'_>, name: Option<&str>| {
            TestPlace::Member(filter.wanted, filter.unwanted.map(ptr::from_ref), name.map(ptr::from_ref))
        };
        let place = match test {
            AddressTest::In(networks) => TestPlace::In(networks),
            AddressTest::Member(filter) => of_members(filter, None),
            AddressTest::NamedPort(filter, name) => of_members(filter, Some(name)),
            AddressTest::Backend(backends) => TestPlace::Backend(backends, false),
            AddressTest::ServingBackend(backends) => TestPlace::Backend(backends, true),
        };
        let of_networks = |networks: Vec<IpNet>| self.space.in_networks(field, is_ipv6, networks.into_iter());
        let of_classes = |classes: Vec<u32>| {
            self.of_classes.get(&self.space, (classes.clone(), field, is_ipv6), || {
                _ = self.space.spend(classes.len() as u64 * STEPS_FOR_A_KEPT_CLASS);
                of_networks(classes.iter().flat_map(|class| &self.inventory.class(*class).networks).copied().collect())
            })
        };
        self.of_tests.get(&self.space, (place, field, is_ipv6), || match test {
            _ if self.space.spend(1).is_err() => [(ConnectionSet::TOO_COMPLEX, None)].into(),
            AddressTest::In(networks) => [(of_networks(networks.to_vec()), None)].into(),
            AddressTest::Member(filter) => [(of_classes(self.classes(filter)), None)].into(),
            AddressTest::NamedPort(filter, name) => {
                let ports = |class| self.inventory.class(class).member.ports_named(name).map(move |port| (port, class));
                let by_port = grouped(self.classes(filter).into_iter().flat_map(ports));
                by_port.into_iter().map(|(port, classes)| (of_classes(classes), Some(port))).collect()
            }
            AddressTest::Backend(backends) => [(of_networks(backends.networks_where(|_| true).collect()), None)].into(),
            AddressTest::ServingBackend(backends) => {
                let served = backends.entries().iter().flat_map(|(at, ports)| ports.iter().map(|port| (*port, *at)));
                grouped(served).into_iter().map(|(port, networks)| (of_networks(networks), Some(port))).collect()
            }
        })
    }

    fn classes(&self, MemberFilter { wanted, unwanted }: MemberFilter<'_>) -> Vec<u32> {
        let wanted = self.inventory.selected_by(&self.space, wanted);
        let unwanted = unwanted.map(|unwanted| self.inventory.selected_by(&self.space, unwanted)).unwrap_or_default();
        _ = self.space.spend(wanted.len() as u64 / 4);
        wanted.iter().copied().filter(|class| unwanted.binary_search(class).is_err()).collect()
    }
}

impl SetView<'_> {
    /// Whether one end of the packets in view is the destination of the first packets.
    fn is_destination(&self, end: End) -> bool {
        (end == End::Destination) != self.shape.is_reply
    }

    fn fixed_at(&self, end: End) -> Option<&FixedAddress> {
        self.fixed[usize::from(self.is_destination(end))]
    }
}

impl PacketView for SetView<'_> {
    type Set = ConnectionSet;

    fn is_ipv6(&self) -> bool {
        self.shape.is_ipv6
    }

    fn has_protocol(&self, protocol: Protocol) -> ConnectionSet {
        self.sets.protocols.get(&self.sets.space, protocol, || self.sets.space.protocol(protocol))
    }

    fn has_icmp(&self, kind: u8, code: Option<u8>) -> Match<ConnectionSet> {
        let ViewShape { is_ipv6, is_reply, .. } = self.shape;
        let is_it = |sent: &u8| if is_reply { icmp_answer(is_ipv6, *sent) == Some(kind) } else { *sent == kind };
        let surely = self.sets.space.icmp_types(is_ipv6, (0..=u8::MAX).filter(is_it), code);
        // The other version's ICMP has no type here.
        Match { surely, unsure: Some((Doubt::IcmpType, self.has_protocol(icmp_of(!is_ipv6)))) }
    }

    fn has_port_in(&self, end: End, range: &RangeInclusive<u16>) -> Match<ConnectionSet> {
        let RuleSets { space, ports, with_ports, .. } = self.sets;
        let field = match (self.is_destination(end), self.shape.to_ports) {
            (true, Some((first, last))) => {
                return is_port_in(&(first..=last), range).for_each().and(with_ports.clone().into());
            }
            (true, None) => Field::Port,
            (false, _) => Field::SourcePort,
        };
        ports.get(space, (field, range.clone()), || with_ports.intersection(&space.in_ports(field, range))).into()
    }

    fn has_address(&self, end: End, test: AddressTest<'_>) -> Match<ConnectionSet> {
        if let Some(FixedAddress { addresses, members }) = self.fixed_at(end) {
            let length = if let AddressTest::In(networks) = test { networks.len() / 8 } else { members.listed.len() };
            return match self.sets.space.spend(1 + length as u64) {
                Ok(()) => test.at(*addresses, members, |protocol, port| self.has_port(end, protocol, port)),
                Err(_) => ConnectionSet::TOO_COMPLEX.into(),
            };
        }
        let field = if self.is_destination(end) { Field::Destination } else { Field::Source };
        Match::any(self.sets.passing(test, field, self.shape.is_ipv6).iter().map(|(addresses, port)| {
            let on_port = port.map_or(Match::known(true), |(protocol, port)| self.has_port(end, protocol, port));
            on_port.and(addresses.clone().into())
        }))
    }

    fn unanswered(&self) -> ConnectionSet {
        self.sets.unanswered[usize::from(self.shape.is_ipv6)].clone()
    }

    fn messages(&self) -> ConnectionSet {
        self.sets.openers.complement()
    }

    fn replies(&self) -> Self {
        Self { shape: ViewShape { is_reply: true, ..self.shape }, ..*self }
    }

    fn cause_of(doubt: Doubt) -> String {
        match doubt {
            Doubt::Port => "it depends on the port that a NAT rule picks".to_owned(),
            other => other.for_asker(),
        }
    }

    fn remember(&self, rule: &PolicyRule, work_out: impl FnOnce() -> Match<ConnectionSet>) -> Match<ConnectionSet> {
        let no_services = ServiceAddresses::default();
        let mut fixed = rule::ends(rule).into_iter().filter(|(end, _)| self.fixed_at(*end).is_some());
        match self.sets.space.spend(STEPS_FOR_A_RULE) {
            Err(_) => ConnectionSet::TOO_COMPLEX.into(),
            _ if fixed.any(|(end, criteria)| AddressTest::all_of(criteria, end, &no_services).next().is_some()) => {
                work_out()
            }
            _ => self.sets.of_rules.get(&self.sets.space, (rule, self.shape), work_out),
        }
    }
}
