//! What has no verdict, and what the recorded cases never meet.

use serde_json::{Value, json};
use serval_calico::PolicyName;
use serval_explain::{ClusterPolicy, Question, Verdict};

const DB: &str = "/calico/v1/host/db/endpoint/db";
const POLICY: &str = "/calico/v1/policy/GlobalNetworkPolicy//p";

/// The answer's lines, or the refusal. Later keys replace earlier ones.
fn ask(more: &[(&str, Value)], question: &Question) -> (Option<Verdict>, String) {
    let host = (DB, json!({"name": "eth0", "expected_ipv4_addrs": ["192.0.2.1"], "labels": {"role": "db"}}));
    let keys = std::collections::BTreeMap::from_iter(
        [&host].into_iter().chain(more).map(|(key, value)| (*key, value.to_string())),
    );
    match ClusterPolicy::read(keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()))).explain(question) {
        Ok(answer) => (Some(answer.verdict), answer.lines().join("\n")),
        Err(refusal) => (None, refusal.to_string()),
    }
}

fn inbound(rules: Value) -> (&'static str, Value) {
    (POLICY, json!({"selector": "all()", "inbound_rules": rules}))
}

#[track_caller]
fn check(more: &[(&str, Value)], question: &Question, verdict: Option<Verdict>, wanted: &str) {
    let (found, text) = ask(more, question);
    assert!(found == verdict && text.contains(wanted), "{text}");
}

#[test]
fn what_is_not_understood_or_not_known_makes_the_verdict_unknown() {
    let nets = ["198.51.100.0/24", "192.0.2.0/24"];
    let no_address = (DB, json!({"name": "eth0"}));
    let second = ("/calico/v1/host/db/endpoint/other", json!({"name": "eth1", "labels": {"other": ""}}));
    for (more, wanted) in [
        (vec![inbound(json!([{"action": "allow", "domains": ["a"]}]))], "its field domains is not understood"),
        (vec![inbound(json!([{"action": "reject"}]))], "its field action is not understood"),
        (vec![inbound(json!([{"src_selector": "a =="}]))], "a selector is not understood"),
        (vec![(POLICY, json!({"selector": "all()", "mode": "x"}))], "its field mode is not understood"),
        (vec![(POLICY, json!([]))], "cannot be read"),
        (vec![("/calico/v1/policy/a/b/c/d/e", json!({}))], "cannot be read"),
        (vec![inbound(json!([{"protocol": "tcp", "src_ports": ["40000:41000"]}]))], "give --source-port"),
        (vec![no_address.clone(), inbound(json!([{"dst_nets": nets}]))], "no HostEndpoint lists"),
        (
            vec![no_address, second, (POLICY, json!({"selector": "has(other)", "inbound_rules": [{}]}))],
            "depends on the interface",
        ),
        (
            vec![inbound(
                json!([{"protocol": "tcp", "dst_ports": [80, "web"], "src_nets": nets, "dst_nets": ["10.0.0.0/8", "10.1.0.0/16"]}]),
            )],
            "three or more",
        ),
    ] {
        check(&more, &Question::tcp("198.51.100.1", "db", 80), Some(Verdict::Unknown), wanted);
    }
    let behind_a_deny = inbound(json!([{"action": "deny"}, {"domains": ["a"]}]));
    check(&[behind_a_deny], &Question::tcp("198.51.100.1", "db", 80), Some(Verdict::Denied), "rule 1");
}

#[test]
fn an_unknown_or_ambiguous_peer_names_the_candidates() {
    let pod = ("/calico/v1/host/n/workload/k8s/team%2fweb-7/endpoint/eth0", json!({"ipv4_nets": ["192.0.2.1/32"]}));
    check(std::slice::from_ref(&pod), &Question::tcp("web-7", "db", 80), None, "did you mean team/web-7?");
    check(
        &[pod],
        &Question::tcp("198.51.100.1", "192.0.2.1", 80),
        None,
        "ambiguous, so give one of those that have it: db, team/web-7",
    );
    check(&[], &Question::tcp("fd00::1", "192.0.2.1", 80), None, "192.0.2.1 has no IPv6 address");
    let two = (DB, json!({"name": "eth0", "expected_ipv4_addrs": ["192.0.2.1", "192.0.2.2"]}));
    let more = [two, inbound(json!([{"dst_nets": ["192.0.2.2/32"]}]))];
    check(
        &more,
        &Question::tcp("198.51.100.1", " DB. ", 80),
        None,
        "db (192.0.2.1) is denied, 198.51.100.1 to db (192.0.2.2) is allowed",
    );
}

