//! What the comparison with `explain` cannot show.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use serval_calico::{Direction, Protocol, Selector};

use crate::{ClusterPolicy, HostFacts, exact::*};

/// The hosts `db` and `web`, and these policies in this order.
struct Store {
    keys: BTreeMap<String, String>,
    facts: BTreeMap<String, HostFacts>,
}

impl Store {
    fn new(policies: &[Value]) -> Self {
        let host = |(name, address)| {
            let value = json!({"name": "*", "expected_ipv4_addrs": [address], "labels": {"role": name}});
            (format!("/calico/v1/host/{name}/endpoint/{name}"), value.to_string())
        };
        let policy =
            |(at, value): (_, &Value)| (format!("/calico/v1/policy/GlobalNetworkPolicy//p{at}"), value.to_string());
        let hosts = [("db", "192.0.2.1"), ("web", "192.0.2.2")].map(host);
        Self { keys: policies.iter().enumerate().map(policy).chain(hosts).collect(), facts: BTreeMap::new() }
    }

    fn with_facts(mut self, facts: Value) -> Self {
        self.facts.insert("db".into(), serde_json::from_value(facts).unwrap());
        self
    }

    fn ask<T>(&self, space: &ConnectionSpace, ask: impl FnOnce(&FleetAnalysis<'_>) -> T) -> T {
        let cluster = ClusterPolicy::read(self.keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())));
        ask(&FleetAnalysis::new(space, &cluster, &self.facts, None))
    }

    fn of_db(&self, space: &ConnectionSpace) -> SideVerdicts {
        self.ask(space, |fleet| ingress(fleet, "db"))
    }
}

fn ingress(fleet: &FleetAnalysis<'_>, host: &str) -> SideVerdicts {
    let host = fleet.named(host).unwrap();
    let own = fleet.own_addresses(host).into_iter().find(|own| own.address.is_some());
    fleet.side(host, Direction::Ingress, own.unwrap())
}

fn into_db(rules: Value) -> Value {
    json!({"selector": "role == 'db'", "types": ["ingress"], "inbound_rules": rules})
}

fn to_ports(action: &str, ports: Value) -> Value {
    json!({"action": action, "protocol": "tcp", "dst_ports": ports})
}

fn tcp(space: &ConnectionSpace, port: u16) -> ConnectionSet {
    space.ports(port..=port).intersection(&space.protocol(Protocol::TCP)).intersection(&space.version(false))
}

#[test]
fn a_rewording_gives_equal_sets() {
    let space = ConnectionSpace::default();
    let plain = [into_db(json!([{"protocol": "tcp", "dst_ports": ["80:82"], "src_selector": "role == 'web'"}]))];
    let reworded = [
        into_db(json!([{"action": "deny", "!src_nets": ["192.0.2.2/32"]}, to_ports("allow", json!([81]))])),
        into_db(json!([{"protocol": "tcp", "!dst_ports": ["0:79", "83:65535"], "dst_nets": ["192.0.2.0/24"]}])),
    ];
    let (plain, reworded) = (Store::new(&plain).of_db(&space), Store::new(&reworded).of_db(&space));
    assert!(plain.allowed() == reworded.allowed() && plain.denied() == reworded.denied());
    assert_eq!(
        plain.allowed().intersection(&tcp(&space, 81)).sources(),
        space.addresses(["192.0.2.2".parse().unwrap()])
    );
}

#[test]
fn a_published_port_is_judged_as_forwarded_and_a_change_shows_beneath_its_doubt() {
    let space = ConnectionSpace::default();
    let translation = json!({"protocol": 6, "ports": [8080, 8080], "toAddress": "172.17.0.2", "toPorts": [80, 80]});
    let facts = json!({"network": {"addresses": {"192.0.2.1": null}, "translations": [translation]}});
    let store = |policies: &[Value]| Store::new(policies).with_facts(facts.clone());
    let open = store(&[into_db(json!([to_ports("allow", json!([5432]))]))]);
    let [ForwardedPort { verdicts, .. }] = &open.ask(&space, |it| it.forwarded_ports(it.named("db").unwrap()))[..]
    else {
        panic!("there is one NAT rule, and one address")
    };
    assert!(*verdicts.allowed() == tcp(&space, 8080) && verdicts.denied().is_empty() && verdicts.unknown().is_empty());
    let open = open.of_db(&space);
    assert_eq!(open.unknown().intersection(&space.openers()), tcp(&space, 8080));

    let elsewhere = store(&[into_db(json!([to_ports("allow", json!([5433]))]))]).of_db(&space);
    assert!(elsewhere.may_differ_from(&open).is_empty());
    let early = json!({"pre_dnat": true, "inbound_rules": [{"action": "deny", "src_selector": "role == 'web'"}]});
    let narrower = store(&[into_db(json!([to_ports("allow", json!([5432]))])), early]).of_db(&space);
    assert_eq!(narrower.may_differ_from(&open).sources(), space.addresses(["192.0.2.2".parse().unwrap()]));
}

