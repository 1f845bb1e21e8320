//! Kubernetes' own NetworkPolicy and its staged form, as the rules that Calico makes of them.

use std::collections::BTreeMap;

use serval_calico::{
    Direction,
    rule::PortMatch,
    spec::{EntitySpec, LabelQuery, PolicySpec, RuleProtocol, RuleSpec},
};

use super::policy::{DIRECTIONS, as_set, converted, staged_spec, types};
use crate::{
    field::YamlField,
    findings::{ALL, FROM_3_32},
    object::{Conversion, FileObject},
    syntax,
    yaml::YamlValue,
};

/// Each peer of a rule gets its own copy of the ports. This is the most copies of ports in one policy.
const MAX_PEERS_BY_PORTS: usize = 100_000;

pub(super) fn policy(object: &FileObject<'_>) -> Conversion {
    let faults = object.root.owner.findings.count();
    let (spec, staged_action) = staged_spec(object, "podSelector policyTypes ingress egress", "");
    let selector = query(spec.get("podSelector")).of_pods();
    let mut policy = PolicySpec {
        staged_action,
        tier: "default",
        order: Some(1000.0),
        selector: &selector,
        ..PolicySpec::default()
    };
    let (mut lines, mut copies) = ([Vec::new(), Vec::new()], 0);
    for (direction, _, name) in DIRECTIONS {
        for rule in spec.get(name).items() {
            let rules = &mut policy.rules[direction as usize];
            rules.extend(rules_of(rule, direction, &mut copies));
            lines[direction as usize].resize(rules.len(), rule.line);
        }
    }
    let listed = spec.get("policyTypes").at_most(2, ALL);
    let mut listed = types(if staged_action.is_some() { as_set(listed, FROM_3_32) } else { listed }, ALL);
    if listed.is_empty() {
        listed.push(Direction::Ingress);
        // Kubernetes fills the types in, which nothing does for the staged form.
        listed.extend((staged_action.is_none() && spec.get("egress").is_filled()).then_some(Direction::Egress));
    }
    policy.types = [Direction::Ingress, Direction::Egress].into_iter().filter(|way| listed.contains(way)).collect();
    converted(object, &policy, object.name.into(), lines, faults)
}

fn rules_of(rule: YamlField<'_>, direction: Direction, copies: &mut usize) -> Vec<RuleSpec> {
    let far = if direction == Direction::Ingress { "from" } else { "to" };
    rule.with(&format!("ports {far}"));
    let mut peers = Vec::from_iter(rule.get(far).items().map(peer));
    peers.extend(peers.is_empty().then(EntitySpec::default));
    *copies += peers.len() * rule.get("ports").items().count().max(1);
    if *copies > MAX_PEERS_BY_PORTS {
        rule.refuse(format_args!("the policy has more than {MAX_PEERS_BY_PORTS} pairs of a peer and a port"));
        return Vec::new();
    }
    let mut rules = Vec::new();
    for (protocol, ports) in ports_by_protocol(rule.get("ports")) {
        for peer in &peers {
            let mut rule = RuleSpec { action: "Allow".into(), protocol: [protocol, None], ..RuleSpec::default() };
            *(if direction == Direction::Ingress { &mut rule.source } else { &mut rule.destination }) = peer.clone();
            rule.destination.ports[0] = ports.clone();
            rules.push(rule);
        }
    }
    rules
}

/// In the order of the protocols' names. No protocol stands for all of them, and so do no ports.
fn ports_by_protocol(field: YamlField<'_>) -> Vec<(Option<RuleProtocol>, Vec<PortMatch>)> {
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for item in field.items() {
        let name = item.with("protocol port endPort").get("protocol").one_of(&["TCP", "UDP", "SCTP"], ALL);
        by_name.entry(if name.is_empty() { "TCP" } else { name }).or_default().push(port(item));
    }
    if by_name.is_empty() {
        return vec![(None, Vec::new())];
    }
    let of_protocol = |(name, ports): (&str, Vec<_>)| {
        let protocol = name.parse().ok().map(|protocol| RuleProtocol { protocol, is_named: true });
        (protocol, Option::<Vec<_>>::from_iter(ports).map(merged).unwrap_or_default())
    };
    by_name.into_iter().map(of_protocol).collect()
}

