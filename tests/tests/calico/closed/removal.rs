//! Removal never opens a host.

use serde_json::json;
use serval_tests::{installed::stage::assert_has, process::eventually};

use super::lab::{FOUR, HOST, Lab, SERVICES, SSH, scan};
use crate::{metal::Watch, on_each_calico, site};

fn is_shut(lab: &mut Lab) {
    lab.metal.until("a denied port is shut", |_| !scan(FOUR).contains(&SERVICES[1]));
}

on_each_calico!(a_host_whose_endpoint_is_deleted_keeps_its_rules);

fn a_host_whose_endpoint_is_deleted_keeps_its_rules(version: &'static str) {
    let mut lab = Lab::new(version, "nft");
    lab.allow(&SERVICES[..1], false);
    // The agent's own endpoint for loopback has a label of this name.
    lab.join(&["--interface=*", "--deny", "--label=serval/loopback=true"]);
    for scope in ["cluster", "host"] {
        lab.set_scope(scope);
        is_shut(&mut lab);
        // A Felix that redials a scope exits, and is started again only during such a wait.
        lab.until_listed("InSync", "closed");
        lab.stage.ctl(&["wait", "--include-gone"]);
        let watch = Watch::start(&lab.metal.machine, SERVICES[1]);
        lab.delete_endpoint();
        eventually("the host has heard", || lab.row()["faults"].to_string().contains("NoHostEndpoint"));
        let repeated = lab.try_ctl(&["enroll", HOST, "--label=role=db", "--update"]);
        assert_has(&String::from_utf8_lossy(&repeated.stderr), "give --deny or --allow");
        lab.stage.enroll(&[HOST]);
        // Neither a new string, nor later policy, nor a restart of either program changes what it has.
        lab.allow(&SERVICES[1..], false);
        assert!(!lab.try_ctl(&["wait", "--timeout=2s"]).status.success());
        watch.was_never_open();
        let watch = Watch::start(&lab.metal.machine, SERVICES[1]);
        lab.metal.felix = None;
        lab.restart_agent();
        lab.until_listed("NoHostEndpoint", "closed");
        assert_eq!((scan(FOUR), lab.verdict(FOUR, SERVICES[1])), (vec![SSH, SERVICES[0]], "unknown".into()));
        watch.was_never_open();

        lab.stop_gateway();
        lab.power_cycle();
        lab.until_open(FOUR, &[SSH, SERVICES[0]]);
        assert_has(&lab.metal.report(&["status"]).0, "its last HostEndpoint is gone, so it keeps the rules");
        let watch = Watch::start(&lab.metal.machine, SERVICES[1]);
        lab.gateway.start_again();
        lab.until_listed("NoHostEndpoint", "closed");
        lab.allow(&SERVICES[2..], false);
        lab.stage.enroll(&[HOST, "--label=role=db", "--deny", "--skip-joined"]);
        lab.until_open(FOUR, &[SSH, SERVICES[2]]);
        lab.until_listed("InSync", "closed");
        watch.was_never_open();
        lab.allow(&SERVICES[..1], false);
        lab.join(&["--deny"]);
    }
}

#[needs::test(calico)]
fn a_scoped_host_keeps_the_policies_of_an_invalid_endpoint_across_a_resync() {
    let mut lab = Lab::new("3.32", "nft");
    lab.allow(&SERVICES[..1], false);
    lab.join(&["--deny"]);
    lab.until_open(FOUR, &[SSH, SERVICES[0]]);
    lab.stage.world.suspend_admission();
    site::patch(&lab.stage, "hostendpoints", HOST, json!({"interfaceName": "eth*"}));
    eventually("it is named", || {
        String::from_utf8_lossy(&lab.try_ctl(&["status"]).stdout).contains("HostEndpoint db-1")
    });
    lab.gateway.restart();
    eventually("the agent keeps it", || lab.row()["report"].to_string().contains("last good version"));
    lab.stop_gateway();
    lab.power_cycle();
    lab.until_open(FOUR, &[SSH, SERVICES[0]]);

    lab.gateway.start_again();
    lab.allow(&SERVICES[2..], false);
    site::patch(&lab.stage, "hostendpoints", HOST, json!({"interfaceName": "*"}));
    lab.until_open(FOUR, &[SSH, SERVICES[2]]);
}

fn revocations(version: &'static str, count: usize) {
    let mut lab = Lab::new(version, "nft");
    lab.join(&["--interface=eth0", "--deny"]);
    is_shut(&mut lab);
    let watch = Watch::start(&lab.metal.machine, SERVICES[1]);
    for _ in 0..count {
        lab.metal.until("the host is connected and well", |metal| metal.run(&["status"]).is_ok());
        lab.stage.ctl(&["revoke", HOST, "--delete-endpoint"]);
        lab.metal.until("the host is refused", |metal| metal.report(&["status"]).0.contains("refused"));
        assert!(!scan(FOUR).contains(&SERVICES[1]));
        lab.join(&["--interface=eth0", "--deny"]);
    }
    watch.was_never_open();
}

on_each_calico!(revocations_open_no_host);

fn revocations_open_no_host(version: &'static str) {
    revocations(version, 8);
}

#[test]
#[ignore = "slow, and needs CALICO_BIN and root"]
fn a_hundred_revocations_open_no_host() {
    revocations("3.32", 100);
}
