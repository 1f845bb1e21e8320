//! The hosts, pods and network sets of a store, each parsed once. Those with the same traits form a *class*, which no
//! selector can part.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map::Entry},
    net::IpAddr,
    ops::RangeInclusive,
    rc::Rc,
    sync::Arc,
};

use foldhash::fast::RandomState;
use ipnet::IpNet;
use serval_calico::{Selector, selector::LabelTest};
use serval_flows::PeerKind;

use super::{addresses::VERSIONS, sets::ConnectionSpace};
use crate::{
    ClusterPolicy, HostFacts,
    address_test::SetMembers,
    cluster::Pair,
    endpoint::{EndpointTraits, LabelledEndpoint, Unreadable, endpoint_value, identify},
    networks::{NetworkIndex, everywhere},
    peer::{named_addresses, owning_hosts},
};

/// What each class in a list counts as, so that the budget also bounds the memory of such lists.
pub(super) const STEPS_FOR_A_KEPT_CLASS: u64 = 2;

/// A peer of one analysis.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FleetPeerId(u32);

/// A host, a Node, a pod or a network set.
#[derive(Debug)]
pub struct FleetPeer {
    pub kind: PeerKind,
    /// A pod's is `namespace/name`.
    pub name: String,
    /// What its name stands for in `explain`, or a network set's networks. It is empty if no address is known.
    pub networks: Vec<IpNet>,
    /// A pod's.
    pub node: Option<Rc<str>>,
    /// One for each of its endpoints.
    pub(super) classes: Vec<u32>,
    /// Where `networks` are not all of a host's addresses, these are the others.
    further: Vec<IpAddr>,
}

/// An address of a host or a pod.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnAddress {
    pub is_ipv6: bool,
    /// `None` stands for any that nothing lists.
    pub address: Option<IpAddr>,
}

impl From<IpAddr> for OwnAddress {
    fn from(address: IpAddr) -> Self {
        Self { is_ipv6: address.is_ipv6(), address: Some(address) }
    }
}

impl FleetPeer {
    /// Of a host or a pod.
    pub(super) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.networks.iter().map(IpNet::addr).chain(self.further.iter().copied())
    }
}

pub(super) struct EndpointClass {
    /// It stands for all of them.
    pub(super) member: Arc<LabelledEndpoint>,
    pub(super) networks: Vec<IpNet>,
}

/// The classes that have each value of one label.
type ClassesByValue = HashMap<String, Vec<u32>>;

#[derive(Default)]
pub(super) struct Inventory {
    /// The hosts and Nodes, then the pods, then the network sets, each in the order of their names.
    peers: Vec<FleetPeer>,
    pub(super) classes: Vec<EndpointClass>,
    /// Who has each address, as `explain` tells. It is sorted, and an address may have several.
    pub(super) owners: Vec<(IpAddr, FleetPeerId)>,
    /// The addresses of each node's pods.
    pub(super) pods_on: HashMap<Rc<str>, Vec<IpAddr>>,
    /// The first value that cannot be read. Any selector might select it.
    pub(super) unreadable: Option<Unreadable>,
    classes_at: NetworkIndex<u32>,
    /// For an address that nothing lists, in each IP version.
    of_unlisted: [Rc<SetMembers>; 2],
    by_label: RefCell<HashMap<String, ClassesByValue>>,
    selected: RefCell<HashMap<Selector, Rc<[u32]>>>,
}

/// Why a peer may have an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Title {
    Listed,
    Claimed,
    /// It is a pod's or a Node's.
    Certain,
}

#[derive(Default)]
struct InventoryBuilder {
    inventory: Inventory,
    classes: HashMap<EndpointTraits, u32, RandomState>,
    titles: Vec<(IpAddr, Title, FleetPeerId)>,
}

