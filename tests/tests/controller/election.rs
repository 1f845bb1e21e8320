//! Two controllers, one Lease.

use std::{collections::BTreeSet, time::Instant};

use rustix::process::Signal;
use serde_json::json;
use serval_tests::{
    installed::{
        http,
        world::{Controller, World, is_write},
    },
    process::eventually,
};

fn leads(controller: &Controller) -> bool {
    http::metric(controller.health, "serval_controller_leader", "") == 1.0
}

fn standby(world: &World) -> Controller {
    let controller = world.controller();
    eventually("it is ready", || http::get(controller.health, "/readiness").is_some_and(|(code, _)| code == 200));
    assert!(!leads(&controller));
    controller
}

/// Has the leader repair something, and returns the tokens that wrote meanwhile.
fn writers(world: &World, damage: (&str, &str)) -> BTreeSet<String> {
    let before = world.requests().len();
    world.delete(&world.path(damage.0, damage.1));
    world.child(damage.0, damage.1);
    let tokens = || {
        world.requests()[before..]
            .iter()
            .filter(|r| is_write(r))
            .map(|r| r["user"]["extra"].to_string())
            .collect::<BTreeSet<_>>()
    };
    eventually("the write is in the audit log", || !tokens().is_empty());
    tokens()
}

#[needs::test(install)]
fn only_one_writes_and_the_other_takes_over() {
    let world = World::operator();
    let first = world.controller();
    eventually("the first leads", || leads(&first));
    let second = standby(&world);
    world.declare(json!({}));
    world.healthy();
    let by_first = writers(&world, ("services", "serval"));
    let all: BTreeSet<_> =
        world.requests().iter().filter(|r| is_write(r)).map(|r| r["user"]["extra"].to_string()).collect();
    assert_eq!((by_first.len(), &all), (1, &by_first));

    let killed = Instant::now();
    drop(first);
    eventually("the second leads", || leads(&second));
    println!("took over {:.1?} after SIGKILL", killed.elapsed());
    let by_second = writers(&world, ("services", "serval"));
    assert!(by_second.len() == 1 && by_second != by_first);

    // A leader that was frozen past its lease must not act on what it finds when it wakes.
    let third = standby(&world);
    // Nothing can hold back a write that was on its way already.
    world.settle();
    second.process.signal(Signal::STOP).unwrap();
    eventually("the third leads", || leads(&third));
    let frozen_at = world.requests().len();
    world.delete(&world.path("poddisruptionbudgets", "serval"));
    second.process.signal(Signal::CONT).unwrap();
    second.process.wait_for_output("lost the lease").unwrap();
    writers(&world, ("services", "serval"));
    let since = world.requests().split_off(frozen_at);
    assert!(!since.iter().any(|r| is_write(r) && by_second.contains(&r["user"]["extra"].to_string())));

    // A clean stop hands the Lease back.
    drop(second);
    let mut third = third;
    third.process.signal(Signal::TERM).unwrap();
    assert!(third.process.wait().unwrap().success());
    let lease = world.get("/apis/coordination.k8s.io/v1/namespaces/serval-system/leases/serval-controller");
    assert_eq!((&lease["spec"]["holderIdentity"], &lease["spec"]["leaseTransitions"]), (&json!(""), &json!(2)));
}
