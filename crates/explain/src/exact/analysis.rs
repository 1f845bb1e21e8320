//! One store's hosts and pods, and the verdicts of each.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    rc::Rc,
    sync::Arc,
};

use ipnet::IpNet;
use serval_calico::{Direction, PolicyName, Selector};
use serval_flows::PeerKind;
use serval_report::Translation;

use super::{
    addresses::{AddressSet, VERSIONS},
    hosts::{ForwardedPort, HostWalks, covers},
    inventory::{FleetPeer, FleetPeerId, Inventory, OwnAddress},
    masquerade::Masquerade,
    memo::Memo,
    services::{ServiceTraffic, TAKEN_BY_A_SERVICE},
    sets::{ConnectionSet, ConnectionSpace},
    sides::SideVerdicts,
    stopped::FilteredSenders,
    view::RuleSets,
    walks::{Passage, SetWalker},
};
use crate::{
    ClusterPolicy, HostFacts,
    directory::shared_labels,
    endpoint::Unreadable,
    firewall::Firewall,
    host::{HostSide, OWN_PODS},
    pod::{TUNNEL_PACKETS, TUNNELS},
    reader::PolicyReader,
};

/// The causes for which a node's policies make its pods' verdicts unknown, each with whether a denial stands.
type NodeDoubts = Rc<Result<Vec<(String, bool)>, Unreadable>>;

/// What every firewall of one store does. It works out only what is asked, and that once for all endpoints that the rules
/// cannot tell apart.
pub struct FleetAnalysis<'c> {
    pub(super) reader: PolicyReader<'c>,
    pub(super) facts: &'c BTreeMap<String, HostFacts>,
    pub(super) walker: SetWalker,
    /// The error says why nothing can be known of the host.
    hosts: Memo<FleetPeerId, Rc<Result<HostSide, String>>>,
    /// By class.
    pod_firewalls: Memo<u32, Result<Arc<Firewall>, Unreadable>>,
    node_doubts: Memo<Rc<str>, NodeDoubts>,
    tunnels: ConnectionSet,
    services: OnceCell<ServiceTraffic>,
    pub(super) masquerade: Memo<(), Rc<Masquerade>>,
    /// The addresses that a host or a pod has, and those that a host may have besides.
    pub(super) taken_addresses: Memo<(), AddressSet>,
    senders: Memo<(), Rc<FilteredSenders>>,
    sides: Memo<(FleetPeerId, bool, OwnAddress), SideVerdicts>,
}

impl<'c> FleetAnalysis<'c> {
    /// With `staged`, the staged policies are taken to be enforced, and the policies in it to be deleted.
    pub fn new(
        space: &ConnectionSpace,
        cluster: &'c ClusterPolicy<'c>,
        facts: &'c BTreeMap<String, HostFacts>,
        staged: Option<&'c [PolicyName]>,
    ) -> Self {
        let tunnels = TUNNELS.map(|(protocol, port)| {
            space.protocol(protocol).intersection(&port.map_or(ConnectionSet::all(), |port| space.ports(port..=port)))
        });
        Self {
            reader: PolicyReader::new(cluster, staged),
            facts,
            walker: SetWalker::new(RuleSets::new(space, Inventory::read(cluster, facts))),
            hosts: Memo::default(),
            pod_firewalls: Memo::default(),
            node_doubts: Memo::default(),
            tunnels: ConnectionSet::union_of(tunnels),
            services: OnceCell::new(),
            masquerade: Memo::default(),
            taken_addresses: Memo::default(),
            senders: Memo::default(),
            sides: Memo::default(),
        }
    }

    pub fn space(&self) -> &ConnectionSpace {
        &self.walker.sets.space
    }

    /// The hosts and Nodes, then the pods, then the network sets, each in the order of their names.
    pub fn peers(&self) -> impl Iterator<Item = (FleetPeerId, &FleetPeer)> {
        self.inventory().peers()
    }

    pub fn peer(&self, id: FleetPeerId) -> &FleetPeer {
        self.inventory().peer(id)
    }

    /// A host, a Node, or a pod as `namespace/name`.
    pub fn named(&self, name: &str) -> Option<FleetPeerId> {
        self.inventory().named(name)
    }

    /// Without those that it inherits. A host has those that all of its HostEndpoints have.
    pub fn labels(&self, id: FleetPeerId) -> BTreeMap<String, String> {
        let classes = self.peer(id).classes.iter();
        shared_labels(&Vec::from_iter(classes.map(|class| &self.inventory().class(*class).member.labels)))
    }

