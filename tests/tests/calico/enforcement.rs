//! Policy from real Typha opens and closes real ports, through the agent and through the direct listener.

use std::{
    net::{SocketAddr, TcpStream},
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use serval_tests::{
    network::{GATEWAY, Machine},
    process::eventually,
};

use crate::world::{Host, PORTS, Way, World};

const REFUSAL: &str = "upgrade Felix to Calico 3.32 or later";

fn a_policy_opens_and_closes_a_port(typha: &str, felix: &str, driver: &str) {
    let mut world = World::new(typha, driver);
    world.run_typha(typha);
    let mut hosts = [Way::Tunnel, Way::Direct].map(|way| world.host(felix, way));
    hosts.iter_mut().for_each(|host| host.wait_for_open(&[]));
    let starts = hosts.each_ref().map(|host| host.starts);
    world.allow(PORTS[0]);
    hosts.iter_mut().for_each(|host| host.wait_for_open(&PORTS[..1]));
    world.disallow(PORTS[0]);
    hosts.iter_mut().for_each(|host| host.wait_for_open(&[]));

    assert_eq!(hosts.each_ref().map(|host| host.starts), starts, "Felix restarted");
    assert_eq!(world.site.cluster.kubectl(&["get", "nodes", "-o", "name"]).unwrap(), "");
    assert_eq!(world.gateway.metric("upstream_connections_total"), 1);
    assert_eq!(world.gateway.metric(&format!("io_driver_info{{driver=\"{driver}\"")), 1);
    // The reads of the Felix with no agent went through the proxy, because there is no other way.
    assert!(world.gateway.metric(r#"requests_total{route="api",status="200""#) > 0);
    let api: SocketAddr = world.site.cluster.url["https://".len()..].parse().unwrap();
    for address in [api, (GATEWAY, api.port()).into(), (GATEWAY, 5474).into()] {
        assert!(hosts[0].machine.inside(|| TcpStream::connect_timeout(&address, Duration::from_secs(1)).is_err()));
    }
}

#[needs::test(calico, io_uring)]
fn calico_3_33_enforces_policy() {
    a_policy_opens_and_closes_a_port("3.33", "3.33", "uring");
}

#[needs::test(calico, io_uring)]
fn calico_3_32_enforces_policy() {
    a_policy_opens_and_closes_a_port("3.32", "3.32", "uring");
}

#[needs::test(calico)]
fn calico_3_32_enforces_policy_on_epoll() {
    a_policy_opens_and_closes_a_port("3.32", "3.32", "epoll");
}

#[needs::test(calico, io_uring)]
fn calico_3_30_enforces_policy() {
    a_policy_opens_and_closes_a_port("3.30", "3.30", "uring");
}

#[needs::test(calico, io_uring)]
fn felix_3_32_enforces_policy_behind_typha_3_30() {
    a_policy_opens_and_closes_a_port("3.30", "3.32", "uring");
}

#[needs::test(calico, io_uring)]
fn felix_3_30_is_refused_by_name_behind_typha_3_32() {
    let mut world = World::new("3.32", "uring");
    world.allow(PORTS[0]);
    world.run_typha("3.32");
    let hosts = [Way::Tunnel, Way::Direct].map(|way| world.host("3.30", way));
    hosts[0].agent.as_ref().unwrap().process.wait_for_output(REFUSAL).unwrap();
    world.gateway.process.wait_for_output(REFUSAL).unwrap();
    assert!(world.gateway.metric(r#"streams_closed_total{reason="old_client""#) > 0);
    // With half a view, Felix would have closed every port.
    assert!(hosts.iter().all(|host| PORTS.iter().all(|port| host.machine.is_open(*port))));
}

/// Probes one port while `watching` lives. Returns how many probes found it as it should be, and how many did not.
fn probe(machine: &Machine, port: u16, should_be_open: bool, watching: &Weak<()>) -> (usize, usize) {
    let (mut right, mut wrong) = (0, 0);
    while watching.strong_count() > 0 {
        *(if machine.is_open(port) == should_be_open { &mut right } else { &mut wrong }) += 1;
        thread::sleep(Duration::from_millis(20));
    }
    (right, wrong)
}

#[needs::test(calico, io_uring)]
fn the_firewall_holds_while_typha_goes_from_3_30_to_3_32_and_back() {
    let mut world = World::new("3.32", "uring");
    let [allowed, denied, marker] = PORTS;
    world.allow(allowed);
    world.run_typha("3.30");
    let [mut new, mut old] =
        ["3.32", "3.30"].map(|version| [Way::Tunnel, Way::Direct].map(|way| world.host(version, way)));
    new.iter_mut().chain(&mut old).for_each(|host| host.wait_for_open(&[allowed]));

    let watching = Arc::new(());
    let probes: Vec<_> = (new.iter().chain(&old))
        .flat_map(|host| [(allowed, true), (denied, false)].map(|probed| (host.machine.clone(), probed)))
        .map(|(machine, (port, open))| {
            let watching = Arc::downgrade(&watching);
            thread::spawn(move || probe(&machine, port, open, &watching))
        })
        .collect();

    // A change that arrives shows that a host has taken up the new Typha.
    world.run_typha("3.32");
    world.allow(marker);
    new.iter_mut().for_each(|host| host.wait_for_open(&[allowed, marker]));
    eventually("each old Felix has come back and been refused", || {
        old.iter_mut().for_each(Host::supervise);
        old.iter().all(|host| host.starts >= 3)
    });
    old.iter_mut().for_each(|host| host.wait_for_open(&[allowed]));

    world.run_typha("3.30");
    old.iter_mut().for_each(|host| host.wait_for_open(&[allowed, marker]));
    world.disallow(marker);
    new.iter_mut().chain(&mut old).for_each(|host| host.wait_for_open(&[allowed]));

    drop(watching);
    let results: Vec<_> = probes.into_iter().map(|probe| probe.join().unwrap()).collect();
    assert!(results.iter().all(|&(right, wrong)| right > 10 && wrong == 0), "{results:?}");
    assert_eq!(world.gateway.metric("key_format_changes_total"), 2);
}
