//! A host's side of a connection: the interfaces that it may use, and the ports that are sent elsewhere.

use std::net::IpAddr;

use serval_calico::{
    Direction,
    api::NON_CLUSTER_HOST_LABEL,
    failsafe::{self, Failsafe},
};
use serval_report::{Network, Translation};

use crate::{
    Additions, ClusterPolicy, FirewallStep, HostFacts, PolicyStage, SideExplanation, Verdict,
    additions::LOOPBACK_ENDPOINT,
    connection::ResolvedQuestion,
    endpoint::{LabelledEndpoint, Unreadable},
    firewall::{Firewall, PacketPath},
    packet::{Packet, PacketEnd},
    peer::{ResolvedPeer, listed},
    policy::ApplyingPolicy,
};

impl ClusterPolicy<'_> {
    /// What the agent of `host` adds. One that has said nothing is taken to be current, and to have the cluster's lists.
    pub(crate) fn additions(&self, host: &str, facts: Option<&HostFacts>) -> Option<Additions> {
        let is_labelled = |pair| self.endpoint(pair).is_ok_and(|it| it.has_label(NON_CLUSTER_HOST_LABEL));
        let adds = facts.map_or_else(|| self.pairs_of(host).any(is_labelled), |facts| facts.adds_rules);
        let lists = || self.failsafe_lists(host, facts, failsafe::AGENT_DEFAULTS);
        adds.then(|| Additions::new(host, &lists(), self.pairs_of(host).map(|(_, value)| value)))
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
        let everywhere = endpoints.iter().find(|endpoint| endpoint.is_on_every_interface());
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
        let mut policies = if endpoint.name == LOOPBACK_ENDPOINT { Vec::new() } else { self.policies_of(endpoint)? };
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

/// The endpoint for loopback, if the agent adds one.
pub(crate) fn added_endpoints(host: &str, additions: Option<&Additions>) -> Result<Vec<LabelledEndpoint>, Unreadable> {
    additions.map_or(Ok(Vec::new()), |additions| read_added(additions, |added| added.endpoints_of(host)))
}

/// What decides a question at one host, whichever interface the connection uses.
struct HostSide<'h> {
    asked: &'h ResolvedQuestion<'h>,
    endpoints: &'h [LabelledEndpoint],
    network: Option<&'h Network>,
    additions: Option<&'h Additions>,
    failsafes: [Vec<Failsafe>; 2],
}

