//! The rules of a break-glass. They come after those of a quarantine, and before all of the operator's.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};
use serval_calico::Direction;
use serval_report::Opening;

/// Felix writes this into the kernel as a comment on each rule that a break-glass needs. The names of policies are there
/// too, and none can have an `=`.
pub const OPENING_MARK: &str = "serval-break-glass=1";

/// The policy for the host's own traffic. It passes all else on, which keeps that from [`forwarded`].
pub(super) fn own(openings: &[Opening]) -> Value {
    let (mut inbound, mut outbound) = (Vec::new(), Vec::new());
    for opening in openings {
        inbound.push(arriving(opening));
        inbound.extend(opening.targets.iter().map(|target| translated(opening, *target)));
        outbound.extend(is_everything(opening).then(|| json!({})));
        // Docker passes some connections on through a process of the host, such as IPv6 ones.
        let from_host = Opening { from: None, ..opening.clone() };
        outbound.extend(elsewhere(opening).map(|target| translated(&from_host, target)));
    }
    allowing(inbound, outbound)
}

/// The policy for what the host forwards, if any of that is opened.
pub(super) fn forwarded(openings: &[Opening]) -> Option<Value> {
    let mut rules = Vec::new();
    for opening in openings {
        rules.extend(opening.port.is_none().then(|| arriving(opening)));
        rules.extend(elsewhere(opening).map(|target| translated(opening, target)));
    }
    (!rules.is_empty()).then(|| allowing(rules.clone(), rules))
}

/// The rules that pass its packets on, past a doNotTrack or preDNAT policy. They meet none that has been translated.
pub(super) fn spared(openings: &[Opening], direction: Direction) -> impl Iterator<Item = Value> {
    let reply = |opening: &Opening| with_network(with_port(opening, "src_ports"), "dst_nets", opening.from);
    let rule = if direction == Direction::Ingress { arriving } else { reply };
    openings.iter().map(move |opening| marked(rule(opening), "next-tier"))
}

fn is_everything(opening: &Opening) -> bool {
    opening.port.is_none() && opening.from.is_none()
}

/// The targets that may be another machine or a container.
fn elsewhere(opening: &Opening) -> impl Iterator<Item = (IpAddr, u16)> {
    opening.targets.iter().copied().filter(|(address, _)| !address.is_unspecified())
}

fn arriving(opening: &Opening) -> Value {
    with_network(with_port(opening, "dst_ports"), "src_nets", opening.from)
}

/// Felix meets a connection after the NAT rules have changed it.
fn translated(opening: &Opening, (address, port): (IpAddr, u16)) -> Value {
    let moved = Opening { port: opening.port.map(|(protocol, _)| (protocol, port)), ..opening.clone() };
    let mut rule = with_network(arriving(&moved), "dst_nets", (!address.is_unspecified()).then(|| address.into()));
    rule["ip_version"] = json!(if address.is_ipv6() { 6 } else { 4 });
    rule
}

fn with_port(opening: &Opening, field: &str) -> Value {
    opening.port.map_or_else(|| json!({}), |(protocol, port)| json!({"protocol": protocol, field: [port]}))
}

fn with_network(mut rule: Value, field: &str, network: Option<IpNet>) -> Value {
    if let Some(network) = network {
        rule[field] = json!([network.trunc()]);
    }
    rule
}

fn marked(mut rule: Value, action: &str) -> Value {
    rule["action"] = json!(action);
    rule["metadata"] = json!({"annotations": Value::from_iter(OPENING_MARK.split_once('='))});
    rule
}

/// Each list ends with a rule that has no mark, so that Felix's chain is whole without those that have.
fn allowing(inbound: Vec<Value>, outbound: Vec<Value>) -> Value {
    let list = |rules: Vec<Value>| {
        Vec::from_iter(rules.into_iter().map(|rule| marked(rule, "allow")).chain([json!({"action": "next-tier"})]))
    };
    json!({"inbound_rules": list(inbound), "outbound_rules": list(outbound)})
}
