//! The connections of pods that arrive from their node's address.

use std::net::IpAddr;

use super::{
    addresses::{AddressSet, VERSIONS},
    diagram::Field,
    inventory::Inventory,
    memo::{Memo, grouped},
    sets::{ConnectionSet, ConnectionSpace},
};
use crate::ClusterPolicy;

pub(super) struct Masquerade {
    space: ConnectionSpace,
    /// Those that leave a pool that has `natOutgoing` for an address in no pool.
    pub(super) connections: ConnectionSet,
    /// The addresses from which they arrive.
    pub(super) fronts: AddressSet,
    /// Each of those, with the addresses of its pods.
    behind: Vec<(IpAddr, Vec<IpAddr>)>,
    behind_some: Memo<AddressSet, AddressSet>,
}

impl Masquerade {
    /// `nodes` are the addresses of the Nodes.
    pub(super) fn read(
        space: &ConnectionSpace,
        cluster: &ClusterPolicy<'_>,
        inventory: &Inventory,
        nodes: &AddressSet,
    ) -> Self {
        let pools = cluster.pools();
        let is_masqueraded = |address: &IpAddr| pools.iter().any(|pool| pool.masquerade && pool.cidr.contains(address));
        let pods =
            inventory.owners.chunk_by(|a, b| a.0 == b.0).filter(|same| is_masqueraded(&same[0].0)).filter_map(|same| {
                let node = same.iter().find_map(|(_, owner)| inventory.peer(*owner).node.as_deref())?;
                Some(((node, same[0].0.is_ipv6(), same.len() > 1), same[0].0))
            });
        let (mut all, mut sparing, mut behind) = (Vec::new(), Vec::new(), Vec::new());
        for ((node, is_ipv6, is_shared), pods) in grouped(pods) {
            all.extend(&pods);
            sparing.extend(pods.iter().filter(|_| !is_shared && cluster.spares_nodes(node)));
            // Where several have an address, nobody knows from where its connections arrive.
            behind.extend(cluster.masquerade_address(node, is_ipv6).filter(|_| !is_shared).map(|front| (front, pods)));
        }
        let outside = space.to(&space.networks(pools.iter().map(|pool| pool.cidr)).complement());
        let spared = space.from(&space.addresses(sparing)).intersection(&space.to(nodes));
        Self {
            space: space.clone(),
            connections: space.from(&space.addresses(all)).intersection(&outside).difference(&spared),
            fronts: space.addresses(behind.iter().map(|(front, _)| *front)),
            behind,
            behind_some: Memo::default(),
        }
    }

    /// The connections, as they are sent, that arrive as one of `arriving`. One whose new source is not known is in no such set.
    pub(super) fn as_sent(&self, arriving: &ConnectionSet) -> ConnectionSet {
        let of_version = |is_ipv6| {
            arriving.intersection(&self.space.version(is_ipv6)).rewrite(Field::Source, |sources| {
                let fronts = AddressSet::of_sources(is_ipv6, sources.clone()).intersection(&self.fronts);
                self.pods_behind(fronts).as_sources(is_ipv6).clone()
            })
        };
        let masqueraded = ConnectionSet::union_of(VERSIONS.map(of_version)).intersection(&self.connections);
        arriving.difference(&self.connections).union(&masqueraded)
    }

    fn pods_behind(&self, fronts: AddressSet) -> AddressSet {
        self.behind_some.get(&self.space, fronts.clone(), || {
            let behind = self.behind.iter().filter(|(front, _)| self.space.spend(1).is_ok() && fronts.contains(*front));
            self.space.addresses(behind.flat_map(|(_, pods)| pods).copied())
        })
    }
}
