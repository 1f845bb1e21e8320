//! Green is what the kernel's rules say, not what Felix was sent.

use std::fs;

use rustix::process::Signal;
use serval_tests::process::eventually;

use super::{
    lab::{FOUR, HOST, Lab, SERVICES, SSH, scan},
    on_each_firewall,
};

fn other(backend: &str) -> &'static str {
    if backend == "nft" { "legacy" } else { "nft" }
}

#[track_caller]
fn wait_fails_with(lab: &Lab, reason: &str) {
    // A busy machine may take all of that time to reach the replica.
    eventually(&format!("wait names {reason}"), || {
        let output = lab.try_ctl(&["wait", "--timeout=3s"]);
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8_lossy(&output.stdout).contains(reason)
    });
}

on_each_firewall!(felixs_rules_stay_in_one_back_end);

fn felixs_rules_stay_in_one_back_end(mut lab: Lab) {
    lab.metal.has_units = false;
    lab.allow(&SERVICES[..1], false);
    lab.join(&["--interface=eth0", "--deny"]);
    lab.metal.until("a denied port is shut", |_| !scan(FOUR).contains(&SERVICES[1]));
    let elsewhere = other(lab.backend);
    lab.metal.sh(&format!(
        "{{ echo '*filter'; echo ':own - [0:0]'; seq -f '-A own -p udp --dport %g' 2000; echo COMMIT; }} | iptables-{elsewhere}-restore --noflush"
    ));
    fs::remove_file(lab.metal.host.path("etc/felix.override.env")).unwrap();
    lab.metal.felix = None;
    lab.restart_agent();
    lab.allow(&SERVICES[1..2], false);
    lab.metal.until("the new policy is in force", |_| scan(FOUR).contains(&SERVICES[1]));
    assert!(!lab.metal.sh(&format!("iptables-{elsewhere}-save")).contains("cali"));
    lab.until_listed("InSync", "closed");

    // As an earlier release could leave them. Felix 3.33 removes such rules by itself.
    if lab.metal.version == "3.33" {
        return;
    }
    lab.metal.sh(&format!("iptables-{}-save -t filter | iptables-{elsewhere}-restore", lab.backend));
    lab.until_listed("SecondBackend", "closed");
    wait_fails_with(&lab, "SecondBackend");
    assert_eq!(lab.verdict(FOUR, SERVICES[1]), "unknown");
}

on_each_firewall!(rules_that_are_not_in_the_kernel_are_a_fault_in_the_cluster);

fn rules_that_are_not_in_the_kernel_are_a_fault_in_the_cluster(mut lab: Lab) {
    // Felix then does not find out by itself that its rules are not there.
    let overrides = lab.metal.host.path("etc/felix.override.env");
    fs::write(&overrides, fs::read_to_string(&overrides).unwrap() + "FELIX_IPTABLESREFRESHINTERVAL=0\n").unwrap();
    lab.allow(&SERVICES[..1], false);
    lab.join(&["--interface=*", "--deny"]);
    lab.until_listed("InSync", "closed");
    // A Felix that is stopped cannot mend a flush before it has been seen.
    lab.metal.felix.as_ref().unwrap().signal(Signal::STOP).unwrap();
    lab.sh("iptables -F INPUT");
    eventually("the flush is named", || {
        let row = lab.row();
        row["faults"].to_string().contains("RulesMissing") && row["exposure"] == "open"
    });
    lab.gateway.wait_for_metric("hosts_opened", 1);
    lab.metal.felix = None;
    lab.until_listed("InSync", "closed");
    lab.gateway.wait_for_metric("hosts_opened", 0);

    // This Felix takes every update and answers every ping, and its writes go nowhere.
    let programs = lab.metal.host.path("programs");
    let (broken, restore) = (programs.join("broken"), format!("iptables-{}-restore", lab.backend));
    let script =
        format!("#!/bin/sh\n[ -e {} ] && exec cat >/dev/null\nexec /usr/sbin/{restore} \"$@\"\n", broken.display());
    fs::create_dir(&programs).unwrap();
    fs::write(programs.join(&restore), script).unwrap();
    lab.metal.sh(&format!("chmod +x {}/*", programs.display()));
    lab.metal.mounts = format!("PATH={}:$PATH\n", programs.display());
    lab.metal.felix = None;
    lab.metal.until("Felix is back", |metal| metal.run(&["status"]).is_ok());
    fs::write(&broken, "").unwrap();
    lab.allow(&SERVICES[1..2], false);
    wait_fails_with(&lab, "has not enforced");
    lab.until_listed("RulesOutdated", "unchecked");
    assert_eq!(scan(FOUR), [SSH, SERVICES[0]]);
    fs::remove_file(broken).unwrap();
    lab.metal.felix = None;
    lab.metal.supervise();
    lab.stage.ctl(&["wait"]);
    assert_eq!(scan(FOUR), [SSH, SERVICES[1]]);

    // With nothing to read the kernel, policy is still enforced, and the host is not green.
    lab.metal.netfilter.as_ref().unwrap().signal(Signal::KILL).unwrap();
    eventually("the host is unchecked", || lab.row()["faults"].to_string().contains("Unchecked"));
    lab.allow(&SERVICES[2..], false);
    eventually("the change is in force", || scan(FOUR) == [SSH, SERVICES[2]]);
    wait_fails_with(&lab, "Unchecked");
    lab.metal.supervise();
    lab.stage.ctl(&["wait"]);
}

crate::on_each_calico!(a_native_rule_that_felix_cannot_read_fails_wait);

fn a_native_rule_that_felix_cannot_read_fails_wait(version: &'static str) {
    let mut lab = Lab::new(version, "nft");
    lab.allow(&SERVICES[..1], false);
    lab.join(&["--deny"]);
    lab.until_listed("InSync", "closed");
    lab.metal.sh("nft add rule ip filter INPUT udp dport '{ 1, 2 }' ct state vmap '{ invalid : drop }'");
    lab.allow(&SERVICES[1..2], false);
    let waited = lab.stage.servalctl(&["wait", "--timeout=12s"]).stdout(std::process::Stdio::null()).spawn();
    let mut waiting = waited.unwrap();
    lab.metal.until("wait has ended", |_| waiting.try_wait().unwrap().is_some());
    let is_enforced = scan(FOUR) == [SSH, SERVICES[1]];
    assert_eq!(waiting.wait().unwrap().success(), is_enforced);
    assert_eq!(lab.row()["state"] == "InSync", is_enforced);
}

#[needs::test(calico)]
fn a_host_is_not_called_closed_before_felix_has_closed_it() {
    let mut lab = Lab::new("3.32", "nft");
    lab.join(&[]);
    lab.until_listed("InSync", "open");
    lab.metal.felix = None;
    lab.stage.ctl(&["close", HOST]);
    eventually("the host has heard", || lab.row()["exposure"] == "unchecked");
    assert!(scan(FOUR).contains(&SERVICES[0]));
    assert_eq!(lab.verdict(FOUR, SERVICES[0]), "unknown");
    lab.until_listed("InSync", "closed");
}
