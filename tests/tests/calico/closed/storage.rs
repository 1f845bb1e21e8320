//! A boot has the last rules.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use serde_json::json;
use serval_tests::installed::calico::{V1, object};

use super::lab::{FOUR, Lab, SERVICES, SSH, scan};
use crate::{on_each_calico, site};

/// Policy on the host admits these addresses to the last of its services.
fn befriend(lab: &Lab, nets: &[String]) {
    let body = json!({"metadata": {"labels": {"friend": ""}}, "spec": {"nets": nets}});
    let set = object(V1, "GlobalNetworkSet", None, "friends", body);
    let path = format!("/apis/{V1}/globalnetworksets");
    if lab.stage.world.try_send("PATCH", &format!("{path}/friends"), &set).0 == 404 {
        lab.stage.world.send("POST", &path, set);
    }
}

fn admit_friends(lab: &Lab) {
    let rule = json!({"action": "Allow", "protocol": "TCP", "source": {"selector": "has(friend)"}, "destination": {"ports": [SERVICES[2]]}});
    site::create(&lab.stage, "GlobalNetworkPolicy", "default.friends", json!({"selector": "all()", "ingress": [rule]}));
}

fn boots_alone_with(lab: &mut Lab, open: u16) {
    // The agent is stopped first, so that the loss of the gateway cannot prompt a write.
    lab.agent.as_ref().unwrap().signal(rustix::process::Signal::STOP).unwrap();
    lab.stop_gateway();
    lab.power_cycle();
    lab.metal.until("Felix has written its rules", |metal| metal.rules().contains("cali-fh-"));
    assert_eq!(Vec::from_iter(scan(FOUR).into_iter().filter(|port| SERVICES.contains(port))), [open]);
    lab.gateway.start_again();
}

on_each_calico!(a_power_cut_loses_no_change_that_is_two_seconds_old);

fn a_power_cut_loses_no_change_that_is_two_seconds_old(version: &'static str) {
    let mut lab = Lab::new(version, "nft");
    admit_friends(&lab);
    lab.join(&["--interface=*", "--deny"]);
    for edit in 0..9 {
        lab.allow(&[SERVICES[usize::from(edit < 8)], 8000 + edit], false);
        lab.metal.until("the edit is in force", |metal| metal.rules().contains(&(8000 + edit).to_string()));
        thread::sleep(Duration::from_millis(1100));
    }
    thread::sleep(Duration::from_millis(900));
    boots_alone_with(&mut lab, SERVICES[0]);

    // An address in a rule counts as a rule does, and wait returns only once it is on disk.
    befriend(&lab, &["192.0.2.1/32".to_owned()]);
    lab.until_open(FOUR, &[SSH, SERVICES[0], SERVICES[2]]);
    befriend(&lab, &["192.0.2.2/32".to_owned()]);
    lab.stage.ctl(&["wait"]);
    // Nothing on the side keeps that from Felix, not even half of a later write.
    fs::write(lab.metal.host.path("etc/kubeconfig.host"), "{\"enrolled\": \"db").unwrap();
    fs::write(lab.metal.host.path("state/agent.key"), "").unwrap();
    let copy = lab.metal.host.path("state/policy");
    fs::write(&copy, [fs::read(&copy).unwrap(), vec![200, 0, 0, 0, 1, 2, 3]].concat()).unwrap();
    lab.metal.health = "192.0.2.200:5474";
    boots_alone_with(&mut lab, SERVICES[0]);
    lab.until_listed("SettingsOutdated", "closed");
}

/// `MINUTES=n` sets how long it runs.
#[test]
#[ignore = "slow, and needs CALICO_BIN and root"]
fn twenty_changes_a_second_wear_no_disk_out() {
    let mut lab = Lab::new("3.32", "nft");
    admit_friends(&lab);
    lab.join(&["--deny"]);
    lab.until_listed("InSync", "closed");
    let counters = format!("/proc/{}/io", lab.agent.as_ref().unwrap().id());
    let counter = |name: &str| {
        let text = fs::read_to_string(&counters).unwrap();
        text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse::<u64>().unwrap()
    };
    let handed = || {
        let health = lab.metal.health.parse().unwrap();
        let read = || serval_loadtest::gateway::metric(health, "serval_agent_stored_copy_written_bytes_total");
        lab.metal.machine.inside(read).unwrap()
    };
    let changes = 20 * 60 * std::env::var("MINUTES").map_or(5, |minutes| minutes.parse().unwrap());
    let (started, before) = (Instant::now(), (counter("write_bytes:"), handed()));
    for change in 0..changes {
        let nets = [format!("10.{}.{}.{}/32", fastrand::u8(..), fastrand::u8(..), fastrand::u8(..))];
        let set = json!({"metadata": {"labels": {"friend": ""}}, "spec": {"nets": nets}});
        let (path, name) = (format!("/apis/{V1}/globalnetworksets"), format!("set-{}", change % 200));
        let set = object(V1, "GlobalNetworkSet", None, &name, set);
        let (method, path) =
            if change < 200 { (http::Method::POST, path) } else { (http::Method::PATCH, format!("{path}/{name}")) };
        lab.stage.world.cluster.api.call(method, &path, set).unwrap();
        thread::sleep((Duration::from_millis(50) * (change + 1)).saturating_sub(started.elapsed()));
    }
    let hours = started.elapsed().as_secs_f64() / 3600.0;
    let [pages, bytes] = [(counter("write_bytes:") - before.0) as f64, handed() - before.1].map(|it| it / hours / 1e6);
    println!(
        "{changes} changes in {:?}: {bytes:.1} MB an hour in the file, and {pages:.1} MB in whole pages",
        started.elapsed()
    );
    assert!(bytes > 0.0 && pages < 100.0);
}