#[test]
fn a_staged_policy_replaces_its_namesake_in_either_key_format() {
    let legacy = "/calico/v1/policy/tier/default/policy/";
    for (enforced, staged) in [
        (POLICY.to_owned(), POLICY.replace("Global", "StagedGlobal")),
        (format!("{legacy}p"), format!("{legacy}staged:p")),
        (format!("{legacy}p"), format!("{legacy}staged:default.p")),
    ] {
        let allowing = (&*enforced, inbound(json!([{"action": "allow"}])).1);
        let mut question = Question::tcp("198.51.100.1", "db", 80);
        let elsewhere = [allowing.clone(), (&*staged, json!({"selector": "has(other)"}))];
        check(&elsewhere, &question, Some(Verdict::Allowed), "policy p, rule 1");
        question.connection.staged = true;
        check(&elsewhere, &question, Some(Verdict::Denied), "no policy and no profile allows it");
        check(std::slice::from_ref(&allowing), &question, Some(Verdict::Allowed), "policy p, rule 1");
        question.staged_deletions.push(PolicyName {
            kind: "GlobalNetworkPolicy".into(),
            namespace: String::new(),
            name: "p".into(),
        });
        check(&[allowing], &question, Some(Verdict::Denied), "no policy and no profile allows it");
    }
}

#[test]
fn a_tie_that_felixs_versions_break_differently_is_unknown() {
    let key = |name: &str| format!("/calico/v1/policy/tier/default/policy/{name}");
    let (short, long) = (key("a"), key("a-b"));
    let more = [(&*short, inbound(json!([{"action": "allow"}])).1), (&*long, inbound(json!([{"action": "deny"}])).1)];
    check(&more, &Question::tcp("198.51.100.1", "db", 80), Some(Verdict::Unknown), "two policies have the same order");
}

#[test]
fn traffic_that_a_service_takes_is_unknown() {
    let v3 = "/calico/resources/v3/projectcalico.org";
    let (service, node) = (format!("{v3}/kubernetesservice/team/web"), format!("{v3}/nodes/n"));
    let spec = json!({"clusterIPs": ["10.96.0.9"], "externalIPs": ["203.0.113.1"], "ports": [{"port": 80, "nodePort": 30080}]});
    let more = [
        (&*service, json!({"spec": spec, "status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.2"}]}}})),
        (&*node, json!({"spec": {"bgp": {"ipv4Address": "192.0.2.9/24"}}})),
    ];
    for (to, port) in [("10.96.0.9", 81), ("203.0.113.1", 80), ("203.0.113.2", 80), ("n", 30080)] {
        check(&more, &Question::tcp("198.51.100.1", to, port), Some(Verdict::Unknown), "the Service team/web takes");
    }
    for (to, port) in [("203.0.113.1", 81), ("203.0.113.3", 30080), ("n", 80)] {
        check(&more, &Question::tcp("198.51.100.1", to, port), Some(Verdict::Allowed), "");
    }
}

#[test]
fn a_masqueraded_pod_is_unknown_to_a_host_while_its_nodes_address_is() {
    let more = [
        ("/calico/v1/host/n/workload/k8s/team%2fweb/endpoint/eth0", json!({"ipv4_nets": ["10.0.0.1/32"]})),
        ("/calico/v1/ipam/v4/pool/10.0.0.0-8", json!({"cidr": "10.0.0.0/8", "masquerade": true, "ipip_mode": null})),
        (POLICY, json!({"selector": "all()", "inbound_rules": [{}], "outbound_rules": [{}]})),
    ];
    check(&more, &Question::tcp("team/web", "db", 80), Some(Verdict::Unknown), "its node n is not known");
    check(&more, &Question::tcp("team/web", "198.51.100.1", 80), Some(Verdict::Allowed), "");
}

#[test]
fn an_address_that_may_be_a_hosts_gets_a_warning() {
    let (question, warning) = (Question::tcp("198.51.100.1", "db", 80), "lists no expectedIPs, such as web");
    let web = |endpoint| [("/calico/v1/host/web/endpoint/web", endpoint)];
    assert!(ask(&web(json!({"name": "*", "expected_ipv4_addrs": null})), &question).1.contains(warning));
    assert!(!ask(&web(json!({"name": "*", "expected_ipv6_addrs": ["fd00::1"]})), &question).1.contains(warning));
}
