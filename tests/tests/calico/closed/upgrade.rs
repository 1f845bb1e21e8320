//! A host that an earlier release has enrolled and joined. This needs that release in `SERVAL_RELEASED_BIN`.

use std::{fs, process::Command};

use rustix::process::Signal;
use serval_tests::{installed::stage::assert_has, process::run, tools};

use super::lab::{CLUSTER_PORTS, FOUR, HOST, Lab, PUBLISHED, SERVICES, SIX, SSH, scan};
use crate::metal::Watch;

#[test]
#[ignore = "needs CALICO_BIN, root, and the binaries of an earlier release in SERVAL_RELEASED_BIN"]
fn a_released_host_upgrades_with_its_firewall_in_place() {
    for (version, has_units) in [("3.30", true), ("3.32", false), ("3.33", true)] {
        std::thread::spawn(move || upgrade(version, has_units)).join().unwrap();
    }
}

fn upgrade(version: &'static str, has_units: bool) {
    let mut lab = Lab::new(version, "nft");
    fs::remove_file(lab.metal.host.path("etc/felix.override.env")).unwrap();
    (lab.metal.program, lab.metal.has_units) = (Some(tools::released("serval-agent")), has_units);
    lab.allow(&SERVICES[..1], false);
    let mut enroll = Command::new(tools::released("servalctl"));
    enroll.args(["enroll", HOST, "--address", FOUR, "--label=role=db", "--deny"]);
    let printed = run(enroll.env_clear().env("KUBECONFIG", &lab.stage.world.cluster.kubeconfig)).unwrap();
    lab.join_with(printed.lines().last().unwrap());
    lab.until_open(FOUR, &[&[SSH, SERVICES[0]][..], &CLUSTER_PORTS].concat());
    lab.publish();
    lab.stage.ctl(&["wait"]);
    assert!(scan(FOUR).contains(&PUBLISHED) && lab.metal.sh("iptables-legacy-save").contains("cali-INPUT"));
    let quarantine = lab.try_ctl(&["quarantine", "removed", "--address=198.51.100.9", "--timeout=2s"]);
    assert_has(&String::from_utf8_lossy(&quarantine.stdout), "Behind: db-1: it has no agent that enforces");
    assert!(!quarantine.status.success());
    lab.stage.ctl(&["quarantine", "removed", "--lift"]);

    // The package stops the agent, and starts the new one, here while no gateway is there. Felix restarts after that.
    let watch = Watch::start(&lab.metal.machine, SERVICES[1]);
    let mut agent = lab.agent.take().unwrap();
    agent.signal(Signal::TERM).and_then(|()| agent.wait()).unwrap();
    lab.stop_gateway();
    lab.metal.program = None;
    lab.restart_agent();
    lab.until_open(FOUR, &[SSH, PUBLISHED, SERVICES[0]]);
    lab.until_open(SIX, &[SSH, SERVICES[0]]);
    lab.gateway.start_again();
    let uncovered = lab.until_listed("InSync", "partly-closed");
    ["interface docker0", "forwarded TCP port 5432"].iter().for_each(|name| assert_has(&uncovered, name));
    assert!(!lab.metal.sh("iptables-nft-save").contains("cali"));

    // A playbook that runs again cuts nothing. The command that is meant to does.
    lab.stage.ctl(&["enroll", HOST, "--address", FOUR, "--label=role=db", "--deny", "--update", "--skip-joined"]);
    lab.stage.ctl(&["wait"]);
    assert!(scan(FOUR).contains(&PUBLISHED));
    lab.stage.ctl(&["close", HOST]);
    lab.stage.ctl(&["wait"]);
    assert_eq!(scan(FOUR), [SSH, SERVICES[0]]);
    lab.until_listed("InSync", "closed");
    watch.was_never_open();
}
