//! A deny stays in force through a Typha that has lost the API server, and a restore of etcd is followed.

use std::{
    net::{Ipv4Addr, SocketAddr},
    thread::sleep,
    time::Instant,
};

use serval_beacon::BEACON_INTERVAL;
use serval_loadtest::cluster::ADMIN_TOKEN;
use serval_protocol::limits::BEACON_OVERDUE;
use serval_tests::{
    agent::Agent,
    cluster::write_kubeconfig,
    gateway::{Gateway, Setup},
    network::{GATEWAY, sh},
    process::{Process, eventually, free_port},
    switch::Switch,
    tools,
};

use crate::world::{Host, PORTS, Way, World};

const VERSION: &str = "3.32";

/// A real Typha, whose way to the API server can be cut.
struct Typha {
    address: SocketAddr,
    api: Switch,
    _process: Process,
}

impl Typha {
    fn start(world: &World) -> Self {
        let cluster = &world.site.cluster;
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, free_port()));
        let api = Switch::to(cluster.url["https://".len()..].parse().unwrap());
        let kubeconfig = cluster.dir().join(format!("typha-{}", address.port()));
        write_kubeconfig(&kubeconfig, &format!("https://{}", api.address), &cluster.ca(), ADMIN_TOKEN).unwrap();
        let mut command = world.typha_command(VERSION);
        command.env("KUBECONFIG", kubeconfig).env("TYPHA_SERVERPORT", address.port().to_string());
        Self { address, api, _process: Process::spawn("calico-typha", &mut command).unwrap() }
    }
}

/// The real controller, with its own rights.
fn start_controller(world: &World) -> Process {
    let cluster = &world.site.cluster;
    let resource = "{apiVersion: operator.tigera.io/v1, kind: NonClusterHost, metadata: {name: tigera-secure},
        spec: {endpoint: 'https://192.0.2.1:443'}}";
    eventually("the resource is taken", || cluster.apply(resource).is_ok());
    let kubeconfig = cluster.dir().join("controller.kubeconfig");
    let token = cluster.token("serval-system", "serval-controller").unwrap();
    write_kubeconfig(&kubeconfig, &cluster.url, &cluster.ca(), &token).unwrap();
    let mut command = tools::serval("serval-controller");
    command.env("KUBECONFIG", kubeconfig).args(["--host=127.0.0.1", "--health-port=0"]);
    Process::spawn("serval-controller", &mut command).unwrap()
}

fn start_replica(setup: Setup, typha: SocketAddr) -> Gateway {
    let gateway = setup.set("TYPHA_ENDPOINT", typha.to_string()).start();
    gateway.wait_for_metric("upstream_in_sync", 1);
    gateway
}

/// Makes the world's gateway one that follows `typha`, behind the balancer that is returned.
fn follow(world: &mut World, typha: SocketAddr) -> Switch {
    let setup = world.site.gateway();
    setup.pki.issue("gateway", &[&GATEWAY.to_string()]).unwrap();
    world.gateway = start_replica(setup, typha);
    // One of Felix's failsafe ports.
    let balancer = Switch::at((GATEWAY, 2379).into(), world.gateway.https);
    world.endpoint = format!("https://{}", balancer.address);
    balancer
}

fn host_with_an_open_port(world: &World) -> Host {
    world.allow(PORTS[0]);
    let mut host = world.host(VERSION, Way::Tunnel);
    host.wait_for_open(&PORTS[..1]);
    host
}

fn deny(world: &World, host: &mut Host) {
    let policy = "{apiVersion: crd.projectcalico.org/v1, kind: GlobalNetworkPolicy, metadata: {name: default.deny},
        spec: {tier: default, order: 1, selector: has(metal), types: [Ingress],
          ingress: [{action: Deny, protocol: TCP, destination: {ports: [7001]}}]}}";
    world.site.cluster.apply(policy).unwrap();
    host.wait_for_open(&[]);
}

#[track_caller]
fn stays_denied_until(host: &mut Host, what: &str, holds: impl Fn() -> bool) {
    eventually(what, || {
        host.supervise();
        assert!(!host.machine.is_open(PORTS[0]), "the denied port is open");
        holds()
    });
}

