//! Joins addresses into networks, where there are too many to list.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use ipnet::IpNet;
use serval_flows::address::{hull, widened};

use crate::evidence::RuleEvidence;

/// The lengths of IPv4's and IPv6's prefixes within which addresses are joined, tried in this order.
const BLOCKS: [(u8, u8); 5] = [(32, 128), (24, 64), (16, 48), (8, 32), (8, 8)];
/// The networks that are kept for one port while the answers come.
const MAX_KEPT: usize = 256;
/// The networks that a rule lists for one port.
const MAX_LISTED: usize = 32;
/// So many addresses of one subnet stand for their network, if they fill a quarter of it or are IPv6's.
const DENSE_ADDRESSES: usize = 8;

/// The /24 or /64 around it.
pub(crate) fn subnet(network: IpNet) -> IpNet {
    block(network, 1)
}

fn block(network: IpNet, level: usize) -> IpNet {
    widened(network, if network.addr().is_ipv4() { BLOCKS[level].0 } else { BLOCKS[level].1 })
}

/// Addresses, of which those in one block are joined once there are too many.
#[derive(Default)]
pub(crate) struct SeenNetworks {
    /// A place in `BLOCKS`.
    level: usize,
    by_block: BTreeMap<IpNet, (IpNet, RuleEvidence)>,
}

impl SeenNetworks {
    pub(crate) fn add(&mut self, network: IpNet, evidence: RuleEvidence) {
        self.insert(network, evidence);
        self.shrink_to(MAX_KEPT);
    }

    pub(crate) fn len(&self) -> usize {
        self.by_block.len()
    }

    pub(crate) fn into_networks(self) -> impl Iterator<Item = (IpNet, RuleEvidence)> {
        self.by_block.into_values()
    }

    fn insert(&mut self, network: IpNet, evidence: RuleEvidence) {
        let block = block(network, self.level);
        match self.by_block.get_mut(&block) {
            Some((joined, earlier)) => {
                *joined = hull(*joined, network);
                earlier.add(evidence);
            }
            None => _ = self.by_block.insert(block, (network, evidence)),
        }
    }

    fn shrink_to(&mut self, most: usize) {
        while self.len() > most && self.level + 1 < BLOCKS.len() {
            self.level += 1;
            mem::take(&mut self.by_block).into_values().for_each(|(network, evidence)| self.insert(network, evidence));
        }
    }
}

/// Whether these peers are the internet at large, because they are in `subnets` public subnets or more.
pub(crate) fn is_anywhere(networks: &BTreeMap<IpNet, RuleEvidence>, subnets: usize) -> bool {
    let public = networks.iter().filter(|(_, evidence)| evidence.is_public);
    let public = BTreeSet::from_iter(public.map(|(network, _)| subnet(*network)));
    public.len() >= subnets || public.iter().any(|network| network.prefix_len() < 8)
}

/// A short list of networks that hold all of these. Private and public addresses are never joined.
pub(crate) fn cover(networks: BTreeMap<IpNet, RuleEvidence>) -> Vec<(IpNet, RuleEvidence)> {
    let mut subnets = BTreeMap::<_, Vec<_>>::new();
    for (network, evidence) in networks {
        subnets.entry(subnet(network)).or_default().push((network, evidence));
    }
    let mut ranges = <[SeenNetworks; 2]>::default();
    for (subnet, members) in subnets {
        let whole = members.iter().map(|(network, _)| *network).reduce(hull).unwrap_or(subnet);
        let is_dense = members.len() >= DENSE_ADDRESSES
            && (whole.addr().is_ipv6() || 4 * members.len() as u64 >= 1 << (32 - whole.prefix_len()));
        for (network, evidence) in members {
            ranges[usize::from(evidence.is_public)].insert(if is_dense { whole } else { network }, evidence);
        }
    }
    ranges.iter_mut().for_each(|range| range.shrink_to(MAX_LISTED));
    let mut listed = Vec::from_iter(ranges.into_iter().flat_map(SeenNetworks::into_networks));
    listed.sort_by_key(|(network, _)| *network);
    let mut outermost = Vec::<(IpNet, RuleEvidence)>::new();
    for (network, evidence) in listed {
        match outermost.last_mut() {
            Some((outer, earlier)) if outer.contains(&network) => earlier.add(evidence),
            _ => outermost.push((network, evidence)),
        }
    }
    outermost
}
