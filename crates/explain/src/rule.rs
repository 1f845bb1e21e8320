//! Whether a packet matches a rule.

use std::collections::HashMap;

use ipnet::IpNet;
use serde_json::Value;
use serval_calico::{
    Protocol,
    rule::{self, Criteria, PolicyRule, PortMatch},
};

use crate::{
    ClusterPolicy,
    endpoint::LabelledEndpoint,
    networks::NetworkIndex,
    packet::{Doubt, Match, Packet, PacketEnd},
    peer::listed,
};

/// What is shown of a rule.
const MAX_SHOWN_CHARS: usize = 300;
/// Ports that one iptables rule can hold. A range takes two.
const PORTS_PER_RULE: usize = 15;

/// The addresses of each Service that some rules name, each with the ports that it serves.
#[derive(Default)]
pub(crate) struct ServiceAddresses(HashMap<String, NetworkIndex<Vec<(Protocol, u16)>>>);

impl ServiceAddresses {
    pub(crate) fn named_by<'r>(cluster: &ClusterPolicy<'_>, rules: impl Iterator<Item = &'r PolicyRule>) -> Self {
        let read = |service: &String| {
            let mut entries = Vec::new();
            for slice in cluster.slices_of(service) {
                let ports = slice.ports.into_iter().flatten();
                let ports = ports.filter_map(|it| it.protocol.as_deref().unwrap_or("TCP").parse().ok().zip(it.port));
                let ports = Vec::from_iter(ports);
                let addresses = slice.endpoints.into_iter().flatten().flat_map(|endpoint| endpoint.addresses);
                let addresses = addresses.filter_map(|text| text.parse::<std::net::IpAddr>().ok());
                entries.extend(addresses.map(|address| (address.into(), ports.clone())));
            }
            NetworkIndex::new(entries)
        };
        let mut services = HashMap::new();
        for service in rules.flat_map(|rule| [rule.source.service(), rule.destination.service()]).flatten() {
            services.entry(service).or_insert_with_key(read);
        }
        Self(services)
    }

    /// Whether the Service that `criteria` may name has the end's address, with ports that pass `test`.
    fn has(&self, criteria: &Criteria, end: &PacketEnd<'_>, test: impl Fn(&[(Protocol, u16)]) -> Match) -> Match {
        let Some(service) = criteria.service() else { return Match::Yes };
        let Some(index) = self.0.get(&service) else { return Match::No };
        let of_part = |ports: &Vec<_>| Match::all([Match::Unknown(Doubt::Address), test(ports)]);
        let parts = index.inside(end.addresses).map(of_part).find(|found| *found != Match::No);
        Match::any(index.holding(end.addresses).map(|ports| test(ports)).chain(parts))
    }
}

/// What a rule asks for, as Felix gets it.
pub(crate) fn describe(rule: &Value) -> String {
    let terms = Vec::from_iter(rule::conditions(rule).map(|(field, value)| format!("{field}={value}")));
    if terms.is_empty() {
        "it matches everything".to_owned()
    } else {
        terms.join(" ").chars().take(MAX_SHOWN_CHARS).collect()
    }
}

/// The error says what is not understood.
pub(crate) fn parse(rule: &Value) -> Result<PolicyRule, String> {
    let parsed = PolicyRule::parse(rule).map_err(|error| error.to_string())?;
    // iptables refuses such a rule, and Felix then changes nothing at all.
    if parsed.icmp_type != [None; 2] && !parsed.protocol[0].is_some_and(Protocol::is_icmp) {
        return Err("it has an ICMP type, and its protocol is not ICMP".to_owned());
    }
    if parsed.protocol.iter().all(Option::is_some) {
        return Err("it has both a protocol and a negated one, which iptables refuses".to_owned());
    }
    Ok(parsed)
}

pub(crate) fn matches(rule: &PolicyRule, packet: &Packet<'_>, services: &ServiceAddresses) -> Match {
    let sides = [(&rule.source, &packet.source), (&rule.destination, &packet.destination)];
    let fits = rule.is_ipv6.is_none_or(|is_ipv6| is_ipv6 == packet.is_ipv6)
        && rule.protocol[0].is_none_or(|protocol| protocol == packet.protocol)
        && rule.protocol[1] != Some(packet.protocol)
        && sides.iter().all(|(criteria, _)| is_for_version(criteria, packet.is_ipv6));
    if !fits {
        return Match::No;
    }
    // Most rules fail on a port or a net, which spares the selectors.
    let lists = on_lists(sides, packet);
    if lists == Match::No {
        return lists;
    }
    let rest = sides
        .into_iter()
        .flat_map(|(criteria, end)| [on_selectors(criteria, end), on_negations(criteria, end, packet)]);
    Match::all([lists, on_icmp(rule, packet), on_services(rule, packet, services)].into_iter().chain(rest))
}