#[test]
fn a_change_behind_a_rule_that_is_not_understood_may_matter() {
    let space = ConnectionSpace::default();
    let behind = |action: &str| Store::new(&[into_db(json!([{"domains": ["a"]}, {"action": action}]))]).of_db(&space);
    assert!(behind("deny").may_differ_from(&behind("deny")).is_empty());
    assert_eq!(behind("deny").may_differ_from(&behind("allow")), *behind("deny").unknown());
}

#[test]
fn any_change_to_a_rule_that_is_not_understood_may_matter() {
    let space = ConnectionSpace::default();
    // The last port is past what a description shows.
    let with = |action: &str, last: u16| {
        let mut rule = to_ports(action, (1000..1100).chain([last]).collect());
        rule["!protocol"] = json!("udp");
        Store::new(&[into_db(json!([rule]))]).of_db(&space)
    };
    let before = with("deny", 80);
    assert!(!before.unknown().is_empty() && with("deny", 80).may_differ_from(&before).is_empty());
    for after in [with("allow", 80), with("deny", 81)] {
        assert_eq!(after.may_differ_from(&before), *before.unknown());
    }
}

#[test]
fn a_denial_that_becomes_unknown_may_differ() {
    let space = ConnectionSpace::default();
    // Only a node's preDNAT policy can let in what its pod's own rules deny.
    let [denying, doubtful] = [false, true].map(|is_early| {
        let mut policy = into_db(json!([{"action": "allow"}]));
        (policy["apply_on_forward"], policy["pre_dnat"]) = (json!(true), json!(is_early));
        let mut store = Store::new(&[policy]);
        let pod = json!({"ipv4_nets": ["10.8.0.1/32"]}).to_string();
        store.keys.insert("/calico/v1/host/db/workload/k8s/team%2fpod/endpoint/eth0".into(), pod);
        store.ask(&space, |fleet| ingress(fleet, "team/pod"))
    });
    assert!(!denying.denied().is_empty() && doubtful.denied().is_empty());
    assert_eq!(doubtful.may_differ_from(&denying), *denying.denied());
    assert_eq!(denying.may_differ_from(&doubtful), *denying.denied());
}

#[test]
fn a_rule_is_idle_only_if_it_can_decide_nowhere() {
    let mut first = into_db(json!([
        to_ports("allow", json!(["80:90"])),
        to_ports("deny", json!([85])),
        to_ports("deny", json!([22])),
        {"src_selector": "role == 'nobody'"},
        {"protocol": "icmp", "icmp_type": 3},
        {"dst_nets": ["224.0.0.0/4"]},
        to_ports("allow", json!([443])),
    ]));
    first["outbound_rules"] = json!([{}]);
    let mut forwarded = into_db(json!([to_ports("deny", json!([443]))]));
    forwarded["apply_on_forward"] = json!(true);
    let for_both = json!({"inbound_rules": [to_ports("allow", json!([80])), {"domains": ["a"]}, {}]});
    let store = Store::new(&[first, forwarded, for_both, json!({"selector": "has(typo)"})]);
    let IdlePolicies { rules, policies, is_complete } = store.ask(&ConnectionSpace::default(), |fleet| fleet.idle());
    let line = |IdleRule { place, cause }: &IdleRule| match cause {
        IdleCause::Shadowed(deciders) => format!("{place}: {}", deciders[0]),
        other => format!("{place}: {other:?}"),
    };
    let wanted = [
        "p0, rule 2: p0, rule 1",
        "p0, rule 3: failsafe",
        "p0, rule 4: MatchesNothing",
        "p0, egress rule 1: UnusedDirection",
    ];
    assert_eq!(Vec::from_iter(rules.iter().map(line)), wanted);
    assert!(policies == ["p3"] && is_complete);
}

