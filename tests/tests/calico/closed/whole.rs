//! Cards, addresses and containers that come later are closed too, or are named.

use serval_tests::{installed::stage::assert_has, network::sh, process::eventually};

use super::{
    lab::{FOUR, HOST, Lab, PUBLISHED, SERVICES, SSH, scan},
    on_each_firewall,
};
use crate::on_each_calico;

on_each_firewall!(a_published_port_is_closed_until_a_policy_allows_it);

fn a_published_port_is_closed_until_a_policy_allows_it(mut lab: Lab) {
    lab.publish();
    assert!(scan(FOUR).contains(&PUBLISHED));
    lab.allow(&[SERVICES[0], PUBLISHED], false);
    lab.join(&["--interface=*", "--deny"]);
    lab.metal.until("a denied port is shut", |_| !scan(FOUR).contains(&SERVICES[1]));
    assert!(!scan(FOUR).contains(&PUBLISHED));
    lab.until_listed("InSync", "closed");
    assert_ne!(lab.verdict(FOUR, PUBLISHED), "allowed");

    lab.allow(&[PUBLISHED], true);
    lab.until_open(FOUR, &[SSH, PUBLISHED]);
    assert_eq!(lab.verdict(FOUR, PUBLISHED), "allowed");
    lab.allow(&SERVICES[..1], false);
    lab.until_open(FOUR, &[SSH, SERVICES[0]]);
    assert_eq!(lab.verdict(FOUR, PUBLISHED), "denied");

    lab.stage.ctl(&["close", HOST, "--router"]);
    lab.until_open(FOUR, &[SSH, PUBLISHED, SERVICES[0]]);
    assert_has(&lab.until_listed("InSync", "partly-closed"), "forwarded TCP port 5432");
    assert_eq!(lab.verdict(FOUR, PUBLISHED), "unknown");
    lab.gateway.wait_for_metric("hosts_opened", 1);
}

on_each_calico!(a_host_that_was_given_no_interface_is_closed_on_all);

fn a_host_that_was_given_no_interface_is_closed_on_all(version: &'static str) {
    let mut lab = Lab::new(version, "nft");
    lab.allow(&SERVICES[..1], false);
    for is_of_group in [false, true] {
        match is_of_group {
            false => lab.join(&["--address", FOUR, "--deny"]),
            true => {
                lab.stage.ctl(&["revoke", HOST, "--delete-endpoint"]);
                // What `leave` does itself under systemd.
                (lab.metal.felix, lab.metal.netfilter, lab.agent) = (None, None, None);
                lab.metal.run(&["leave"]).unwrap();
                let string = lab.stage.group(&["create", "db", "--cidr=192.0.2.0/24", "--label=role=db", "--deny"]);
                // The name is free once the controller has next asked who is connected.
                eventually("the host has joined", || lab.metal.run(&["join", &string, "--hostname", HOST]).is_ok());
                lab.restart_agent();
            }
        }
        lab.metal.until("a denied port is shut", |_| !scan(FOUR).contains(&SERVICES[1]));
        lab.sh(&format!("ip address delete {FOUR}/24 dev eth0; ip address add 192.0.2.77/24 dev eth0"));
        let [four, six] = lab.add_card(1);
        std::thread::sleep(std::time::Duration::from_secs(2));
        for address in ["192.0.2.77", &four, &six] {
            assert!(!scan(address).contains(&SERVICES[1]), "{address} is open");
            lab.until_open(address, &[SSH, SERVICES[0]]);
        }
        lab.sh(&format!("ip address delete 192.0.2.77/24 dev eth0; ip address add {FOUR}/24 dev eth0"));
        lab.until_listed("InSync", "closed");
        assert_eq!([SERVICES[0], SERVICES[1]].map(|port| lab.verdict(&four, port)), ["allowed", "denied"]);
    }
}

on_each_calico!(what_a_named_interface_leaves_uncovered_is_named);