    /// Those of every kind, by their inherited labels too. Any one of its HostEndpoints selects a host.
    pub fn select(&self, selector: &Selector) -> Vec<FleetPeerId> {
        let selected = self.inventory().selected_by(self.space(), selector);
        let is_selected = |peer: &FleetPeer| peer.classes.iter().any(|class| selected.binary_search(class).is_ok());
        self.peers().filter(|(_, peer)| is_selected(peer)).map(|(id, _)| id).collect()
    }

    /// Their [networks](FleetPeer::networks).
    pub fn addresses_of(&self, peers: impl IntoIterator<Item = FleetPeerId>) -> AddressSet {
        self.space().networks(peers.into_iter().flat_map(|id| &self.peer(id).networks).copied())
    }

    /// The hosts, Nodes and pods that have any of these, in the order of the addresses. Several may have one.
    pub fn owners_in(&self, addresses: &AddressSet) -> Vec<(IpAddr, FleetPeerId)> {
        addresses.ranges().iter().flat_map(|range| self.inventory().owners_within(range)).copied().collect()
    }

    /// Those that have some addresses, and none but these.
    pub fn network_sets_in(&self, addresses: &AddressSet) -> Vec<FleetPeerId> {
        let ranges = OnceCell::new();
        let holds = |network: &IpNet| {
            addresses.contains(network.addr()) && {
                let ranges: &Vec<_> = ranges.get_or_init(|| addresses.ranges());
                let range = &ranges[ranges.partition_point(|range| *range.end() < network.addr())];
                range.contains(&network.network()) && range.contains(&network.broadcast())
            }
        };
        let sets = self.inventory().network_sets().filter(|(_, set)| !set.networks.is_empty());
        sets.filter(|(_, set)| set.networks.iter().all(holds)).map(|(id, _)| id).collect()
    }

    /// The pools from which pods get their addresses.
    pub fn pools(&self) -> Vec<IpNet> {
        self.reader.cluster.pools_of_pods().filter(|pool| !pool.disabled).map(|pool| pool.cidr).collect()
    }

    /// Every known address of a host or a pod, in order. A host also has an unlisted one for each IP version of which it has
    /// too many to report, or of which none is known because it has not reported.
    pub fn own_addresses(&self, id: FleetPeerId) -> Vec<OwnAddress> {
        let peer = self.peer(id);
        let mut own =
            Vec::from_iter(peer.addresses().filter(|_| peer.kind != PeerKind::NetworkSet).map(OwnAddress::from));
        if matches!(peer.kind, PeerKind::Host | PeerKind::Node) {
            let network = self.facts.get(&peer.name).and_then(|facts| facts.network.as_ref());
            let has_unlisted = |is_ipv6: &bool| match network {
                Some(network) => network.other_addresses.iter().any(|range| range.addr().is_ipv6() == *is_ipv6),
                None => !peer.addresses().any(|address| address.is_ipv6() == *is_ipv6),
            };
            own.extend(VERSIONS.into_iter().filter(has_unlisted).map(|is_ipv6| OwnAddress { is_ipv6, address: None }));
        }
        own.sort_unstable();
        own
    }

    /// All at which a peer's firewalls must be judged. Beyond [`Self::own_addresses`], a host has the link-local ones at which
    /// its neighbours reach it, and an unlisted one for an interface of which no address is known.
    pub fn reachable_addresses(&self, id: FleetPeerId) -> Vec<OwnAddress> {
        let (peer, own) = (self.peer(id), self.own_addresses(id));
        if !matches!(peer.kind, PeerKind::Host | PeerKind::Node) {
            return own;
        }
        let network = self.facts.get(&peer.name).and_then(|facts| facts.network.as_ref());
        let link_local = network.iter().flat_map(|network| &network.link_local).map(|address| (*address).into());
        let has_unlisted =
            |is_ipv6: &bool| own.is_empty() || network.is_none() && self.has_endpoint_without_address(id, *is_ipv6);
        let unlisted = VERSIONS.into_iter().filter(has_unlisted).map(|is_ipv6| OwnAddress { is_ipv6, address: None });
        BTreeSet::from_iter(own.iter().copied().chain(link_local).chain(unlisted)).into_iter().collect()
    }

