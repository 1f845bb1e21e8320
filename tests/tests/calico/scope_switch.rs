//! Switching the scope under a running host.

use std::{fs, process::Command, thread, time::Duration};

use rustix::process::Signal;
use serde_json::json;
use serval_protocol::limits::LINGER_INTERVAL;
use serval_tests::{
    gateway::Setup,
    installed::{
        calico::object,
        stage::{Stage, assert_has},
        world::variables,
    },
    network::{GATEWAY, SETS_IN_USE},
    process::{eventually, run},
    tools,
};

use crate::{
    metal::{Metal, Watch},
    on_each_calico,
    site::{self, PORTS},
};

const NODE: &str = "192.0.2.50";

/// The rules without their counters, the agent's stamp and the hashes that depend on it, and their sets' members.
fn firewall(metal: &Metal) -> String {
    metal.sh("{ iptables-legacy-save; iptables-nft-save; } | grep '^-A' | sed -E '/serval-stamp/s/! --sports [0-9,]*//; s/(cali:|serval-stamp=)[^\" ]*//g'")
        + &metal.sh(SETS_IN_USE)
}

fn keys(metal: &Metal) -> u64 {
    metal.host.status()["keys"].as_u64().unwrap()
}

/// A Node and an overlay, two other hosts, and a policy that opens the first port to one of those.
fn populate(stage: &Stage) {
    let annotations = json!({"projectcalico.org/IPv4Address": format!("{NODE}/24")});
    stage.world.apply(vec![object("v1", "Node", None, "node", json!({"metadata": {"annotations": annotations}}))]);
    site::create(stage, "IPPool", "ipip", json!({"cidr": "10.1.0.0/16", "ipipMode": "Always", "vxlanMode": "Never"}));
    stage.enroll(&["client", &format!("--address={GATEWAY}"), "--label=role=client"]);
    stage.enroll(&["stranger", "--address=198.51.100.1", "--label=role=other"]);
    let from_clients = |action: &str, port: u16| {
        let source = json!({"selector": "role == 'client'"});
        json!({"action": action, "protocol": "TCP", "source": source, "destination": {"ports": [port]}})
    };
    // The port that is watched would open if the client left its set.
    let others = json!({"action": "Allow", "protocol": "TCP", "destination": {"ports": [PORTS[1]]}});
    let ingress = [from_clients("Allow", PORTS[0]), from_clients("Deny", PORTS[1]), others];
    site::policy(stage, json!({"types": ["Ingress"], "ingress": ingress}));
}

on_each_calico!(switching_the_scope_drops_no_felix_and_changes_no_firewall);

fn switching_the_scope_drops_no_felix_and_changes_no_firewall(version: &'static str) {
    let (stage, _typha, mut gateway) = site::running(version);
    gateway.setup = gateway.setup.set("SCOPE", "cluster");
    gateway.restart();
    populate(&stage);
    let mut metal = Metal::join(version, &stage.enroll(&["db-1", "--interface=eth0", "--label=role=db"]));
    let _agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);
    let (whole, before, starts) = (keys(&metal), firewall(&metal), metal.felix_starts);
    assert!(before.contains(&GATEWAY.to_string()), "{before}");

    let watch = Watch::start(&metal.machine, PORTS[1]);
    for scope in ["host", "cluster", "host"] {
        gateway.setup = gateway.setup.set("SCOPE", scope);
        gateway.restart();
        metal.until("the agent has the other stream", |metal| (keys(metal) < whole) == (scope == "host"));
        // Time for Felix to act on what it was sent.
        thread::sleep(LINGER_INTERVAL + Duration::from_secs(1));
        metal.supervise();
        assert_eq!((firewall(&metal), metal.felix_starts), (before.clone(), starts), "{scope}");
    }
    watch.was_never_open();
    site::allow_only(&stage, PORTS[2]);
    metal.wait_for_open(&PORTS[2..]);
}