/// `None` for every port.
fn port(item: YamlField<'_>) -> Option<PortMatch> {
    let (port, end) = (item.get("port"), item.get("endPort"));
    end.refuse_if(
        end.is_set() && !matches!(port.value(), YamlValue::Number(_)),
        ALL,
        "it needs a port that is a number",
    );
    if let YamlValue::Text(_) = port.value() {
        let name = port.required().text_that(syntax::is_port_name, ALL, "the name of a port; a number takes no quotes");
        return Some(PortMatch::Named(name.into()));
    }
    let first = port.whole(1..=u16::MAX)?;
    Some(PortMatch::Range(first..=end.whole(first..=u16::MAX).unwrap_or(first)))
}

/// The names come first, and then the ranges in order, joined where they touch. A single number keeps its place.
fn merged(mut ports: Vec<PortMatch>) -> Vec<PortMatch> {
    let range =
        |port: &PortMatch| if let PortMatch::Range(range) = port { Some((*range.start(), *range.end())) } else { None };
    if ports.iter().filter_map(range).map(|(first, last)| usize::from(last - first) + 1).sum::<usize>() > 1 {
        ports.sort_by_key(range);
        ports.dedup_by(|next, kept| match range(kept).zip(range(next)) {
            Some(((first, last), (start, end))) if start <= last.saturating_add(1) => {
                *kept = PortMatch::Range(first..=last.max(end));
                true
            }
            _ => false,
        });
    }
    ports
}

fn peer(peer: YamlField<'_>) -> EntitySpec {
    peer.with("podSelector namespaceSelector ipBlock");
    let (pods, namespaces, block) = (peer.get("podSelector"), peer.get("namespaceSelector"), peer.get("ipBlock"));
    let selects = pods.is_set() || namespaces.is_set();
    peer.refuse_if(selects == block.is_set(), ALL, "a peer has either an ipBlock or selectors");
    if !block.is_set() {
        let namespace_selector = if namespaces.is_set() { query(namespaces).of_namespaces() } else { String::new() };
        return EntitySpec {
            selector: [query(pods).of_pods(), String::new()],
            namespace_selector,
            ..EntitySpec::default()
        };
    }
    let cidr = block.with("cidr except").get("cidr").required().network(Some(ALL), None);
    let exception = |item: YamlField<'_>| {
        let net = item.network(Some(ALL), None)?;
        item.refuse_if(
            cidr.is_some_and(|cidr| cidr == net || !cidr.contains(&net)),
            ALL,
            "it must be a part of the cidr",
        );
        Some(net)
    };
    let nets = [Vec::from_iter(cidr), block.get("except").items().filter_map(exception).collect()];
    EntitySpec { nets, ..EntitySpec::default() }
}

fn query(field: YamlField<'_>) -> LabelQuery {
    let mut query = LabelQuery::equal_to(&field.with("matchLabels matchExpressions").get("matchLabels").labels());
    for test in field.get("matchExpressions").items() {
        let label = test.with("key operator values").get("key").required();
        let label = label.text_that(syntax::is_label_name, ALL, "the name of a label");
        let operator = test.get("operator").required().one_of(&["In", "NotIn", "Exists", "DoesNotExist"], ALL);
        let values = Vec::from_iter(test.get("values").items().map(YamlField::label_value));
        let is_wrong = !operator.is_empty() && operator.ends_with("In") == values.is_empty();
        test.refuse_if(is_wrong, ALL, "In and NotIn need values, and the other operators take none");
        query.add(label, operator.contains("Not"), &values);
    }
    query
}