    /// Whether none of a host's known addresses of one IP version leads to some HostEndpoint of it.
    fn has_endpoint_without_address(&self, id: FleetPeerId, is_ipv6: bool) -> bool {
        let Ok(host) = self.space().watch(|| self.host(id)) else { return false };
        let Ok(HostSide { interfaces, .. }) = &*host else { return false };
        let known = self.peer(id).addresses().filter(|address| address.is_ipv6() == is_ipv6);
        let reached = BTreeSet::from_iter(known.filter_map(|address| Some(&interfaces.of_address(address)?.name)));
        interfaces.any().into_iter().flatten().any(|endpoint| !endpoint.is_added() && !reached.contains(&endpoint.name))
    }

    /// The HostEndpoint of the interface that has a host's address. `None` if the operator has none for it.
    pub fn endpoint_at(&self, host: FleetPeerId, own: OwnAddress) -> Option<String> {
        let side = self.space().watch(|| self.host(host)).ok()?;
        let interfaces = &side.as_ref().as_ref().ok()?.interfaces;
        let filter = own.address.map_or(interfaces.everywhere(), |address| interfaces.of_address(address));
        filter.filter(|endpoint| !endpoint.is_added()).map(|endpoint| endpoint.name.clone())
    }

    /// What `explain` says of one side, for a host or a pod at one of its addresses.
    ///
    /// The sets have that address's IP version, and any address in its place, so that hosts that do the same have equal
    /// ones. They do not hold for a host's connections to itself, or for a pod's with its own node.
    pub fn side(&self, id: FleetPeerId, direction: Direction, own: OwnAddress) -> SideVerdicts {
        self.sides.get(self.space(), (id, direction == Direction::Egress, own), || {
            // One that has run out of a question's share may fit into the next one's, and is not kept.
            let side = self.find_side(id, direction, own);
            _ = self.space().spend(0);
            side
        })
    }

    fn find_side(&self, id: FleetPeerId, direction: Direction, own: OwnAddress) -> SideVerdicts {
        self.watching(own.is_ipv6, || {
            let peer = self.peer(id);
            let side = match &peer.node {
                Some(node) => self.side_of_pod(id, node, direction, own).map_err(|error| error.to_string())?,
                None => self.of_host(id, own.is_ipv6, &[direction], |host| host.side(direction, own))?,
            };
            let services = self.services();
            let taken = match (direction, own.address) {
                (Direction::Egress, _) => services.taken.clone(),
                (Direction::Ingress, Some(at)) => services.at(at, self.reader.cluster.nodes.contains_key(&*peer.name)),
                (Direction::Ingress, None) => ConnectionSet::default(),
            };
            Ok(self.walker.combiner.doubt(side, &taken, TAKEN_BY_A_SERVICE, false))
        })
    }

    /// Each of a host's NAT rules, at each address that it covers.
    pub fn forwarded_ports(&self, host: FleetPeerId) -> Vec<ForwardedPort> {
        let network = self.facts.get(&self.peer(host).name).and_then(|facts| facts.network.as_ref());
        let mut ports = Vec::new();
        for translation in network.iter().flat_map(|network| &network.translations) {
            // A NAT rule may be for an address that no interface has.
            let own = translation.address.map_or_else(|| self.own_addresses(host), |address| vec![address.into()]);
            ports.extend(own.into_iter().filter(|own| covers(translation, *own)).map(|own| ForwardedPort {
                translation: translation.clone(),
                own,
                verdicts: self.translated(host, own, translation),
            }));
        }
        ports
    }

    /// What a host does with the connections to one of its addresses that a NAT rule takes, as if it surely did. No set has
    /// any other protocol or port. [`Self::side`] is unknown wherever this differs from the verdict without that rule.
    pub fn translated(&self, host: FleetPeerId, own: OwnAddress, translation: &Translation) -> SideVerdicts {
        self.watching(own.is_ipv6, || {
            self.of_host(host, own.is_ipv6, &[Direction::Ingress], |host| {
                let nothing = SideVerdicts::unreadable(&ConnectionSet::default(), "");
                self.walker.combiner.choose(&host.taken_by(translation), host.translated(own, translation), nothing)
            })
        })
    }

    /// What a host does with the packets that it routes, if it does route any.
    pub fn routed(&self, host: FleetPeerId, is_ipv6: bool) -> SideVerdicts {
        let both = [Direction::Ingress, Direction::Egress];
        self.watching(is_ipv6, || self.of_host(host, is_ipv6, &both, |host| host.routed()))
    }

