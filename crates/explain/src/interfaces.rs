//! Which of a host's HostEndpoints a packet may pass through.

use std::net::IpAddr;

use ipnet::IpNet;
use serval_report::Network;

use crate::endpoint::LabelledEndpoint;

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

/// The HostEndpoints of the routes that may lead to `peer`. No route decides for an address that every link has.
fn ways(routes: &[(IpNet, Option<String>)], peer: IpNet) -> impl Iterator<Item = &Option<String>> {
    let is_on_every_link = match peer {
        _ if peer.prefix_len() == 0 => false,
        IpNet::V4(peer) => peer.addr().is_unspecified() || peer.addr().is_broadcast(),
        IpNet::V6(peer) => peer.addr().is_unspecified() || peer.addr().is_unicast_link_local(),
    };
    let holding = routes.iter().filter(|(route, _)| route.contains(&peer));
    let longest = holding.map(|(route, _)| route.prefix_len()).max();
    let leads_there =
        move |route: &IpNet| peer.contains(route) || route.contains(&peer) && Some(route.prefix_len()) == longest;
    routes.iter().filter(move |(route, _)| !is_on_every_link && leads_there(route)).map(|(_, name)| name)
}
