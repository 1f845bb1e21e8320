//! Goes through all hosts and pods, and gathers those that have the same change.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use serval_calico::Direction;
use serval_explain::exact::{AddressSet, ConnectionSet, FleetAnalysis, FleetPeerId, OwnAddress};
use serval_flows::PeerKind;

use super::{
    changes::{AccessChange, ChangeDirection, Transition},
    sides::{SideComparer, SidePair, SideState},
};
use crate::wording::target_text;

/// A host, a Node or a pod.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ChangedPeer {
    /// In the analysis of the state after, unless it is gone.
    pub id: FleetPeerId,
    /// Where it has the change. It is empty for all of its addresses.
    pub addresses: Vec<OwnAddress>,
}

/// Peers that can be named together.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PeerList {
    pub kind: PeerKind,
    pub are_gone: bool,
    pub peers: Vec<ChangedPeer>,
}

/// One change, and all who have it.
pub(super) struct SharedChange {
    pub transition: Transition,
    pub connections: ConnectionSet,
    pub of: PeerList,
}

pub(super) struct FleetStates<'a, 'c> {
    pub before: &'a FleetAnalysis<'c>,
    pub after: &'a FleetAnalysis<'c>,
    pub orphans: &'a BTreeSet<String>,
    /// The last state that the orphans may get. `None` if it is the one that they have.
    pub of_orphans: Option<&'a FleetAnalysis<'c>>,
}

/// A peer in one state. `None` if it is not known there.
type PeerIn<'a, 'c> = Option<(&'a FleetAnalysis<'c>, FleetPeerId)>;

/// All that decides a peer's findings. Most peers share theirs with many.
#[derive(PartialEq, Eq, Hash)]
struct PeerCase {
    kind: PeerKind,
    is_gone: bool,
    pairs: Vec<SidePair>,
    /// For each pair, the first one that is at the same address.
    firsts: Vec<Option<usize>>,
}

/// The place of each finding, with those of the pairs that have it. There are none if it holds at every address.
type CaseFindings = Rc<[(usize, Vec<usize>)]>;

struct FindingTable<'a> {
    comparer: &'a SideComparer<'a>,
    findings: Vec<SharedChange>,
    places: HashMap<(PeerKind, bool, Transition, ConnectionSet), usize>,
    cases: HashMap<PeerCase, CaseFindings>,
    compared: HashMap<SidePair, Rc<BTreeMap<Transition, ConnectionSet>>>,
}

impl<'a, 'c> FleetStates<'a, 'c> {
    pub fn findings(&self, comparer: &SideComparer<'_>) -> Vec<SharedChange> {
        let (places, cases, compared) = Default::default();
        let mut table = FindingTable { comparer, findings: Vec::new(), places, cases, compared };
        let staying = self.after.peers().map(|(id, peer)| (id, peer, false));
        let gone = self.before.peers().map(|(id, peer)| (id, peer, true));
        let gone = gone.filter(|(_, peer, _)| self.after.named(&peer.name).is_none());
        for (id, peer, is_gone) in staying.chain(gone).filter(|(_, peer, _)| peer.kind != PeerKind::NetworkSet) {
            let is_orphaned = self.orphans.contains(&peer.name);
            let Some(after) = (if is_orphaned { self.of_orphans } else { Some(self.after) }) else { continue };
            let states = [self.before, after].map(|analysis| Some((analysis, analysis.named(&peer.name)?)));
            let (addresses, pairs): (Vec<_>, Vec<_>) = pairs(peer.kind, states, is_orphaned).into_iter().unzip();
            if !pairs.iter().any(SidePair::may_differ) {
                continue;
            }
            let firsts = addresses.iter().map(|own| addresses.iter().position(|other| other == own)).collect();
            for (place, some) in table.of_case(PeerCase { kind: peer.kind, is_gone, pairs, firsts }).iter() {
                let addresses = some.iter().map(|at| addresses[*at]).collect();
                table.findings[*place].of.peers.push(ChangedPeer { id, addresses });
            }
        }
        table.findings.retain(|finding| !self.is_only_with_itself(finding));
        table.findings
    }

