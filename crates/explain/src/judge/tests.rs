mod quarantine;

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde_json::{Value, json};
use serval_calico::{PolicyName, Protocol};
use serval_flows::{Flow, FlowBreadth, FlowDirection, FlowKey, FlowPorts, FlowTally};

use crate::{ClusterPolicy, FlowJudge, HostFacts};

/// The host `db`, whose profile allows everything. It has a card at 192.0.2.1 and .2, and a bridge for containers.
pub(super) struct Store {
    keys: BTreeMap<String, Value>,
    facts: HostFacts,
}

impl Store {
    pub(super) fn new(interface: &str) -> Self {
        let card = (interface == "eth0").then_some("db");
        let network = json!({
            "addresses": {"192.0.2.1": card, "192.0.2.2": card, "172.17.0.1": null},
            "routes": [["0.0.0.0/0", card], ["192.0.2.0/24", card], ["172.17.0.0/16", null]],
        });
        let facts = json!({"failsafes": ["tcp:22", "none"], "addsRules": true, "network": network});
        let store = Self { keys: BTreeMap::new(), facts: serde_json::from_value(facts).unwrap() };
        let endpoint = json!({"name": interface, "expected_ipv4_addrs": ["192.0.2.1"], "profile_ids": ["open"]});
        store
            .with("host/db/endpoint/db", endpoint)
            .with("policy/profile/open/rules", json!({"inbound_rules": [{}], "outbound_rules": [{}]}))
            .with("policy/tier/default/metadata", json!({"order": 1000}))
            .with("host/web/endpoint/web", json!({"expected_ipv4_addrs": ["192.0.2.9"], "labels": {"role": "web"}}))
    }

    pub(super) fn with(mut self, key: &str, value: Value) -> Self {
        self.keys.insert(format!("/calico/v1/{key}"), value);
        self
    }

    /// A name that starts with `staged ` is that of a staged policy.
    pub(super) fn policy(self, name: &str, mut value: Value) -> Self {
        let (kind, name) = name.strip_prefix("staged ").map_or(("", name), |name| ("Staged", name));
        let lists = [("ingress", "inbound_rules"), ("egress", "outbound_rules")];
        value["types"] = lists.into_iter().filter(|(_, list)| value[list].is_array()).map(|(kind, _)| kind).collect();
        self.with(&format!("policy/{kind}GlobalNetworkPolicy//{name}"), value)
    }

    pub(super) fn judge(&self, staged: Option<&[PolicyName]>) -> FlowJudge {
        let values = Vec::from_iter(self.keys.iter().map(|(key, value)| (key, value.to_string())));
        let cluster = ClusterPolicy::read(values.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())));
        FlowJudge::new(&cluster, "db", &self.facts, staged)
    }

    #[track_caller]
    fn check(&self, staged: Option<&[PolicyName]>, cases: &[(&str, &str)]) {
        let judge = self.judge(staged);
        for (flow, wanted) in cases {
            assert_eq!(judge.decide(&key(flow)).to_string(), *wanted, "{flow}");
        }
    }

    /// Each flow is allowed, unless it starts with `denied `.
    fn hits(&self, flows: &[(&str, u64)]) -> Vec<String> {
        let flow = |&(text, count): &(&str, u64)| {
            let key = FlowKey { allowed: !text.starts_with("denied "), ..key(text.trim_start_matches("denied ")) };
            Flow::new(key, FlowTally { count, ..FlowTally::default() })
        };
        let hits = self.judge(None).rule_hits(&Vec::from_iter(flows.iter().map(flow)));
        let mark = |is_uncertain| if is_uncertain { "?" } else { "" };
        hits.iter().map(|it| format!("{} {} {}{}", it.place, it.action, it.count, mark(it.is_uncertain))).collect()
    }
}

