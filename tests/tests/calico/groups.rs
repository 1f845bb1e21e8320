//! Twenty machines with one string, and a copy of one of them.

use std::thread;

use serval_tests::{
    installed::{
        stage::{ENDPOINTS, Host, assert_has},
        world::items,
    },
    network::GATEWAY,
    process::eventually,
};

use crate::{
    metal::Metal,
    site::{self, ADDRESS, PORTS},
};

#[needs::test(calico)]
fn machines_join_at_once_into_enforced_policy_and_a_clone_is_told() {
    let stage = site::cluster("3.32");
    let _typha = site::typha(&stage, "3.32", 5473);
    stage.declare(ADDRESS);
    let gateway = stage.replica(ADDRESS).set("TYPHA_ENDPOINT", "127.0.0.1:5473").start();
    gateway.wait_for_metric("upstream_in_sync", 1);
    stage.world.run_pods("serval", GATEWAY);
    site::allow_only(&stage, PORTS[0]);
    let string = stage.group(&["create", "db", "--label=role=db", "--cidr=192.0.2.0/24"]);

    // This one finds its own address.
    let mut metal = Metal::new("3.32");
    thread::scope(|scope| {
        for number in 101..120 {
            let (string, name, address) = (&string, format!("db-{number}"), format!("192.0.2.{number}"));
            scope
                .spawn(move || Host::new().run(&["join", string, "--hostname", &name, "--address", &address]).unwrap());
        }
        metal.run(&["join", &string, "--hostname=db-1"]).unwrap();
    });
    assert_eq!(stage.members("db").unwrap().len(), 20);
    assert_eq!(stage.world.get(&format!("{ENDPOINTS}/db-1"))["spec"]["interfaceName"], "*");
    let _agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);
    metal.until("the doctor is content", |metal| metal.report(&["doctor"]).1);

    let copy = metal.host.clone_disk();
    let copys_agent = copy.agent(&[]);
    metal.until("the real machine knows", |metal| metal.report(&["doctor"]).0.contains("SharedCredential"));
    eventually("the copy knows", || items(&copy.status()["faults"]).iter().any(|it| it["name"] == "SharedCredential"));
    assert_has(&stage.ctl(&["hosts", "db-1"]), "SharedCredential");
    metal.wait_for_open(&PORTS[..1]);
    drop(copys_agent);
    metal.until("the doctor is content again", |metal| metal.report(&["doctor"]).1);
}