impl InventoryBuilder {
    /// Returns its class and its networks.
    fn endpoint(&mut self, cluster: &ClusterPolicy<'_>, pair: Pair<'_>) -> Option<(u32, Vec<IpNet>)> {
        let classes = &mut self.inventory.classes;
        let mut read = || {
            let value = endpoint_value(pair)?;
            let networks = Vec::from_iter(value.networks());
            let class = match self.classes.entry((value.labels, value.profiles, value.ports)) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    let member = Arc::new(cluster.with_traits(pair.0, entry.key())?);
                    classes.push(EndpointClass { member, networks: Vec::new() });
                    *entry.insert(classes.len() as u32 - 1)
                }
            };
            classes[class as usize].networks.extend(&networks);
            Ok((class, networks))
        };
        read().map_err(|unreadable: Unreadable| self.inventory.unreadable.get_or_insert(unreadable)).ok()
    }

    fn entitle(&mut self, title: Title, addresses: impl Iterator<Item = IpAddr>) {
        let next = FleetPeerId(self.inventory.peers.len() as u32);
        self.titles.extend(addresses.map(|address| (address, title, next)));
    }

    fn host(&mut self, cluster: &ClusterPolicy<'_>, name: &str, facts: Option<&HostFacts>) {
        let endpoints = cluster.pairs_of(name).filter_map(|pair| self.endpoint(cluster, pair));
        let (classes, networks): (Vec<_>, Vec<_>) = endpoints.unzip();
        let listed = BTreeSet::from_iter(networks.iter().flatten().map(IpNet::addr));
        let claimed = || facts.into_iter().flat_map(HostFacts::addresses).map(|(address, _)| *address);
        let as_node = cluster.node_addresses(name).unwrap_or_default();
        self.entitle(Title::Listed, listed.iter().copied());
        self.entitle(Title::Claimed, claimed());
        self.entitle(Title::Certain, as_node.iter().copied());
        let all = BTreeSet::from_iter(listed.iter().chain(&as_node).copied().chain(claimed()));
        let named = named_addresses(listed, facts, &as_node);
        let labels = Vec::from_iter(classes.iter().map(|class| &self.inventory.class(*class).member.labels));
        let peer = FleetPeer {
            kind: cluster.kind_of_host(name, &labels),
            name: name.to_owned(),
            further: all.into_iter().filter(|address| named.binary_search(address).is_err()).collect(),
            networks: named.into_iter().map(IpNet::from).collect(),
            node: None,
            classes,
        };
        self.inventory.peers.push(peer);
    }

    fn pods_or_sets(&mut self, cluster: &ClusterPolicy<'_>, kind: PeerKind, pairs: &[Pair<'_>]) {
        let mut nodes = HashSet::<Rc<str>>::new();
        let mut named = Vec::from_iter(pairs.iter().map(|pair| (identify(pair.0), *pair)));
        named.sort_unstable_by(|((_, _, a), pair), ((_, _, b), other)| a.cmp(b).then_with(|| pair.0.cmp(other.0)));
        for ((_, node, name), pair) in named {
            let Some((class, networks)) = self.endpoint(cluster, pair) else { continue };
            let node = (kind == PeerKind::Pod).then(|| nodes.get(&*node).cloned().unwrap_or_else(|| node.into()));
            if let Some(node) = &node {
                nodes.insert(node.clone());
                self.entitle(Title::Certain, networks.iter().map(IpNet::addr));
                self.inventory.pods_on.entry(node.clone()).or_default().extend(networks.iter().map(IpNet::addr));
            }
            let peer = FleetPeer { kind, name: name.into(), networks, node, classes: vec![class], further: Vec::new() };
            self.inventory.peers.push(peer);
        }
    }

    fn finish(self) -> Inventory {
        let Self { mut inventory, mut titles, .. } = self;
        titles.sort_unstable();
        for same in titles.chunk_by(|a, b| a.0 == b.0) {
            if let [(address, _, owner)] = *same {
                inventory.owners.push((address, owner));
                continue;
            }
            let with = |title| BTreeSet::from_iter(same.iter().filter(|it| it.1 == title).map(|it| it.2));
            let is_a_pods = same.iter().any(|(.., peer)| inventory.peer(*peer).kind == PeerKind::Pod);
            let mut owners = owning_hosts(with(Title::Listed), with(Title::Claimed), is_a_pods);
            owners.extend(with(Title::Certain));
            inventory.owners.extend(owners.into_iter().map(|owner| (same[0].0, owner)));
        }
        let placed =
            (0..).zip(&inventory.classes).flat_map(|(at, class)| class.networks.iter().map(move |it| (*it, at)));
        inventory.classes_at = NetworkIndex::new(placed.collect());
        inventory.of_unlisted = VERSIONS.map(|is_ipv6| {
            let has_some = |set: &&FleetPeer| set.networks.iter().any(|network| network.addr().is_ipv6() == is_ipv6);
            let sets = inventory.peers.iter().filter(|peer| peer.kind == PeerKind::NetworkSet).filter(has_some);
            let classes =
                BTreeSet::from_iter(sets.map(|set| (set.classes[0], set.networks.contains(&everywhere(is_ipv6)))));
            let listed = classes.into_iter().map(|(class, has_all)| (inventory.class(class).member.clone(), has_all));
            Rc::new(SetMembers { listed: listed.collect(), has_more: false })
        });
        inventory
    }
}

