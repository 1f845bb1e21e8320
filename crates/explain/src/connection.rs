//! A connection from end to end: its addresses, what becomes of them on the way, and the firewall at each end.

use std::net::IpAddr;

use ipnet::IpNet;
use serval_calico::{Direction, Protocol};

use crate::{
    ClusterPolicy, ConnectionArgs, Explanation, Question, SideExplanation, Unanswerable, Verdict,
    endpoint::{LabelledEndpoint, Unreadable},
    networks::everywhere,
    packet::{EPHEMERAL_PORTS, Packet, PacketEnd},
    peer::{PeerRole, ResolvedPeer, listed},
    pod::{TUNNEL_PACKETS, TUNNELS},
    reader::PolicyReader,
    walk::PacketPath,
};

/// A question whose peers are known.
pub(crate) struct ResolvedQuestion<'i> {
    pub(crate) cluster: &'i ClusterPolicy<'i>,
    pub(crate) reader: &'i PolicyReader<'i>,
    pub(crate) question: &'i Question,
    from: ResolvedPeer,
    to: ResolvedPeer,
    pub(crate) is_ipv6: bool,
    protocol: Protocol,
    icmp: Option<(u8, u8)>,
}

impl ClusterPolicy<'_> {
    pub fn explain(&self, question: &Question) -> Result<Explanation, Unanswerable> {
        PolicyReader::new(self, question.staging()).explain(question)
    }
}

impl PolicyReader<'_> {
    /// Whether staged policies count is up to the reader, and not to the question.
    pub(crate) fn explain(&self, question: &Question) -> Result<Explanation, Unanswerable> {
        let (cluster, connection) = (self.cluster, &question.connection);
        let (from, to) = (cluster.peer(&connection.from, question)?, cluster.peer(&connection.to, question)?);
        if let Some(own) = question.own_host.as_deref().filter(|own| ![from.host(), to.host()].contains(&Some(own))) {
            return Err(Unanswerable(format!("a host answers only for itself, so --from or --to must be {own}")));
        }
        if connection.protocol.has_ports() && connection.port.is_none() {
            return Err(Unanswerable(format!("{} needs --port", connection.protocol)));
        }
        let is_ipv6 = connection.ipv6
            || connection.protocol == Protocol::ICMPV6
            || !(from.has_version(false) && to.has_version(false));
        let protocol = if is_ipv6 && connection.protocol.is_icmp() { Protocol::ICMPV6 } else { connection.protocol };
        let echo = if is_ipv6 { 128 } else { 8 };
        let icmp = protocol.is_icmp().then(|| (connection.icmp_type.unwrap_or(echo), connection.icmp_code));
        let (sources, destinations) =
            (from.candidates(&connection.from, is_ipv6)?, to.candidates(&connection.to, is_ipv6)?);

        let inquiry = ResolvedQuestion { cluster, reader: self, question, from, to, is_ipv6, protocol, icmp };
        let pairs =
            sources.iter().flat_map(|source| destinations.iter().map(move |destination| (*source, *destination)));
        let mut answers = pairs.map(|(source, destination)| inquiry.between(source, destination)).collect::<Vec<_>>();
        if answers.iter().any(|answer| answer.verdict != answers[0].verdict) {
            let each = answers.iter().map(|answer| format!("{} to {} is {}", answer.from, answer.to, answer.verdict));
            return Err(Unanswerable(format!("the peers are ambiguous, so give their addresses: {}", listed(each))));
        }
        if answers.len() > 1 {
            answers[0].notes.push("the verdict is the same for the peers' other addresses".to_owned());
        }
        Ok(answers.swap_remove(0))
    }
}