/// The direction, the protocol, both ends, the port or `first-last` or ICMP's `type/code`, and any translation.
fn key(text: &str) -> FlowKey {
    let words = Vec::from_iter(text.split(' '));
    let end = |word: &str| word.parse().unwrap_or_else(|_| IpNet::from(word.parse::<std::net::IpAddr>().unwrap()));
    let ports = match (words[4].split_once('-'), words[4].split_once('/')) {
        (Some((first, last)), _) => FlowPorts::Range(first.parse().unwrap(), last.parse().unwrap()),
        (_, Some((kind, code))) => FlowPorts::Icmp { kind: kind.parse().unwrap(), code: code.parse().unwrap() },
        _ => words[4].parse().map_or(FlowPorts::None, FlowPorts::One),
    };
    FlowKey {
        direction: words[0].parse::<FlowDirection>().unwrap(),
        protocol: words[1].parse::<Protocol>().unwrap(),
        from: end(words[2]),
        to: end(words[3]),
        ports,
        translated: words.get(5).map(|word| word.parse().unwrap()),
        allowed: true,
        breadth: FlowBreadth::Single,
    }
}

fn tcp(action: &str, port: impl Into<Value>) -> Value {
    json!({"action": action, "protocol": "tcp", "dst_ports": [port.into()]})
}

fn from_web(port: u16) -> Value {
    json!({"protocol": "tcp", "dst_ports": [port], "src_selector": "role == 'web'"})
}

const END: &str = "denied: end of tier default";
const OPEN: &str = "allowed: profile open, rule 1";

#[test]
fn a_break_glass_is_named_only_where_policy_would_not_allow() {
    let mut store = Store::new("*")
        .policy("early", json!({"pre_dnat": true, "apply_on_forward": true, "inbound_rules": [tcp("deny", 8080)]}))
        .policy("db", json!({"apply_on_forward": true, "inbound_rules": [from_web(5432)], "outbound_rules": []}));
    let openings = json!([
        {"port": ["tcp", 5432], "from": "192.0.2.0/24"},
        {"port": ["tcp", 8080], "targets": [["172.17.0.2", 80]]},
        {"from": "198.51.100.0/24"},
    ]);
    store.facts.openings = serde_json::from_value(openings).unwrap();
    store.check(
        None,
        &[
            ("in tcp 192.0.2.9 192.0.2.1 5432", "allowed: db, rule 1"),
            ("in tcp 192.0.2.8 192.0.2.1 5432", "allowed: break-glass"),
            ("in udp 192.0.2.8 192.0.2.1 5432", END),
            ("in tcp 203.0.113.1 192.0.2.1 5432", END),
            ("in udp 198.51.100.1 192.0.2.1 53", "allowed: break-glass"),
            ("out udp 198.51.100.7 203.0.113.1 53", END),
            ("forward tcp 203.0.113.1 192.0.2.1 8080 172.17.0.2:80", "allowed: break-glass"),
            ("forward tcp 203.0.113.1 192.0.2.1 8081 172.17.0.3:80", END),
            ("forward tcp 192.0.2.8 203.0.113.1 5432", END),
            ("in tcp 203.0.113.1 192.0.2.1 80", END),
        ],
    );
}