impl Inventory {
    pub(super) fn read(cluster: &ClusterPolicy<'_>, facts: &BTreeMap<String, HostFacts>) -> Self {
        let mut builder = InventoryBuilder::default();
        let with_endpoints = cluster.host_endpoints.keys().map(|name| &**name);
        for name in
            BTreeSet::from_iter(with_endpoints.chain(cluster.node_names()).chain(facts.keys().map(String::as_str)))
        {
            builder.host(cluster, name, facts.get(name));
        }
        builder.pods_or_sets(cluster, PeerKind::Pod, &cluster.pods);
        builder.pods_or_sets(cluster, PeerKind::NetworkSet, &cluster.network_sets);
        builder.finish()
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = (FleetPeerId, &FleetPeer)> {
        (0..).map(FleetPeerId).zip(&self.peers)
    }

    pub(super) fn network_sets(&self) -> impl Iterator<Item = (FleetPeerId, &FleetPeer)> {
        let start = self.peers.partition_point(|peer| peer.kind != PeerKind::NetworkSet);
        (start as u32..).map(FleetPeerId).zip(&self.peers[start..])
    }

    pub(super) fn peer(&self, id: FleetPeerId) -> &FleetPeer {
        &self.peers[id.0 as usize]
    }

    pub(super) fn class(&self, class: u32) -> &EndpointClass {
        &self.classes[class as usize]
    }

    pub(super) fn named(&self, name: &str) -> Option<FleetPeerId> {
        let among =
            |kind| self.peers.binary_search_by(|peer| (peer.kind.max(PeerKind::Node), &*peer.name).cmp(&(kind, name)));
        among(PeerKind::Node).or_else(|_| among(PeerKind::Pod)).ok().map(|at| FleetPeerId(at as u32))
    }

    pub(super) fn owners_within(&self, range: &RangeInclusive<IpAddr>) -> &[(IpAddr, FleetPeerId)] {
        let from_start = &self.owners[self.owners.partition_point(|(address, _)| address < range.start())..];
        &from_start[..from_start.partition_point(|(address, _)| address <= range.end())]
    }

    pub(super) fn classes_at(&self, address: IpAddr) -> impl Iterator<Item = u32> {
        self.classes_at.holding(address.into()).copied()
    }

    /// All that can put the address into a selector's set. For an unlisted one, only network sets count.
    pub(super) fn members(&self, own: OwnAddress) -> Rc<SetMembers> {
        let Some(address) = own.address else { return self.of_unlisted[usize::from(own.is_ipv6)].clone() };
        let listed = self.classes_at(address).map(|class| (self.class(class).member.clone(), true));
        Rc::new(SetMembers { listed: listed.collect(), has_more: false })
    }

    /// The classes that a selector selects, in order.
    pub(super) fn selected_by(&self, space: &ConnectionSpace, selector: &Selector) -> Rc<[u32]> {
        if let Some(known) = self.selected.borrow().get(selector) {
            return known.clone();
        }
        let mut classes = self.candidates(space, selector).unwrap_or_else(|| (0..self.classes.len() as u32).collect());
        classes.sort_unstable();
        classes.dedup();
        let tests = classes.len() as u64 * selector.tests();
        classes.retain(|class| self.class(*class).member.is_selected_by(selector));
        // A walk ends soon after the budget has, and anybody else gets the right answer all the same.
        _ = space.spend(tests / 4 + classes.len() as u64 * STEPS_FOR_A_KEPT_CLASS);
        let classes = Rc::<[u32]>::from(classes);
        self.selected.borrow_mut().insert(selector.clone(), classes.clone());
        classes
    }

    /// At least those that it selects. `None` where that may be any.
    fn candidates(&self, space: &ConnectionSpace, selector: &Selector) -> Option<Vec<u32>> {
        match selector {
            Selector::Label(name, LabelTest::In(values)) => {
                let mut by_label = self.by_label.borrow_mut();
                let by_value = by_label.entry(name.to_string()).or_insert_with(|| {
                    _ = space.spend(self.classes.len() as u64);
                    self.by_value(name)
                });
                Some(values.iter().filter_map(|value| by_value.get(&**value)).flatten().copied().collect())
            }
            Selector::And(terms) => terms.iter().filter_map(|term| self.candidates(space, term)).min_by_key(Vec::len),
            Selector::Or(terms) => {
                Some(terms.iter().map(|term| self.candidates(space, term)).collect::<Option<Vec<_>>>()?.concat())
            }
            Selector::All | Selector::Label(..) | Selector::Not(_) => None,
        }
    }

    fn by_value(&self, label: &str) -> ClassesByValue {
        let mut by_value = ClassesByValue::new();
        for (at, class) in (0..).zip(&self.classes) {
            if let Some(value) = class.member.label(label) {
                by_value.entry(value.to_owned()).or_default().push(at);
            }
        }
        by_value
    }
}
