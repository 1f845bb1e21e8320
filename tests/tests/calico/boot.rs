//! A host that boots, or whose programs restart, while the gateway is down.

use std::{fs, time::Instant};

use rustix::process::Signal;
use serde_json::json;
use serval_tests::{installed::stage::assert_has, process::eventually};

use crate::{
    metal::{Metal, Watch, has_open},
    on_each_calico,
    site::{self, PORTS, allow_only},
};

on_each_calico!(a_host_boots_into_its_last_firewall);

fn a_host_boots_into_its_last_firewall(version: &'static str) {
    let (stage, _typha, mut gateway) = site::running(version);
    // Felix exits if its start-up reads and its stream differ in any of these.
    site::add_pools(&stage);
    site::configure(&stage, "node.db-1", json!({"logPrefix": "db-1", "iptablesRefreshInterval": "70s"}));
    allow_only(&stage, PORTS[0]);
    let mut metal = Metal::join(version, &stage.enroll(&["db-1", "--interface=*", "--label=role=db", "--deny"]));
    let agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);

    // Felix's first rules have made the kernel track connections, and both older connections have lived through that.
    let first = fs::read(metal.host.path("state/policy")).ok();
    allow_only(&stage, PORTS[1]);
    metal.wait_for_open(&PORTS[1..2]);
    let log = agent.log();
    assert!(!log.contains("no upstream connection") && log.matches("a client connected").count() == 1, "{log}");
    eventually("the change is on disk", || fs::read(metal.host.path("state/policy")).ok() != first);

    gateway.process.signal(Signal::KILL).unwrap();
    agent.wait_for_output("no upstream connection").unwrap();
    metal.reboot(agent);
    assert!(has_open(&metal.machine, &PORTS));
    let agent = metal.agent();
    let started = Instant::now();
    metal.until("a denied port is shut", |metal| !metal.machine.is_open(PORTS[0]));
    println!("Calico {version}: a denied port was seen shut {:?} after Felix started", started.elapsed());
    metal.wait_for_open(&PORTS[1..2]);
    let (status, is_well) = metal.report(&["status"]);
    assert!(!is_well);
    assert_has(&status, "stale, with the stored copy of");
    assert_has(&status, "Enforcing  yes");

    gateway.restart();
    allow_only(&stage, PORTS[2]);
    metal.wait_for_open(&PORTS[2..]);
    metal.until("the host is well", |metal| metal.run(&["status"]).is_ok());
    assert_eq!(metal.felix_starts, 2, "Felix exited:\n{}", agent.log());
}

#[needs::test(calico)]
fn a_crash_never_takes_the_firewall_back() {
    let (stage, _typha, mut gateway) = site::running("3.32");
    allow_only(&stage, PORTS[0]);
    let mut metal = Metal::join("3.32", &stage.enroll(&["db-1", "--interface=eth0", "--label=role=db"]));
    let mut agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);
    agent.signal(Signal::TERM).unwrap();
    agent.wait().unwrap();
    let old = fs::read(metal.host.path("state/policy")).unwrap();
    let agent = metal.agent();
    allow_only(&stage, PORTS[1]);
    metal.wait_for_open(&PORTS[1..2]);

    // As if the agent had died before it wrote the change.
    let watch = Watch::start(&metal.machine, PORTS[0]);
    gateway.process.signal(Signal::KILL).unwrap();
    drop(agent);
    fs::write(metal.host.path("state/policy"), old).unwrap();
    let _agent = metal.agent();
    metal.felix = None;
    metal
        .until("Felix waits", |metal| metal.felix.as_ref().unwrap().log().matches("Waiting for datastore").count() > 2);
    assert_has(&metal.report(&["status"]).0, "the host keeps its rules");
    assert!(has_open(&metal.machine, &PORTS[1..2]));

    gateway.restart();
    allow_only(&stage, PORTS[2]);
    metal.wait_for_open(&PORTS[2..]);
    watch.was_never_open();
}
