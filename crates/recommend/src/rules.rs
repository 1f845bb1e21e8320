//! Makes a few rules of many kinds of flow.

use std::{collections::BTreeMap, sync::Arc};

use ipnet::IpNet;
use serval_calico::Protocol;
use serval_flows::FlowPorts;

use crate::{
    evidence::RuleEvidence,
    kind::{FlowKind, HostPassage, IpService, OtherEnd},
    networks::{cover, is_anywhere},
    ports::join_random,
    roles::HostRole,
    selectors::{PodWorkload, SelectorTerm, all_of},
};

/// Peers in so many public subnets are the internet at large.
const PUBLIC_SUBNETS: usize = 16;
/// The same for the servers of the web and of time, whose addresses come from DNS, and change.
const PUBLIC_SUBNETS_OF_NAMES: usize = 4;
const PORTS_OF_NAMES: [u16; 3] = [80, 123, 443];
/// Calico 3.33 takes no more in one rule. The number of roles keeps a selector within its limit.
const MAX_PORTS: usize = 50;
const MAX_NETWORKS: usize = 256;
const MAX_ROLES: usize = 8;

pub(crate) struct RecommendedRule {
    pub(crate) way: HostPassage,
    pub(crate) protocol: Protocol,
    pub(crate) peers: RulePeers,
    /// Several only if they are ranges.
    pub(crate) ports: BTreeMap<FlowPorts, RuleEvidence>,
}

/// When one of a rule's peers first used one of its ports.
pub(crate) struct FirstUse {
    pub(crate) way: HostPassage,
    pub(crate) service: IpService,
    /// In seconds since 1970.
    pub(crate) time: u64,
    pub(crate) age: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RulePeers {
    /// The first test is that of their roles.
    Hosts(Vec<SelectorTerm>),
    Pods(Arc<PodWorkload>),
    /// Of one version of IP.
    Networks(Vec<IpNet>),
    Anywhere,
}

impl RulePeers {
    pub(crate) fn selector(&self) -> Option<String> {
        match self {
            Self::Hosts(terms) => Some(all_of(terms.iter().chain([&SelectorTerm::is_host()]))),
            // A network set in the pod's namespace may have its labels too.
            Self::Pods(workload) => Some(all_of(&workload.tests) + " && projectcalico.org/orchestrator == 'k8s'"),
            Self::Networks(_) | Self::Anywhere => None,
        }
    }

