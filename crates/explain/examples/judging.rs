//! Measures the judge and the directory on a store with 100,000 pods, 10,000 hosts and 1,000 policies.
//!
//! `cargo run --release -p serval-explain --example judging`

use std::{fs, hint::black_box, net::Ipv4Addr, time::Instant};

use ipnet::IpNet;
use serde_json::{Value, json};
use serval_calico::Protocol;
use serval_explain::{ClusterPolicy, FlowJudge, HostFacts, PeerDirectory};
use serval_flows::{Flow, FlowBreadth, FlowDirection, FlowKey, FlowPorts, FlowTally, PolicyOutcome};

const PODS: u32 = 100_000;
const HOSTS: u32 = 10_000;
const POLICIES: u32 = 1_000;
/// Each selects its share of the policies, which have ten rules each.
const ROLES: u32 = 20;
const APPLICATIONS: u32 = 5_000;
const FLOWS: u32 = 30_000;

fn address(network: u8, number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(u32::from(network) << 24 | number)
}

fn pod(number: u32) -> (String, Value) {
    let (application, namespace) = (number % APPLICATIONS, format!("team-{}", number % 500));
    let labels = json!({
        "app": format!("app-{application}"),
        "pod-template-hash": format!("{application:010x}"),
        "projectcalico.org/namespace": namespace,
        "projectcalico.org/orchestrator": "k8s",
        "projectcalico.org/serviceaccount": "default",
    });
    let value = json!({
        "state": "active",
        "name": format!("cali{number:011x}"),
        "profile_ids": [format!("kns.{namespace}"), format!("ksa.{namespace}.default")],
        "ipv4_nets": [format!("{}/32", address(10, number))],
        "labels": labels,
        "ports": [{"name": "http", "protocol": "tcp", "port": 8080}],
    });
    let name = format!("{namespace}%2fapp-{application}-{application:010x}-{number:05x}");
    (format!("host/node-{}/workload/k8s/{name}/endpoint/eth0", number / 100), value)
}

fn host(number: u32) -> (String, Value) {
    let labels = json!({"role": format!("role-{}", number % ROLES)});
    let value = json!({"name": "*", "expected_ipv4_addrs": [address(172, number)], "labels": labels});
    (format!("host/host-{number}/endpoint/host-{number}"), value)
}

fn policy(number: u32) -> (String, Value) {
    let rule = |at| json!({"protocol": "tcp", "dst_ports": [8000 + at], "src_selector": format!("app == 'app-{}'", number + at)});
    let selector = format!("role == 'role-{}'", number % ROLES);
    let value = json!({"selector": selector, "inbound_rules": Vec::from_iter((0..10).map(rule))});
    (format!("policy/GlobalNetworkPolicy//policy-{number}"), value)
}

fn flow(number: u32) -> Flow {
    let key = FlowKey {
        direction: FlowDirection::In,
        protocol: Protocol::TCP,
        from: IpNet::V4(address(10, number).into()),
        to: IpNet::V4(address(172, 0).into()),
        ports: FlowPorts::One(8000 + (number % 10) as u16),
        translated: None,
        allowed: true,
        breadth: FlowBreadth::Single,
    };
    Flow::new(key, FlowTally::default())
}

fn resident_kib() -> i64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split_whitespace().skip_while(|word| *word != "VmRSS:").nth(1).unwrap().parse().unwrap()
}

fn measured<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let (start, before) = (Instant::now(), resident_kib());
    let result = black_box(work());
    println!("{what:24}{:6} ms {:+4} MiB", start.elapsed().as_millis(), (resident_kib() - before) / 1024);
    result
}

fn main() {
    let objects = (0..PODS).map(pod).chain((0..HOSTS).map(host)).chain((0..POLICIES).map(policy));
    let keys = Vec::from_iter(objects.map(|(key, value)| (format!("/calico/v1/{key}"), value.to_string())));
    let flows = Vec::from_iter((0..FLOWS).map(flow));
    let facts = HostFacts { adds_rules: true, ..HostFacts::default() };

    let pairs = keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()));
    let cluster = measured("sorting the keys", || ClusterPolicy::read(pairs));
    let directory = measured("making the directory", || PeerDirectory::of(&cluster));
    let named = measured("naming the peers", || flows.iter().filter_map(|flow| directory.peer(flow.key.from)).count());
    let judge = measured("making the judge", || FlowJudge::new(&cluster, "host-0", &facts, None));
    let is_allowed = |flow: &&Flow| judge.decide(&flow.key).outcome == PolicyOutcome::Allowed;
    let allowed = measured("judging the flows", || flows.iter().filter(is_allowed).count());
    let rules = measured("counting rules' hits", || judge.rule_hits(&flows)).len();
    println!("Of {FLOWS} flows, {named} have a named peer, and {rules} rules allow {allowed}.");
}
