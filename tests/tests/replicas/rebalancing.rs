//! Replicas that ask each other for their load.

use std::sync::Arc;

use serval_loadtest::fleet::{FleetPlan, FleetTarget, SimulatedFleet};
use serval_tests::{
    gateway::{Setup, TOKEN},
    process::{eventually, free_port},
};

#[test]
fn agents_move_to_a_new_replica_once_it_has_a_store_and_a_plain_felix_stays() {
    let ports = [free_port(), free_port()].map(|port| port.to_string());
    let first = Setup::new().set("PEERS", format!("127.0.0.1:{},localhost:{}", ports[0], ports[1]));
    let second = first.replica();
    let (second, first) = (second.set("HEALTH_PORT", &ports[1]).start(), first.set("HEALTH_PORT", &ports[0]).start());
    let second_link = second.typha().accept();
    let (link, mut plain) = (first.typha().serve(&[]), first.host());
    let target = FleetTarget::tunnel([first.https], first.setup.pki.bundle().unwrap(), TOKEN).unwrap();
    let fleet =
        SimulatedFleet::start(target, Arc::default(), FleetPlan { reconnects: true, ..FleetPlan::new(40) }).unwrap();
    plain.read_until(|_| first.metric("streams") == 41 && first.metric("peers") == 1);
    assert_eq!(first.metric("streams_closed_total"), 0);

    fleet.target().move_to([second.https]).unwrap();
    second_link.in_sync();
    plain.read_until(|_| second.metric("streams") >= 17);
    eventually("every host is in sync", || fleet.synced().unwrap() == 40);
    assert_eq!(first.metric("streams_closed_total"), first.metric(r#"streams_closed_total{reason="rebalanced""#));
    assert_eq!((second.metric("streams_closed_total"), second.metric(r#"joins_total{by="snapshot""#)), (0, 0));
    drop(fleet);
    link.send(&[("/a", "1")]);
    plain.converge(&[("/a", "1")]);
}
