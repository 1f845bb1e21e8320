//! The recorded flows that would be cut.

use serde_json::json;
use serval_audit::diff::{CutFlows, FlowWatch};
use serval_calico::Protocol;
use serval_flows::{
    Flow, FlowBreadth, FlowDirection, FlowKey, FlowPorts, FlowTally, HistoryCoverage, HostFlows, SurveyEvent,
};

use crate::shop::{Shop, WEB, allow, db, host, object, policy};

pub fn flow(direction: FlowDirection, from: &str, to: &str, port: u16) -> Flow {
    let [from, to] = [from, to].map(|end| end.parse().or_else(|_| format!("{end}/32").parse()).unwrap());
    let (ports, breadth) = (FlowPorts::One(port), FlowBreadth::Single);
    let key = FlowKey { direction, protocol: Protocol::TCP, from, to, ports, translated: None, allowed: true, breadth };
    Flow::new(key, FlowTally { count: 1200, answered: 1200, first: 0, last: 86_370, was_open: false })
}

pub fn page(host: &str, flows: Vec<Flow>) -> SurveyEvent {
    let coverage = Some(HistoryCoverage { now: 86_400, since: Some(0), ..HistoryCoverage::default() });
    SurveyEvent::Page {
        host: host.to_owned(),
        page: HostFlows { coverage, flows, ..HostFlows::default() },
        is_last: true,
    }
}

/// Each flow that is cut must also pass the filter that hosts are asked to apply.
fn judged(mut watch: FlowWatch, host: &str, flows: Vec<Flow>) -> Vec<String> {
    let filter = watch.query().filter;
    let passing = flows.iter().filter(|flow| filter.matches(flow, 86_400)).map(|flow| flow.key.from.to_string());
    let passing = Vec::from_iter(passing).concat();
    watch.take(page(host, flows));
    let CutFlows { list, .. } = watch.finish(None);
    assert!(list.iter().all(|flow| passing.contains(&flow.from)));
    list.iter().map(|it| format!("{} {} {} {}", it.certain, it.from, it.to, it.traffic)).collect()
}

#[test]
fn only_the_flows_that_work_now_and_would_not_are_cut() {
    let shop = Shop::with(&db(&[&allow("nets: [10.0.1.0/24]", "5432")]));
    let watch = shop.diff(&db(&[&allow("nets: [10.0.1.0/25]", "5432")])).flow_watch().unwrap();
    assert_eq!(watch.requests(), [["db-1", "db-2"]]);
    let inbound = |from, port| flow(FlowDirection::In, from, "10.0.2.1", port);
    let mut denied = inbound("10.0.1.130", 5432);
    denied.key.allowed = false;
    let flows = vec![
        inbound("10.0.1.127", 5432),
        inbound("10.0.1.0/24", 5432),
        inbound("10.0.1.128", 5432),
        inbound("10.0.1.192/26", 5432),
        inbound("10.0.1.129", 5433),
        inbound("10.0.9.9", 5432),
        flow(FlowDirection::Out, "10.0.1.131", "10.0.2.1", 5432),
        denied,
    ];
    let expected =
        ["true 10.0.1.128", "true 10.0.1.192/26", "false 10.0.1.0/24"].map(|it| format!("{it} 10.0.2.1 TCP 5432"));
    assert_eq!(judged(watch, "db-1", flows), expected);

    // Nobody is asked about a gain.
    assert!(shop.diff(&db(&[&allow("", "5432")])).flow_watch().is_none());
}

#[test]
fn a_rule_on_the_source_port_leaves_a_flow_in_doubt() {
    let shop = Shop::with(&db(&[&allow(WEB, "5432")]));
    let cut = |ports: &str| {
        let watch = shop.diff(&db(&[&allow(&format!("{WEB}, ports: ['{ports}']"), "5432")])).flow_watch().unwrap();
        judged(watch, "db-1", vec![flow(FlowDirection::In, "10.0.1.1", "10.0.2.1", 5432)])
    };
    assert_eq!(cut("1:1023"), ["true 10.0.1.1 10.0.2.1 TCP 5432"]);
    assert_eq!(cut("1:40000"), ["false 10.0.1.1 10.0.2.1 TCP 5432"]);
}

