//! Sorts one host's flows into those that earn a rule and those that never do.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::Ipv4Addr,
    sync::Arc,
};

use ipnet::{IpNet, Ipv4Net};
use serval_calico::Protocol;
use serval_enrollment::{FORWARDING_LABEL, FORWARDING_OPEN};
use serval_flows::{
    Decider, Flow, FlowBreadth, FlowDirection, FlowKey, FlowPorts,
    address::{is_one_address, is_public},
};

use crate::{
    directory::{AddressOwner, HostGroupOfRole, KnownHost, RoleDirectory},
    evidence::{FlowActivity, RuleEvidence},
    few::Few,
    kind::{FlowKind, HostPassage, IpService, OtherEnd},
    networks::subnet,
    scans::{FleetSweeps, HostScans},
    tally::{Omission, RoleTally},
};

/// The start of every recommended policy's name. Calico 3.30 needs the tier there.
pub(crate) const NAME_PREFIX: &str = "default.recommended-";
/// Of a host's text that becomes evidence.
const MAX_TEXT_CHARS: usize = 64;
/// So many private peers of a port, with no public one, show that the port is not for the internet.
const CROWD: usize = 32;
/// The default networks of Docker and of Podman.
const DEFAULT_BRIDGES: [IpNet; 2] = [network([172, 17, 0, 0], 16), network([10, 88, 0, 0], 16)];
/// Where those two put further networks.
const CONTAINER_RANGES: [IpNet; 2] = [network([172, 16, 0, 0], 12), network([10, 88, 0, 0], 15)];

const fn network([a, b, c, d]: [u8; 4], length: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum FlowSuccess {
    Answered,
    /// It got no answer, and may need none.
    OneWay,
    Refused,
    Denied,
    Scanned,
}

impl FlowSuccess {
    fn of(Flow { key, tally, .. }: &Flow) -> Self {
        let is_echo = IpService::of(key).is_some_and(IpService::is_ping);
        let needs_answer = is_echo || [Protocol::TCP, Protocol::SCTP].contains(&key.protocol);
        // The host knows whether a socket took a datagram. Of other protocols, a stray packet shows nothing.
        let is_unheard = key.protocol.has_ports() || tally.count < 3 && tally.first == tally.last;
        // When counting began, the kernel still remembered the last packets that nobody took.
        let is_stray =
            tally.count > 0 && (is_echo || key.direction == FlowDirection::In && key.protocol == Protocol::UDP);
        match key.breadth {
            FlowBreadth::Scan | FlowBreadth::Flood => Self::Scanned,
            _ if !key.allowed => Self::Denied,
            _ if tally.answered > 0 || tally.was_open && !is_stray => Self::Answered,
            FlowBreadth::Merged => Self::Scanned,
            _ if needs_answer || key.direction == FlowDirection::In && is_unheard => Self::Refused,
            _ => Self::OneWay,
        }
    }
}

/// Those of a client and of a server.
fn dhcp_ports(key: &FlowKey) -> [u16; 2] {
    if key.to.addr().is_ipv4() { [68, 67] } else { [546, 547] }
}

fn is_to_own_dhcp_server(key: &FlowKey) -> bool {
    (key.direction, key.protocol, key.ports) == (FlowDirection::In, Protocol::UDP, FlowPorts::One(dhcp_ports(key)[1]))
}

/// Whether the agent's own rules allow it. Those that never change are known without a decision.
///
/// They allow only a client's DHCP. A host that `serves_dhcp`, as a server or a relay, sends from the server's port.
fn is_failsafe(Flow { key, decision, .. }: &Flow, serves_dhcp: bool) -> bool {
    let is_inbound = key.direction == FlowDirection::In;
    let [client, server] = dhcp_ports(key);
    let is_fixed = match key.ports {
        FlowPorts::One(port) if key.protocol == Protocol::UDP => {
            if is_inbound {
                port == client
            } else {
                port == server && !serves_dhcp
            }
        }
        FlowPorts::Icmp { kind, .. } => key.protocol == Protocol::ICMPV6 && matches!(kind, 130..=136 | 143),
        _ => false,
    };
    key.direction != FlowDirection::Forward
        && (is_fixed || decision.as_ref().is_some_and(|decision| decision.decider == Decider::Failsafe))
}

/// After the host's translation.
fn destination(key: &FlowKey) -> IpNet {
    key.translated.map_or(key.to.trunc(), |to| to.ip().into())
}

/// The ports that have many peers, none of which is public.
fn privately_crowded<'f>(answered: impl Iterator<Item = &'f Flow>) -> HashSet<(FlowDirection, Protocol, FlowPorts)> {
    let mut ports = HashMap::<_, (usize, bool)>::new();
    for Flow { key, .. } in answered.filter(|flow| flow.key.from.prefix_len() > 0 && flow.key.to.prefix_len() > 0) {
        let (peers, has_public) = ports.entry((key.direction, key.protocol, key.ports)).or_default();
        *peers += if key.breadth == FlowBreadth::Merged { CROWD } else { 1 };
        *has_public |=
            if key.direction == FlowDirection::Out { is_public(key.to, key.from) } else { is_public(key.from, key.to) };
    }
    ports.into_iter().filter(|(_, (peers, has_public))| *peers >= CROWD && !has_public).map(|(port, _)| port).collect()
}

