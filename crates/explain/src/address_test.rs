//! What a rule can ask of the address at one end of a packet.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serval_calico::{
    Protocol, Selector,
    rule::{Criteria, PortMatch},
};

use crate::{
    ClusterPolicy,
    endpoint::LabelledEndpoint,
    matching::{Doubt, Match, PacketSet},
    networks::NetworkIndex,
};

type ServedPorts = Vec<(Protocol, u16)>;
/// The addresses of a Service, each with the ports that it serves.
pub(crate) type ServiceBackends = NetworkIndex<ServedPorts>;
/// Those of each Service that some rules name, by `namespace/name`.
pub(crate) type ServiceAddresses = HashMap<String, Arc<ServiceBackends>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Source,
    Destination,
}

/// All that can put an end's address into a selector's set.
#[derive(Debug, Default)]
pub(crate) struct SetMembers {
    /// Each with whether it has every address that the end may have.
    pub(crate) listed: Vec<(Arc<LabelledEndpoint>, bool)>,
    /// More than those have some of the addresses.
    pub(crate) has_more: bool,
}

/// The endpoints and network sets that one selector selects, and another does not.
#[derive(Clone, Copy)]
pub(crate) struct MemberFilter<'r> {
    pub(crate) wanted: &'r Selector,
    pub(crate) unwanted: Option<&'r Selector>,
}

#[derive(Clone, Copy)]
pub(crate) enum AddressTest<'r> {
    /// It is in one of these networks.
    In(&'r [IpNet]),
    /// A member has it.
    Member(MemberFilter<'r>),
    /// A member has it, and gives this name to the end's port.
    NamedPort(MemberFilter<'r>, &'r str),
    Backend(&'r ServiceBackends),
    /// It is a backend's, which serves the end's port.
    ServingBackend(&'r ServiceBackends),
}

impl<'r> MemberFilter<'r> {
    /// With both selectors, one member must pass both. `None` without a positive one.
    pub(crate) fn of(criteria: &'r Criteria) -> Option<Self> {
        let [wanted, unwanted] = &criteria.selector;
        Some(Self { wanted: wanted.as_ref()?, unwanted: unwanted.as_ref() })
    }

    /// That of either selector, with whether it is negated. A negated one alone must select no member that has the address.
    pub(crate) fn of_selectors(criteria: &'r Criteria) -> Option<(Self, bool)> {
        let alone = || criteria.selector[1].as_ref().map(|wanted| (Self { wanted, unwanted: None }, true));
        Self::of(criteria).map(|filter| (filter, false)).or_else(alone)
    }

    /// The members whose ports a name stands for.
    pub(crate) fn of_ports(criteria: &'r Criteria) -> Self {
        static EVERYTHING: Selector = Selector::All;
        Self::of(criteria).unwrap_or(Self { wanted: &EVERYTHING, unwanted: None })
    }

    pub(crate) fn selects(self, member: &LabelledEndpoint) -> bool {
        member.is_selected_by(self.wanted) && !self.unwanted.is_some_and(|unwanted| member.is_selected_by(unwanted))
    }
}

impl<'r> AddressTest<'r> {
    pub(crate) fn of_service(criteria: &Criteria, end: End, services: &'r ServiceAddresses) -> Option<Self> {
        Some(match (services.get(&criteria.service()?), end) {
            (None, _) => Self::In(&[]),
            (Some(backends), End::Source) => Self::Backend(backends),
            (Some(backends), End::Destination) => Self::ServingBackend(backends),
        })
    }

    /// All that `criteria` asks of an address.
    pub(crate) fn all_of(
        criteria: &'r Criteria,
        end: End,
        services: &'r ServiceAddresses,
    ) -> impl Iterator<Item = Self> {
        let nets = criteria.nets.iter().filter(|nets| !nets.is_empty()).map(|nets| Self::In(nets));
        let names = criteria.ports.iter().flatten().filter_map(move |port| match port {
            PortMatch::Named(name) => Some(Self::NamedPort(MemberFilter::of_ports(criteria), name)),
            PortMatch::Range(_) => None,
        });
        let selectors = MemberFilter::of_selectors(criteria).map(|(filter, _)| Self::Member(filter));
        nets.chain(names).chain(selectors).chain(Self::of_service(criteria, end, services))
    }

    /// For an end whose address is one of `addresses`. `has_port` tests its port and its protocol.
    pub(crate) fn at<S: PacketSet>(
        self,
        addresses: IpNet,
        members: &SetMembers,
        has_port: impl Fn(Protocol, u16) -> Match<S>,
    ) -> Match<S> {
        let partly = || Match::unknown(Doubt::Address);
        let of_members = |test: &dyn Fn(&LabelledEndpoint) -> Match<S>| {
            let listed = members.listed.iter();
            let listed =
                listed.map(|(member, has_all)| if *has_all { test(member) } else { test(member).and(partly()) });
            Match::any(listed.chain(members.has_more.then(partly)))
        };
        let of_backends = |backends: &ServiceBackends, test: &dyn Fn(&ServedPorts) -> Match<S>| {
            let mut parts = backends.inside(addresses).map(|ports| partly().and(test(ports)));
            let part = parts.find(|found| !found.is_no());
            // Over a set of packets, later parts may serve other ports than the first.
            let later = part.as_ref().is_some_and(|part| part.possibly() != S::whole(true)).then_some(parts);
            Match::any(backends.holding(addresses).map(test).chain(part).chain(later.into_iter().flatten()))
        };
        match self {
            Self::In(networks) => Match::any(networks.iter().map(|network| match network.contains(&addresses) {
                false if addresses.contains(network) => partly(),
                found => Match::known(found),
            })),
            Self::Member(filter) => of_members(&|member| Match::known(filter.selects(member))),
            Self::NamedPort(filter, name) => of_members(&|member| {
                let ports = member.ports_named(name).filter(|_| filter.selects(member));
                Match::any(ports.map(|(protocol, port)| has_port(protocol, port)))
            }),
            Self::Backend(backends) => of_backends(backends, &|_| Match::known(true)),
            Self::ServingBackend(backends) => of_backends(backends, &|ports| {
                Match::any(ports.iter().map(|&(protocol, port)| has_port(protocol, port)))
            }),
        }
    }
}

impl ClusterPolicy<'_> {
    pub(crate) fn backends_of(&self, service: &str) -> ServiceBackends {
        let mut entries = Vec::new();
        for slice in self.slices_of(service) {
            let ports = slice.ports.into_iter().flatten();
            let ports = ports.filter_map(|it| it.protocol.as_deref().unwrap_or("TCP").parse().ok().zip(it.port));
            let ports = Vec::from_iter(ports);
            let addresses = slice.endpoints.into_iter().flatten().flat_map(|endpoint| endpoint.addresses);
            let addresses = addresses.filter_map(|text| text.parse::<IpAddr>().ok());
            entries.extend(addresses.map(|address| (address.into(), ports.clone())));
        }
        NetworkIndex::new(entries)
    }
}
