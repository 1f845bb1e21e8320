//! Felix 3.30, which exits when it loses its connection, behind three replicas and a real balancer.

use serval_tests::{
    network::GATEWAY,
    replicas::{Balancer, Replicas},
};

use crate::world::{PORTS, Way, World};

fn felix_3_30_keeps_its_process(kind: Balancer) {
    let mut world = World::new("3.30", "uring");
    world.run_typha("3.30");
    let replica = || world.gateway.setup.replica().set("HOST", "127.0.0.1").set("DIRECT_PORT", "");
    let gateways = [replica(), replica(), replica()].map(|setup| {
        let serving = ["gateway.crt", "gateway.key"]
            .map(|name| (world.gateway.setup.dir.path().join(name), setup.dir.path().join(name)));
        serving.into_iter().for_each(|(from, to)| _ = std::fs::copy(from, to).unwrap());
        setup.start()
    });
    // One of Felix's failsafe ports.
    let address = (GATEWAY, 2379).into();
    let mut replicas = Replicas::behind(kind, address, gateways.into());
    world.endpoint = format!("https://{address}");
    let mut host = world.host("3.30", Way::Tunnel);
    host.wait_for_open(&[]);
    let process = host.felix.id();

    // Each change is made while the fault is under way, or just before it.
    world.allow(PORTS[0]);
    replicas.kill_the_busiest(1);
    host.wait_for_open(&PORTS[..1]);
    world.allow(PORTS[1]);
    replicas.roll(1);
    host.wait_for_open(&PORTS[..2]);
    world.disallow(PORTS[0]);
    replicas.reload(1);
    host.wait_for_open(&PORTS[1..2]);
    world.typha = None;
    world.allow(PORTS[2]);
    world.run_typha("3.30");
    host.wait_for_open(&PORTS[1..]);
    assert_eq!((host.felix.id(), world.gateway.metric("streams_opened_total")), (process, 0));
}

#[needs::test(calico, io_uring, "haproxy")]
fn felix_3_30_keeps_its_process_behind_haproxy() {
    felix_3_30_keeps_its_process(Balancer::HaProxy);
}

#[needs::test(calico, io_uring, "nginx")]
fn felix_3_30_keeps_its_process_behind_nginx() {
    felix_3_30_keeps_its_process(Balancer::Nginx);
}
