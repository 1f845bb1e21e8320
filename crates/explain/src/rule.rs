//! Which packets match a rule.

use ipnet::IpNet;
use serde_json::Value;
use serval_calico::{
    Protocol,
    rule::{self, Criteria, PolicyRule, PortMatch},
};

use crate::{
    address_test::{AddressTest, End, MemberFilter, ServiceAddresses},
    matching::{Doubt, Match, PacketSet},
    packet::PacketView,
};

/// What is shown of a rule.
const MAX_SHOWN_CHARS: usize = 300;
/// Ports that one iptables rule can hold. A range takes two.
const PORTS_PER_RULE: usize = 15;

/// What a rule asks for, as Felix gets it.
pub(crate) fn describe(rule: &Value) -> String {
    let terms = Vec::from_iter(rule::conditions(rule).map(|(field, value)| format!("{field}={value}")));
    if terms.is_empty() {
        "it matches everything".to_owned()
    } else {
        terms.join(" ").chars().take(MAX_SHOWN_CHARS).collect()
    }
}

/// Its action and its conditions, with nothing cut off.
pub(crate) fn whole_text(rule: &Value) -> String {
    format!("{} {:?}", rule["action"], Vec::from_iter(rule::conditions(rule)))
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

pub(crate) fn ends(rule: &PolicyRule) -> [(End, &Criteria); 2] {
    [(End::Source, &rule.source), (End::Destination, &rule.destination)]
}

pub(crate) fn matches<V: PacketView>(rule: &PolicyRule, packets: &V, services: &ServiceAddresses) -> Match<V::Set> {
    packets.remember(rule, || {
        let is_ipv6 = packets.is_ipv6();
        let [wanted, unwanted] = rule.protocol.map(|protocol| protocol.map(|protocol| packets.has_protocol(protocol)));
        let protocols = wanted.unwrap_or(V::Set::whole(true)).difference(&unwanted.unwrap_or(V::Set::whole(false)));
        if protocols.is_empty()
            || rule.is_ipv6 == Some(!is_ipv6)
            || !ends(rule).iter().all(|(_, criteria)| is_for_version(criteria, is_ipv6))
        {
            return Match::known(false);
        }
        // Most rules fail on a port or a net, which spares the selectors.
        let lists = on_lists(rule, packets);
        if lists.is_no() {
            return lists;
        }
        let on_service =
            |(end, criteria)| Some(packets.has_address(end, AddressTest::of_service(criteria, end, services)?));
        let rest = |(end, criteria)| [on_selectors(criteria, end, packets), on_negations(criteria, end, packets)];
        let tests = [protocols.into(), lists, on_icmp(rule, packets)].into_iter();
        Match::all(
            tests.chain(ends(rule).into_iter().filter_map(on_service)).chain(ends(rule).into_iter().flat_map(rest)),
        )
    })
}

/// The lists of ports and nets that are not negated.
fn on_lists<V: PacketView>(rule: &PolicyRule, packets: &V) -> Match<V::Set> {
    // In the order in which Felix renders them. Each says whether it takes several iptables rules.
    let ports = ends(rule).into_iter().map(|(end, criteria)| on_ports(criteria, end, packets));
    let nets = ends(rule).into_iter().map(|(end, criteria)| on_nets(criteria, end, packets));
    let mut long_lists = 0;
    Match::all(ports.chain(nets).map(|(found, is_long)| {
        long_lists += usize::from(is_long);
        if is_long && long_lists > 2 { Match::any([found, Match::unknown(Doubt::ThirdList)]) } else { found }
    }))
}

fn on_icmp<V: PacketView>(rule: &PolicyRule, packets: &V) -> Match<V::Set> {
    let is_listed = |negated: usize| Some(packets.has_icmp(rule.icmp_type[negated]?, rule.icmp_code[negated]));
    Match::all(is_listed(0).into_iter().chain(is_listed(1).map(|found| !found)))
}

fn of_version(nets: &[IpNet], is_ipv6: bool) -> impl Iterator<Item = &IpNet> {
    nets.iter().filter(move |net| net.addr().is_ipv6() == is_ipv6)
}

/// Felix leaves a rule out of one IP version's table if any of its lists, negated or not, has only the other's nets.
fn is_for_version(criteria: &Criteria, is_ipv6: bool) -> bool {
    criteria.nets.iter().all(|nets| nets.is_empty() || of_version(nets, is_ipv6).next().is_some())
}

fn on_nets<V: PacketView>(criteria: &Criteria, end: End, packets: &V) -> (Match<V::Set>, bool) {
    let nets = &criteria.nets[0];
    let found = if nets.is_empty() { Match::known(true) } else { packets.has_address(end, AddressTest::In(nets)) };
    (found, of_version(nets, packets.is_ipv6()).nth(1).is_some())
}

fn on_ports<V: PacketView>(criteria: &Criteria, end: End, packets: &V) -> (Match<V::Set>, bool) {
    let ports = &criteria.ports[0];
    let slots = |port: &PortMatch| match port {
        PortMatch::Range(range) => range.len().min(2),
        PortMatch::Named(_) => PORTS_PER_RULE,
    };
    let found = if ports.is_empty() { Match::known(true) } else { has_any_port(criteria, ports, end, packets) };
    (found, ports.iter().map(slots).sum::<usize>() > PORTS_PER_RULE)
}

fn has_any_port<V: PacketView>(criteria: &Criteria, ports: &[PortMatch], end: End, packets: &V) -> Match<V::Set> {
    Match::any(ports.iter().map(|port| match port {
        PortMatch::Range(range) => packets.has_port_in(end, range),
        PortMatch::Named(name) => {
            packets.has_address(end, AddressTest::NamedPort(MemberFilter::of_ports(criteria), name))
        }
    }))
}

fn on_selectors<V: PacketView>(criteria: &Criteria, end: End, packets: &V) -> Match<V::Set> {
    match MemberFilter::of_selectors(criteria) {
        None => Match::known(true),
        Some((filter, false)) => packets.has_address(end, AddressTest::Member(filter)),
        Some((filter, true)) => !packets.has_address(end, AddressTest::Member(filter)),
    }
}

fn on_negations<V: PacketView>(criteria: &Criteria, end: End, packets: &V) -> Match<V::Set> {
    let nets = Some(&criteria.nets[1]).filter(|nets| !nets.is_empty());
    let nets = nets.map(|nets| packets.has_address(end, AddressTest::In(nets)));
    !Match::any(nets.into_iter().chain([has_any_port(criteria, &criteria.ports[1], end, packets)]))
}
