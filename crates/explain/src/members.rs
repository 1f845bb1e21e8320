//! Finds the endpoints and network sets that have a packet's address: by a search for one question, and by an index for
//! many.

use std::{
    collections::{BTreeSet, HashMap, HashSet, hash_map::Entry},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use serval_calico::{
    Labels,
    rule::{PolicyRule, PortMatch},
};

use crate::{
    ClusterPolicy,
    address_test::SetMembers,
    endpoint::{LabelledEndpoint, Unreadable, endpoint_value},
    networks::{NetworkIndex, everywhere},
};

/// Of the objects that have a part of a network. With more, any selector may match that network.
const MAX_PARTS: usize = 256;

impl ClusterPolicy<'_> {
    /// For an address that no endpoint lists, which is `None`, only network sets count.
    pub(crate) fn members(&self, address: Option<IpAddr>, is_ipv6: bool) -> Result<SetMembers, Unreadable> {
        let mut all = self.network_sets.iter().map(|pair| self.endpoint(*pair)).collect::<Result<Vec<_>, _>>()?;
        match address {
            Some(address) => {
                all.retain(|set| set.has(address));
                all.extend(self.owners(address)?);
            }
            None => all.retain(|set| set.addresses().any(|first| first.is_ipv6() == is_ipv6)),
        }
        let has_all = |member: &LabelledEndpoint| address.is_some() || member.networks.contains(&everywhere(is_ipv6));
        let listed = all.into_iter().map(Arc::new).map(|member| (member.clone(), has_all(&member))).collect();
        Ok(SetMembers { listed, has_more: false })
    }
}

/// Objects that the rules cannot tell apart are one member, so 100,000 pods are usually a few hundred.
#[derive(Default)]
pub(crate) struct MemberIndex {
    members: Vec<Arc<LabelledEndpoint>>,
    places: NetworkIndex<u32>,
}

impl MemberIndex {
    /// It serves `rules` alone.
    pub(crate) fn new<'r>(
        cluster: &ClusterPolicy<'_>,
        rules: impl Iterator<Item = &'r PolicyRule>,
    ) -> Result<Self, Unreadable> {
        let (mut tested, mut is_needed) = (Vec::new(), false);
        for end in rules.flat_map(|rule| [&rule.source, &rule.destination]) {
            end.selector.iter().flatten().for_each(|selector| selector.list_labels(&mut tested));
            is_needed |= end.selector.iter().any(Option::is_some)
                || end.ports.iter().flatten().any(|port| matches!(port, PortMatch::Named(_)));
        }
        if !is_needed {
            return Ok(Self::default());
        }
        let tested = HashSet::<&str>::from_iter(tested);
        let (mut members, mut networks, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for pair in cluster.all_host_endpoints().chain(cluster.pods.iter().chain(&cluster.network_sets).copied()) {
            let mut value = endpoint_value(pair)?;
            let labels = Labels::from_iter(value.labels.iter().filter(|(name, _)| tested.contains(name)));
            let traits = (labels, std::mem::take(&mut value.profiles), std::mem::take(&mut value.ports));
            let place = match known.entry(traits) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    members.push(Arc::new(cluster.with_traits(pair.0, entry.key())?));
                    *entry.insert(members.len() as u32 - 1)
                }
            };
            networks.extend(value.networks().map(|network| (network, place)));
        }
        Ok(Self { members, places: NetworkIndex::new(networks) })
    }

    pub(crate) fn of(&self, network: IpNet) -> SetMembers {
        let mut inside = self.places.inside(network);
        let parts = BTreeSet::from_iter(inside.by_ref().take(MAX_PARTS));
        let wholes = self.places.holding(network).map(|place| (place, true));
        let all = wholes.chain(parts.into_iter().map(|place| (place, false)));
        let listed = all.map(|(place, has_all)| (self.members[*place as usize].clone(), has_all)).collect();
        SetMembers { listed, has_more: inside.next().is_some() }
    }
}