#[test]
fn a_firewall_that_passes_the_budget_is_unknown_and_spoils_no_other() {
    // Every port is open to other addresses, so no two share a set.
    let rule = |number: u32| {
        let networks = Vec::from_iter((0..8).map(|at| format!("10.{at}.{number}.{}/32", number * 7 % 256)));
        json!({"protocol": "tcp", "dst_ports": [format!("{}:{}", 1000 + number, 1060 + number)], "src_nets": networks})
    };
    let store = Store::new(&[into_db((0..120).map(rule).collect())]);
    let space = ConnectionSpace::new(AnalysisBudget { steps: 100_000, ..AnalysisBudget::default() });
    store.ask(&space, |fleet| {
        let (db, web) = (ingress(fleet, "db"), ingress(fleet, "web"));
        assert!(db.is_too_complex() && db.allowed().is_empty() && db.denied().is_empty() && !web.is_too_complex());
        assert_eq!(db.regions()[0].decider.to_string(), TooComplex.to_string());
        let to_db = fleet.between(&AddressSet::all(), &fleet.addresses_of(fleet.named("db")), &tcp(&space, 1000));
        assert!(to_db.is_too_complex && to_db.allowed.is_empty() && !to_db.unknown.is_empty());
        let idle = fleet.idle();
        assert!(idle.rules.is_empty() && !idle.is_complete);
    });
    assert!(space.steps_taken() <= 100_000);
}

#[test]
fn a_connection_to_a_floating_address_is_judged_although_the_sender_lists_it_too() {
    let mut store = Store::new(&[json!({"selector": "all()", "inbound_rules": [{}], "outbound_rules": [{}]})]);
    for value in store.keys.values_mut() {
        *value = value.replace(r#"["192.0.2."#, r#"["192.0.2.9","192.0.2."#);
    }
    let space = ConnectionSpace::default();
    let [web, floating] = ["192.0.2.2", "192.0.2.9"].map(|address| space.addresses([address.parse().unwrap()]));
    store.ask(&space, |fleet| {
        assert_eq!(fleet.between(&web, &floating, &tcp(&space, 80)).allowed.sources(), web);
        assert!(fleet.between(&web, &web, &tcp(&space, 80)).allowed.is_empty());
    });
}

#[test]
fn an_unreadable_endpoint_may_be_in_any_set() {
    let mut store = Store::new(&[into_db(json!([{"src_selector": "all()"}]))]);
    store.keys.insert("/calico/v1/netset/broken".into(), "[]".into());
    let db = store.of_db(&ConnectionSpace::default());
    assert!(db.allowed().is_empty() && db.denied().is_empty() && db.may_differ_from(&db) == *db.unknown());
    assert_eq!(db.regions()[0].decider.to_string(), "the value of /calico/v1/netset/broken cannot be read");
}

#[test]
fn peers_are_found_by_selector_and_by_address() {
    let mut store = Store::new(&[]);
    store.keys.insert(
        "/calico/v1/netset/lab".into(),
        json!({"nets": ["192.0.2.0/30"], "labels": {"role": "db"}}).to_string(),
    );
    store.ask(&ConnectionSpace::default(), |fleet| {
        let names = |ids: Vec<FleetPeerId>| Vec::from_iter(ids.into_iter().map(|id| &*fleet.peer(id).name)).join(" ");
        assert_eq!(names(fleet.select(&Selector::parse("role == 'db'").unwrap())), "db lab");
        let within = |text: &str| fleet.space().networks([text.parse().unwrap()]);
        assert_eq!(names(fleet.owners_in(&within("192.0.2.2/31")).into_iter().map(|(_, id)| id).collect()), "web");
        assert_eq!(
            ["192.0.2.0/31", "192.0.2.0/24"].map(|text| names(fleet.network_sets_in(&within(text)))),
            ["", "lab"]
        );
    });
}
