//! Boots of a joined host that has netfilter-persistent and D-Bus, under real systemd and with real Felix.

use std::{fs, path::PathBuf, sync::Arc};

use rustix::process::Signal;
use serde_json::json;
use serval_netfilter::{FirewallBackend, FirewallReading};
use serval_tests::{
    debian::{Debian, package},
    installed::stage::{Stage, assert_has},
    netfilter,
    network::{self, GATEWAY, Machine},
    process::eventually,
    tools,
};

use crate::{
    metal::{self, Watch, has_open},
    site::{self, PORTS},
    systemd::NETWORK,
};

const PACKAGES: &str = "systemd,iptables,ipset,iproute2,dbus,iptables-persistent,ipset-persistent";

/// Restores rules from a file that Serval does not know.
const OWN_UNIT: &str = "[Unit]\nBefore=serval-felix.service\n[Service]\nType=oneshot\nRemainAfterExit=yes\n\
    ExecStart=/usr/sbin/ip6tables-restore /etc/mine.v6\n[Install]\nWantedBy=multi-user.target\n";

/// Only a user that can reach the bus gets an answer.
const ASK_THE_BUS: &str = "setpriv --reuid=nobody --regid=nogroup --clear-groups busctl list >/dev/null";
const MODES: &str = "stat -c %a /run/dbus /run/containerd /run/serval /var/lib/serval";

struct Host {
    debian: Debian,
    machine: Arc<Machine>,
}

impl Host {
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.machine.inside(|| self.debian.sh(script))
    }

    /// Its next kernel has no rule and no set, and its interface is down until the unit `test-network` runs.
    fn cut_power(&mut self) {
        self.debian.cut_power();
        // Every boot of a container has the same id, so its journal would mix them up.
        network::sh(&format!("rm -rf {}", self.debian.path("var/log/journal").display()));
        self.machine.unplug();
        self.machine = metal::machine();
        self.machine.inside(|| network::sh("ip link set eth0 down"));
    }

    fn boot(&mut self) {
        self.machine.inside(|| self.debian.boot());
        eventually("every unit has started", || self.sh("systemctl list-jobs --no-legend").is_empty());
    }

    fn process(&self, unit: &str) -> String {
        self.sh(&format!("systemctl show --value -p MainPID {unit}")).trim().to_owned()
    }

    /// What the packaged unit reads.
    fn reading(&self) -> FirewallReading {
        let runtime: PathBuf = self.debian.running_path("run/serval");
        self.machine.inside(|| netfilter::ask(&netfilter::socket(&runtime))).unwrap()
    }
}

/// Opens the first and the last port to a set, and with `more` the second to all. That version has two more sets.
fn write_policy(stage: &Stage, more: bool) {
    let allow = |source, ports| json!({"action": "Allow", "protocol": "TCP", "source": source, "destination": {"ports": ports}});
    let mut ingress = vec![allow(json!({"selector": "has(office)"}), json!([PORTS[0], PORTS[2]]))];
    if more {
        ingress.push(allow(json!({}), json!([PORTS[1]])));
        ingress.push(allow(json!({"selector": "has(former)"}), json!(["named"])));
    }
    site::policy(stage, json!({"types": ["Ingress"], "ingress": ingress}));
}

fn the_unit_is_confined_and_reads_both_back_ends(host: &Host) {
    let process = host.process("serval-netfilter");
    let status = host.sh(&format!("cat /proc/{process}/status"));
    for line in ["CapEff:\t0000000000001000", "CapBnd:\t0000000000001000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert_has(&status, line);
    }
    let families = host.sh("systemctl show --value -p RestrictAddressFamilies serval-netfilter");
    assert_eq!(families, "AF_NETLINK AF_UNIX\n");
    let seen =
        host.sh(&format!("cd /proc/{process}/root; find etc/serval run/dbus var/lib/serval -mindepth 1 -maxdepth 1"));
    assert_eq!(seen, "var/lib/serval/netfilter\n");

    let rules = |verb: &str| {
        let rule = format!("-t nat {verb} PREROUTING -p udp -j DNAT --to 10.0.0.1 --dport");
        host.sh(&format!("iptables-legacy -w {rule} 1; iptables-nft {rule} 2"));
    };
    rules("-A");
    let ports: Vec<_> = host.reading().translations.iter().map(|translation| translation.ports).collect();
    assert_eq!(ports, [Some((1, 1)), Some((2, 2))]);
    rules("-D");
}