    pub fn analysis_of(&self, list: &PeerList) -> &'a FleetAnalysis<'c> {
        if list.are_gone { self.before } else { self.after }
    }

    /// A peer's traffic to itself takes another way.
    fn is_only_with_itself(&self, SharedChange { transition, connections, of }: &SharedChange) -> bool {
        let [ChangedPeer { id, .. }] = of.peers[..] else { return false };
        let others = match transition.direction {
            ChangeDirection::Inbound | ChangeDirection::Forwarded => connections.sources(),
            ChangeDirection::Outbound => connections.destinations(),
            ChangeDirection::Routed | ChangeDirection::EndToEnd => return false,
        };
        let name = &self.analysis_of(of).peer(id).name;
        let [before, after] = [self.before, self.after].map(|analysis| analysis.addresses_of(analysis.named(name)));
        others.difference(&before.union(&after)).is_empty()
    }
}

/// Unlike [`FleetAnalysis::addresses_of`], it also has those that a host has only reported.
pub(super) fn known_addresses(
    analysis: &FleetAnalysis<'_>,
    peers: impl IntoIterator<Item = FleetPeerId>,
) -> AddressSet {
    analysis
        .space()
        .addresses(peers.into_iter().flat_map(|id| analysis.own_addresses(id)).filter_map(|own| own.address))
}

/// Each of a peer's firewalls before and after, with the address at which it is.
fn pairs(kind: PeerKind, states: [PeerIn<'_, '_>; 2], is_orphaned: bool) -> Vec<(OwnAddress, SidePair)> {
    let missing = if kind == PeerKind::Pod { SideState::Absent } else { SideState::Unfiltered };
    let pair = |direction, is_ipv6, sides: [Option<_>; 2]| {
        let [before, after] = sides.map(|side| side.map_or(missing.clone(), SideState::Judged));
        SidePair { direction, forwarded_to: None, is_ipv6, before, after, is_orphaned }
    };
    let mut pairs = Vec::new();
    for own in matched(states.map(|state| state.map(|(it, id)| it.reachable_addresses(id)).unwrap_or_default())) {
        for (direction, way) in
            [(ChangeDirection::Inbound, Direction::Ingress), (ChangeDirection::Outbound, Direction::Egress)]
        {
            let sides = [0, 1].map(|at| states[at].map(|(analysis, id)| analysis.side(id, way, own[at])));
            pairs.push((own[1], pair(direction, own[1].is_ipv6, sides)));
        }
    }
    if kind == PeerKind::Pod {
        return pairs;
    }
    let ports = states.into_iter().flatten().flat_map(|(analysis, id)| analysis.forwarded_ports(id));
    for (translation, own) in BTreeSet::from_iter(ports.map(|port| (port.translation, port.own))) {
        let sides = states.map(|state| state.map(|(analysis, id)| analysis.translated(id, own, &translation)));
        let pair = pair(ChangeDirection::Forwarded, own.is_ipv6, sides);
        pairs.push((own, SidePair { forwarded_to: Some(target_text(&translation)), ..pair }));
    }
    for is_ipv6 in [false, true] {
        let sides = states.map(|state| state.map(|(analysis, id)| analysis.routed(id, is_ipv6)));
        pairs.push((OwnAddress { is_ipv6, address: None }, pair(ChangeDirection::Routed, is_ipv6, sides)));
    }
    pairs
}