/// The sources, each with a port on the internet, whose servers mostly answer. Mail and NTP always meet some dead ones.
fn mostly_answered(flows: &[Flow]) -> HashSet<(IpNet, Protocol, FlowPorts)> {
    let mut balances = HashMap::<_, i64>::new();
    for flow @ Flow { key, .. } in flows.iter().filter(|flow| is_to_internet(&flow.key)) {
        let change = if FlowSuccess::of(flow) == FlowSuccess::Answered { 1 } else { -1 };
        *balances.entry((key.from, key.protocol, key.ports)).or_default() += change;
    }
    balances.into_iter().filter(|(_, balance)| *balance > 0).map(|(port, _)| port).collect()
}

fn is_to_internet(key: &FlowKey) -> bool {
    key.direction != FlowDirection::In && is_public(destination(key), key.from)
}

/// A summary of what the kernel had no room for claims every port, or every address. The flows that had room say more.
fn is_vague(key: &FlowKey, end: IpNet, crowded: &HashSet<(FlowDirection, Protocol, FlowPorts)>) -> bool {
    matches!(key.ports, FlowPorts::Range(..=1024, u16::MAX))
        || end.prefix_len() == 0 && crowded.contains(&(key.direction, key.protocol, key.ports))
}

fn clipped(text: &str) -> Box<str> {
    text.chars().take(MAX_TEXT_CHARS).collect()
}

/// The work on one host's whole answer.
pub(crate) struct HostTriage<'t> {
    pub(crate) directory: &'t RoleDirectory,
    pub(crate) host: &'t KnownHost,
    pub(crate) group: &'t HostGroupOfRole,
    /// By the host's clock.
    pub(crate) now: u64,
}

