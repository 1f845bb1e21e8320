//! Which of a host's HostEndpoints a packet may pass through.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serval_report::{Network, Translation};

use crate::endpoint::LabelledEndpoint;

/// The addresses that every link has, for which no route decides.
const ON_EVERY_LINK: [IpNet; 4] = [
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 32),
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::BROADCAST), 32),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 128),
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)), 10),
];

/// The HostEndpoint of an interface. `None` stands for an open interface.
pub(crate) type InterfaceFilter<'h> = Option<&'h LabelledEndpoint>;

/// Each list that it gives has at least one entry.
pub(crate) struct HostInterfaces {
    /// In the order of their names, and then those that the agent adds.
    pub(crate) endpoints: Vec<LabelledEndpoint>,
    /// `None` if the host has not reported it.
    pub(crate) network: Option<Network>,
}

impl HostInterfaces {
    pub(crate) fn everywhere(&self) -> InterfaceFilter<'_> {
        self.endpoints.iter().find(|endpoint| endpoint.is_on_every_interface())
    }

    pub(crate) fn loopback(&self) -> InterfaceFilter<'_> {
        self.endpoints.iter().find(|endpoint| endpoint.interface == "lo").or(self.everywhere())
    }

    pub(crate) fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.network.as_ref().is_some_and(|it| it.addresses.contains_key(&address))
    }

    /// Whether a translation may send a packet to the host itself.
    pub(crate) fn may_redirect(&self, translation: &Translation) -> bool {
        let may_be_own = |address| self.network.as_ref().is_some_and(|it| it.may_have_unlisted(address));
        translation.to_address.is_none_or(|address| self.is_own(address) || may_be_own(address))
    }

    pub(crate) fn may_forward(&self, translation: &Translation) -> bool {
        !translation.to_address.is_some_and(|address| self.is_own(address))
    }

    /// That of the interface which has one of the host's addresses, as far as that is known.
    pub(crate) fn of_address(&self, own: IpAddr) -> InterfaceFilter<'_> {
        match self.network.as_ref().and_then(|network| network.addresses.get(&own)) {
            Some(name) => self.named([name])[0],
            None => self.specific().find(|it| it.has(own)).map_or(self.everywhere(), |listing| self.winner(listing)),
        }
    }

    /// Two peers that are in the same of these networks are reached by the same interfaces.
    pub(crate) fn telling_networks(&self) -> impl Iterator<Item = IpNet> {
        let routes = self.network.iter().flat_map(|network| network.routes.iter().flatten());
        routes.map(|(route, _)| *route).chain(ON_EVERY_LINK)
    }

    /// Those by which a translated packet may leave.
    pub(crate) fn exits(&self, is_ipv6: bool) -> Vec<InterfaceFilter<'_>> {
        if self.is_unfiltered(is_ipv6) { vec![None] } else { self.any() }
    }

    /// Whether Felix has been told to leave this version of IP alone.
    pub(crate) fn is_unfiltered(&self, is_ipv6: bool) -> bool {
        is_ipv6 && self.network.as_ref().is_some_and(|network| network.has_unfiltered_ipv6)
    }

    /// Those that may be the one for a connection between the host's address `own` and `peer`.
    ///
    /// A host takes a packet for any of its addresses on any interface, so the way to the peer counts too.
    pub(crate) fn between(&self, own: Option<IpAddr>, peer: IpNet) -> Vec<InterfaceFilter<'_>> {
        if let Some(network) = &self.network {
            return match (own.and_then(|address| network.addresses.get(&address)), &network.routes) {
                (Some(name), Some(routes)) => self.named([name].into_iter().chain(ways(routes, peer))),
                // Only its own interface takes a link-local address, and that interface has another one too.
                _ if own.is_some_and(|own| network.link_local.contains(&own))
                    && network.other_addresses.is_empty()
                    && !network.addresses.is_empty() =>
                {
                    self.named(network.addresses.values())
                }
                _ => self.any(),
            };
        }
        if let Some(listing) = self.specific().find(|endpoint| own.is_some_and(|address| endpoint.has(address))) {
            return vec![self.winner(listing)];
        }
        let lists_others = |it: &LabelledEndpoint| it.addresses().any(|other| other.is_ipv6() == peer.addr().is_ipv6());
        let mut possible = Vec::from_iter(self.specific().filter(|it| !lists_others(it)).map(|it| self.winner(it)));
        if possible.is_empty() || self.everywhere().is_some_and(|it| !it.is_added()) {
            possible.push(self.everywhere());
        }
        possible
    }

    /// Those by which `peer` may be reached, where no address of the host gives a hint.
    pub(crate) fn toward(&self, peer: IpNet) -> Vec<InterfaceFilter<'_>> {
        let Some(Network { addresses, routes: Some(routes), .. }) = &self.network else { return self.any() };
        let mut names = Vec::from_iter(ways(routes, peer));
        if names.is_empty() {
            names.extend(routes.iter().map(|(_, name)| name).chain(addresses.values()));
        }
        if names.is_empty() { vec![self.everywhere()] } else { self.named(names) }
    }

    /// Those of all interfaces but loopback.
    pub(crate) fn any(&self) -> Vec<InterfaceFilter<'_>> {
        self.specific().map(|endpoint| self.winner(endpoint)).chain([self.everywhere()]).collect()
    }

    fn specific(&self) -> impl Iterator<Item = &LabelledEndpoint> {
        self.endpoints.iter().filter(|endpoint| !endpoint.is_on_every_interface() && endpoint.interface != "lo")
    }

    /// The first one wins an interface.
    fn winner(&self, of: &LabelledEndpoint) -> InterfaceFilter<'_> {
        self.specific().find(|it| it.name == of.name || !of.interface.is_empty() && it.interface == of.interface)
    }

    /// `names` are as a [`Network`] has them. Each filter comes once.
    fn named<'n>(&self, names: impl IntoIterator<Item = &'n Option<String>>) -> Vec<InterfaceFilter<'_>> {
        let mut filters = Vec::<InterfaceFilter<'_>>::new();
        for name in names {
            let filter = self.specific().find(|it| Some(&it.name) == name.as_ref()).or(self.everywhere());
            if !filters.iter().any(|known| known.map(|it| &it.name) == filter.map(|it| &it.name)) {
                filters.push(filter);
            }
        }
        filters
    }
}

/// The HostEndpoints of the routes that may lead to `peer`.
fn ways(routes: &[(IpNet, Option<String>)], peer: IpNet) -> impl Iterator<Item = &Option<String>> {
    let is_on_every_link = peer.prefix_len() > 0 && ON_EVERY_LINK.iter().any(|network| network.contains(&peer.addr()));
    let holding = routes.iter().filter(|(route, _)| route.contains(&peer));
    let longest = holding.map(|(route, _)| route.prefix_len()).max();
    let leads_there =
        move |route: &IpNet| peer.contains(route) || route.contains(&peer) && Some(route.prefix_len()) == longest;
    routes.iter().filter(move |(route, _)| !is_on_every_link && leads_there(route)).map(|(_, name)| name)
}