#[test]
#[ignore = "needs CALICO_BIN, root, and the binaries of an earlier release in SERVAL_RELEASED_BIN"]
fn a_released_install_with_no_scope_moves_over_once_no_host_would_be_refused_and_changes_no_firewall() {
    let released = |name| {
        let mut command = Command::new(tools::released(name));
        command.env_clear();
        command
    };
    let replace_controller = |stage: &mut Stage, command| {
        stage.controller.process.signal(Signal::TERM).and_then(|()| stage.controller.process.wait()).unwrap();
        stage.controller = stage.world.controller_from(command);
    };
    let mut stage = site::cluster("3.32");
    replace_controller(&mut stage, released("serval-controller"));
    let _typha = site::typha(&stage, "3.32", 5473);
    stage.declare(site::ADDRESS);
    let replica = |stage: &Stage| stage.replica(site::ADDRESS).set("TYPHA_ENDPOINT", "127.0.0.1:5473");
    let gateway = replica(&stage).after(&format!("exec '{}'", tools::released("serval-gateway").display())).start();
    stage.world.run_pods("serval", GATEWAY);
    populate(&stage);

    // This host admits IPIP from the Nodes, which its agent does not tell the gateway.
    let mut metal = Metal::new("3.32");
    metal.program = Some(tools::released("serval-agent"));
    let mut enroll = released("servalctl");
    enroll.args(["enroll", "db-1", "--interface=eth0", "--label=role=db", "--deny"]);
    let printed = run(enroll.env("KUBECONFIG", &stage.world.cluster.kubeconfig)).unwrap();
    metal.run(&["join", printed.lines().last().unwrap()]).unwrap();
    fs::write(metal.host.path("etc/felix.override.env"), "FELIX_IPINIPENABLED=true\n").unwrap();
    let mut agent = metal.agent();
    let misnamed = stage.joined(&["old-name", "--no-endpoint"]);
    let _misnamed_agent = misnamed.agent(&["--hostname=new-name"]);
    misnamed.wait_until_ready();
    metal.wait_for_open(&PORTS[..1]);
    let (whole, before, starts) = (keys(&metal), firewall(&metal), metal.felix_starts);
    assert_has(&before, &format!("all-hosts-net {NODE}"));
    let watch = Watch::start(&metal.machine, PORTS[1]);

    let variable = |stage: &Stage, name: &str| {
        variables(&stage.world.child("deployments", "serval")).get(name).map(|value| value.to_string())
    };
    assert_eq!(variable(&stage, "SERVAL_SCOPE"), None);
    replace_controller(&mut stage, tools::serval("serval-controller"));
    stage.world.degraded("HostsNeedWholeStream", "(old-name gives another name than it was enrolled under)");
    eventually("the replicas stay as they are", || variable(&stage, "SERVAL_SCOPE").as_deref() == Some("cluster"));
    stage.world.declare(json!({"endpoint": format!("https://{}", site::ADDRESS), "unscopedHosts": ["old-name"]}));
    eventually("the replicas move", || variable(&stage, "SERVAL_SCOPE").as_deref() == Some("host"));
    stage.world.healthy();

    drop(gateway);
    let as_rendered = |setup: Setup, name| setup.env(name, variable(&stage, name).unwrap());
    let gateway = ["SERVAL_SCOPE", "SERVAL_UNSCOPED_HOSTS"].into_iter().fold(replica(&stage), as_rendered).start();
    metal.until("the agent has its scope", |metal| keys(metal) < whole);
    gateway.wait_for_metric("streams_synced_total", 2);
    thread::sleep(LINGER_INTERVAL + Duration::from_secs(1));
    metal.supervise();
    assert_eq!((firewall(&metal), metal.felix_starts), (before, starts));

    // The new agent asks for the Nodes.
    agent.signal(Signal::TERM).and_then(|()| agent.wait()).unwrap();
    metal.program = None;
    let _agent = metal.agent();
    site::allow_only(&stage, PORTS[2]);
    metal.wait_for_open(&PORTS[2..]);
    assert_has(&firewall(&metal), &format!("all-hosts-net {NODE}"));
    watch.was_never_open();
}