impl HostTriage<'_> {
    pub(crate) fn sort(&self, flows: &[Flow], tally: &mut RoleTally, sweeps: &mut FleetSweeps) {
        let target = |key: &FlowKey| (key.from, key.to, key.protocol, key.ports);
        let answered = || flows.iter().filter(|flow| FlowSuccess::of(flow) == FlowSuccess::Answered);
        // What has worked at some time is no probe when it fails, and its failures need no mention.
        let working = HashSet::<_>::from_iter(answered().map(|flow| target(&flow.key)));
        let is_failure =
            |flow: &&Flow| FlowSuccess::of(flow) != FlowSuccess::Answered && !working.contains(&target(&flow.key));
        let serves_dhcp = answered().any(|flow| is_to_own_dhcp_server(&flow.key));
        let is_failsafe = |flow| is_failsafe(flow, serves_dhcp);
        let usual = mostly_answered(flows);
        let is_usual = |key: &FlowKey| is_to_internet(key) && usual.contains(&(key.from, key.protocol, key.ports));
        let probes = flows.iter().filter(is_failure).filter(|&flow| !is_failsafe(flow) && !is_usual(&flow.key));
        let scans = HostScans::among(probes, self.now);
        let denials = flows.iter().filter(|flow| !flow.key.allowed);
        let last_denials = HashMap::<_, _>::from_iter(denials.map(|flow| (target(&flow.key), flow.tally.last)));
        let bridges = self.bridges(flows);
        let crowded = privately_crowded(answered());
        let is_router = self.host.labels.get(FORWARDING_LABEL).is_some_and(|value| value == FORWARDING_OPEN);

        for flow in flows.iter().filter(|&flow| !is_failsafe(flow)) {
            let (fate, service) = (FlowSuccess::of(flow), IpService::of(&flow.key));
            let (way, end) = self.passage(&flow.key, &bridges);
            // A pool may overlap the hosts' own network, as Calico's default one does with many.
            let is_nearby = || subnet(flow.key.from) == subnet(flow.key.to) || self.directory.has_host_in(subnet(end));
            let holder = match self.directory.holder(end) {
                _ if containing(&bridges, end).is_some() => AddressOwner::Nobody,
                AddressOwner::GonePod if is_nearby() => AddressOwner::Nobody,
                holder => holder,
            };
            let mut omit = |why, service| tally.omit(why, way, name(&holder, end), service);
            let service = match (fate, service) {
                _ if is_router && way.inner().is_some() => {
                    tally.is_routing = true;
                    continue;
                }
                (FlowSuccess::Scanned, _) => {
                    omit(Omission::Scan, None);
                    continue;
                }
                (_, None) => continue,
                (_, Some(service)) => service,
            };
            let scan = scans.explain(flow, service, self.now);
            let is_scanned = scan == Some(true);
            match (fate, &holder) {
                (FlowSuccess::Refused | FlowSuccess::Denied, _) if !is_failure(&flow) => {}
                (FlowSuccess::Answered, _) if is_scanned => omit(Omission::FoundByScan, Some(service)),
                _ if is_scanned => omit(Omission::Scan, None),
                (FlowSuccess::Refused | FlowSuccess::Denied, _) => {
                    omit(if fate == FlowSuccess::Denied { Omission::Denied } else { Omission::Refused }, Some(service));
                    if way.is_inbound() && flow.key.breadth == FlowBreadth::Single {
                        sweeps.add_failure(flow, service, self.now);
                        tally.note_unheard(service);
                    }
                }
                _ if flow.decision.as_ref().is_some_and(|it| it.decider == Decider::BreakGlass) => {
                    omit(Omission::BreakGlass, Some(service))
                }
                _ if is_vague(&flow.key, end, &crowded) => omit(Omission::Summary, Some(service)),
                (_, AddressOwner::GonePod) => omit(Omission::GonePod, Some(service)),
                _ => {
                    let peer = match &holder {
                        AddressOwner::Host(host) => host.role.clone().map(OtherEnd::Hosts),
                        AddressOwner::Pod(pod) => Some(OtherEnd::Pod(pod.clone())),
                        _ => containing(&bridges, end).map(OtherEnd::Network),
                    };
                    let kind = FlowKind { way, service, peer: peer.unwrap_or(OtherEnd::Network(end)) };
                    let is_public = is_public(end, if way.is_inbound() { flow.key.to } else { flow.key.from });
                    let has_scanned = scan.is_some();
                    let is_cut = last_denials.get(&target(&flow.key)).is_some_and(|last| *last > flow.tally.last);
                    tally.add(kind, RuleEvidence { is_public, has_scanned, is_cut, ..self.evidence(flow, &holder) });
                }
            }
        }
    }

    /// The networks of the host's containers. A container gets another address there when it is made anew.
    fn bridges(&self, flows: &[Flow]) -> BTreeSet<IpNet> {
        let is_containers = |end: &IpNet| CONTAINER_RANGES.iter().any(|range| range.contains(end));
        // On a bridge, the host has the first address.
        let is_first = |own: &IpNet| subnet(*own).hosts().find(|it| *it != subnet(*own).addr()) == Some(own.addr());
        let is_gateway = |own: &IpNet| is_containers(own) && is_first(own);
        let container = |Flow { key, .. }: &Flow| match (key.direction, key.translated) {
            (FlowDirection::Forward, Some(to)) => Some(IpNet::from(to.ip())).filter(|to| !is_public(*to, key.to)),
            (FlowDirection::Forward, None) => Some(key.from).filter(is_containers),
            (FlowDirection::In, _) => Some(key.to).filter(is_gateway),
            (FlowDirection::Out, Some(to)) => Some(IpNet::from(to.ip())).filter(is_containers),
            (FlowDirection::Out, None) => Some(key.from).filter(is_gateway),
        };
        let own = |Flow { key, .. }: &Flow| match key.direction {
            FlowDirection::Out => Some(key.from),
            FlowDirection::Forward => key.translated.map(|_| key.to),
            FlowDirection::In => None,
        };
        let in_use =
            flows.iter().filter(|flow| matches!(FlowSuccess::of(flow), FlowSuccess::Answered | FlowSuccess::OneWay));
        // The host's HostEndpoint need not list these.
        let on_lans =
            BTreeSet::from_iter(in_use.clone().filter_map(own).filter(|it| is_one_address(*it) && !is_first(it)));
        let is_lan = |network: &IpNet| {
            self.directory.has_host_in(*network)
                || on_lans.range(network..).next().is_some_and(|it| network.contains(it))
        };
        let mut bridges = BTreeSet::new();
        for address in BTreeSet::from_iter(in_use.filter_map(container)) {
            let default = DEFAULT_BRIDGES.into_iter().filter(|bridge| bridge.contains(&address));
            let is_own = !matches!(self.directory.holder(address), AddressOwner::Node(_) | AddressOwner::Pod(_));
            bridges.extend(default.chain([subnet(address)]).find(|it| is_own && !is_lan(it)));
        }
        bridges
    }

    /// With the address of the other end.
    fn passage(&self, key: &FlowKey, bridges: &BTreeSet<IpNet>) -> (HostPassage, IpNet) {
        let (from, to) = (key.from.trunc(), destination(key));
        let inner = |end| containing(bridges, end).unwrap_or(end);
        let is_from_inside = containing(bridges, from).is_some() || is_public(to, from) && is_one_address(from);
        match key.direction {
            FlowDirection::In => (HostPassage::In, from),
            FlowDirection::Out => (HostPassage::Out, to),
            FlowDirection::Forward if key.translated.is_none() && is_from_inside => {
                (HostPassage::FromInner(inner(from)), to)
            }
            FlowDirection::Forward => (HostPassage::ToInner(inner(to)), from),
        }
    }

    fn evidence(&self, flow: &Flow, holder: &AddressOwner) -> RuleEvidence {
        let Flow { key, tally, owner, decision, .. } = flow;
        let (peer, shared_labels) = match holder {
            AddressOwner::Host(host) => {
                let shared = self.group.common.iter().enumerate().filter(|(_, term)| term.passes(&host.labels));
                (Some(host.name.clone()), shared.map(|(place, _)| 1u64 << place).sum())
            }
            AddressOwner::Node(name) | AddressOwner::Other(name) => (Some(name.clone()), 0),
            _ => (None, 0),
        };
        let owner = owner.as_ref().and_then(|owner| {
            owner.unit.as_deref().map(clipped).or_else(|| Some(clipped(&format!("the user {}", owner.user.as_ref()?))))
        });
        let policy = decision.as_ref().and_then(|decision| match &decision.decider {
            Decider::Rule(place) if !decision.disagrees_with(true) => Some(&place.policy),
            _ => None,
        });
        let is_other = |policy: &&String| !policy.contains(NAME_PREFIX.trim_start_matches("default."));
        RuleEvidence {
            count: tally.count,
            first: tally.first,
            activity: FlowActivity::of(tally, self.now),
            is_answered: tally.answered > 0 || tally.was_open,
            has_nodes: matches!(holder, AddressOwner::Node(_)),
            is_public: false,
            has_scanned: false,
            is_cut: false,
            shared_labels,
            sources: Few::from_iter([key.from]),
            hosts: Few::from_iter([self.host.name.clone()]),
            peers: Few::from_iter(peer),
            owners: Few::from_iter(owner),
            policies: Few::from_iter(policy.filter(is_other).map(|policy| clipped(policy))),
        }
    }
}

fn containing(bridges: &BTreeSet<IpNet>, end: IpNet) -> Option<IpNet> {
    DEFAULT_BRIDGES.into_iter().chain([subnet(end)]).find(|bridge| bridge.contains(&end) && bridges.contains(bridge))
}

fn name(holder: &AddressOwner, end: IpNet) -> Arc<str> {
    match holder {
        AddressOwner::Host(host) => host.name.clone(),
        AddressOwner::Pod(pod) => pod.name.as_str().into(),
        AddressOwner::Node(name) => name.clone(),
        _ if is_one_address(end) => end.addr().to_string().into(),
        _ => end.to_string().into(),
    }
}
