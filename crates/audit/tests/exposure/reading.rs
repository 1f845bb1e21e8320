//! What a person reads.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};
use serval_audit::exposure::{BadExposureQuery, ExposureQuery, FleetExposure, FleetListeners};
use serval_calico::{Protocol, Selector};
use serval_explain::{
    ClusterPolicy, HostFacts,
    exact::{AnalysisBudget, ConnectionSpace, FleetAnalysis},
};
use serval_flows::{FlowOwner, HostFlows, ListeningPort, SurveyEvent};
use serval_objects::ObjectFiles;

#[derive(Default)]
struct Shop {
    keys: BTreeMap<String, String>,
    facts: BTreeMap<String, HostFacts>,
    budget: AnalysisBudget,
}

impl Shop {
    fn new() -> Self {
        let mut shop = Self::default();
        for number in 1..=5 {
            let env = if number == 5 { "canary" } else { "prod" };
            shop.add_host(
                &format!("web-{number}"),
                "*",
                &format!("10.0.1.{number}"),
                json!({"role": "web", "env": env}),
            );
        }
        for number in 1..=2 {
            shop.add_host(&format!("db-{number}"), "*", &format!("10.0.2.{number}"), json!({"role": "db"}));
            let labels = json!({"app": "prometheus", "projectcalico.org/namespace": "ops", "projectcalico.org/orchestrator": "k8s"});
            let pod = json!({"ipv4_nets": [format!("10.244.{number}.9/32")], "labels": labels, "profile_ids": [OPEN]});
            shop.keys.insert(
                format!("/calico/v1/host/node/workload/k8s/ops%2fprom-{number}/endpoint/eth0"),
                pod.to_string(),
            );
        }
        shop.add_host("build", "eth0", "10.0.3.1", json!({"role": "ci"}));
        let published = json!({"protocol": 6, "ports": [3000, 3000], "toAddress": "172.17.0.2", "toPorts": [80, 80]});
        let addresses = json!({"10.0.3.1": "build", "192.168.7.1": null});
        let routes = json!([["0.0.0.0/0", "build"], ["192.168.7.0/24", null]]);
        shop.report("build", json!({"addresses": addresses, "routes": routes, "translations": [published]}));
        shop
    }

    fn add_host(&mut self, name: &str, interface: &str, address: &str, labels: Value) {
        let value =
            json!({"name": interface, "expected_ipv4_addrs": [address], "labels": labels, "profile_ids": [OPEN]});
        self.keys.insert(format!("/calico/v1/host/{name}/endpoint/{name}"), value.to_string());
        self.report(name, json!({"addresses": {address: null}, "routes": [["0.0.0.0/0", null]]}));
    }

    fn report(&mut self, host: &str, network: Value) {
        let facts = json!({"addsRules": true, "failsafes": ["tcp:22", "none"], "network": network});
        self.facts.insert(host.to_owned(), serde_json::from_value(facts).unwrap());
    }

    fn exposure(&self, query: &ExposureQuery) -> Result<FleetExposure, BadExposureQuery> {
        let files = ObjectFiles::parse("policies.yaml", include_str!("policies.yaml")).unwrap();
        let overlay = files.alone().unwrap();
        let entries =
            || overlay.entries().chain(self.keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes())));
        let cluster = ClusterPolicy::read(entries());
        let analysis = FleetAnalysis::new(&ConnectionSpace::new(self.budget), &cluster, &self.facts, None);
        let mut exposure = FleetExposure::of(&analysis, query, &|_| None)?;
        exposure.warn_of_blind_spots(entries(), &self.facts);
        Ok(exposure)
    }
}

const OPEN: &str = "projectcalico-default-allow";

fn page(host: &str, ports: &[(&str, u16, &str)]) -> SurveyEvent {
    let listener = |&(address, port, unit): &(&str, u16, &str)| ListeningPort {
        protocol: Protocol::TCP,
        address: address.parse().unwrap(),
        port,
        owner: Some(Arc::new(FlowOwner { unit: Some(format!("{unit}.service")), user: None })),
    };
    let page = HostFlows { listening: ports.iter().map(listener).collect(), ..HostFlows::default() };
    SurveyEvent::Page { host: host.to_owned(), page, is_last: true }
}

fn listeners() -> FleetListeners {
    let mut listeners = FleetListeners::default();
    listeners
        .take(page("db-1", &[("::", 22, "sshd"), ("10.0.2.1", 5432, "postgresql"), ("0.0.0.0", 9100, "exporter")]));
    listeners
        .take(page("db-2", &[("::", 22, "sshd"), ("0.0.0.0", 5432, "postgresql"), ("127.0.0.1", 9100, "exporter")]));
    listeners.take(SurveyEvent::Unanswered { host: "build".to_owned(), why: "its agent is too old".to_owned() });
    listeners
}

#[test]
fn the_manual_shows_that_only_the_web_servers_reach_5432() {
    let selector = Some(Selector::parse("role == 'db'").unwrap());
    let query = ExposureQuery { selector, ports: vec![(5432, 5432)], ..ExposureQuery::default() };
    let mut exposure = Shop::new().exposure(&query).unwrap();
    exposure.mark_listeners(&listeners(), |_| true);
    let manual = include_str!("../../../../docs/reference/proving.md");
    let sample = format!("$ servalctl exposure -l role=db --port 5432\n{}```", exposure.text());
    assert!(manual.contains(&sample), "{sample}");
}

