//! `servalctl wait`, judged by a real firewall.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;
use serval_tests::{
    installed::{calico::V1, stage::assert_has},
    network::GATEWAY,
    process::run,
};

use crate::{
    metal::Metal,
    site::{self, PORTS},
};

#[needs::test(calico)]
fn a_port_is_shut_within_a_second_of_wait_returning_and_a_stalled_host_is_named() {
    let (stage, typha, _gateway) = site::running("3.32");
    stage.world.run_pods("serval", GATEWAY);
    site::allow_only(&stage, PORTS[0]);
    let mut metal = Metal::join("3.32", &stage.enroll(&["db-1", "--interface=eth0", "--label=role=db"]));
    let agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);

    let mut slowest = Duration::ZERO;
    for turn in 1..=100 {
        let (opened, shut) = (PORTS[turn % 2], PORTS[(turn + 1) % 2]);
        site::allow_only(&stage, opened);
        assert_has(&stage.ctl(&["wait"]), "1 of 1 connected hosts have everything");
        let returned = Instant::now();
        while metal.machine.is_open(shut) {
            slowest = slowest.max(returned.elapsed());
            assert!(slowest < Duration::from_secs(1), "the port was still open in turn {turn}");
        }
        assert!(metal.machine.is_open(opened));
    }
    println!("a port was open for at most {slowest:?} after wait had returned");

    // Typha passes no such write on.
    stage.world.send(
        "PATCH",
        &format!("/apis/{V1}/globalnetworkpolicies/default.db"),
        json!({"metadata": {"annotations": {"a": "b"}, "labels": {"a": "b"}}}),
    );
    stage.ctl(&["wait"]);
    for (stalled, reason) in [
        (metal.felix.as_ref().unwrap(), "its Felix has not taken everything"),
        (&agent, "it has not read everything from the gateway"),
        (&typha, "Typha has not passed the latest writes on"),
    ] {
        stalled.signal(Signal::STOP).unwrap();
        let output = stage.servalctl(&["wait", "--timeout=3s"]).output().unwrap();
        stalled.signal(Signal::CONT).unwrap();
        assert_has(&String::from_utf8_lossy(&output.stdout), reason);
        assert_has(&String::from_utf8_lossy(&output.stderr), "timed out after 3s: still waiting for db-1");
        assert_eq!(output.status.code(), Some(1));
        stage.ctl(&["wait"]);
    }

    stage.world.suspend_admission();
    let invalid = json!({"tier": "default", "selector": "role == "});
    site::create(&stage, "GlobalNetworkPolicy", "default.typo", invalid);
    assert_has(&run(&mut stage.servalctl(&["wait"])).unwrap_err(), "mend or delete GlobalNetworkPolicy default.typo");
    stage.world.delete(&format!("/apis/{V1}/globalnetworkpolicies/default.typo"));
    run(&mut stage.servalctl(&["wait"])).unwrap();
}
