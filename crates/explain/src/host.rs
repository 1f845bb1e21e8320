//! A host's side of a connection: what its endpoints enforce, and the ports that are sent elsewhere.

use std::net::IpAddr;

use ipnet::IpNet;
use serval_calico::{
    Direction, Protocol,
    api::NON_CLUSTER_HOST_LABEL,
    failsafe::{self, Failsafe},
};
use serval_report::Translation;

use crate::{
    Additions, ClusterPolicy, FirewallStep, HostFacts, PolicyStage, SideExplanation, Verdict,
    connection::ResolvedQuestion,
    endpoint::{LabelledEndpoint, Unreadable},
    firewall::Firewall,
    interfaces::{HostInterfaces, InterfaceFilter},
    networks::everywhere,
    packet::{Packet, PacketEnd},
    peer::{ResolvedPeer, listed},
    policy::{ApplyingPolicy, Staging},
    walk::PacketPath,
};

pub(crate) const OWN_PODS: &str = "a node's own settings decide its traffic with its pods";

impl ClusterPolicy<'_> {
    /// What the agent of `host` adds. One that has said nothing is taken to be current, and to have the cluster's lists.
    pub(crate) fn additions(&self, host: &str, facts: Option<&HostFacts>) -> Option<Additions> {
        let is_labelled = |pair| self.endpoint(pair).is_ok_and(|it| it.has_label(NON_CLUSTER_HOST_LABEL));
        let adds = facts.map_or_else(|| self.pairs_of(host).any(is_labelled), |facts| facts.adds_rules);
        adds.then(|| {
            let failsafes = Some(self.failsafe_lists(host, facts, failsafe::AGENT_DEFAULTS));
            let facts = HostFacts { failsafes, ..facts.cloned().unwrap_or_default() };
            Additions::new(host, &facts, self.pairs_of(host).map(|(_, value)| value), &self.quarantines)
        })
    }

    fn failsafe_lists(&self, host: &str, facts: Option<&HostFacts>, defaults: [&str; 2]) -> [String; 2] {
        let of_cluster = |at: usize| self.setting(host, failsafe::SETTINGS[at]).unwrap_or_else(|| defaults[at].into());
        facts.and_then(|facts| facts.failsafes.clone()).unwrap_or_else(|| [0, 1].map(of_cluster))
    }

    /// `None` if a list is malformed.
    fn felixs_failsafes(&self, host: &str, facts: Option<&HostFacts>) -> Option<[Vec<Failsafe>; 2]> {
        let parse = |list: String| failsafe::split(&list).iter().map(|entry| Failsafe::parse(entry)).collect();
        let [inbound, outbound]: [Option<_>; 2] = self.failsafe_lists(host, facts, failsafe::DEFAULTS).map(parse);
        Some([inbound?, outbound?])
    }

    /// All that selects one of a host's `endpoints`, staged policies too, in the order in which a packet meets them.
    pub(crate) fn policies_at(
        &self,
        endpoint: &LabelledEndpoint,
        endpoints: &[LabelledEndpoint],
        additions: Option<&Additions>,
    ) -> Result<Vec<ApplyingPolicy>, Unreadable> {
        let mut policies = self.policies_with(endpoint, additions)?;
        // An interface that has no preDNAT policy of its own, not even a staged one, gets those of `*`.
        let is_pre_dnat = |policy: &ApplyingPolicy| {
            policy.stage() == PolicyStage::PreDnat && policy.value.governs(Direction::Ingress)
        };
        let everywhere = endpoints.iter().find(|endpoint| endpoint.is_on_every_interface() && !endpoint.is_added());
        if let Some(everywhere) = everywhere.filter(|_| !policies.iter().any(is_pre_dnat)) {
            policies.extend(self.policies_of(everywhere)?.into_iter().filter(is_pre_dnat));
        }
        Ok(policies)
    }

    /// The policies of one HostEndpoint, with those that the agent adds.
    pub(crate) fn policies_with(
        &self,
        endpoint: &LabelledEndpoint,
        additions: Option<&Additions>,
    ) -> Result<Vec<ApplyingPolicy>, Unreadable> {
        let mut policies = if endpoint.is_added() { Vec::new() } else { self.policies_of(endpoint)? };
        // Felix has no untracked rules for `*`.
        policies.retain(|policy| policy.stage() != PolicyStage::Untracked || !endpoint.is_on_every_interface());
        if let Some(additions) = additions {
            policies.extend(read_added(additions, |added| added.policies_of(endpoint))?);
            ApplyingPolicy::sort(&mut policies);
        }
        Ok(policies)
    }
}

