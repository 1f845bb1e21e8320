//! What passes, and what a failure says.

use serde_json::{Value, json};
use serval_explain::exact::{AnalysisBudget, ConnectionSpace};

use super::{HEAD, assert_has, assertion, run, run_in};

/// Each case is an assertion's fields, its outcome, and a part of its text.
#[track_caller]
fn check(more: &str, facts: Value, cases: &[(&str, &str, &str)]) {
    let lines = cases.iter().enumerate().map(|(at, (fields, ..))| format!("  - {{name: case {at}, {fields}}}\n"));
    let text = HEAD.to_owned() + &String::from_iter(lines);
    let mut report = run_in(&ConnectionSpace::default(), &text, more, facts).unwrap();
    for (result, (fields, outcome, wanted)) in std::mem::take(&mut report.assertions).into_iter().zip(cases) {
        report.assertions = vec![result];
        let text = Vec::from_iter(report.text().split_whitespace()).join(" ");
        assert!(text.starts_with(outcome), "{fields}: {text}");
        assert_has(&text, wanted);
    }
}

fn host(name: &str, role: &str, addresses: &str) -> String {
    format!(
        "apiVersion: projectcalico.org/v3\nkind: HostEndpoint\nmetadata: {{name: {name}, labels: {{role: {role}}}}}\n\
         spec: {{node: {name}, interfaceName: '*', expectedIPs: [{addresses}], profiles: [projectcalico-default-allow]}}\n---\n"
    )
}

#[test]
fn each_form_of_peer_and_port_is_checked_to_its_edges() {
    let cases = [
        ("from: {hosts: role == 'web'}, to: db-1, ports: 5432, expect: only", "ok", ""),
        ("from: web-1, to: DB-1., ports: tcp/5432, expect: only", "FAILED", "from web-2 (192.0.2.12) to db-1"),
        ("from: web-1, notFrom: web-2, to: db-1, ports: 5432/TCP, expect: only", "ok", ""),
        ("from: {hosts: all()}, to: db-1, ports: 5432, expect: only", "FAILED", "tier default (fleet.yaml:1): no rule"),
        ("from: {networkSet: office}, to: db-1, ports: 8000-8099, expect: only", "ok", ""),
        ("from: {networkSets: has(site)}, to: db-1, ports: '8000:8100', expect: allowed", "FAILED", "port 8100"),
        ("from: 203.0.113.0-203.0.113.128, to: db-1, ports: 8000, expect: allowed", "FAILED", "from 203.0.113.128"),
        ("from: 203.0.113.127-203.0.113.200, to: db-1, ports: 8099, expect: denied", "FAILED", "rule 2"),
        ("from: anyone, notFrom: 203.0.113.0/25, to: db-1, ports: 8000, expect: denied", "ok", ""),
        ("from: {pods: app == 'api'}, to: db-1, ports: 6432, expect: only", "ok", ""),
        ("from: {namespace: shop}, to: db-1, ports: 6432, expect: only", "FAILED", "from lab/api-1 (10.1.0.2)"),
        ("from: [shop/api-1, 10.1.0.2], to: db-1, ports: 6432, expect: only", "ok", ""),
        ("from: web-1, to: db-1, ports: ping, expect: allowed", "ok", ""),
        ("from: web-1, to: db-1, ports: icmp, expect: allowed", "FAILED", "--protocol=ICMP --icmp-type=13"),
        ("from: web-1, to: web-2, ports: protocol/47, expect: denied", "FAILED", "--protocol=47"),
        ("from: {hosts: role == 'web'}, to: {hosts: role == 'web'}, ports: all, expect: allowed", "ok", ""),
        // The sender's own rules count, and so do failsafes, any source port, and an address of IPv6 that is not listed.
        ("from: ci-1, to: db-1, ports: 443, expect: denied", "ok", ""),
        ("from: anyone, to: db-1, ports: 443, expect: allowed", "FAILED", "policy ci, rule 1"),
        ("from: ci-1, to: db-1, ports: tcp, expect: denied", "FAILED", "TCP port 22 from ci-1"),
        ("from: ci-1, to: db-1, ports: all, notPorts: [22, udp/68, udp/5432, icmp], expect: denied", "ok", ""),
        ("from: anyone, to: db-1, ports: udp/5432, expect: denied", "FAILED", "--port=5432 --source-port=53"),
        ("from: anyone, to: db-1, ports: 9100, expect: denied", "FAILED", "to db-1 over IPv6 must be denied"),
    ];
    check("", Value::Null, &cases);
}

