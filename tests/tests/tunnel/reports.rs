//! What an agent reports of its host, as the gateway's list of hosts and its metrics show it.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use serval_loadtest::gateway::get;
use serval_protocol::message::{ClientHello, SyncerType};
use serval_report::{Fault, HostReport, NewlyDenied};
use serval_tests::{
    gateway::{ADMIN, Gateway, Setup, TOKEN},
    host::{Host, felix},
    process::eventually,
};

use crate::streams::direct;

fn start() -> Gateway {
    Setup::new().with_direct().with_admin().start()
}

fn agent(hostname: &str, connection_id: u64) -> ClientHello {
    ClientHello { connection_id, ..ClientHello::relay(hostname, "", SyncerType::Felix) }
}

fn join(gateway: &Gateway, hello: ClientHello) -> Host {
    let mut host = Host::through_tunnel(gateway.connect(), TOKEN, hello);
    host.converge(&[]);
    host
}

fn report(host: &mut Host, felix_version: &str, faults: &[Fault]) {
    let faults = Some(faults.iter().copied().collect());
    let report = HostReport { felix_version: Some(felix_version.into()), faults, ..HostReport::default() };
    send(host, report);
}

fn send(host: &mut Host, report: HostReport) {
    assert!(host.session.report(report.into()));
    host.flush().unwrap();
}

fn listed(gateway: &Gateway, hostname: &str) -> Value {
    let listing: Value =
        serde_json::from_str(&gateway.request("GET /hosts", ADMIN, "", b"").expect(200, "").body).unwrap();
    listing["hosts"].as_array().unwrap().iter().find(|host| host["hostname"] == hostname).unwrap().clone()
}

/// Waits until the page of metrics has a series for every fault, and exactly `raised` are not 0.
#[track_caller]
fn wait_for_gauges(gateway: &Gateway, raised: &[(Fault, u32)]) {
    eventually(&format!("the gauges are {raised:?}"), || {
        let page = get(gateway.health, "/metrics").unwrap().1;
        Fault::ALL.iter().all(|fault| {
            let count = raised.iter().find(|(raised, _)| raised == fault).map_or(0, |(_, count)| *count);
            page.contains(&format!("\nserval_host_faults{{fault=\"{}\"}} {count}\n", fault.name()))
        })
    });
}

#[test]
fn faults_are_listed_and_counted_until_they_clear_or_the_host_leaves() {
    let gateway = start();
    wait_for_gauges(&gateway, &[]);
    let _link = gateway.typha().serve(&[]);
    let [mut first, mut second] = ["first", "second"].map(|name| join(&gateway, agent(name, 0)));
    assert_eq!(listed(&gateway, "first")["faults"], Value::Null);

    report(&mut first, "", &[Fault::FelixDown, Fault::NoHostEndpoint]);
    report(&mut second, "", &[Fault::FelixDown]);
    wait_for_gauges(&gateway, &[(Fault::NoHostEndpoint, 1), (Fault::FelixDown, 2)]);
    assert_eq!(listed(&gateway, "first")["faults"], json!(["NoHostEndpoint", "FelixDown"]));

    // A report that is repeated counts once.
    report(&mut first, "", &[Fault::FelixDown, Fault::NoHostEndpoint]);
    report(&mut first, "v3.32.0", &[Fault::NoHostEndpoint, Fault::AddressMissing]);
    wait_for_gauges(&gateway, &[(Fault::NoHostEndpoint, 1), (Fault::FelixDown, 1), (Fault::AddressMissing, 1)]);
    assert_eq!(listed(&gateway, "first")["felixVersion"], "v3.32.0");

    report(&mut first, "v3.32.0", &[]);
    wait_for_gauges(&gateway, &[(Fault::FelixDown, 1)]);
    assert_eq!(listed(&gateway, "first")["faults"], json!([]));

    drop(second);
    wait_for_gauges(&gateway, &[]);
}

#[test]
fn new_denials_are_counted_by_policy_and_a_host_cannot_make_up_a_label() {
    let gateway = start();
    let keys =
        ["default.db", "staged:default.next"].map(|name| format!("/calico/v1/policy/tier/default/policy/{name}"));
    let store = keys.each_ref().map(|key| (key.as_str(), "{}"));
    let _link = gateway.typha().serve(&store);
    let [mut first, mut second] = ["first", "second"].map(|name| {
        let mut host = Host::through_tunnel(gateway.connect(), TOKEN, agent(name, 0));
        host.converge(&store);
        host
    });
    let deny = |host: &mut Host, claims: &[(&str, u32)]| {
        let newly_denied = NewlyDenied(claims.iter().map(|(name, flows)| (name.to_string(), *flows)).collect());
        send(host, HostReport { faults: Some(Default::default()), newly_denied, ..HostReport::default() });
    };
    let wait_for_series = |raised: &[(&str, u32, u32)]| {
        let at_rest = NewlyDenied::WORDS.into_iter().filter(|word| raised.iter().all(|(name, ..)| name != word));
        let lines = |(name, hosts, flows)| {
            [("hosts_newly_denying", hosts), ("newly_denied_flows", flows)]
                .map(|(metric, value)| format!("serval_{metric}{{policy=\"{name}\"}} {value}"))
        };
        let wanted = BTreeSet::from_iter(at_rest.map(|word| (word, 0, 0)).chain(raised.to_vec()).flat_map(lines));
        eventually(&format!("the series are {wanted:?}"), || {
            let page = get(gateway.health, "/metrics").unwrap().1;
            BTreeSet::from_iter(page.lines().filter(|line| line.contains("{policy=")).map(str::to_owned)) == wanted
        });
    };

    deny(&mut first, &[("default.db", 3), (NewlyDenied::OTHER_FIREWALL, 1)]);
    deny(&mut second, &[("default.db", 2), ("default.next", 10), ("x\"} 1\nserval_hosts{policy=\"y", 20)]);
    wait_for_series(&[("default.db", 2, 5), (NewlyDenied::OTHER_FIREWALL, 1, 1), (NewlyDenied::UNKNOWN, 1, 30)]);
    deny(&mut first, &[]);
    drop(second);
    wait_for_series(&[]);
}

#[test]
fn only_the_tunnel_of_an_agent_that_numbers_it_has_an_id() {
    let gateway = start();
    let _link = gateway.typha().serve(&[]);
    let id = 7 << 32 | 3;
    let _tunnels = [agent("numbered", id), agent("older", 0), felix()].map(|hello| join(&gateway, hello));
    let mut on_direct = direct(&gateway, agent("direct", id));
    on_direct.converge(&[]);

    assert_eq!(listed(&gateway, "numbered")["tunnel"], json!({"agent": 7, "serial": 3}));
    for hostname in ["older", "direct", &felix().hostname] {
        assert_eq!(listed(&gateway, hostname)["tunnel"], Value::Null, "{hostname}");
    }
}