    /// Takes in `other`, which has one role or one network, if one rule can name both.
    fn absorb(&mut self, other: &Self) -> bool {
        match (self, other) {
            (Self::Hosts(own), Self::Hosts(other))
                if own[0].key == other[0].key && own[1..] == other[1..] && own[0].values.len() < MAX_ROLES =>
            {
                own[0].values.extend(other[0].values.iter().cloned());
                true
            }
            (Self::Networks(own), Self::Networks(other))
                if own[0].addr().is_ipv4() == other[0].addr().is_ipv4() && own.len() < MAX_NETWORKS =>
            {
                own.extend(other);
                true
            }
            _ => false,
        }
    }
}

/// `tests_of` gives the tests for peers of a role, from the labels that the evidence says they all have.
pub(crate) fn rules_for(
    kinds: BTreeMap<FlowKind, RuleEvidence>,
    mut tests_of: impl FnMut(&Arc<HostRole>, u64) -> Vec<SelectorTerm>,
) -> (Vec<RecommendedRule>, Vec<FirstUse>) {
    let mut by_service = BTreeMap::<_, (BTreeMap<_, _>, BTreeMap<_, _>)>::new();
    for (FlowKind { way, service, peer }, evidence) in join_parts(join_random(kinds)) {
        let (named, networks) = by_service.entry((way, service)).or_default();
        match peer {
            OtherEnd::Hosts(role) => {
                let terms = tests_of(&role, evidence.shared_labels);
                evidence.add_to(named, RulePeers::Hosts(terms));
            }
            OtherEnd::Pod(pod) => evidence.add_to(named, RulePeers::Pods(pod.workload.clone())),
            OtherEnd::Network(network) => evidence.add_to(networks, network),
        }
    }

    let mut first_uses = Vec::new();
    let mut by_peer = BTreeMap::<_, BTreeMap<_, _>>::new();
    for ((way, service), (named, networks)) in by_service {
        for (peers, evidence) in peers_of(way, service, named, networks) {
            first_uses.push(FirstUse { way, service, time: evidence.first, age: evidence.activity.first_age });
            evidence.add_to(by_peer.entry((way, service.protocol, peers)).or_default(), service.ports);
        }
    }

    let mut by_ports = BTreeMap::<_, Vec<RecommendedRule>>::new();
    for ((way, protocol, peers), ports) in by_peer {
        for ports in port_lists(ports, protocol) {
            // The internet has rules of its own, which come last, so that a reviewer can delete them.
            let is_public = matches!(peers, RulePeers::Networks(_) | RulePeers::Anywhere)
                && ports.values().all(|evidence| evidence.is_public);
            let rules = by_ports.entry((way, is_public, protocol, Vec::from_iter(ports.keys().copied()))).or_default();
            // The peers come in order, so those that can share a rule are mostly neighbours.
            match rules.iter_mut().rev().take(MAX_ROLES).find_map(|rule| rule.peers.absorb(&peers).then_some(rule)) {
                Some(rule) => ports.into_iter().for_each(|(port, evidence)| evidence.add_to(&mut rule.ports, port)),
                None => rules.push(RecommendedRule { way, protocol, peers: peers.clone(), ports }),
            }
        }
    }
    (by_ports.into_values().flatten().collect(), first_uses)
}

/// Peers in every part of a role need only one rule.
fn join_parts(kinds: BTreeMap<FlowKind, RuleEvidence>) -> BTreeMap<FlowKind, RuleEvidence> {
    let whole = |kind: &FlowKind| match &kind.peer {
        OtherEnd::Hosts(role) => Some((FlowKind { peer: OtherEnd::Hosts(role.whole().into()), ..*kind }, role.parts)),
        _ => None,
    };
    let mut seen = BTreeMap::<_, usize>::new();
    kinds.keys().filter_map(whole).for_each(|(whole, _)| *seen.entry(whole).or_default() += 1);
    let mut joined = BTreeMap::new();
    for (kind, evidence) in kinds {
        let whole = whole(&kind).filter(|(whole, parts)| seen[whole] == *parts);
        evidence.add_to(&mut joined, whole.map_or(kind, |(whole, _)| whole));
    }
    joined
}

fn peers_of(
    way: HostPassage,
    service: IpService,
    mut named: BTreeMap<RulePeers, RuleEvidence>,
    mut networks: BTreeMap<IpNet, RuleEvidence>,
) -> Vec<(RulePeers, RuleEvidence)> {
    let is_by_name = !way.is_inbound() && PORTS_OF_NAMES.iter().any(|it| service.ports.range() == Some((*it, *it)));
    if is_anywhere(&networks, if is_by_name { PUBLIC_SUBNETS_OF_NAMES } else { PUBLIC_SUBNETS }) {
        // Known clients keep their rules, since the others may all be scanners.
        let of_named = named.extract_if(.., |_, _| !way.is_inbound()).map(|(_, evidence)| evidence);
        let of_networks = networks.extract_if(.., |_, evidence| evidence.is_public || !way.is_inbound());
        let all = of_named.chain(of_networks.map(|(_, evidence)| evidence)).reduce(RuleEvidence::plus);
        named.extend(all.map(|evidence| (RulePeers::Anywhere, RuleEvidence { is_public: true, ..evidence })));
    }
    let networks =
        cover(networks).into_iter().map(|(network, evidence)| (RulePeers::Networks(vec![network]), evidence));
    named.into_iter().chain(networks).collect()
}

/// One peer's ports, in as many lists as they need rules. Ranges that overlap or touch become one.
fn port_lists(ports: BTreeMap<FlowPorts, RuleEvidence>, protocol: Protocol) -> Vec<BTreeMap<FlowPorts, RuleEvidence>> {
    if !protocol.has_ports() {
        return ports.into_iter().map(|entry| [entry].into()).collect();
    }
    let mut ranges = Vec::<((u16, u16), RuleEvidence)>::new();
    for ((first, last), evidence) in ports.into_iter().filter_map(|(ports, evidence)| Some((ports.range()?, evidence)))
    {
        match ranges.last_mut() {
            Some(((_, end), earlier)) if first - 1 <= *end => {
                *end = last.max(*end);
                earlier.add(evidence);
            }
            _ => ranges.push(((first, last), evidence)),
        }
    }
    let mut ranges = ranges.into_iter().map(|((first, last), evidence)| (FlowPorts::Range(first, last), evidence));
    let next_list = || Some(BTreeMap::from_iter(ranges.by_ref().take(MAX_PORTS))).filter(|list| !list.is_empty());
    std::iter::from_fn(next_list).collect()
}