/// The lists of ports and nets that are not negated.
fn on_lists(sides: [(&Criteria, &PacketEnd<'_>); 2], packet: &Packet<'_>) -> Match {
    // In the order in which Felix renders them. Each says whether it takes several iptables rules.
    let ports = sides.into_iter().map(|(criteria, end)| on_ports(criteria, end, packet.protocol));
    let nets = sides.into_iter().map(|(criteria, end)| on_nets(criteria, end, packet.is_ipv6));
    let mut long_lists = 0;
    Match::all(ports.chain(nets).map(|(found, is_long)| {
        long_lists += usize::from(is_long);
        if is_long && long_lists > 2 && found == Match::No { Match::Unknown(Doubt::ThirdList) } else { found }
    }))
}

fn on_icmp(rule: &PolicyRule, packet: &Packet<'_>) -> Match {
    let is_listed = |negated: usize| {
        let (kind, code) = (rule.icmp_type[negated]?, rule.icmp_code[negated]);
        let is_it = |own: (u8, u8)| (own.0 == kind && code.is_none_or(|code| own.1 == code)).into();
        Some(packet.icmp.map_or(Match::Unknown(Doubt::IcmpType), is_it))
    };
    Match::all([is_listed(0).unwrap_or(Match::Yes), !is_listed(1).unwrap_or(Match::No)])
}

/// The objects by which a packet that matches has passed the rule's selectors.
pub(crate) fn selected(rule: &PolicyRule, packet: &Packet<'_>) -> String {
    let ends = [("source", &rule.source, &packet.source), ("destination", &rule.destination, &packet.destination)];
    let named = ends.into_iter().filter_map(|(name, criteria, end)| {
        let members = end.members.listed.iter().map(|(member, _)| member).filter(|member| selects(criteria, member));
        let members = listed(members.map(|member| format!("the {} {}", member.kind, member.name)));
        (!members.is_empty()).then(|| format!("; the {name}'s selector matches {members}"))
    });
    named.collect()
}

fn on_services(rule: &PolicyRule, packet: &Packet<'_>, services: &ServiceAddresses) -> Match {
    let is_served = |ports: &[(Protocol, u16)]| {
        let ports = ports.iter().filter(|(protocol, _)| *protocol == packet.protocol);
        Match::any(ports.map(|(_, port)| packet.destination.has_port(*port)))
    };
    let from = services.has(&rule.source, &packet.source, |_| Match::Yes);
    Match::all([from, services.has(&rule.destination, &packet.destination, is_served)])
}

fn of_version(nets: &[IpNet], is_ipv6: bool) -> impl Iterator<Item = &IpNet> {
    nets.iter().filter(move |net| net.addr().is_ipv6() == is_ipv6)
}

/// Felix leaves a rule out of one IP version's table if any of its lists, negated or not, has only the other's nets.
fn is_for_version(criteria: &Criteria, is_ipv6: bool) -> bool {
    criteria.nets.iter().all(|nets| nets.is_empty() || of_version(nets, is_ipv6).next().is_some())
}

fn on_nets(criteria: &Criteria, end: &PacketEnd<'_>, is_ipv6: bool) -> (Match, bool) {
    let nets = || of_version(&criteria.nets[0], is_ipv6);
    let found = if criteria.nets[0].is_empty() { Match::Yes } else { Match::any(nets().map(|net| end.is_in(net))) };
    (found, nets().nth(1).is_some())
}

fn on_ports(criteria: &Criteria, end: &PacketEnd<'_>, protocol: Protocol) -> (Match, bool) {
    let ports = &criteria.ports[0];
    let slots = |port: &PortMatch| match port {
        PortMatch::Range(range) => range.len().min(2),
        PortMatch::Named(_) => PORTS_PER_RULE,
    };
    let found = if ports.is_empty() { Match::Yes } else { has_any_port(criteria, ports, end, protocol) };
    (found, ports.iter().map(slots).sum::<usize>() > PORTS_PER_RULE)
}

/// A name stands for the ports of the endpoints that have the address, and that the positive selector selects.
fn has_any_port(criteria: &Criteria, ports: &[PortMatch], end: &PacketEnd<'_>, protocol: Protocol) -> Match {
    Match::any(ports.iter().map(|port| match port {
        PortMatch::Range(range) => end.has_port_in(range),
        PortMatch::Named(name) => end.members.any(|member| {
            let is_owner = criteria.selector[0].is_none() || selects(criteria, member);
            let numbers = member.ports_named(name, protocol).filter(|_| is_owner);
            Match::any(numbers.map(|number| end.has_port(number)))
        }),
    }))
}

pub(crate) fn selects(criteria: &Criteria, member: &LabelledEndpoint) -> bool {
    let [wanted, unwanted] = criteria.selector.each_ref().map(|it| it.as_ref().map(|it| member.is_selected_by(it)));
    wanted == Some(true) && unwanted != Some(true)
}

/// With both selectors, one member must pass both. A negated one alone must select no member that has the address.
fn on_selectors(criteria: &Criteria, end: &PacketEnd<'_>) -> Match {
    match &criteria.selector {
        [None, None] => Match::Yes,
        [None, Some(unwanted)] => !end.members.any(|member| member.is_selected_by(unwanted).into()),
        [Some(_), _] => end.members.any(|member| selects(criteria, member).into()),
    }
}

fn on_negations(criteria: &Criteria, end: &PacketEnd<'_>, packet: &Packet<'_>) -> Match {
    let nets = of_version(&criteria.nets[1], packet.is_ipv6).map(|net| end.is_in(net));
    !Match::any(nets.chain([has_any_port(criteria, &criteria.ports[1], end, packet.protocol)]))
}
