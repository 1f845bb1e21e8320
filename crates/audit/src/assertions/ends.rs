//! One end of an assertion's connections, in parts that can each be judged at once.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv6Addr},
};

use ipnet::{IpNet, Ipv6Net};
use serval_calico::Direction;
use serval_explain::exact::{AddressSet, FleetAnalysis, FleetPeerId, OwnAddress, SideVerdicts};
use serval_flows::PeerKind;

use super::peers::ChosenPeers;

const LINK_LOCAL: IpNet = IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10));

pub(super) struct EndPart {
    /// For an address that nothing lists, these are all that it may be.
    pub addresses: AddressSet,
    /// Those that the other end can have.
    pub reach: AddressSet,
    /// `None` where each address tells whose firewall is meant.
    pub hosts: Option<HostsAtAddress>,
}

/// Hosts that have the same verdicts at an address which is not listed, or which others have too.
pub(super) struct HostsAtAddress {
    /// A link-local address counts as unlisted, since `explain` finds no host by it.
    pub own: OwnAddress,
    is_link_local: bool,
    /// Whether no address of theirs is known at all.
    are_addressless: bool,
    pub side: SideVerdicts,
    pub ids: Vec<FleetPeerId>,
}

impl EndPart {
    pub fn is_unlisted(&self) -> bool {
        self.hosts.as_ref().is_some_and(|hosts| hosts.own.address.is_none())
    }

    /// An IP version counts if an end is known to have it. Hosts of which nothing is known use IPv4, as in `explain`.
    pub fn meets(&self, other: &Self) -> bool {
        let (Some(one), Some(other)) = (&self.hosts, &other.hosts) else { return true };
        let is_itself = one.ids.len() == 1 && one.ids == other.ids;
        let is_known = one.own.address.or(other.own.address).is_some();
        let is_assumed = !one.own.is_ipv6 && one.are_addressless && other.are_addressless;
        one.own.is_ipv6 == other.own.is_ipv6 && !is_itself && (is_known || is_assumed)
    }
}

pub(super) struct EndBuilder<'a, 'c> {
    analysis: &'a FleetAnalysis<'c>,
    /// The addresses that have one owner.
    sole_owners: HashMap<IpAddr, FleetPeerId>,
}

impl<'a, 'c> EndBuilder<'a, 'c> {
    pub fn new(analysis: &'a FleetAnalysis<'c>) -> Self {
        let owners = analysis.owners_in(&AddressSet::all());
        let sole = owners.chunk_by(|one, next| one.0 == next.0).filter(|same| same.len() == 1);
        Self { analysis, sole_owners: sole.map(|same| same[0]).collect() }
    }

    /// A host stands for the addresses that `explain` takes for its name or, with `has_all`, for all that it may have.
    pub fn parts(
        &self,
        wanted: &ChosenPeers,
        except: &ChosenPeers,
        direction: Direction,
        has_all: bool,
    ) -> Vec<EndPart> {
        let (analysis, space) = (self.analysis, self.analysis.space());
        let of_excepted = except.endpoints.iter().flat_map(|id| analysis.own_addresses(*id));
        let excepted = space.addresses(of_excepted.filter_map(|own| own.address)).union(&except.addresses);
        // Such a host has one of the addresses of strangers, but may stop what a stranger would not.
        let addressless = analysis.peers().take_while(|(_, peer)| matches!(peer.kind, PeerKind::Host | PeerKind::Node));
        let addressless = addressless.filter(|(_, peer)| wanted.has_anyone && !has_all && peer.networks.is_empty());
        let ids = wanted.endpoints.iter().copied().chain(addressless.map(|(id, _)| id));

        let (mut sole, mut groups, mut places) = (Vec::new(), Vec::<HostsAtAddress>::new(), HashMap::new());
        for id in ids.filter(|id| !except.endpoints.contains(id)) {
            let networks = &analysis.peer(id).networks;
            let are_addressless = networks.is_empty();
            let is_named = |own: &OwnAddress| own.address.is_some_and(|address| networks.contains(&address.into()));
            for own in self
                .own_addresses(id, has_all && direction == Direction::Ingress)
                .filter(|own| has_all || are_addressless || is_named(own))
            {
                match own.address {
                    Some(address) if except.addresses.contains(address) => {}
                    Some(address) if self.sole_owners.get(&address) == Some(&id) => sole.push(address),
                    _ => {
                        let side = analysis.side(id, direction, own);
                        let is_link_local = own.address.is_some_and(|address| LINK_LOCAL.contains(&address));
                        let own = OwnAddress { address: own.address.filter(|_| !is_link_local), ..own };
                        let key = (own, is_link_local, are_addressless, side.clone());
                        let place = *places.entry(key).or_insert(groups.len());
                        if place == groups.len() {
                            groups.push(HostsAtAddress { own, is_link_local, are_addressless, side, ids: Vec::new() });
                        }
                        groups[place].ids.push(id);
                    }
                }
            }
        }
        let mut by_own = BTreeMap::new();
        let of_group = |hosts: HostsAtAddress| {
            let reach = if hosts.is_link_local {
                space.networks([LINK_LOCAL])
            } else {
                AddressSet::of_version(hosts.own.is_ipv6)
            };
            let addresses = by_own.entry(hosts.own).or_insert_with_key(|own| match own.address {
                Some(address) => space.addresses([address]),
                None => analysis.unlisted_addresses(own.is_ipv6).difference(&except.addresses),
            });
            EndPart { addresses: addresses.intersection(&reach), reach, hosts: Some(hosts) }
        };
        let addresses = wanted.addresses.difference(&excepted).union(&space.addresses(sole));
        [EndPart { addresses, reach: AddressSet::all(), hosts: None }]
            .into_iter()
            .chain(groups.into_iter().map(of_group))
            .collect()
    }

    fn own_addresses(&self, id: FleetPeerId, with_link_local: bool) -> impl Iterator<Item = OwnAddress> {
        let own = self.analysis.own_addresses(id);
        let is_wanted = move |it: &OwnAddress| with_link_local || it.address.is_none() || own.contains(it);
        self.analysis.reachable_addresses(id).into_iter().filter(is_wanted)
    }
}
