//! Rules that were saved on a joined host, at a boot and after `leave`. The `calico` suite does this under systemd.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use rustix::process::Signal;
use serval_tests::{network::sh, process::run, tools};

use crate::{Kernel, felix::saved, service::Service};

const OWN: &str = "-A INPUT -p tcp -m tcp --dport 22 -j DROP\n";

/// Felix's rules, with some that name these sets, and one of the host's own.
fn saved_with(sets: &[&str]) -> String {
    let rules: String = sets.iter().map(|set| format!("-A cali-pi-db -m set --match-set {set} src,src\n")).collect();
    saved().replacen("COMMIT\n", &format!("{rules}{OWN}COMMIT\n"), 1)
}

/// Each set's name, type and family, and its capacity.
fn sets() -> String {
    sh("ipset save | cut -d ' ' -f 2,3,5,9 | sort")
}

#[needs::test(root, sandbox, "setpriv", "ipset", "iptables-legacy", "iptables-nft")]
fn the_sets_that_saved_rules_name_exist_once_it_listens() {
    let kernel = Kernel::new();
    let service = Service::new();
    fs::create_dir_all(service.path("etc/iptables")).unwrap();
    fs::create_dir_all(service.path("etc/sysconfig")).unwrap();
    let ipv4 = saved_with(&["cali40s:a_-B", "cali40n:a", "cali40svcnoport:a", "cali40this-host"]);
    let ipv6 = saved_with(&["cali60svc:a"]);
    let saved_sets = "create cali40s:a_-B hash:net family inet hashsize 1024 maxelem 99\ncreate mine hash:ip\n";
    fs::write(service.path("etc/iptables/rules.v4"), &ipv4).unwrap();
    fs::write(service.path("etc/sysconfig/ip6tables"), &ipv6).unwrap();
    fs::write(service.path("etc/iptables/ipsets"), saved_sets).unwrap();

    let _process = service.start();
    let expected = "cali40n:a hash:ip,port inet 1048576\ncali40s:a_-B hash:net inet 99\n\
        cali40svcnoport:a hash:net inet 1048576\ncali40this-host hash:ip inet 1048576\n\
        cali60svc:a hash:ip,port inet6 1048576\n";
    assert_eq!(sets(), expected);
    kernel.load("ipset restore -exist", saved_sets);
    for flavour in ["legacy", "nft"] {
        kernel.load(&format!("iptables-{flavour}-restore"), &ipv4);
        kernel.load(&format!("ip6tables-{flavour}-restore"), &ipv6);
    }
}

#[needs::test(root, sandbox, "setpriv", "ipset")]
fn the_sets_that_it_has_seen_come_back_empty_and_the_list_is_not_written_again() {
    let service = Service::new();
    let list = service.path("state/netfilter/ip-sets");
    let boot = |script: &str| {
        let _kernel = Kernel::new();
        let mut process = service.start();
        let found = sets();
        sh(script);
        process.signal(Signal::TERM).unwrap();
        assert!(process.wait().unwrap().success());
        found
    };
    let felix = "ipset create cali40s:a hash:ip maxelem 77; ipset add cali40s:a 10.0.0.1; ipset create mine hash:ip";
    assert_eq!(boot(felix), "");
    let written = fs::metadata(&list).unwrap().ino();
    assert_eq!(boot("ipset destroy"), "cali40s:a hash:ip inet 77\n");
    assert_eq!(fs::metadata(&list).unwrap().ino(), written);

    fs::write(&list, fs::read_to_string(&list).unwrap().replace("sets 1", "sets 2")).unwrap();
    assert_eq!(boot("true"), "");
}

#[needs::test(root, sandbox, "ipset", "iptables-legacy", "iptables-nft")]
fn after_leave_the_saved_firewall_loads_without_felix() {
    let kernel = Kernel::new();
    let service = Service::new();
    let saved = saved_with(&["cali40s:a"]);
    fs::create_dir_all(service.path("etc/iptables")).unwrap();
    fs::create_dir_all(service.path("state/netfilter")).unwrap();
    fs::write(service.path("state/netfilter/ip-sets"), "").unwrap();
    fs::create_dir(service.path("state/logs-1")).unwrap();
    fs::write(service.path("state/logs-1/0.flows"), "").unwrap();
    fs::write(service.path("etc/mine"), &saved).unwrap();
    sh(&format!("cd {}; chmod 640 mine; ln -s ../mine iptables/rules.v4", service.path("etc").display()));

    // It is process 1, so the files are those of its network.
    let mut leave = Command::new("unshare");
    leave.args(["--pid", "--fork", "--mount-proc", "sh", "-ec", "mount --bind etc /etc; exec \"$0\" leave"]);
    leave.arg(tools::serval("serval-agent").get_program()).current_dir(&service.dir);
    let said = run(leave.env("SERVAL_STATE_DIR", "state").env("SERVAL_RUNTIME_DIR", "run")).unwrap();
    assert!(said.contains("Took Felix's lines out of /etc/iptables/rules.v4."), "{said}");

    assert_eq!(fs::read_to_string(service.path("etc/iptables/rules.v4.with-felix")).unwrap(), saved);
    assert_eq!(fs::metadata(service.path("etc/mine")).unwrap().mode() & 0o777, 0o640);
    assert!(!service.path("state/netfilter/ip-sets").exists() && !service.path("state/logs-1").exists());
    kernel.load("iptables-nft-restore", &fs::read_to_string(service.path("etc/mine")).unwrap());
    assert_eq!(sh("iptables-nft-save | grep -e cali -e ^-A"), OWN);
}

#[needs::test(root, "iptables-legacy", "iptables-nft")]
fn the_network_does_not_take_restored_rules_for_felixs_first() {
    for flavour in ["legacy", "nft"] {
        let kernel = Kernel::new();
        let dir = tempfile::TempDir::new().unwrap();
        let agent = |arguments: &[&str]| run(tools::serval("serval-agent").current_dir(&dir).args(arguments));
        let restore = format!("iptables-{flavour}-restore");
        kernel.load(&restore, &saved());
        agent(&["keep-dataplane", "--dataplane-file=kept"]).unwrap();
        assert!(agent(&["await-rules", "--rules-timeout=100ms"]).unwrap_err().contains("has written no rules"));

        // As Felix would write them. A later start of Felix finds its own rules.
        kernel.load(&restore, &saved());
        agent(&["keep-dataplane", "--dataplane-file=kept"]).unwrap();
        agent(&["await-rules", "--rules-timeout=100ms"]).unwrap();
    }
}