#[test]
fn a_published_port_is_judged_as_it_was_dialled() {
    let network = json!({"addresses": {"10.0.2.1": null}, "routes": [["0.0.0.0/0", null]],
        "translations": [{"protocol": 6, "ports": [8080, 8080], "toAddress": "172.17.0.2", "toPorts": [80, 80]}]});
    let shop = Shop::with("").reporting("db-1", json!({"network": network}));
    let rules = format!("ingress: [{}], egress: [{{action: Allow}}]", allow(WEB, "80"));
    let diff = shop.diff(&policy("containers", &format!("selector: role == 'db', applyOnForward: true, {rules}")));
    let published = |from| {
        let mut flow = flow(FlowDirection::Forward, from, "10.0.2.1", 8080);
        flow.key.translated = "172.17.0.2:80".parse().ok();
        flow
    };
    let flows = vec![published("10.0.1.1"), published("192.0.2.9")];
    assert_eq!(judged(diff.flow_watch().unwrap(), "db-1", flows), ["true 192.0.2.9 10.0.2.1 TCP 8080"]);
}

#[test]
fn a_host_that_loses_its_way_to_a_pod_is_asked() {
    let of_pod =
        |source| object("NetworkPolicy", "name: in, namespace: shop", &format!("ingress: [{}]", allow(source, "80")));
    let watch = Shop::with(&of_pod("nets: [10.0.1.0/24]")).diff(&of_pod("nets: [10.0.1.1/32]")).flow_watch().unwrap();
    assert_eq!(watch.requests(), [["web-2"]]);
    let flows = ["10.128.0.5", "10.128.0.6"].map(|to| flow(FlowDirection::Out, "10.0.1.2", to, 80));
    assert_eq!(judged(watch, "web-2", flows.into()), ["true 10.0.1.2 10.128.0.5 TCP 80"]);
}

#[test]
fn silence_and_a_missing_right_are_said_and_never_pass_for_no_flows() {
    let mut diff = Shop::with(&db(&[&allow(WEB, "5432")])).diff(&db(&[]));
    let mut watch = diff.flow_watch().unwrap();
    watch.take(page("db-1", Vec::new()));
    watch.take(SurveyEvent::Unanswered { host: "db-2".to_owned(), why: "it is \x1b[2Jaway".to_owned() });
    watch.take(page("web-1", vec![flow(FlowDirection::In, "10.0.1.2", "10.0.1.1", 5432)]));
    diff.flows = Some(watch.finish(None));
    let text = diff.text();
    assert!(text.contains("None of the flows that are known would be cut.\n1 of 2 hosts answered"), "{text}");
    assert!(text.contains(r"No answer from db-2: it is \u{1b}[2Jaway."), "{text}");
    assert_eq!([&json!(diff)["flows"]["complete"], &json!(diff)["flows"]["cut"]], [&json!(false), &json!(0)]);

    diff.flows = Some(diff.flow_watch().unwrap().finish(Some("it is forbidden".to_owned())));
    let text = diff.text();
    assert!(text.contains("\n\nWarning: recorded flows were not checked: it is forbidden.\n\n"), "{text}");
}

#[test]
fn each_request_has_room_for_its_names_and_most_of_a_fleet_takes_one() {
    let name = |number: u8| format!("{number}.{}", ["x".repeat(60).as_str(); 4].join("."));
    let fleet = (0..130).map(|it| host(&name(it), if it < 60 { "few" } else { "most" }, &format!("10.1.0.{it}")));
    let shop = Shop::with(&String::from_iter(fleet));
    let requests =
        |role| shop.diff(&policy("shut", &format!("selector: role == '{role}'"))).flow_watch().unwrap().requests();
    assert_eq!(Vec::from_iter(requests("few").iter().map(Vec::len)), [49, 11]);
    assert_eq!(requests("most"), [[""; 0]]);
}