/// Each address before with the one after. An address that goes is matched with one that comes, as when a host is renumbered.
fn matched([before, after]: [Vec<OwnAddress>; 2]) -> Vec<[OwnAddress; 2]> {
    let mut going = Vec::from_iter(before.iter().filter(|own| !after.contains(own)).copied());
    let predecessor = |own: &OwnAddress| {
        let replaced = going.iter().position(|old| old.is_ipv6 == own.is_ipv6 && !before.contains(own));
        [replaced.map_or(*own, |at| going.remove(at)), *own]
    };
    let staying = Vec::from_iter(after.iter().map(predecessor));
    staying.into_iter().chain(going.into_iter().map(|own| [own; 2])).collect()
}

impl FindingTable<'_> {
    fn of_case(&mut self, case: PeerCase) -> CaseFindings {
        if let Some(known) = self.cases.get(&case) {
            return known.clone();
        }
        // Each set of connections has the pairs in which it changes.
        let mut found = BTreeMap::<Transition, Vec<(ConnectionSet, Vec<usize>)>>::new();
        for (at, pair) in case.pairs.iter().enumerate().filter(|(_, pair)| pair.may_differ()) {
            // Whether a NAT rule applies is never certain, so each change of a forwarded port would come again as unknown.
            let forwarded = self.forwarded_changes(&case, at);
            let is_told = |(transition, connections): &(&Transition, &ConnectionSet)| {
                (transition.change, transition.direction) == (AccessChange::Unknown, ChangeDirection::Inbound)
                    && connections.difference(&forwarded).is_empty()
            };
            for (transition, connections) in self.compared(pair).iter().filter(|change| !is_told(change)) {
                let sets = found.entry(transition.clone()).or_default();
                match sets.iter_mut().find(|(known, _)| known == connections) {
                    Some((_, pairs)) => pairs.push(at),
                    None => sets.push((connections.clone(), vec![at])),
                }
            }
        }
        let mut places = Vec::new();
        for (transition, sets) in found {
            // Both IP versions make one finding, if each is the same at all of its addresses.
            let is_everywhere = |(_, some): &(ConnectionSet, Vec<usize>)| {
                let first = &case.pairs[some[0]];
                let is_alike = |it: &&SidePair| {
                    (it.direction, &it.forwarded_to, it.is_ipv6)
                        == (first.direction, &first.forwarded_to, first.is_ipv6)
                };
                case.pairs.iter().filter(is_alike).count() <= some.len()
            };
            let (whole, partial): (Vec<_>, Vec<_>) = sets.into_iter().partition(is_everywhere);
            let whole = ConnectionSet::union_of(whole.into_iter().map(|(connections, _)| connections));
            for (connections, some) in (!whole.is_empty()).then_some((whole, Vec::new())).into_iter().chain(partial) {
                places.push((self.place(&case, transition.clone(), connections), some));
            }
        }
        self.cases.entry(case).or_insert(places.into()).clone()
    }

    fn compared(&mut self, pair: &SidePair) -> Rc<BTreeMap<Transition, ConnectionSet>> {
        self.compared.entry(pair.clone()).or_insert_with(|| self.comparer.compare(pair).into()).clone()
    }

    /// The connections to forwarded ports that are lost or gained, at the address of one pair.
    fn forwarded_changes(&mut self, case: &PeerCase, at: usize) -> ConnectionSet {
        let mut known = Vec::new();
        for (pair, first) in case.pairs.iter().zip(&case.firsts) {
            if pair.direction == ChangeDirection::Forwarded && *first == case.firsts[at] {
                let changes = self.compared(pair);
                known.extend(
                    changes.iter().filter(|(it, _)| it.change != AccessChange::Unknown).map(|(_, set)| set.clone()),
                );
            }
        }
        ConnectionSet::union_of(known)
    }

    fn place(&mut self, case: &PeerCase, transition: Transition, connections: ConnectionSet) -> usize {
        *self.places.entry((case.kind, case.is_gone, transition.clone(), connections.clone())).or_insert_with(|| {
            let of = PeerList { kind: case.kind, are_gone: case.is_gone, peers: Vec::new() };
            self.findings.push(SharedChange { transition, connections, of });
            self.findings.len() - 1
        })
    }
}