#[test]
fn a_host_with_no_address_or_a_shared_one_is_judged_by_its_own_firewall() {
    let hosts = [("db-2", "db", ""), ("ci-2", "ci", ""), ("db-3", "db", "192.0.2.99"), ("web-3", "web", "192.0.2.99")];
    let cases = [
        ("from: {hosts: role == 'web'}, to: db-2, ports: 5432, expect: only", "ok", ""),
        ("from: ci-1, to: db-2, ports: 5432, expect: allowed", "FAILED", "--from=192.0.2.21 --to=db-2"),
        ("from: ci-2, to: [db-1, db-2], ports: [443, 5432], expect: denied", "ok", ""),
        ("from: ci-2, to: db-2, ports: 443, expect: allowed", "FAILED", "--from=ci-2 --to=db-2"),
        ("from: anyone, notFrom: ci-1, to: db-1, ports: 443, expect: allowed", "FAILED", "from ci-2"),
        ("from: ci-2, to: db-1, ports: 8000, expect: denied", "UNKNOWN", "no HostEndpoint lists in its expectedIPs"),
        ("from: ci-2, to: db-1, ports: 8000, expect: allowed", "UNKNOWN", "no HostEndpoint lists in its expectedIPs"),
        ("from: ci-1, to: db-3, ports: 80, expect: denied", "ok", ""),
        ("from: ci-1, to: web-3, ports: 80, expect: denied", "FAILED", "to web-3 (192.0.2.99)"),
        ("from: ci-1, to: 192.0.2.99, ports: 80, expect: denied", "UNKNOWN", "192.0.2.99 is ambiguous"),
    ];
    check(&String::from_iter(hosts.map(|(name, role, addresses)| host(name, role, addresses))), Value::Null, &cases);
}

#[test]
fn what_a_host_has_reported_counts() {
    let facts = |addresses: Value, translations: Value| {
        let network = json!({"addresses": addresses, "routes": [["0.0.0.0/0", "db-1"]], "translations": translations});
        json!({"addsRules": true, "failsafes": ["tcp:2222", "none"], "network": network})
    };
    let published = json!([{"protocol": 6, "ports": [8080, 8080], "toAddress": "172.17.0.2", "toPorts": [80, 80]}]);
    let reported = json!({
        "db-1": facts(json!({"192.0.2.1": "db-1", "198.51.100.1": "db-1"}), published),
        "web-2": {"diverges": "its kernel has no rules"},
    });
    let cases = [
        ("from: anyone, to: db-1, ports: [22, 9100], expect: denied", "ok", ""),
        ("from: anyone, to: db-1, notTo: 192.0.2.1, ports: 2222, expect: denied", "FAILED", "db-1 (198.51.100.1)"),
        ("from: web-1, to: db-1, ports: 8080, expect: denied", "UNKNOWN", "allowed if a NAT rule forwards it"),
        ("from: web-2, to: db-1, ports: 5432, expect: allowed", "UNKNOWN", "its kernel has no rules"),
        ("from: [web-2, ci-1], to: db-1, ports: 5432, expect: allowed", "FAILED", "from ci-1"),
    ];
    check("", reported, &cases);

    let mut with_neighbours = facts(json!({"192.0.2.1": "db-1"}), json!([]));
    with_neighbours["network"]["linkLocal"] = json!(["fe80::1"]);
    let cases = [
        ("from: anyone, to: db-1, ports: 9100, expect: denied", "FAILED", "from fe80::"),
        ("from: anyone, to: db-1, notTo: 'fe80::/10', ports: 9100, expect: denied", "ok", ""),
        ("from: {hosts: role == 'web'}, to: db-1, ports: 5432, expect: only", "ok", ""),
    ];
    check("", json!({"db-1": with_neighbours}), &cases);

    let with_bridge = |own: &str| facts(json!({own: "db-1", "172.17.0.1": null}), json!([]));
    let cases = [
        ("from: web-1, to: db-1, ports: 5432, expect: allowed", "ok", ""),
        ("from: 172.17.0.2, to: db-1, ports: 5432, expect: denied", "UNKNOWN", "it depends on the interface"),
        ("from: {hosts: role == 'web'}, to: db-1, notTo: 172.17.0.0/16, ports: 5432, expect: only", "ok", ""),
    ];
    check("", json!({"db-1": with_bridge("192.0.2.1"), "ci-1": with_bridge("192.0.2.21")}), &cases);
}

