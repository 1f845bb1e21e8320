//! Removal never opens a host.

use serval_tests::process::eventually;

use super::lab::{FOUR, HOST, Lab, SERVICES, SSH, scan};
use crate::{
    felix::{metal::Watch, on_each_calico},
    stage::assert_has,
};

fn is_shut(lab: &mut Lab) {
    lab.metal.until("a denied port is shut", |_| !scan(FOUR).contains(&SERVICES[1]));
}

on_each_calico!(a_host_whose_endpoint_is_deleted_keeps_its_rules);

fn a_host_whose_endpoint_is_deleted_keeps_its_rules(version: &'static str) {
    let mut lab = Lab::new(version, "nft");
    lab.allow(&SERVICES[..1], false);
    lab.join(&["--interface=*", "--deny"]);
    for scope in ["cluster", "host"] {
        lab.gateway.setup =
            std::mem::replace(&mut lab.gateway.setup, serval_tests::gateway::Setup::new()).set("SCOPE", scope);
        lab.gateway.restart();
        is_shut(&mut lab);
        lab.stage.ctl(&["wait", "--include-gone"]);
        let watch = Watch::start(&lab.metal.machine, SERVICES[1]);
        lab.delete_endpoint();
        eventually("the host has heard", || lab.row()["faults"].to_string().contains("NoHostEndpoint"));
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
    }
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
