//! The autoscaler.

use std::{ops::Range, thread};

use serde_json::{Value, json};
use serval_tests::installed::{
    calico::{self, V1},
    world::{Controller, LEGACY, RESOURCE, World, is_write},
};

const HOSTS: &str = "/apis/crd.projectcalico.org/v1/hostendpoints";

fn add_hosts(world: &World, numbers: Range<usize>, labelled: bool) {
    for number in numbers {
        world.send("POST", HOSTS, calico::host_endpoint(V1, &format!("host-{number}"), labelled));
    }
}

#[track_caller]
fn expect(world: &World, deployment: &str, hosts: usize, replicas: usize) {
    world.until(RESOURCE, &format!("{hosts} hosts have {replicas} replicas"), |resource| {
        let status = &resource["status"];
        status["observedGeneration"] == resource["metadata"]["generation"]
            && status["hosts"] == hosts
            && status["replicas"] == replicas
    });
    assert_eq!(world.child("deployments", deployment)["spec"]["replicas"], replicas);
}

#[needs::test(install)]
fn replicas_follow_the_labelled_hosts() {
    let world = World::operator();
    let _controller = world.controller();
    add_hosts(&world, 100..110, false);
    world.declare(json!({}));
    expect(&world, "serval", 0, 1);
    add_hosts(&world, 0..3, true);
    expect(&world, "serval", 3, 2);
    add_hosts(&world, 3..5, true);
    expect(&world, "serval", 5, 3);
    world.event("Scaled", "to 3 replicas");

    world.declare(json!({"scaling": {"hostsPerReplica": 1}}));
    expect(&world, "serval", 5, 7);
    world.declare(json!({"scaling": {"hostsPerReplica": 1, "maxReplicas": 4}}));
    expect(&world, "serval", 5, 4);

    // Down only after the settling time, which no event ends.
    world.send("PATCH", &format!("{HOSTS}/host-0"), json!({"metadata": {"labels": null}}));
    expect(&world, "serval", 4, 4);
    world.declare(json!({"scaling": {"settleSeconds": 6}}));
    expect(&world, "serval", 4, 2);

    // Off: the count is the user's, and a new render keeps it.
    world.declare(json!({"scaling": {"enabled": false}}));
    expect(&world, "serval", 4, 2);
    world.cluster.kubectl(&["scale", "-n", "calico-system", "deployment/serval", "--replicas=9"]).unwrap();
    world.declare(json!({"scaling": {"enabled": false}, "logLevel": "Debug"}));
    world.until(&world.path("deployments", "serval"), "it is rendered anew", |d| {
        d["spec"].to_string().contains("Debug")
    });
    expect(&world, "serval", 4, 9);

    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473", "scaling": {"minReplicas": 3}}));
    expect(&world, LEGACY, 4, 3);
    add_hosts(&world, 1000..1396, true);
    expect(&world, LEGACY, 400, 4);
    assert_eq!(world.child("deployments", "calico-typha")["spec"]["replicas"], 2);

    // A list that fails is not zero hosts. Deleting the CRD deletes the hosts first, which the settling time covers.
    world.delete("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/hostendpoints.crd.projectcalico.org");
    world.degraded("ResourceScalingError", "cannot count hosts");
    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473", "scaling": {"settleSeconds": 0}}));
    world.degraded("ResourceScalingError", "cannot count hosts");
    assert_eq!(world.requests_at_rest(is_write), [] as [Value; 0]);
    assert_eq!(world.child("deployments", LEGACY)["spec"]["replicas"], 4);
    calico::CALICO_3_32.install(&world);
    expect(&world, LEGACY, 0, 1);
}

#[test]
#[ignore = "slow: creates 10,000 HostEndpoints"]
fn ten_thousand_hosts() {
    let world = World::operator();
    let report = |controller: &Controller, when: &str| {
        let peak = controller.peak_kib();
        println!("{when}: the peak is {peak} KiB");
        assert!(peak < 64 * 1024, "{when}");
    };
    let mut controller = world.controller();
    world.declare(json!({}));
    expect(&world, "serval", 0, 1);
    report(&controller, "no hosts");
    add_hosts(&world, 20_000..20_500, false);
    thread::scope(|scope| {
        for part in 0..4 {
            let world = &world;
            scope.spawn(move || add_hosts(world, part * 2500..(part + 1) * 2500, true));
        }
    });
    expect(&world, "serval", 10_000, 4);
    report(&controller, "10,000 hosts, watched as they came");

    controller.process.signal(rustix::process::Signal::TERM).unwrap();
    controller.process.wait().unwrap();
    let controller = world.controller();
    world.declare(json!({"typhaEndpoint": "192.0.2.1:5473"}));
    expect(&world, LEGACY, 10_000, 52);
    report(&controller, "10,000 hosts, listed at start");
}