#[test]
fn the_step_with_the_last_word_is_named() {
    let ping = json!({"protocol": "icmp", "icmp_type": 8, "icmp_code": 0});
    let rules = [tcp("log", 80), from_web(5432), tcp("deny", 80), tcp("next-tier", 81), ping];
    let store = Store::new("eth0").policy("db", json!({"inbound_rules": rules, "outbound_rules": [tcp("allow", 443)]}));
    store.check(
        None,
        &[
            ("in tcp 192.0.2.9 192.0.2.1 5432", "allowed: db, rule 2"),
            ("in tcp 192.0.2.9 192.0.2.2 5432", "allowed: db, rule 2"),
            ("in tcp 192.0.2.8 192.0.2.1 5432", END),
            ("in tcp 192.0.2.8 192.0.2.1 80", "denied: db, rule 3"),
            ("in tcp 192.0.2.8 192.0.2.1 81", OPEN),
            ("in tcp 192.0.2.8 192.0.2.1 22", "allowed: failsafe"),
            ("in icmp 192.0.2.8 192.0.2.1 8/0", "allowed: db, rule 5"),
            ("in icmp 192.0.2.8 192.0.2.1 8/1", END),
            ("in icmp 192.0.2.8 192.0.2.1 any", "unknown: it depends on a type of ICMP that is not recorded"),
            ("in udp 192.0.2.8 192.0.2.255 137", END),
            ("in udp 192.0.2.8 224.0.0.251 5353", END),
            ("in udp 0.0.0.0 255.255.255.255 67", "unknown: it depends on the interface"),
            ("in tcp 172.17.0.2 172.17.0.1 80", "allowed: unfiltered"),
            ("out tcp 192.0.2.1 203.0.113.1 443", "allowed: db, egress rule 1"),
            ("out tcp 192.0.2.1 203.0.113.1 8443 203.0.113.2:443", "allowed: db, egress rule 1"),
            ("out tcp 192.0.2.1 203.0.113.1 80", END),
        ],
    );
}

#[test]
fn early_policy_sees_the_port_that_was_asked_for_and_ordinary_policy_the_translated_one() {
    let early = json!({"pre_dnat": true, "apply_on_forward": true, "inbound_rules": [tcp("deny", 8081)]});
    let raw =
        json!({"untracked": true, "apply_on_forward": true, "inbound_rules": [tcp("deny", 8082), tcp("allow", 8083)]});
    let ordinary =
        json!({"apply_on_forward": true, "inbound_rules": [tcp("allow", 80)], "outbound_rules": [tcp("deny", 25), {}]});
    let store = Store::new("eth0").policy("early", early).policy("raw", raw).policy("web", ordinary);
    store.check(
        None,
        &[
            ("forward tcp 192.0.2.8 192.0.2.1 8080 172.17.0.2:80", "allowed: web, rule 1"),
            ("forward tcp 192.0.2.8 192.0.2.1 8081 172.17.0.2:80", "denied: early, rule 1"),
            ("forward tcp 192.0.2.8 192.0.2.1 8082 172.17.0.2:80", "denied: raw, rule 1"),
            ("forward tcp 192.0.2.8 192.0.2.1 80 172.17.0.2:8081", END),
            ("forward tcp 192.0.2.8 192.0.2.1 22 172.17.0.2:22", END),
            ("in tcp 192.0.2.8 192.0.2.1 8080 192.0.2.1:80", "allowed: web, rule 1"),
            ("forward tcp 192.0.2.8 172.17.0.2 81", END),
            ("forward tcp 172.17.0.2 203.0.113.1 25", "denied: web, egress rule 1"),
            ("forward tcp 172.17.0.2 203.0.113.1 443", "allowed: web, egress rule 2"),
            ("forward tcp 172.17.0.2 172.17.0.3 25", "allowed: unfiltered"),
        ],
    );
    // A summary of both published ports has lost where they led.
    let summary = FlowKey { breadth: FlowBreadth::Merged, ..key("forward tcp 192.0.2.8 192.0.2.1 9000-9001") };
    assert_eq!(store.judge(None).decide(&summary).to_string(), "unknown: it depends on a port that is not recorded");
    let untracked = store.judge(None).decide(&key("forward tcp 192.0.2.8 192.0.2.1 8083 172.17.0.2:80"));
    assert!(untracked.to_string().contains("a doNotTrack policy keeps it"), "{untracked}");
}