#[test]
fn an_interface_with_no_listed_address_is_not_passed_over() {
    let spare =
        host("spare", "spare", "").replace("node: spare, interfaceName: '*'", "node: db-1, interfaceName: eth1");
    check(&spare, Value::Null, &[("from: ci-1, to: db-1, ports: 9, expect: denied", "UNKNOWN", "in its expectedIPs")]);
}

#[test]
fn an_assertion_that_no_policy_could_break_is_an_error() {
    let refusal = |fields| run(&assertion(fields)).err().unwrap();
    let strangers = "from: {networkSet: office}, to: 192.0.2.2, ports: 8000, expect: allowed";
    assert_eq!(refusal(strangers), "db.assert:4: no host and no pod is at either end");
}

#[test]
fn a_failure_is_the_same_in_json_and_junit_whatever_its_name() {
    let text = assertion("from: {hosts: role == 'web'}, to: db-1, ports: 5432, expect: denied");
    let report = run(&text.replace("name: it", r#"name: "<a> & \"b\" \e\0\uFFFF ]]>""#)).unwrap();
    assert_eq!(report.exit_code(), 3);
    let result = &json!(report)["assertions"][0];
    assert_eq!([&result["outcome"], &result["place"]], ["failed", "db.assert:4"]);
    let (connection, flags) =
        (&result["connection"], "--from=192.0.2.11 --to=192.0.2.1 --port=5432 --source-port=32768");
    assert_eq!(connection["explain"], json!(Vec::from_iter(flags.split(' '))));
    let ingress = &connection["decisions"][1];
    assert_eq!([&ingress["end"], &ingress["policy"], &ingress["place"]], ["ingress", "db", "fleet.yaml:8"]);
    assert_has(result["extent"]["from"].as_str().unwrap(), "web-1, web-2");

    let xml = report.junit();
    assert_has(&xml, r#"<testsuite name="db.assert" tests="1" failures="1" errors="0">"#);
    assert_has(&xml, r#"name="&lt;a&gt; &amp; &quot;b&quot; \u{1b}\0\u{ffff} ]]&gt;" classname="db.assert""#);
    assert_has(&xml, flags);
    assert!(report.text().is_ascii() && !report.text().contains('\x1b'));
}

#[test]
fn whatever_the_budget_a_false_assertion_never_passes() {
    let text = assertion("from: [web-1, {networkSet: office}], to: db-1, ports: 22, expect: only");
    let run = |space: &ConnectionSpace| run_in(space, &text, "", Value::Null).unwrap();
    let whole = ConnectionSpace::default();
    assert_eq!(run(&whole).exit_code(), 3);
    let within =
        |part| ConnectionSpace::new(AnalysisBudget { steps: whole.steps_taken() * part / 12, ..Default::default() });
    let reports = Vec::from_iter((0..12).map(|part| run(&within(part))));
    assert!(reports.iter().all(|report| !report.passed && report.exit_code() != 0));
    assert_eq!(reports[0].exit_code(), 4);
    assert_has(&reports[0].junit(), "<error message=");
}