impl ResolvedQuestion<'_> {
    fn between(&self, source: Option<IpAddr>, destination: Option<IpAddr>) -> Explanation {
        let ConnectionArgs { port, staged, .. } = self.question.connection;
        let is_asked =
            |peer: &ResolvedPeer| self.question.own_host.as_deref().is_none_or(|own| peer.host() == Some(own));
        let masquerade = self.masquerade(source, destination);
        let masqueraded_as = masquerade.clone().ok().flatten();
        let service = destination.and_then(|address| self.cluster.service_at(address, port, self.is_for_a_node()));
        let side = |direction| {
            if let Some(service) = service {
                let detail = format!("the Service {service} takes this traffic: ask about one of its pods");
                return SideExplanation::unknown(detail);
            }
            let source = match &masquerade {
                _ if direction == Direction::Egress => source,
                Err(cause) if !matches!(self.to.role, PeerRole::Stranger) => return SideExplanation::unknown(cause),
                _ => masqueraded_as.or(source),
            };
            self.side(direction, source, destination).unwrap_or_else(SideExplanation::unknown)
        };
        let egress = is_asked(&self.from).then(|| side(Direction::Egress));
        let ingress = is_asked(&self.to).then(|| side(Direction::Ingress));
        let verdict = egress.iter().chain(&ingress).fold(Verdict::Allowed, |verdict, side| verdict.and(side.verdict));
        Explanation {
            allowed: verdict == Verdict::Allowed,
            verdict,
            traffic: match (self.icmp, port.filter(|_| self.protocol.has_ports())) {
                (Some((kind, code)), _) => format!("{} type {kind} code {code}", self.protocol),
                (_, Some(port)) => format!("{} port {port}", self.protocol),
                _ => self.protocol.to_string(),
            },
            staged,
            from: self.from.party(source),
            to: self.to.party(destination),
            masqueraded_as,
            egress,
            ingress,
            notes: self.notes([source, destination], masqueraded_as),
            warnings: self.warnings(),
        }
    }

    fn is_for_a_node(&self) -> bool {
        self.to.host().is_some_and(|host| self.cluster.node_addresses(host).is_some())
    }

    fn warnings(&self) -> Vec<String> {
        let locked = "Calico's datastore is locked, so each Felix keeps the rules that it had before";
        let mut warnings = Vec::from_iter(self.cluster.is_locked.then(|| locked.to_owned()));
        let mut strangers = [&self.from, &self.to].into_iter().filter(|peer| matches!(peer.role, PeerRole::Stranger));
        let is_elsewhere = |host: &&str| ![self.from.host(), self.to.host()].contains(&Some(host));
        if let Some(address) = strangers.find_map(|peer| peer.addresses.first())
            && let Some(host) = self.cluster.hosts_without_addresses().find(is_elsewhere)
        {
            warnings.push(format!(
                "{address} may belong to a host that lists no expectedIPs, such as {host}, and that host's own policy \
                 is not covered: give a host by its name"
            ));
        }
        warnings
    }

    fn notes(&self, addresses: [Option<IpAddr>; 2], masqueraded_as: Option<IpAddr>) -> Vec<String> {
        let mut notes = Vec::from_iter(masqueraded_as.map(|address| {
            format!(
                "the pod's traffic is masqueraded: it arrives from its node's address {address}, which no pod selector \
                 matches; a disabled IPPool that covers the receiver turns that off"
            )
        }));
        for (peer, address) in [&self.from, &self.to].into_iter().zip(addresses) {
            let PeerRole::Host(name, endpoints) = &peer.role else { continue };
            if !endpoints.is_empty() && !address.is_some_and(|address| endpoints.iter().any(|it| it.has(address))) {
                notes.push(format!(
                    "no HostEndpoint of {name} lists its address, so no rule can select {name} by its labels"
                ));
            }
            if !endpoints.is_empty() && self.question.hosts.get(name).is_none_or(|facts| facts.failsafes.is_none()) {
                notes.push(format!("{name} has not reported its failsafe ports, so the cluster's are assumed"));
            }
        }
        let adds_nothing = |host| self.cluster.additions(host, self.question.hosts.get(host)).is_none();
        if self.is_ipv6 && [&self.from, &self.to].iter().any(|peer| peer.host().is_some_and(adds_nothing)) {
            notes.push("IPv6 also needs policy that allows neighbour discovery, ICMPv6 types 135 and 136".to_owned());
        }
        if let Some(own) = &self.question.own_host {
            notes.push(format!("this covers only the firewall of {own}; `servalctl explain` covers both ends"));
        }
        notes.push("this covers Calico's policy alone, and no other firewall or route on the way".to_owned());
        notes
    }

    /// The address from which the traffic arrives if it is masqueraded. The error says why that is not known.
    ///
    /// A node masquerades what leaves a pool that has `natOutgoing` for an address in no pool.
    fn masquerade(&self, source: Option<IpAddr>, destination: Option<IpAddr>) -> Result<Option<IpAddr>, String> {
        let Some((pod, source)) = self.from.pod().zip(source) else { return Ok(None) };
        let pools = self.cluster.pools();
        if !pools.iter().any(|pool| pool.masquerade && pool.cidr.contains(&source))
            || destination.is_some_and(|address| pools.iter().any(|pool| pool.cidr.contains(&address)))
            || self.is_for_a_node() && self.cluster.spares_nodes(&pod.host)
            || self.to.host() == Some(&pod.host)
        {
            return Ok(None);
        }
        if destination.is_none() && pools.iter().any(|pool| pool.disabled) {
            return Err("whether the pod is masqueraded depends on the receiver's address".to_owned());
        }
        match self.cluster.masquerade_address(&pod.host, self.is_ipv6) {
            Some(address) => Ok(Some(address)),
            None => {
                Err(format!("the pod's traffic is masqueraded, and the address of its node {} is not known", pod.host))
            }
        }
    }

    fn side(
        &self,
        direction: Direction,
        source: Option<IpAddr>,
        destination: Option<IpAddr>,
    ) -> Result<SideExplanation, Unreadable> {
        let of_source = self.cluster.members(source, self.is_ipv6)?;
        let of_destination = self.cluster.members(destination, self.is_ipv6)?;
        let ConnectionArgs { port, source_port, .. } = self.question.connection;
        let has_ports = self.protocol.has_ports();
        let source_ports = has_ports.then(|| source_port.map_or(EPHEMERAL_PORTS, |port| port..=port));
        let ports = port.filter(|_| has_ports).map(|port| port..=port);
        let addresses = |address: Option<IpAddr>| address.map_or(everywhere(self.is_ipv6), IpNet::from);
        let packet = Packet {
            is_ipv6: self.is_ipv6,
            protocol: self.protocol,
            icmp: self.icmp,
            source: PacketEnd { addresses: addresses(source), ports: source_ports, members: &of_source },
            destination: PacketEnd { addresses: addresses(destination), ports, members: &of_destination },
        };
        let (own, address, other) = match direction {
            Direction::Egress => (&self.from, source, &self.to),
            Direction::Ingress => (&self.to, destination, &self.from),
        };
        match &own.role {
            PeerRole::Host(name, _) => self.at_host((name, address), other, direction, &packet),
            PeerRole::Pod(pod) => self.at_pod(pod, other, direction, &packet),
            PeerRole::Stranger => Ok(self.at_stranger(own)),
        }
    }

    fn at_stranger(&self, stranger: &ResolvedPeer) -> SideExplanation {
        let mut networks = self.question.hosts.iter().filter_map(|(host, facts)| Some((host, facts.network.as_ref()?)));
        match networks.find(|(_, network)| stranger.addresses.iter().any(|ip| network.may_have_unlisted(*ip))) {
            Some((host, _)) => {
                SideExplanation::unknown(format!("it may be an address of {host}, which has too many to list"))
            }
            None => {
                SideExplanation::unfiltered("no HostEndpoint or pod has this address, so Calico does not filter here")
            }
        }
    }

    fn at_pod(
        &self,
        pod: &LabelledEndpoint,
        other: &ResolvedPeer,
        direction: Direction,
        packet: &Packet<'_>,
    ) -> Result<SideExplanation, Unreadable> {
        let mut side = self.reader.firewall_of_pod(pod)?.explain(direction, packet, PacketPath::Direct);
        let node = &pod.host;
        if other.host() == Some(node) {
            side.doubt(format!("the pod runs on {node}, and that node's own settings decide such traffic"), false);
        }
        for (policy, can_only_drop) in self.reader.forward_policies_of(node)? {
            side.doubt(format!("the policy {policy} also applies to what the node {node} forwards"), can_only_drop);
        }
        let is_it = |&(protocol, port): &(Protocol, Option<u16>)| {
            self.protocol == protocol && (port.is_none() || port == self.question.connection.port)
        };
        if direction == Direction::Egress && TUNNELS.iter().any(is_it) {
            side.doubt(TUNNEL_PACKETS, true);
        }
        Ok(side)
    }
}