#[test]
fn a_closed_host_forwards_only_what_a_policy_allows() {
    let endpoint = json!({"name": "*", "labels": {"serval/forwarding": "closed"}});
    let passing = json!({"apply_on_forward": true, "inbound_rules": [tcp("allow", 80), {"action": "next-tier"}]});
    Store::new("*").with("host/db/endpoint/db", endpoint).policy("web", passing).check(
        None,
        &[
            ("forward tcp 192.0.2.8 192.0.2.1 8080 172.17.0.2:80", "allowed: web, rule 1"),
            ("forward tcp 172.17.0.2 203.0.113.1 443", "denied: the host is closed to forwarded traffic"),
            ("in tcp 192.0.2.8 192.0.2.1 81", "denied: no policy or profile allows it"),
        ],
    );
}

#[test]
fn what_a_flow_does_not_record_makes_it_unknown_only_where_that_matters() {
    let from_low = |port| json!({"protocol": "tcp", "src_ports": ["1:1023"], "dst_ports": [port]});
    let office = json!({"protocol": "tcp", "dst_ports": [90], "src_selector": "has(office)"});
    let rules = [from_low(2049), from_low(80), tcp("allow", 80), tcp("allow", "9000:9100"), office, from_web(91)];
    let store = Store::new("*")
        .policy("db", json!({"inbound_rules": rules}))
        .with("netset/office", json!({"nets": ["10.1.0.0/16"], "labels": {"office": ""}}));
    let (port, address) = (
        "unknown: it depends on a port that is not recorded",
        "unknown: it depends on an address that is not recorded",
    );
    store.check(
        None,
        &[
            ("in tcp 192.0.2.8 192.0.2.1 2049", port),
            ("in tcp 192.0.2.8 192.0.2.1 80", "allowed: db, rule 2, or db, rule 3"),
            ("in tcp 192.0.2.8 192.0.2.1 9000-9050", "allowed: db, rule 4"),
            ("in tcp 192.0.2.8 192.0.2.1 9000-9101", port),
            ("in tcp 0.0.0.0/0 192.0.2.1 10000-20000", END),
            ("in tcp 10.1.2.0/24 192.0.2.1 90", "allowed: db, rule 5"),
            ("in tcp 10.2.0.0/16 192.0.2.1 90", END),
            ("in tcp 10.0.0.0/8 192.0.2.1 90", address),
            ("in tcp 192.0.2.0/24 192.0.2.1 91", address),
            ("in tcp 192.0.2.0/29 192.0.2.1 91", END),
        ],
    );
}

#[test]
fn a_flow_with_more_ways_or_members_than_the_limits_is_unknown() {
    let ports = Vec::from_iter((1000..1300).map(|port| tcp("deny", port)));
    Store::new("*").policy("db", json!({"inbound_rules": ports})).check(
        None,
        &[
            ("in tcp 192.0.2.8 192.0.2.1 1000-1100", "denied: one of several rules"),
            (
                "in tcp 192.0.2.8 192.0.2.1 1000-1300",
                "unknown: it depends on too many ports and addresses that are not recorded",
            ),
        ],
    );
    let pod = |store: Store, n: u16| {
        let labels = if n == 299 { json!({"role": "web"}) } else { json!({}) };
        let value = json!({"ipv4_nets": [format!("10.0.{}.{}/32", n / 256, n % 256)], "labels": labels});
        store.with(&format!("host/node/workload/k8s/team%2f{n}/endpoint/eth0"), value)
    };
    (0..300).fold(Store::new("*"), pod).policy("db", json!({"inbound_rules": [from_web(80)]})).check(
        None,
        &[
            ("in tcp 10.0.1.43 192.0.2.1 80", "allowed: db, rule 1"),
            ("in tcp 10.0.0.0/24 192.0.2.1 80", END),
            ("in tcp 10.0.0.0/16 192.0.2.1 80", "unknown: it depends on an address that is not recorded"),
        ],
    );
}