fn read_added<T>(additions: &Additions, read: impl FnOnce(&ClusterPolicy<'_>) -> T) -> T {
    let entries = additions.entries(None);
    read(&ClusterPolicy::read(entries.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()))))
}

/// The endpoints that the agent adds for loopback, and for the interfaces that have none.
pub(crate) fn added_endpoints(host: &str, additions: Option<&Additions>) -> Result<Vec<LabelledEndpoint>, Unreadable> {
    additions.map_or(Ok(Vec::new()), |additions| read_added(additions, |added| added.endpoints_of(host)))
}

/// What decides at one host, whichever interface a connection uses.
pub(crate) struct HostSide<'h> {
    cluster: &'h ClusterPolicy<'h>,
    pub(crate) interfaces: HostInterfaces,
    additions: Option<Additions>,
    failsafes: [Vec<Failsafe>; 2],
    staging: Staging<'h>,
}

impl ResolvedQuestion<'_> {
    /// `own` is the host's address, if that is known.
    pub(crate) fn at_host(
        &self,
        (host, own): (&str, Option<IpAddr>),
        other: &ResolvedPeer,
        direction: Direction,
        packet: &Packet<'_>,
    ) -> Result<SideExplanation, Unreadable> {
        let facts = self.question.hosts.get(host);
        if other.pod().is_some_and(|pod| pod.host == host) {
            return Ok(SideExplanation::unknown(OWN_PODS));
        }
        if let Some(cause) = facts.and_then(HostFacts::divergence) {
            return Ok(SideExplanation::unknown(cause));
        }
        let at = match HostSide::new(self.cluster, host, facts, self.question.staging()) {
            Ok(at) => at,
            Err(cause) => return Ok(SideExplanation::unknown(cause)),
        };
        let is_to_itself = other.host() == Some(host);
        let candidates = match direction {
            _ if at.interfaces.is_unfiltered(self.is_ipv6) => vec![None],
            _ if is_to_itself => vec![at.interfaces.loopback()],
            Direction::Egress => at.interfaces.between(own, packet.destination.addresses),
            Direction::Ingress => at.interfaces.between(own, packet.source.addresses),
        };
        let translations = at.interfaces.network.iter().flat_map(|network| &network.translations);
        let is_arriving = direction == Direction::Ingress && !is_to_itself;
        let (to, ports) = (packet.destination.addresses, packet.destination.ports.clone().map(|it| it.into_inner()));
        let translations =
            Vec::from_iter(translations.filter(|it| is_arriving && may_translate(it, packet.protocol, to, ports)));

        let sides = candidates.into_iter().map(|endpoint| at.through(endpoint, direction, packet, &translations));
        let mut sides = sides.collect::<Result<Vec<_>, _>>()?;
        if sides.iter().all(|side| side.verdict == sides[0].verdict) {
            return Ok(sides.swap_remove(0));
        }
        let each =
            sides.iter().map(|side| format!("{} through {}", side.verdict, side.endpoint.as_deref().unwrap_or("none")));
        Ok(SideExplanation::unknown(format!("it depends on the interface, and is {}", listed(each))))
    }
}

impl<'h> HostSide<'h> {
    /// The error says why nothing can be known of the host's firewall.
    pub(crate) fn new(
        cluster: &'h ClusterPolicy<'h>,
        host: &str,
        facts: Option<&HostFacts>,
        staging: Staging<'h>,
    ) -> Result<Self, String> {
        let additions = cluster.additions(host, facts);
        // An agent that adds rules gives Felix no failsafes.
        let failsafes =
            if additions.is_some() { Some(Default::default()) } else { cluster.felixs_failsafes(host, facts) };
        let failsafes = failsafes.ok_or("its failsafe ports are malformed")?;
        let mut endpoints = cluster.endpoints_of(host).map_err(|error| error.to_string())?;
        endpoints.extend(added_endpoints(host, additions.as_ref()).map_err(|error| error.to_string())?);
        let interfaces = HostInterfaces { endpoints, network: facts.and_then(|facts| facts.network.clone()) };
        Ok(Self { cluster, interfaces, additions, failsafes, staging })
    }

