//! The label by which gateways and agents date a view.

use serde_json::{Value, json};
use serval_beacon::Beacon;
use serval_tests::{installed::world::World, process::eventually};

const ACCOUNT: &str = "/api/v1/namespaces/serval-system/serviceaccounts/serval-beacon";

fn next_beacon(world: &World, what: &str, holds: impl Fn(Beacon) -> bool) -> Beacon {
    let read = |account: &Value| Beacon::parse(account["metadata"]["labels"][Beacon::LABEL].as_str()?);
    read(&world.until(ACCOUNT, what, |account| read(account).is_some_and(&holds))).unwrap()
}

#[needs::test(install)]
fn the_beacon_only_rises_and_a_run_ends_with_anything_that_could_be_a_restore() {
    let mut world = World::operator();
    // As a leader with a clock far ahead would have left it.
    let ahead = Beacon::first(None, 4_000_000_000);
    let label = format!("{}={ahead}", Beacon::LABEL);
    world.cluster.kubectl(&["-n", "serval-system", "label", "serviceaccount", "serval-beacon", &label]).unwrap();
    let controller = world.controller();
    world.declare(json!({}));

    let second = next_beacon(&world, "a run has two beacons", |beacon| beacon.time > beacon.since);
    assert!(second.since > ahead.time);
    // A restart that falls between two renewals of the Lease fails no request, and so goes unnoticed.
    let failures = || controller.process.log().matches("cannot claim").count();
    let before = failures();
    world.restart_api_server(|| eventually("a renewal fails", || failures() > before));
    let resumed = next_beacon(&world, "another run begins", |beacon| beacon.since != second.since);
    assert!(resumed.since > second.time);
}