#[needs::test(calico)]
fn a_failover_to_a_typha_that_has_lost_the_api_server_undoes_no_deny() {
    let mut world = World::new(VERSION, "epoll");
    let [sound, cut_off] = [(); 2].map(|()| Typha::start(&world));
    let service = Switch::to(sound.address);
    let _balancer = follow(&mut world, service.address);
    let mut host = host_with_an_open_port(&world);
    let witness = start_replica(world.gateway.setup.replica(), cut_off.address);
    eventually("the Typhas agree", || witness.metric("store_digest") == world.gateway.metric("store_digest"));
    cut_off.api.fail_over(None);
    deny(&world, &mut host);

    service.fail_over(Some(cut_off.address));
    stays_denied_until(&mut host, "it is refused often", || world.gateway.metric("upstream_behind_total") >= 5);
    service.point_at(sound.address);
    world.allow(PORTS[1]);
    host.wait_for_open(&PORTS[1..2]);
}

#[needs::test(calico)]
fn nor_does_an_agent_that_restarts_onto_the_replica_of_such_a_typha() {
    let mut world = World::new(VERSION, "epoll");
    let _controller = start_controller(&world);
    let [sound, cut_off] = [(); 2].map(|()| Typha::start(&world));
    let balancer = follow(&mut world, sound.address);
    let mut host = host_with_an_open_port(&world);
    let stale = start_replica(world.gateway.setup.replica(), cut_off.address);
    eventually("there is a beacon", || stale.metric("beacon_timestamp_seconds") > 0);
    eventually("the Typhas agree", || stale.metric("store_digest") == world.gateway.metric("store_digest"));
    cut_off.api.fail_over(None);
    deny(&world, &mut host);

    host.agent = None;
    balancer.fail_over(Some(stale.https));
    let [kubeconfig, state] = world.files_of(&host.machine);
    let mut command = Agent::command(&kubeconfig, &state);
    command.args(["--listen", "127.0.0.1:5473", "--hostname", "metal-0"]);
    host.agent = Some(host.machine.inside(|| Agent::start(&mut command, &state)));
    stays_denied_until(&mut host, "it is refused often", || stale.metric("streams_opened_total") >= 5);
    balancer.point_at(world.gateway.https);
    world.allow(PORTS[1]);
    host.wait_for_open(&PORTS[1..2]);
}

#[test]
#[ignore = "slow, as it waits for a beacon to be overdue, and needs what `calico` does"]
fn a_gateway_notices_that_its_typha_has_lost_the_api_server_and_moves() {
    let mut world = World::new(VERSION, "epoll");
    let _controller = start_controller(&world);
    let [sound, cut_off] = [(); 2].map(|()| Typha::start(&world));
    let service = Switch::to(cut_off.address);
    let _balancer = follow(&mut world, service.address);
    let mut host = host_with_an_open_port(&world);
    eventually("there is a beacon", || world.gateway.metric("beacon_timestamp_seconds") > 0);
    cut_off.api.fail_over(None);
    let cut = Instant::now();
    world.disallow(PORTS[0]);

    sleep(BEACON_OVERDUE - BEACON_INTERVAL);
    world.gateway.wait_for_metric("beacon_overdue", 1);
    println!("noticed after {:.0?}", cut.elapsed());
    assert!(host.machine.is_open(PORTS[0]), "the Typha was not cut off");
    service.point_at(sound.address);
    host.wait_for_open(&[]);
    world.gateway.wait_for_metric("beacon_overdue", 0);
}

#[test]
#[ignore = "slow, as it restarts the cluster twice, and needs what `calico` does"]
fn a_restore_of_etcd_is_followed() {
    let mut world = World::new(VERSION, "epoll");
    let _controller = start_controller(&world);
    let typha = Typha::start(&world);
    let service = Switch::to(typha.address);
    let _balancer = follow(&mut world, service.address);
    let mut host = host_with_an_open_port(&world);
    eventually("there is a beacon", || world.gateway.metric("beacon_timestamp_seconds") > 0);
    let dir = world.site.cluster.dir().display().to_string();
    world.site.cluster.while_stopped(|| _ = sh(&format!("cp -a {dir}/default.etcd {dir}/backup"))).unwrap();
    world.disallow(PORTS[0]);
    host.wait_for_open(&[]);

    drop(typha);
    world
        .site
        .cluster
        .while_stopped(|| _ = sh(&format!("cd {dir}; rm -r default.etcd; mv backup default.etcd")))
        .unwrap();
    let restored = Instant::now();
    let typha = Typha::start(&world);
    service.point_at(typha.address);
    host.wait_for_open(&PORTS[..1]);
    println!("followed after {:.0?}", restored.elapsed());
    assert_eq!(["restores_followed_total", "older_views_taken_total"].map(|name| world.gateway.metric(name)), [1, 0]);
}