    pub(crate) fn firewall(&self, endpoint: &LabelledEndpoint) -> Result<Firewall, Unreadable> {
        let additions = self.additions.as_ref();
        let policies = self.cluster.policies_at(endpoint, &self.interfaces.endpoints, additions)?;
        let firewall = Firewall::new(self.cluster, endpoint, policies, additions, self.staging);
        Ok(Firewall { failsafes: self.failsafes.clone(), ..firewall })
    }

    fn through(
        &self,
        endpoint: InterfaceFilter<'_>,
        direction: Direction,
        packet: &Packet<'_>,
        translations: &[&Translation],
    ) -> Result<SideExplanation, Unreadable> {
        let firewall = endpoint.map(|endpoint| self.firewall(endpoint)).transpose()?;
        let explain = |route: PacketPath<'_>| match &firewall {
            Some(firewall) => firewall.explain(direction, packet, route),
            None => {
                SideExplanation::unfiltered("no HostEndpoint covers the connection's interface, so nothing is filtered")
            }
        };
        let mut side = explain(PacketPath::Direct);
        side.endpoint = endpoint.map(|endpoint| endpoint.name.clone());
        let untranslated = side.verdict;
        let is_own = |ip| self.interfaces.is_own(ip);
        let may_be_own = |ip| self.interfaces.network.as_ref().is_some_and(|it| it.may_have_unlisted(ip));
        for &&Translation { to_address: address, to_ports, .. } in translations {
            let members = self.cluster.members(address, packet.is_ipv6)?;
            let ports = to_ports.map(|(first, last)| first..=last).or(packet.destination.ports.clone());
            let addresses = address.map_or(everywhere(packet.is_ipv6), IpNet::from);
            let after = Packet { destination: PacketEnd { addresses, ports, members: &members }, ..packet.clone() };
            let target = address.map_or("another address".to_owned(), |address| address.to_string());
            let port = to_ports.filter(|(first, last)| first == last).map(|(port, _)| format!(" port {port}"));
            // A translation may have conditions that were not reported, so a verdict must hold both ways.
            let mut compare = |verb: &str, verdict: Verdict| {
                let way = format!("if a NAT rule {verb} it to {target}{}", port.as_deref().unwrap_or_default());
                match verdict == untranslated {
                    true => side.steps.push(FirewallStep::new(None, format!("the same holds {way}"))),
                    false => side.doubt(format!("it is {untranslated}, but {verdict} {way}"), false),
                }
            };
            if address.is_none_or(|ip| is_own(ip) || may_be_own(ip)) {
                compare("redirects", explain(PacketPath::Redirected(&after)).verdict);
            }
            if !address.is_some_and(is_own) {
                compare("forwards", explain(PacketPath::Forwarded(Some(&after))).verdict.and(self.leaves(&after)?));
            }
        }
        Ok(side)
    }

    /// The verdict for a translated packet on its way out, which may be by any interface.
    fn leaves(&self, packet: &Packet<'_>) -> Result<Verdict, Unreadable> {
        let mut verdicts = Vec::new();
        for endpoint in self.interfaces.any() {
            let firewall = endpoint.map(|endpoint| self.firewall(endpoint)).transpose()?;
            let route = PacketPath::Leaving { is_translated: true };
            verdicts.push(firewall.map_or(Verdict::Allowed, |it| it.explain(Direction::Egress, packet, route).verdict));
        }
        verdicts.dedup();
        Ok(if let [verdict] = verdicts[..] { verdict } else { Verdict::Unknown })
    }
}

/// `ports` are the first and the last that a packet may go to.
pub(crate) fn may_translate(
    translation: &Translation,
    protocol: Protocol,
    to: IpNet,
    ports: Option<(u16, u16)>,
) -> bool {
    let overlaps = |(first, last)| ports.is_some_and(|(lowest, highest)| first <= highest && lowest <= last);
    translation.ipv6 == to.addr().is_ipv6()
        && translation.protocol.is_none_or(|matched| matched == protocol.0)
        && translation.address.is_none_or(|matched| to.contains(&matched))
        && translation.ports.is_none_or(overlaps)
}