#[test]
fn a_staged_policy_brings_the_end_of_its_tier_and_a_staged_deletion_takes_that_away() {
    let (used, forgotten) = ("in tcp 192.0.2.9 192.0.2.1 5432", "in tcp 192.0.2.8 192.0.2.1 9100");
    let rules = json!({"inbound_rules": [from_web(5432)]});
    let open = Store::new("*").policy("staged db", rules.clone());
    open.check(None, &[(used, OPEN), (forgotten, OPEN)]);
    open.check(Some(&[]), &[(used, "allowed: db (staged), rule 1"), (forgotten, END)]);

    let closed = Store::new("*").policy("db", rules);
    let deletion = PolicyName { kind: "GlobalNetworkPolicy".into(), namespace: String::new(), name: "db".into() };
    closed.check(Some(&[]), &[(forgotten, END)]);
    closed.check(Some(&[deletion]), &[(forgotten, OPEN)]);
}

#[test]
fn a_store_or_a_firewall_that_is_not_understood_gives_no_outcome() {
    let flow = "in tcp 192.0.2.9 192.0.2.1 5432";
    let unreadable = Store::new("*").with("policy/GlobalNetworkPolicy//p", json!([]));
    let cause = "the value of /calico/v1/policy/GlobalNetworkPolicy//p cannot be read";
    unreadable.check(None, &[(flow, &format!("unknown: {cause}"))]);
    assert_eq!(unreadable.judge(None).problem(), Some(cause));

    let mut later = Store::new("*").policy("db", json!({"inbound_rules": [{"domains": ["a"]}]}));
    later.check(None, &[(flow, "unknown: db, rule 1: its field domains is not understood")]);
    later.facts.diverges = Some("no Felix".to_owned());
    later.check(None, &[(flow, "unknown: its firewall is not the one that policy describes: no Felix")]);
}

#[test]
fn a_rule_is_unused_only_if_no_flow_can_have_reached_it() {
    let from_low = json!({"protocol": "tcp", "src_ports": ["1:1023"], "dst_ports": [2049]});
    let unreachable = json!({"protocol": "icmp", "icmp_type": 3});
    let rules = [
        tcp("log", 80),
        tcp("allow", 80),
        tcp("allow", 80),
        tcp("next-tier", 81),
        tcp("allow", 82),
        from_low,
        unreachable,
    ];
    let raw = json!({"untracked": true, "apply_on_forward": true, "inbound_rules": [tcp("deny", 23)]});
    let store = Store::new("eth0")
        .policy("db", json!({"inbound_rules": rules, "outbound_rules": [tcp("allow", 80)]}))
        .policy("raw", raw)
        .policy("staged next", json!({"inbound_rules": [{}]}))
        .policy("elsewhere", json!({"selector": "has(role)", "inbound_rules": [{}]}));
    let flows = [
        ("in tcp 192.0.2.8 192.0.2.1 80", 5),
        ("in tcp 192.0.2.9 192.0.2.1 80", 2),
        ("in tcp 192.0.2.8 192.0.2.1 81", 0),
        ("in tcp 192.0.2.8 192.0.2.1 2049", 1),
        ("denied in tcp 203.0.113.1 192.0.2.1 1-65535", 60_000),
    ];
    let wanted = [
        "raw, rule 1 deny 0?",
        "db, rule 1 log 7?",
        "db, rule 2 allow 7",
        "db, rule 3 allow 0",
        "db, rule 4 pass 1",
        "db, rule 5 allow 0",
        "db, rule 6 allow 0?",
        "db, rule 7 allow 0?",
        "db, egress rule 1 allow 0",
    ];
    assert_eq!(store.hits(&flows), wanted);

    let rules = [json!({"domains": ["a"]}), tcp("allow", 80), tcp("allow", 81)];
    let hits = Store::new("*").policy("db", json!({"inbound_rules": rules})).hits(&flows[..1]);
    assert_eq!(hits, ["db, rule 1 unknown 0?", "db, rule 2 allow 0?", "db, rule 3 allow 0"]);
}