    /// The part of `admitted` that its sender's own egress denies, toward each address of `to` that has its IP version.
    /// `admitted` must have any destination, as the sets of a [side](Self::side) do.
    ///
    /// The first call works out the egress of every host and pod.
    pub fn stopped_by_egress(&self, to: &AddressSet, admitted: &ConnectionSet) -> ConnectionSet {
        let space = self.space();
        let side = |id, direction, own: IpAddr| self.side(id, direction, own.into());
        let read = || Rc::new(FilteredSenders::read(space, &self.inventory().owners, side));
        space.watch(|| self.senders.get(space, (), read).stopped(to, admitted)).unwrap_or(ConnectionSet::TOO_COMPLEX)
    }

    pub(super) fn inventory(&self) -> &Inventory {
        &self.walker.sets.inventory
    }

    pub(super) fn services(&self) -> &ServiceTraffic {
        self.services.get_or_init(|| ServiceTraffic::read(self.space(), self.reader.cluster, self.inventory()))
    }

    /// The error of `work` says why nothing can be known.
    fn watching(&self, is_ipv6: bool, work: impl FnOnce() -> Result<SideVerdicts, String>) -> SideVerdicts {
        let side = self.space().watch(|| {
            let side = self.inventory().unreadable.as_ref().map_or_else(work, |unreadable| Err(unreadable.to_string()));
            side.unwrap_or_else(|cause| SideVerdicts::unreadable(self.walker.all(is_ipv6), &cause))
        });
        side.unwrap_or_else(|_| SideVerdicts::too_complex())
    }

    /// Counts the work of finding some policies.
    fn reading<T>(&self, read: impl FnOnce(&PolicyReader<'c>) -> T) -> T {
        let found = read(&self.reader);
        _ = self.space().spend(self.reader.take_steps() / 4);
        found
    }

    pub(super) fn host(&self, id: FleetPeerId) -> Rc<Result<HostSide, String>> {
        let name = &self.peer(id).name;
        self.hosts
            .get(self.space(), id, || Rc::new(self.reading(|reader| HostSide::new(reader, name, self.facts.get(name)))))
    }

    pub(super) fn firewall_of_pod(&self, pod: FleetPeerId) -> Result<Arc<Firewall>, Unreadable> {
        let class = self.peer(pod).classes[0];
        let member = &self.inventory().class(class).member;
        self.pod_firewalls.get(self.space(), class, || self.reading(|reader| reader.firewall_of_pod(member)))
    }

    /// Adds the doubts that are not about policy. `directions` are those in which the host's peers are.
    fn of_host(
        &self,
        id: FleetPeerId,
        is_ipv6: bool,
        directions: &[Direction],
        walks: impl FnOnce(&HostWalks<'_>) -> SideVerdicts,
    ) -> Result<SideVerdicts, String> {
        let (host, name, space) = (self.host(id), &*self.peer(id).name, self.space());
        let host = host.as_ref().as_ref().map_err(String::clone)?;
        let mut side = walks(&HostWalks { walker: &self.walker, host, is_ipv6 });
        if let Some(cause) = self.facts.get(name).and_then(HostFacts::divergence) {
            side = self.walker.combiner.doubt(side, &ConnectionSet::all(), &cause, false);
        }
        if let Some(pods) = self.inventory().pods_on.get(name) {
            let pods = space.addresses(pods.iter().copied());
            let with_pods =
                |way: &Direction| if *way == Direction::Ingress { space.from(&pods) } else { space.to(&pods) };
            side = self.walker.combiner.doubt(
                side,
                &ConnectionSet::union_of(directions.iter().map(with_pods)),
                OWN_PODS,
                false,
            );
        }
        Ok(side)
    }

    fn side_of_pod(
        &self,
        pod: FleetPeerId,
        node: &Rc<str>,
        direction: Direction,
        own: OwnAddress,
    ) -> Result<SideVerdicts, Unreadable> {
        let combiner = &self.walker.combiner;
        let mut side = self.walker.walk(&*self.firewall_of_pod(pod)?, Passage::direct(direction, own));
        let doubts = self.node_doubts.get(self.space(), node.clone(), || {
            let worded = |(policy, can_only_drop)| {
                (format!("the policy {policy} also applies to what the pod's node forwards"), can_only_drop)
            };
            let policies = self.reading(|reader| reader.forward_policies_of(node));
            Rc::new(policies.map(|policies| policies.into_iter().map(worded).collect()))
        });
        for (cause, can_only_drop) in doubts.as_ref().as_ref().map_err(Clone::clone)? {
            side = combiner.doubt(side, &ConnectionSet::all(), cause, *can_only_drop);
        }
        Ok(if direction == Direction::Egress {
            combiner.doubt(side, &self.tunnels, TUNNEL_PACKETS, true)
        } else {
            side
        })
    }
}
