//! A host's side of a connection: what its endpoints enforce, and the ports that are sent elsewhere.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;
use serval_calico::{
    Direction, Protocol,
    api::NON_CLUSTER_HOST_LABEL,
    failsafe::{self, Failsafe},
};
use serval_report::Translation;

use crate::{
    Additions, ClusterPolicy, FirewallStep, HostFacts, SideExplanation, Verdict,
    connection::ResolvedQuestion,
    endpoint::{LabelledEndpoint, Unreadable},
    firewall::Firewall,
    interfaces::{HostInterfaces, InterfaceFilter},
    networks::everywhere,
    packet::{Packet, PacketEnd},
    peer::{ResolvedPeer, listed},
    reader::PolicyReader,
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
}

/// What decides at one host, whichever interface a connection uses.
pub(crate) struct HostSide {
    pub(crate) interfaces: HostInterfaces,
    /// One for each of its endpoints.
    pub(crate) firewalls: Vec<Arc<Firewall>>,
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
        let at = match HostSide::new(self.reader, host, facts) {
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

        let sides =
            candidates.into_iter().map(|endpoint| at.through(self.cluster, endpoint, direction, packet, &translations));
        let mut sides = sides.collect::<Result<Vec<_>, _>>()?;
        if sides.iter().all(|side| side.verdict == sides[0].verdict) {
            return Ok(sides.swap_remove(0));
        }
        let each =
            sides.iter().map(|side| format!("{} through {}", side.verdict, side.endpoint.as_deref().unwrap_or("none")));
        Ok(SideExplanation::unknown(format!("it depends on the interface, and is {}", listed(each))))
    }
}

impl HostSide {
    /// The error says why nothing can be known of the host's firewall.
    pub(crate) fn new(reader: &PolicyReader<'_>, host: &str, facts: Option<&HostFacts>) -> Result<Self, String> {
        let cluster = reader.cluster;
        let additions = cluster.additions(host, facts);
        // An agent that adds rules gives Felix no failsafes.
        let failsafes =
            if additions.is_some() { Some(Default::default()) } else { cluster.felixs_failsafes(host, facts) };
        let failsafes = failsafes.ok_or("its failsafe ports are malformed")?;
        let read = || -> Result<Self, Unreadable> {
            let added = reader.added(additions.as_ref())?;
            let endpoints = [cluster.endpoints_of(host)?, added.endpoints.clone()].concat();
            let firewall = |endpoint: &LabelledEndpoint| {
                let policies = reader.policies_at(endpoint, &endpoints, &added)?;
                Ok(reader.firewall(endpoint, policies, &added, &failsafes))
            };
            let firewalls = endpoints.iter().map(firewall).collect::<Result<_, _>>()?;
            let network = facts.and_then(|facts| facts.network.clone());
            Ok(Self { interfaces: HostInterfaces { endpoints, network }, firewalls })
        };
        read().map_err(|unreadable| unreadable.to_string())
    }

    /// `None` for an open interface.
    pub(crate) fn firewall(&self, filter: InterfaceFilter<'_>) -> Option<&Arc<Firewall>> {
        let name = &filter?.name;
        self.firewalls.get(self.interfaces.endpoints.iter().position(|endpoint| endpoint.name == *name)?)
    }

    fn through(
        &self,
        cluster: &ClusterPolicy<'_>,
        endpoint: InterfaceFilter<'_>,
        direction: Direction,
        packet: &Packet<'_>,
        translations: &[&Translation],
    ) -> Result<SideExplanation, Unreadable> {
        let explain = |route: PacketPath<'_>| match self.firewall(endpoint) {
            Some(firewall) => firewall.explain(direction, packet, route),
            None => {
                SideExplanation::unfiltered("no HostEndpoint covers the connection's interface, so nothing is filtered")
            }
        };
        let mut side = explain(PacketPath::Direct);
        side.endpoint = endpoint.map(|endpoint| endpoint.name.clone());
        let untranslated = side.verdict;
        for translation @ &&Translation { to_address: address, to_ports, .. } in translations {
            let members = cluster.members(address, packet.is_ipv6)?;
            let ports =
                packet.destination.ports.clone().map(|sent| to_ports.map_or(sent, |(first, last)| first..=last));
            let addresses = address.map_or(everywhere(packet.is_ipv6), IpNet::from);
            let after = Packet { destination: PacketEnd { addresses, ports, members: &members }, ..packet.clone() };
            // A translation may have conditions that were not reported, so a verdict must hold both ways.
            let mut compare = |verb: &str, verdict: Verdict| {
                let way = format!("if a NAT rule {verb} it to {}", target_of(translation));
                match verdict == untranslated {
                    true => side.steps.push(FirewallStep::new(None, format!("the same holds {way}"))),
                    false => side.doubt(format!("it is {untranslated}, but {verdict} {way}"), false),
                }
            };
            if self.interfaces.may_redirect(translation) {
                compare("redirects", explain(PacketPath::Redirected(&after)).verdict);
            }
            if self.interfaces.may_forward(translation) {
                compare("forwards", explain(PacketPath::Forwarded(Some(&after))).verdict.and(self.leaves(&after)));
            }
        }
        Ok(side)
    }

    /// The verdict for a translated packet on its way out, which may be by any interface.
    fn leaves(&self, packet: &Packet<'_>) -> Verdict {
        let route = PacketPath::Leaving { is_translated: true };
        let verdict = |firewall: &Arc<Firewall>| firewall.explain(Direction::Egress, packet, route).verdict;
        let exits = self.interfaces.exits(packet.is_ipv6).into_iter();
        let mut verdicts = Vec::from_iter(exits.map(|filter| self.firewall(filter).map_or(Verdict::Allowed, verdict)));
        verdicts.dedup();
        if let [verdict] = verdicts[..] { verdict } else { Verdict::Unknown }
    }
}

/// Words for where a translation sends a connection.
pub(crate) fn target_of(Translation { to_address, to_ports, .. }: &Translation) -> String {
    let address = to_address.map_or("another address".to_owned(), |address| address.to_string());
    let port = to_ports.filter(|(first, last)| first == last).map(|(port, _)| format!(" port {port}"));
    address + port.as_deref().unwrap_or_default()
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