fn a_host_with_saved_rules_boots_upgrades_and_leaves(release: &str, backend: FirewallBackend, version: &str) {
    let deb = package(".deb");
    let debian = Debian::release(release, PACKAGES, true);
    fs::copy(deb, debian.path("agent.deb")).unwrap();
    let felix = PathBuf::from(tools::calico(version, "felix").get_program());
    fs::copy(&felix, debian.path("usr/local/bin").join(felix.file_name().unwrap())).unwrap();
    fs::write(debian.path("etc/systemd/system/test-network.service"), NETWORK).unwrap();
    fs::write(debian.path("etc/systemd/system/test-restore.service"), OWN_UNIT).unwrap();
    let (stage, _typha, gateway) = site::running(version);
    let office = json!({"metadata": {"name": "office", "labels": {"office": "x"}}, "spec": {"nets": [format!("{GATEWAY}/32")]},
        "apiVersion": "crd.projectcalico.org/v1", "kind": "GlobalNetworkSet"});
    stage.world.apply(vec![office]);
    write_policy(&stage, true);
    let mut host = Host { debian, machine: metal::machine() };
    host.boot();

    // Policy allows the last port, and only the host's own firewall shuts it.
    let flavour = backend.name().strip_prefix("iptables-").unwrap();
    let string = stage.enroll(&["db-1", "--interface=eth0", "--label=role=db"]);
    host.sh(&format!(
        "for name in iptables ip6tables; do
           update-alternatives --set $name /usr/sbin/$name-{flavour}; $name -A INPUT -p tcp --dport {} -j DROP
         done
         dpkg -i agent.deb; serval-agent join {string}
         systemctl enable test-network test-restore; systemctl enable --now serval-agent serval-felix",
        PORTS[2]
    ));
    eventually("the policy is in force", || host.sh("ip6tables-save").contains("cali60n:"));
    eventually("the allowed ports are open", || has_open(&host.machine, &PORTS[..2]));
    the_unit_is_confined_and_reads_both_back_ends(&host);

    // The saved rules then go out of date. The sets of IPv6 are in no file that Serval knows.
    host.sh(
        "netfilter-persistent save; cd /etc/iptables; rm ipsets; cp rules.v6 ../mine.v6; : >rules.v6; grep -q cali40n: rules.v4",
    );
    eventually("the sets are remembered", || {
        fs::read_to_string(host.debian.path("var/lib/serval/netfilter/ip-sets"))
            .is_ok_and(|list| list.contains("cali60n:"))
    });
    write_policy(&stage, false);
    eventually("the second port is shut", || has_open(&host.machine, &PORTS[..1]));
    gateway.process.signal(Signal::KILL).unwrap();
    // The stored copy alone must be enough for the units to start.
    host.sh(
        "systemctl stop serval-agent; sed -i /cali40/d /var/lib/serval/netfilter/ip-sets; mv /etc/serval/kubeconfig /",
    );

    host.cut_power();
    let watches = [PORTS[1], PORTS[2]].map(|port| Watch::start(&host.machine, port));
    host.boot();
    host.sh("for unit in test-restore serval-felix; do systemctl is-active $unit; done");
    assert_has(&host.sh("iptables -S INPUT"), &format!("--dport {} -j DROP", PORTS[2]));
    eventually("the allowed port is open", || host.machine.is_open(PORTS[0]));
    eventually("Felix has removed the former sets", || !host.sh("ipset list -name").contains("0n:"));
    let felix = host.reading().felix;
    assert_eq!(felix.iter().map(|rules| (rules.backend, rules.defects.len())).collect::<Vec<_>>(), [(backend, 0); 2]);
    let log = host.sh("journalctl -u serval-felix");
    let has_crashed = ["[PANIC]", "[FATAL]", "panic:"].iter().any(|sign| log.contains(sign));
    assert!(log.contains("Felix's rules are in the kernel") && !has_crashed, "{log}");
    assert_eq!(host.sh(MODES), "755\n711\n700\n700\n");
    host.sh(ASK_THE_BUS);

    // An upgrade mends what an earlier release left, and restarts the unit.
    host.sh("mv /kubeconfig /etc/serval; chmod 700 /run/dbus /run/containerd");
    assert!(host.debian.try_sh(ASK_THE_BUS).is_err());
    let before = host.process("serval-netfilter");
    host.sh(&format!("dpkg -i agent.deb; {ASK_THE_BUS}; systemctl is-active serval-netfilter"));
    assert_eq!(host.sh(MODES), "755\n711\n700\n700\n");
    assert_ne!(host.process("serval-netfilter"), before);
    host.sh("systemctl stop serval-netfilter; dpkg -i agent.deb; systemctl is-active serval-netfilter");

    // The agent does not wait for a unit that never gets ready, nor fail with it.
    let stuck = "[Service]\\nExecStart=\\nExecStart=/bin/sleep infinity\\nTimeoutStartSec=infinity\\n";
    host.sh(&format!(
        "systemctl stop serval-netfilter; cd /run/systemd/system; mkdir serval-netfilter.service.d
         printf '{stuck}' >serval-netfilter.service.d/stuck.conf; systemctl daemon-reload
         timeout 60 systemctl restart serval-agent; test $(systemctl is-active serval-netfilter) = activating
         systemctl stop serval-netfilter; systemctl is-active serval-agent
         rm -r serval-netfilter.service.d; systemctl daemon-reload; systemctl start serval-netfilter"
    ));
    watches.into_iter().for_each(Watch::was_never_open);

    let said = host.sh("netfilter-persistent save; systemctl disable test-restore; serval-agent leave");
    for file in ["rules.v4", "rules.v6", "ipsets"] {
        assert_has(&said, &format!("Took Felix's lines out of /etc/iptables/{file}."));
    }
    assert_eq!(host.sh("find /etc/serval /var/lib/serval -type f"), "");
    assert_eq!(host.process("serval-netfilter"), "0");
    host.cut_power();
    host.boot();
    let firewall = host.sh("iptables-save; ip6tables-save; ipset list");
    assert!(!firewall.contains("cali"), "{firewall}");
    eventually("only the host's own rules are in force", || has_open(&host.machine, &PORTS[..2]));
}

#[test]
#[ignore = "slow, and needs CALICO_BIN, root, rpm, micromamba, mmdebstrap and runc"]
fn debian_12_with_iptables_legacy() {
    a_host_with_saved_rules_boots_upgrades_and_leaves("bookworm", FirewallBackend::Legacy, "3.30");
}

#[test]
#[ignore = "slow, and needs CALICO_BIN, root, rpm, micromamba, mmdebstrap and runc"]
fn debian_12_with_iptables_nft() {
    a_host_with_saved_rules_boots_upgrades_and_leaves("bookworm", FirewallBackend::Nft, "3.33");
}

#[test]
#[ignore = "slow, and needs CALICO_BIN, root, rpm, micromamba, mmdebstrap and runc"]
fn debian_13_with_iptables_legacy() {
    a_host_with_saved_rules_boots_upgrades_and_leaves("trixie", FirewallBackend::Legacy, "3.33");
}

#[test]
#[ignore = "slow, and needs CALICO_BIN, root, rpm, micromamba, mmdebstrap and runc"]
fn debian_13_with_iptables_nft() {
    a_host_with_saved_rules_boots_upgrades_and_leaves("trixie", FirewallBackend::Nft, "3.32");
}