impl ResolvedQuestion<'_> {
    pub(crate) fn at_host(
        &self,
        host: &str,
        endpoints: &[LabelledEndpoint],
        other: &ResolvedPeer,
        direction: Direction,
        packet: &Packet<'_>,
    ) -> Result<SideExplanation, Unreadable> {
        let facts = self.question.hosts.get(host);
        if other.pod().is_some_and(|pod| pod.host == host) {
            return Ok(SideExplanation::unknown("a node's own settings decide its traffic with its pods"));
        }
        if let Some(cause) = facts.and_then(|facts| facts.diverges.as_ref()) {
            return Ok(SideExplanation::unknown(format!("its firewall is not the one that policy describes: {cause}")));
        }
        let additions = self.cluster.additions(host, facts);
        // An agent that adds rules gives Felix no failsafes.
        let failsafes =
            if additions.is_some() { Some(Default::default()) } else { self.cluster.felixs_failsafes(host, facts) };
        let Some(failsafes) = failsafes else {
            return Ok(SideExplanation::unknown("its failsafe ports are malformed"));
        };
        let network = facts.and_then(|facts| facts.network.as_ref());
        let at = HostSide { asked: self, endpoints, network, additions: additions.as_ref(), failsafes };
        let added = added_endpoints(host, at.additions)?;
        let is_to_itself = other.host() == Some(host);
        let candidates = match (is_to_itself, direction) {
            _ if self.is_ipv6 && network.is_some_and(|network| network.has_unfiltered_ipv6) => vec![None],
            (true, _) => {
                let named = |interface| endpoints.iter().chain(&added).find(|it| it.interface == interface);
                vec![named("lo").or(named("*"))]
            }
            (_, Direction::Egress) => at.filters(&packet.source, &packet.destination),
            (_, Direction::Ingress) => at.filters(&packet.destination, &packet.source),
        };
        let translations = network.iter().flat_map(|network| &network.translations);
        let is_arriving = direction == Direction::Ingress && !is_to_itself;
        let translations = Vec::from_iter(translations.filter(|it| is_arriving && may_translate(it, packet)));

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
    fn firewall<'f>(&'f self, endpoint: &'f LabelledEndpoint, policies: &'f [ApplyingPolicy]) -> Firewall<'f> {
        Firewall { failsafes: self.failsafes.clone(), ..self.asked.firewall(endpoint, policies, self.additions) }
    }

    /// The way through one HostEndpoint, or with `None` through an open interface.
    fn through(
        &self,
        endpoint: Option<&LabelledEndpoint>,
        direction: Direction,
        packet: &Packet<'_>,
        translations: &[&Translation],
    ) -> Result<SideExplanation, Unreadable> {
        let cluster = self.asked.cluster;
        let policies = endpoint.map_or(Ok(Vec::new()), |it| cluster.policies_at(it, self.endpoints, self.additions))?;
        let explain = |route: PacketPath<'_>| match endpoint {
            Some(endpoint) => self.firewall(endpoint, &policies).explain(direction, packet, route),
            None => {
                SideExplanation::unfiltered("no HostEndpoint covers the connection's interface, so nothing is filtered")
            }
        };
        let mut side = explain(PacketPath::Direct);
        side.endpoint = endpoint.map(|endpoint| endpoint.name.clone());
        let untranslated = side.verdict;
        let is_own = |ip: IpAddr| ip.is_loopback() || self.network.is_some_and(|it| it.addresses.contains_key(&ip));
        for &&Translation { to_address: address, to_ports, .. } in translations {
            let members = cluster.members(address, packet.is_ipv6)?;
            let ports = to_ports.map(|(first, last)| first..=last).or(packet.destination.ports.clone());
            let after = Packet { destination: PacketEnd { address, ports, members: &members }, ..packet.clone() };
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
            if address.is_none_or(|ip| is_own(ip) || self.network.is_some_and(|it| it.may_have_unlisted(ip))) {
                compare("redirects", explain(PacketPath::Redirected(&after)).verdict);
            }
            if !address.is_some_and(is_own) {
                compare("forwards", explain(PacketPath::Forwarded(&after)).verdict.and(self.leaves(&after)?));
            }
        }
        Ok(side)
    }

    /// The verdict for a forwarded packet on its way out, which may be by any interface.
    fn leaves(&self, packet: &Packet<'_>) -> Result<Verdict, Unreadable> {
        let is_all_covered = self.endpoints.iter().any(LabelledEndpoint::is_on_every_interface);
        let mut verdicts = Vec::from_iter((!is_all_covered).then_some(Verdict::Allowed));
        for endpoint in self.endpoints.iter().filter(|endpoint| endpoint.interface != "lo") {
            let mut policies = self.asked.cluster.policies_with(endpoint, self.additions)?;
            policies.retain(|policy| policy.stage() == PolicyStage::Normal);
            let through = |route| self.firewall(endpoint, &policies).explain(Direction::Egress, packet, route);
            let side = through(PacketPath::Forwarded(packet));
            let is_decided = side.verdict != Verdict::Allowed
                || side.steps.iter().any(|step| step.action.as_deref() == Some("allow"))
                || !policies.iter().any(|policy| policy.value.apply_on_forward);
            // Felix may hold a translated packet that no rule has allowed out to the rules for the host's own traffic.
            let is_sure = is_decided || through(PacketPath::Direct).verdict == Verdict::Allowed;
            verdicts.push(if is_sure { side.verdict } else { Verdict::Unknown });
        }
        verdicts.dedup();
        Ok(if let [verdict] = verdicts[..] { verdict } else { Verdict::Unknown })
    }

    /// The HostEndpoints that may be the one for the connection's interface. `None` stands for an open interface.
    ///
    /// A host takes a packet for any of its addresses on any interface, so the way to the peer counts too.
    fn filters(&self, own: &PacketEnd<'_>, peer: &PacketEnd<'_>) -> Vec<Option<&'h LabelledEndpoint>> {
        let &Self { asked, endpoints, network, .. } = self;
        let everywhere = endpoints.iter().find(|endpoint| endpoint.is_on_every_interface());
        let specific =
            || endpoints.iter().filter(|endpoint| !endpoint.is_on_every_interface() && endpoint.interface != "lo");
        let winner = |of: &'h LabelledEndpoint| {
            specific().find(|it| it.name == of.name || !of.interface.is_empty() && it.interface == of.interface)
        };
        if let Some(network) = network {
            let named = |name: &Option<String>| specific().find(|it| Some(&it.name) == name.as_ref()).or(everywhere);
            let known = own.address.and_then(|address| network.addresses.get(&address));
            let (Some(of_address), Some(routes)) = (known, &network.routes) else {
                return specific().map(winner).chain([everywhere]).collect();
            };
            let leads_there = |route: &ipnet::IpNet| {
                peer.address.map_or(route.addr().is_ipv6() == asked.is_ipv6, |address| route.contains(&address))
            };
            let ways = routes.iter().filter(|(route, _)| leads_there(route));
            let longest = ways.clone().map(|(route, _)| route.prefix_len()).max();
            let ways = ways.filter(|(route, _)| peer.address.is_none() || Some(route.prefix_len()) == longest);
            return [of_address].into_iter().chain(ways.map(|(_, name)| name)).map(named).collect();
        }
        if let Some(listing) = specific().find(|endpoint| own.address.is_some_and(|address| endpoint.has(address))) {
            return vec![winner(listing)];
        }
        let lists_others =
            |endpoint: &LabelledEndpoint| endpoint.addresses().any(|other| other.is_ipv6() == asked.is_ipv6);
        let mut possible = Vec::from_iter(specific().filter(|endpoint| !lists_others(endpoint)).map(winner));
        if possible.is_empty() || everywhere.is_some() {
            possible.push(everywhere);
        }
        possible
    }
}

fn may_translate(translation: &Translation, packet: &Packet<'_>) -> bool {
    let PacketEnd { address, ports, .. } = &packet.destination;
    let overlaps = |(first, last)| ports.as_ref().is_some_and(|ports| first <= *ports.end() && *ports.start() <= last);
    translation.ipv6 == packet.is_ipv6
        && translation.protocol.is_none_or(|protocol| protocol == packet.protocol.0)
        && translation.address.zip(*address).is_none_or(|(matched, address)| matched == address)
        && translation.ports.is_none_or(overlaps)
}