fn what_a_named_interface_leaves_uncovered_is_named(version: &'static str) {
    let mut lab = Lab::new(version, "nft");
    lab.join(&["--interface=eth0", "--address", FOUR, "--deny"]);
    lab.metal.until("a denied port is shut", |_| !scan(FOUR).contains(&SERVICES[1]));
    let [second, _] = lab.add_card(1);
    assert!(scan(&second).contains(&SERVICES[1]));
    // The listed address answers on the second card too.
    let uncovered = lab.until_listed("InSync", "partly-closed");
    ["interface eth1", "address 198.51.1.10"].iter().for_each(|name| assert_has(&uncovered, name));
    assert_eq!([FOUR, &second].map(|address| lab.verdict(address, SERVICES[1])), ["denied", "allowed"]);
    assert_eq!(lab.explain("198.51.1.1", HOST, SERVICES[1])["verdict"], "unknown");

    lab.bridge(true);
    assert!(scan(FOUR).contains(&SERVICES[1]));
    assert_has(&lab.until_listed("InterfaceMissing", "open"), "interface br0");
    assert_has(&lab.row()["faults"].to_string(), "AddressUncovered");
    assert_eq!(lab.verdict(FOUR, SERVICES[1]), "allowed");
    assert!(lab.metal.run(&["doctor"]).is_err() && !lab.try_ctl(&["wait", "--timeout=2s"]).status.success());

    lab.stage.enroll(&["away", "--deny"]);
    let not_closed = |lab: &Lab| [HOST, "away"].map(|it| lab.stage.ctl(&["hosts", "--state=NotClosed"]).contains(it));
    assert_eq!(not_closed(&lab), [true, true]);
    lab.stage.ctl(&["close", "-l", "role=db"]);
    lab.stage.ctl(&["wait"]);
    assert_eq!([FOUR, &second].map(scan), [[SSH]; 2]);
    lab.until_listed("InSync", "closed");
    assert_eq!(not_closed(&lab), [false, true]);
}

#[needs::test(calico)]
fn a_floating_address_is_shut_and_its_standby_is_healthy() {
    const FLOATING: &str = "192.0.2.99";
    let mut lab = Lab::new("3.32", "nft");
    lab.stage.enroll(&["db-2", "--floating", FLOATING, "--deny"]);
    lab.join(&["--address", FOUR, "--floating", FLOATING, "--deny"]);
    lab.until_listed("InSync", "closed");
    lab.metal.run(&["doctor"]).unwrap();

    lab.sh("nft 'add table ip own; add counter ip own vrrp; add chain ip own last { type filter hook input priority 900; }'
        nft add rule ip own last ip protocol 112 counter name vrrp");
    sh(&format!("echo 12345678901234567890 | socat -u - IP4-SENDTO:{FOUR}:112"));
    assert_has(&lab.sh("nft list counter ip own vrrp"), "packets 1");

    lab.sh(&format!("ip address add {FLOATING}/24 dev eth0"));
    assert_eq!(scan(FLOATING), [SSH]);
    lab.metal.until("the address is known", |metal| metal.run(&["status"]).is_ok());
    eventually("the report has it", || lab.row()["report"].to_string().contains(FLOATING));
    assert_eq!(lab.verdict(FLOATING, SERVICES[0]), "denied");
}

#[needs::test(calico)]
fn hundreds_of_cards_that_come_and_go_restart_no_felix() {
    let mut lab = Lab::new("3.32", "nft");
    lab.join(&["--interface=eth0", "--deny"]);
    lab.until_listed("InSync", "closed");
    let starts = lab.metal.felix_starts;
    for _ in 0..2 {
        lab.sh("for n in $(seq 200); do echo link add a$n up group 7 type veth peer name b$n
            echo address add 10.9.$n.1/24 dev a$n; echo address add 2001:db8:9:$n::1/64 dev a$n; done | ip -batch -");
        lab.metal.until("all of them are counted", |metal| metal.report(&["status"]).0.contains("536 more"));
        assert_has(&lab.until_listed("InSync", "partly-closed"), "interface a1");
        assert!(lab.row()["report"].to_string().len() <= 4096);
        assert_ne!(lab.explain("192.0.2.1", "10.9.199.1", SERVICES[0])["ingress"]["verdict"], "allowed");
        lab.sh("ip link delete group 7");
        lab.until_listed("InSync", "closed");
    }
    assert_eq!((lab.metal.felix_starts, scan(FOUR)), (starts, vec![SSH]));
}
