//! Whether a packet matches a rule.

use ipnet::IpNet;
use serde_json::Value;
use serval_calico::{
    Protocol,
    rule::{self, Criteria, PolicyRule, PortMatch},
};

use crate::{
    ClusterPolicy,
    endpoint::LabelledEndpoint,
    packet::{Match, Packet, PacketEnd, UNKNOWN_ADDRESS},
    peer::listed,
};

/// What is shown of a rule.
const MAX_SHOWN_CHARS: usize = 300;
/// Ports that one iptables rule can hold. A range takes two.
const PORTS_PER_RULE: usize = 15;
const THIRD_LIST: &str =
    "it has three or more long lists of ports and nets, and Felix's rules check only the first two";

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

pub(crate) fn matches(rule: &PolicyRule, packet: &Packet<'_>, cluster: &ClusterPolicy<'_>) -> Match {
    let is_icmp = |negated: usize| {
        let (kind, code) = (rule.icmp_type[negated]?, rule.icmp_code[negated]);
        Some(packet.icmp.is_some_and(|own| own.0 == kind && code.is_none_or(|code| own.1 == code)))
    };
    let sides = [(&rule.source, &packet.source), (&rule.destination, &packet.destination)];
    let fits = rule.is_ipv6.is_none_or(|is_ipv6| is_ipv6 == packet.is_ipv6)
        && rule.protocol[0].is_none_or(|protocol| protocol == packet.protocol)
        && rule.protocol[1] != Some(packet.protocol)
        && is_icmp(0) != Some(false)
        && is_icmp(1) != Some(true)
        && sides.iter().all(|(criteria, _)| is_for_version(criteria, packet.is_ipv6));
    if !fits {
        return Match::No;
    }

    // In the order in which Felix renders them. Each says whether it takes several iptables rules.
    let ports = sides.map(|(criteria, end)| on_ports(criteria, end, packet.protocol));
    let nets = sides.map(|(criteria, end)| on_nets(criteria, end, packet.is_ipv6));
    let (long, short): (Vec<_>, Vec<_>) = ports.into_iter().chain(nets).partition(|(_, is_long)| *is_long);
    let mut long = long.into_iter().map(|(found, _)| found);
    let checked = Match::all(long.by_ref().take(2).chain(short.into_iter().map(|(found, _)| found)));
    let unchecked = Some(Match::all(long)).filter(|found| *found != Match::No).unwrap_or(Match::Unknown(THIRD_LIST));
    let rest =
        sides.map(|(criteria, end)| Match::all([on_selectors(criteria, end), on_negations(criteria, end, packet)]));
    Match::all([checked, unchecked, on_services(rule, packet, cluster)].into_iter().chain(rest))
}

/// The objects by which a packet that matches has passed the rule's selectors.
pub(crate) fn selected(rule: &PolicyRule, packet: &Packet<'_>) -> String {
    let ends = [("source", &rule.source, &packet.source), ("destination", &rule.destination, &packet.destination)];
    let named = ends.into_iter().filter_map(|(name, criteria, end)| {
        let members = end.members.iter().filter(|member| selects(criteria, member));
        let members = listed(members.map(|member| format!("the {} {}", member.kind, member.name)));
        (!members.is_empty()).then(|| format!("; the {name}'s selector matches {members}"))
    });
    named.collect()
}

fn on_services(rule: &PolicyRule, packet: &Packet<'_>, cluster: &ClusterPolicy<'_>) -> Match {
    let certain = |end: &PacketEnd<'_>, found| match found {
        Match::Yes if end.address.is_none() => Match::Unknown(UNKNOWN_ADDRESS),
        found => found,
    };
    let is_listed = |service: String| !cluster.slices_of(&service, packet.source.address).is_empty();
    let from = rule.source.service().map(|service| certain(&packet.source, is_listed(service).into()));
    let to = rule.destination.service().map(|service| {
        let slices = cluster.slices_of(&service, packet.destination.address);
        let ports = slices.iter().flat_map(|slice| slice.ports.iter().flatten());
        let ports = ports.filter(|port| port.protocol.as_deref().unwrap_or("TCP").parse() == Ok(packet.protocol));
        let tests = ports.filter_map(|port| port.port).map(|port| packet.destination.has_port(port));
        certain(&packet.destination, Match::any(tests))
    });
    Match::all(from.into_iter().chain(to))
}

fn of_version(nets: &[IpNet], is_ipv6: bool) -> impl Iterator<Item = &IpNet> {
    nets.iter().filter(move |net| net.addr().is_ipv6() == is_ipv6)
}

/// Felix leaves a rule out of one IP version's table if any of its lists, negated or not, has only the other's nets.
fn is_for_version(criteria: &Criteria, is_ipv6: bool) -> bool {
    criteria.nets.iter().all(|nets| nets.is_empty() || of_version(nets, is_ipv6).next().is_some())
}

fn on_nets(criteria: &Criteria, end: &PacketEnd<'_>, is_ipv6: bool) -> (Match, bool) {
    let tests = Vec::from_iter(of_version(&criteria.nets[0], is_ipv6).map(|net| end.is_in(net)));
    let is_long = tests.len() > 1;
    (if tests.is_empty() { Match::Yes } else { Match::any(tests) }, is_long)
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
        PortMatch::Named(name) => {
            let owners =
                end.members.iter().filter(|member| criteria.selector[0].is_none() || selects(criteria, member));
            let numbers = owners.flat_map(|owner| owner.ports_named(name, protocol));
            Match::any(numbers.map(|number| end.has_port(number)))
        }
    }))
}

fn selects(criteria: &Criteria, member: &LabelledEndpoint) -> bool {
    let [wanted, unwanted] = criteria.selector.each_ref().map(|it| it.as_ref().map(|it| member.is_selected_by(it)));
    wanted == Some(true) && unwanted != Some(true)
}

/// With both selectors, one member must pass both. A negated one alone must select no member that has the address.
fn on_selectors(criteria: &Criteria, end: &PacketEnd<'_>) -> Match {
    let any = |is_in: &dyn Fn(&LabelledEndpoint) -> bool| match end.members.iter().any(is_in) {
        true if end.address.is_none() => Match::Unknown(UNKNOWN_ADDRESS),
        found => found.into(),
    };
    match &criteria.selector {
        [None, None] => Match::Yes,
        [None, Some(unwanted)] => !any(&|member| member.is_selected_by(unwanted)),
        [Some(_), _] => any(&|member| selects(criteria, member)),
    }
}

fn on_negations(criteria: &Criteria, end: &PacketEnd<'_>, packet: &Packet<'_>) -> Match {
    let nets = of_version(&criteria.nets[1], packet.is_ipv6).map(|net| end.is_in(net));
    !Match::any(nets.chain([has_any_port(criteria, &criteria.ports[1], end, packet.protocol)]))
}
