//! The verdicts, against what real packets did under real Felix.

use std::collections::BTreeMap;

use serde::Deserialize;
use serval_calico::Protocol;
use serval_explain::{
    ClusterPolicy, ConnectionArgs, Explanation, FlowJudge, HostFacts, Question, Verdict,
    exact::{ConnectionSpace, FleetAnalysis},
};
use serval_flows::{FlowBreadth, FlowDirection, FlowKey, FlowPorts, PolicyOutcome};

#[derive(Deserialize)]
struct Round {
    keys: BTreeMap<String, String>,
    hosts: BTreeMap<String, HostFacts>,
    cases: Vec<(ConnectionArgs, bool)>,
}

/// What each host says of the flow that it would count, beside `explain`'s verdict for its side.
fn judged(
    judges: &BTreeMap<&str, FlowJudge>,
    asked: &ConnectionArgs,
    answer: &Explanation,
) -> Vec<(PolicyOutcome, Verdict)> {
    let (from, to) = (answer.from.address.unwrap(), answer.to.address.unwrap());
    let (protocol, ports) = match asked.protocol.is_icmp() {
        true if to.is_ipv6() => (Protocol::ICMPV6, FlowPorts::Icmp { kind: 128, code: 0 }),
        true => (Protocol::ICMP, FlowPorts::Icmp { kind: 8, code: 0 }),
        false => (asked.protocol, FlowPorts::One(asked.port.unwrap())),
    };
    let sides = [
        (FlowDirection::Out, &answer.from, &answer.egress, from),
        (FlowDirection::In, &answer.to, &answer.ingress, answer.masqueraded_as.unwrap_or(from)),
    ];
    let sides = sides.into_iter().filter_map(|(direction, party, side, from)| {
        let (from, to) = (from.into(), to.into());
        let breadth = FlowBreadth::Single;
        let key = FlowKey { direction, protocol, from, to, ports, translated: None, allowed: true, breadth };
        // A flow's replies are taken to go to one of Linux's usual source ports, and the cases have others.
        let side = side.as_ref().filter(|side| !side.steps.iter().any(|step| step.reply && step.rule.is_some()))?;
        Some((judges.get(party.host.as_deref()?)?.decide(&key).outcome, side.verdict))
    });
    sides.collect()
}

/// What the exact analysis says of the same connection. `None` if that is unknown, or depends on the source port.
fn is_allowed_by_sets(fleet: &FleetAnalysis<'_>, asked: &ConnectionArgs, answer: &Explanation) -> Option<bool> {
    let (space, is_ipv6) = (fleet.space(), answer.to.address?.is_ipv6());
    let traffic = match asked.port.filter(|_| !asked.protocol.is_icmp()) {
        Some(port) => space.protocol(asked.protocol).intersection(&space.ports(port..=port)),
        None => space.icmp(is_ipv6, if is_ipv6 { 128 } else { 8 }, Some(0)),
    };
    let from_port = asked.source_port.filter(|_| asked.protocol.has_ports());
    let traffic =
        traffic.intersection(&from_port.map_or(space.usual_source_ports(), |port| space.source_ports(port..=port)));
    let found = fleet.between(&space.addresses(answer.from.address), &space.addresses(answer.to.address), &traffic);
    (found.unknown.is_empty() && found.allowed.is_empty() != found.denied.is_empty()).then(|| found.denied.is_empty())
}

#[test]
fn every_recorded_case_gets_the_firewalls_verdict() {
    for version in ["3.30", "3.32", "3.33"] {
        let file =
            std::fs::File::open(format!("{}/tests/data/{version}.jsonl.zst", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let (mut total, mut unknown) = (0, 0);
        let mut outcomes = Vec::new();
        for round in serde_json::Deserializer::from_slice(&zstd::decode_all(file).unwrap()).into_iter() {
            let Round { keys, hosts, cases } = round.unwrap();
            let cluster = ClusterPolicy::read(keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())));
            let judges =
                hosts.iter().map(|(host, facts)| (&**host, FlowJudge::new(&cluster, host, facts, None))).collect();
            let fleet = FleetAnalysis::new(&ConnectionSpace::default(), &cluster, &hosts, None);
            for (connection, was_open) in cases {
                let question = Question { hosts: hosts.clone(), ..Question::new(connection) };
                let answer = cluster.explain(&question).unwrap();
                outcomes.extend(judged(&judges, &question.connection, &answer));
                total += 1;
                if version == "3.33" {
                    let by_sets = is_allowed_by_sets(&fleet, &question.connection, &answer);
                    assert_eq!(
                        by_sets,
                        (answer.verdict != Verdict::Unknown).then_some(was_open),
                        "{:#?}",
                        answer.lines()
                    );
                }
                match answer.verdict {
                    Verdict::Unknown => unknown += 1,
                    _ => assert_eq!(answer.allowed, was_open, "{version}: {:#?}", answer.lines()),
                }
            }
        }
        assert!(total >= 1000 && unknown * 100 < total, "{version}: {unknown} of {total} are unknown");
        // A flow has no source port, on which some of the rules depend.
        let all = outcomes.len();
        outcomes.retain(|(outcome, _)| *outcome != PolicyOutcome::Unknown);
        assert!(outcomes.len() * 10 > all * 9, "{version}: {} of {all} flows have an outcome", outcomes.len());
        assert!(outcomes.iter().all(|(outcome, verdict)| outcome.to_string() == verdict.to_string()), "{version}");
    }
}
