//! The connections that Services take, which no firewall meets as they were sent.

use std::net::IpAddr;

use serval_calico::value::ServiceFronts;

use super::{
    addresses::{AddressSet, number_of},
    diagram::Field,
    inventory::Inventory,
    memo::grouped,
    sets::{ConnectionSet, ConnectionSpace},
};
use crate::ClusterPolicy;

pub(super) const TAKEN_BY_A_SERVICE: &str = "a Service takes this traffic, and passes it to one of its pods";

pub(super) struct ServiceTraffic {
    /// All of it.
    pub(super) taken: ConnectionSet,
    /// The addresses of all that have a Node object.
    pub(super) nodes: AddressSet,
    /// What goes to the Services' own addresses, which are `fronts`.
    at_fronts: ConnectionSet,
    pub(super) fronts: AddressSet,
    /// With any destination.
    node_ports: ConnectionSet,
}

impl ServiceTraffic {
    pub(super) fn read(space: &ConnectionSpace, cluster: &ClusterPolicy<'_>, inventory: &Inventory) -> Self {
        let services = Vec::from_iter(cluster.services.iter().map(|(_, value)| ServiceFronts::read(value)));
        let ports = |ports: &[u16]| ConnectionSet::union_of(ports.iter().map(|port| space.ports(*port..=*port)));
        let outer =
            grouped(services.iter().flat_map(|it| it.outer_addresses.iter().map(|address| (&it.ports, *address))));
        let outer = outer.into_iter().map(|(listed, at)| ports(listed).intersection(&space.to(&space.addresses(at))));
        let inner = space.addresses(services.iter().flat_map(|it| &it.cluster_addresses).copied());
        let at_fronts = ConnectionSet::union_of(outer).union(&space.to(&inner));
        let node_ports = ConnectionSet::union_of(services.iter().map(|it| ports(&it.node_ports)));
        let is_a_node = |name: &str| cluster.nodes.contains_key(name);
        let nodes = inventory.owners.iter().filter(|(_, owner)| is_a_node(&inventory.peer(*owner).name));
        let nodes = space.addresses(nodes.map(|(address, _)| *address));
        let taken = node_ports.intersection(&space.to(&nodes)).union(&at_fronts);
        Self { taken, nodes, fronts: at_fronts.destinations(), at_fronts, node_ports }
    }

    /// What is taken of the connections to one address, which is left free.
    pub(super) fn at(&self, address: IpAddr, is_a_node: bool) -> ConnectionSet {
        let node_ports = if is_a_node { self.node_ports.clone() } else { ConnectionSet::default() };
        if !self.fronts.contains(address) && !self.fronts.is_too_complex() {
            return node_ports;
        }
        let own = |to: &ConnectionSet| to.follow(Field::Destination, number_of(address));
        self.at_fronts.rewrite(Field::Destination, own).union(&node_ports)
    }
}
