//! `servalctl quarantine`, judged by real packets.

mod fleet;

use std::{
    thread,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::json;
use serval_tests::installed::{
    calico::{V1, object},
    stage::{ENDPOINTS, assert_has, report},
};

use self::fleet::{
    BARE,
    Caller::{ContainerOf, Host, Stranger},
    DB, Probe, QuarantineLab, STOLEN, WEB, alive, connect,
};
use crate::on_each_calico;

/// Between the other hosts and the addresses that the stolen host's HostEndpoint lists. The first six are its own.
const LISTED: [Probe; 12] = [
    (Host(STOLEN), "192.0.2.11:22"),
    (Host(STOLEN), "[2001:db8::11]:7001"),
    (Host(STOLEN), "192.0.2.11:5432"),
    (Host(STOLEN), "192.0.2.12:7002"),
    (Host(STOLEN), "[2001:db8::12]:22"),
    (Host(STOLEN), "192.0.2.13:7001"),
    (ContainerOf(STOLEN), "192.0.2.12:7001"),
    (Host(DB), "192.0.2.10:7001"),
    (ContainerOf(DB), "192.0.2.10:7001"),
    (Host(WEB), "192.0.2.10:5432"),
    (Host(WEB), "[2001:db8::10]:7001"),
    (Host(BARE), "192.0.2.10:22"),
];
/// And those that only its agent knows.
const REPORTED: [Probe; 3] =
    [(Host(STOLEN), "198.51.100.12:7001"), (Host(WEB), "198.51.100.10:22"), (Host(STOLEN), "[fe80::13%0]:22")];
/// Only its own firewall can stop these.
const OWN: [Probe; 6] = [
    (Stranger, "192.0.2.10:22"),
    (Stranger, "192.0.2.10:5432"),
    (Stranger, "198.51.100.10:7001"),
    (Stranger, "[2001:db8::10]:7001"),
    (Host(STOLEN), "192.0.2.1:7001"),
    (ContainerOf(STOLEN), "192.0.2.1:7001"),
];
const UNTOUCHED: [Probe; 9] = [
    (Stranger, "192.0.2.11:5432"),
    (Stranger, "192.0.2.12:7002"),
    (Stranger, "198.51.100.12:7003"),
    (Stranger, "192.0.2.13:7003"),
    (Host(WEB), "[2001:db8::11]:7001"),
    (Host(BARE), "127.0.0.1:7003"),
    (ContainerOf(DB), "172.17.0.1:7001"),
    (Host(STOLEN), "127.0.0.1:7001"),
    (Host(STOLEN), "192.0.2.10:7001"),
];
/// The operator's policy denies these.
const DENIED: [Probe; 3] = [(Stranger, "192.0.2.11:7002"), (Stranger, "192.0.2.12:7003"), (Host(DB), "192.0.2.12:22")];

#[track_caller]
fn has_open(lab: &QuarantineLab, wanted: &[&[Probe]]) {
    assert_eq!(lab.open(&[&LISTED[..], &REPORTED, &OWN, &UNTOUCHED, &DENIED].concat()), wanted.concat());
}

on_each_calico!(a_quarantine_holds_until_it_is_lifted);

fn a_quarantine_holds_until_it_is_lifted(version: &'static str) {
    let mut lab = QuarantineLab::new(version);
    let everything: [&[Probe]; 4] = [&LISTED, &REPORTED, &OWN, &UNTOUCHED];
    has_open(&lab, &everything);
    let firewalls = |lab: &QuarantineLab| [STOLEN, DB, WEB, BARE].map(|host| lab.firewall(host));
    let (before, connections) = (firewalls(&lab), lab.connect(&everything.concat()));
    assert_eq!(alive(&connections), everything.concat());

    let (said, _) = report(&lab.stage, "quarantine stolen");
    assert_eq!(json!([said["error"], said["confirmed"], said["isolation"]]), json!([null, 3, "confirmed"]), "{said}");
    assert_eq!(said["leftOut"], json!([{"address": "172.17.0.1", "reason": "db has it too"}]));
    assert_eq!(alive(&connections), UNTOUCHED);
    has_open(&lab, &[&UNTOUCHED]);
    assert_has(&lab.hosts[STOLEN].metal.report(&["status"]).0, "this host is quarantined, since");
    assert_has(&lab.hosts[WEB].metal.run(&["status"]).unwrap(), "this host refuses 1 quarantined host\n");
    assert_has(&lab.stage.ctl(&["policies", "bare"]), "Serval.quarantine");

    lab.stage.ctl(&["quarantine", "stolen", "--ssh-from=192.0.2.1,192.0.2.13"]);
    has_open(&lab, &[&LISTED[11..], &OWN[..1], &UNTOUCHED]);
    lab.stage.ctl(&["quarantine", "stolen", "--lift"]);
    has_open(&lab, &everything);
    assert_eq!(firewalls(&lab), before);

    // Its own rules come back with its tunnel after a boot. Then the other hosts alone hold it in.
    lab.stage.ctl(&["quarantine", "stolen"]);
    lab.power_cycle(STOLEN);
    lab.until("the host is back", |lab| lab.hosts[STOLEN].metal.host.status()["quarantine"]["inForce"] == true);
    lab.until("it has its tunnel", |lab| lab.hosts[STOLEN].metal.host.status()["inSync"] == true);
    has_open(&lab, &[&UNTOUCHED]);
    // Its new card has another link-local address.
    lab.stage.ctl(&["quarantine", "stolen"]);
    lab.disarm_stolen();
    has_open(&lab, &[&OWN, &UNTOUCHED]);
    outlives_objects_and_boots(lab);
}

fn outlives_objects_and_boots(mut lab: QuarantineLab) {
    let spec = json!({"spec": {"node": "stolen", "interfaceName": "*", "expectedIPs": ["192.0.2.77"]}});
    lab.stage.world.delete(&format!("{ENDPOINTS}/stolen"));
    lab.stage.world.apply(vec![object(V1, "HostEndpoint", None, "stolen", spec)]);
    lab.stage.ctl(&["wait"]);
    has_open(&lab, &[&OWN, &UNTOUCHED]);
    lab.stage.ctl(&["revoke", "stolen", "--delete-endpoint"]);
    assert_has(&lab.stage.ctl(&["hosts", "--state=Quarantined"]), "stolen");
    let status = lab.stage.servalctl(&["status"]).output().unwrap();
    assert_has(&String::from_utf8_lossy(&status.stdout), "Quarantined: 1 host (stolen)");

    // A host that has lost its HostEndpoint keeps its rules, and still follows the list.
    lab.stage.world.delete(&format!("{ENDPOINTS}/web"));
    lab.until("web has heard", |lab| lab.hosts[WEB].metal.report(&["status"]).0.contains("HostEndpoint is gone"));
    lab.stage.ctl(&["quarantine", "stolen", "--lift"]);
    has_open(&lab, &[&LISTED, &REPORTED, &OWN, &UNTOUCHED]);
    let addresses = "--address=192.0.2.10,2001:db8::10,198.51.100.10,fe80::/10";
    assert_has(&lab.stage.ctl(&["quarantine", "stolen", addresses]), "3 of 3 connected hosts have confirmed");

    lab.gateway.process.signal(Signal::KILL).unwrap();
    [DB, WEB, BARE].into_iter().for_each(|host| lab.power_cycle(host));
    let is_in_force =
        |lab: &QuarantineLab, host: usize| lab.hosts[host].metal.host.status()["quarantine"]["inForce"] == true;
    lab.until("the hosts have their rules", |lab| [DB, WEB, BARE].iter().all(|host| is_in_force(lab, *host)));
    has_open(&lab, &[&OWN, &UNTOUCHED]);
}

/// With `--nocapture`, it prints how long that took.
#[needs::test(calico)]
fn a_host_whose_agent_is_killed_soon_reaches_no_other() {
    const TICK: Duration = Duration::from_millis(50);
    let mut lab = QuarantineLab::new("3.32");
    // A host that takes part in WireGuard has a Node of its name, and must end its connections like any other.
    lab.stage.world.send("POST", "/api/v1/nodes", json!({"metadata": {"name": "web"}}));
    lab.stage.ctl(&["wait"]);
    lab.disarm_stolen();
    for _ in 0..3 {
        let connections = lab.connect(&LISTED);
        assert_eq!(alive(&connections), LISTED);
        let (machine, started) = (lab.machine_of(Host(STOLEN)), Instant::now());
        let mut command = lab.stage.servalctl(&["quarantine", "stolen"]);
        let (returned, last_reached) = thread::scope(|scope| {
            let watch = |&(_, address): &Probe| {
                scope.spawn(move || {
                    while connect(machine, address, 4 * TICK).is_some() && started.elapsed().as_secs() < 60 {
                        thread::sleep(TICK);
                    }
                    started.elapsed() - 4 * TICK
                })
            };
            let watches = Vec::from_iter(LISTED[..6].iter().map(watch));
            assert!(command.output().unwrap().status.success());
            (started.elapsed(), watches.into_iter().map(|watch| watch.join().unwrap()).max().unwrap())
        });
        assert_eq!((lab.open(&LISTED), alive(&connections)), (vec![], vec![]));
        println!("the last host refused it after {last_reached:.2?}; all had ended its connections by {returned:.2?}");
        lab.stage.ctl(&["quarantine", "stolen", "--lift"]);
    }
}