#[test]
fn a_fleet_is_folded_into_groups_and_what_is_odd_is_named() {
    let mut exposure = Shop::new().exposure(&ExposureQuery::default()).unwrap();
    exposure.mark_listeners(&listeners(), |host| !host.starts_with("web"));
    assert!(exposure.text() == include_str!("fleet.txt"), "{}", exposure.text());
}

#[test]
fn a_hosts_words_stay_text_within_the_columns() {
    let (mut shop, hostile) = (Shop::new(), format!("\x1b[2J\n\u{202e}{}", "漢".repeat(200)));
    shop.add_host(&hostile, "*", "10.0.1.9", json!({"role": "web"}));
    shop.facts.get_mut("web-1").unwrap().diverges = Some(hostile.clone());
    let mut exposure = shop.exposure(&ExposureQuery { with_routed: true, ..ExposureQuery::default() }).unwrap();
    let mut listeners = listeners();
    listeners.take(page(&hostile, &[("::", 22, &hostile)]));
    listeners.take(SurveyEvent::Unanswered { host: "web-2".to_owned(), why: hostile });
    exposure.mark_listeners(&listeners, |_| true);
    let text = exposure.text();
    assert!(text.contains("UNKNOWN BECAUSE") && !text.contains(['\x1b', '\u{202e}']), "{text}");
    assert!(text.lines().all(|line| unicode_width::UnicodeWidthStr::width(line) <= 120), "{text}");
}

#[test]
fn a_neighbour_reaches_a_host_at_its_link_local_address() {
    let over_ipv6 = |interface: &str, endpoint: Value, is_unfiltered: bool| {
        let mut shop = Shop::new();
        shop.add_host("db-1", interface, "10.0.2.1", json!({"role": "db"}));
        let routes = json!([["0.0.0.0/0", endpoint]]);
        let addresses = json!({"10.0.2.1": endpoint});
        shop.report(
            "db-1",
            json!({"addresses": addresses, "routes": routes, "linkLocal": ["fe80::1"], "hasUnfilteredIpv6": is_unfiltered}),
        );
        let query = ExposureQuery { hosts: vec!["db-1".to_owned()], ports: vec![(5432, 5432)], ..Default::default() };
        shop.exposure(&query).unwrap().text().contains("any IPv6 address")
    };
    assert!(over_ipv6("*", Value::Null, true));
    assert!(!over_ipv6("*", Value::Null, false) && !over_ipv6("eth0", "db-1".into(), false));
}

#[test]
fn a_host_that_has_not_reported_is_judged_at_each_endpoint_and_the_assumptions_are_named() {
    let mut shop = Shop::new();
    shop.add_host("db-1", "eth0", "10.0.2.1", json!({"role": "db"}));
    shop.facts.remove("db-1");
    let spare = json!({"name": "eth1", "expected_ipv6_addrs": ["2001:db8::1"], "profile_ids": [OPEN]});
    shop.keys.insert("/calico/v1/host/db-1/endpoint/spare".to_owned(), spare.to_string());
    let query = ExposureQuery { hosts: vec!["db-1".to_owned()], ports: vec![(9, 9)], ..Default::default() };
    let text = shop.exposure(&query).unwrap().text();
    assert!(text.contains("any unlisted IPv4 address") && text.contains("db-1 lacks the label"), "{text}");
}

#[test]
fn a_question_about_nobody_is_an_error() {
    let refusal = |query| Shop::new().exposure(&query).err().unwrap().to_string();
    let named = |host: &str| ExposureQuery { hosts: vec![host.to_owned()], ..ExposureQuery::default() };
    assert_eq!(refusal(named("buidl")), r#"the host "buidl" is unknown; did you mean build?"#);
    let pods = Some(Selector::parse("has(app)").unwrap());
    assert_eq!(refusal(ExposureQuery { selector: pods, ..ExposureQuery::default() }), "the selector matches no host");
    let ping = ExposureQuery { ports: vec![(1, 1)], protocol: Some(Protocol::ICMP), ..named("build") };
    assert_eq!(refusal(ping), "ICMP has no ports, so give either --port or --protocol");
}

#[test]
fn wherever_the_budget_ends_nothing_passes_for_denied() {
    let query = ExposureQuery { hosts: vec!["db-1".to_owned()], ..ExposureQuery::default() };
    let rows = |exposure: &FleetExposure| {
        let rows = exposure.groups[0].sections[0].rows.iter();
        Vec::from_iter(rows.map(|row| format!("{} {} {}", row.verdict, row.connections.traffic, row.connections.from)))
    };
    let whole = rows(&Shop::new().exposure(&query).unwrap());
    let completeness = (0..16).map(|power| {
        let budget = AnalysisBudget { steps: 3_u64.pow(power), ..AnalysisBudget::default() };
        let exposure = Shop { budget, ..Shop::new() }.exposure(&query).unwrap();
        match exposure.complete {
            true => assert_eq!(rows(&exposure), whole),
            false => assert!(exposure.text().to_lowercase().contains("unknown"), "{}", exposure.text()),
        }
        exposure.complete
    });
    assert!(matches!(Vec::from_iter(completeness)[..], [false, .., true]));
}
