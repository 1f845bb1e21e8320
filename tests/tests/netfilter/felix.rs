//! Chains with Felix's names and shape, whole and damaged. The `calico` suite reads those of real Felix.

use std::{collections::BTreeSet, fs};

use serval_netfilter::{FelixRules, FirewallBackend};
use serval_tests::{network::sh, process::run, tools};

use crate::Kernel;

const HOOKS: [(&str, &[&str]); 3] = [
    ("filter", &["INPUT", "FORWARD", "OUTPUT"]),
    ("mangle", &["PREROUTING", "POSTROUTING"]),
    ("raw", &["PREROUTING", "OUTPUT"]),
];

const ENDPOINTS: &str = "\
-A cali-INPUT -j cali-from-host-endpoint
-A cali-from-host-endpoint -i eth+ -g cali-from-host-endpoint-e
-A cali-from-host-endpoint -g cali-fh-any-interface-at-all
-A cali-from-host-endpoint-e -i eth0 -g cali-fh-eth0
-A cali-from-host-endpoint-e -i eth01 -g cali-fh-eth01
-A cali-fh-any-interface-at-all -j DROP
-A cali-fh-eth01 -j REJECT
-A cali-fh-eth0 -j cali-gi-staged
-A cali-fh-eth0 -j cali-gi-enforced
-A cali-fh-eth0 -m mark --mark 1 -j RETURN
-A cali-fh-eth0 -j DROP
-A cali-gi-enforced -j cali-pi-db
-A cali-pi-db -p tcp -m comment --comment serval-stamp=c0ffee -m comment --comment serval-stamp=nothex -j RETURN
-A cali-pi-unused -m comment --comment serval-stamp=dead -j RETURN
";

/// The input for `iptables-restore`.
pub fn saved() -> String {
    let mut saved = String::new();
    for (table, hooks) in HOOKS {
        let hook = |hook| format!("-A {hook} -j cali-{hook}\n-A cali-{hook} -m mark --mark 1 -j RETURN\n");
        let rules = hooks.iter().map(hook).collect::<String>() + if table == "filter" { ENDPOINTS } else { "" };
        let chains: BTreeSet<_> = rules.split_whitespace().filter(|word| word.starts_with("cali-")).collect();
        saved += &format!("*{table}\n");
        saved.extend(chains.iter().map(|chain| format!(":{chain} - [0:0]\n")));
        for line in rules.lines() {
            let (chain, rest) = line["-A ".len()..].split_once(' ').unwrap();
            saved += &format!("-A {chain} -m comment --comment \"cali:hash\" {rest}\n");
        }
        saved += "COMMIT\n";
    }
    saved
}

fn names(names: &[&str]) -> BTreeSet<String> {
    names.iter().map(|name| name.to_string()).collect()
}

fn each_damage_is_named(flavour: &str, backend: FirewallBackend) {
    let every = ["*", "eth0", "eth01"];
    let ahead = "a foreign rule in filter INPUT may accept packets ahead of cali-INPUT";
    let cases: [(&str, &[&str], &[&str]); 16] = [
        ("-A INPUT -j ACCEPT", &[], &every),
        ("-I INPUT -s $ADDRESS -j DROP", &[], &every),
        ("-N ban; $T -A ban -j RETURN; $T -I INPUT -j ban", &[], &every),
        ("-P INPUT DROP; $T -I INPUT -p tcp -j RETURN", &[], &every),
        ("-I INPUT -p tcp -j RETURN", &[ahead], &every),
        ("-N mine; $T -A mine -p tcp -j ACCEPT; $T -I INPUT -j mine", &[ahead], &every),
        ("-I INPUT -i eth0 -j ACCEPT", &[ahead], &["*", "eth01"]),
        ("-I INPUT -j ACCEPT", &[ahead], &[]),
        ("-D INPUT 1", &["filter INPUT does not lead to cali-INPUT"], &[]),
        ("-R FORWARD 1 -p tcp -j cali-FORWARD", &["filter FORWARD does not lead to cali-FORWARD"], &every),
        ("-t raw -F OUTPUT", &["raw OUTPUT does not lead to cali-OUTPUT"], &every),
        ("-F cali-fh-eth0", &["filter cali-fh-eth0 is empty"], &["*", "eth01"]),
        ("-F cali-gi-enforced", &["filter cali-gi-enforced is empty"], &every),
        ("-D cali-fh-eth0 4", &["filter cali-fh-eth0 has lost its final drop"], &every),
        ("-D cali-from-host-endpoint-e 2", &["nothing leads to filter cali-fh-eth01"], &["*", "eth0"]),
        ("-I cali-pi-db -p udp -j ACCEPT", &["a foreign rule in filter cali-pi-db may accept packets"], &every),
    ];
    for (program, address, ipv6) in [("iptables", "10.0.0.1", false), ("ip6tables", "fd00::1", true)] {
        let mut kernel = Kernel::new();
        let program = format!("{program}-{flavour}");
        let restore = |kernel: &Kernel| {
            kernel.load(&format!("{program} -P INPUT ACCEPT; {program}-restore"), &saved());
        };
        restore(&kernel);
        let whole = FelixRules {
            backend,
            ipv6,
            is_hooked: true,
            defects: Vec::new(),
            interfaces: names(&every),
            stamps: names(&["c0ffee"]),
        };
        assert_eq!(kernel.read().felix, [whole]);
        for (damage, defects, interfaces) in cases {
            sh(&format!("T={program} ADDRESS={address}; $T {damage}"));
            let found = kernel.read().felix.remove(0);
            assert_eq!(found.defects, defects, "{program} {damage}");
            assert_eq!(found.interfaces, names(interfaces), "{program} {damage}");
            restore(&kernel);
        }
        sh(&format!("{program} -F"));
        let flushed = kernel.read().felix.remove(0);
        assert!(!flushed.is_hooked && flushed.stamps.is_empty() && flushed.defects.len() == 3, "{flushed:?}");
    }
}

#[needs::test(root, "iptables-legacy")]
fn each_damage_is_named_in_iptables_legacy() {
    each_damage_is_named("legacy", FirewallBackend::Legacy);
}

#[needs::test(root, "iptables-nft")]
fn each_damage_is_named_in_iptables_nft() {
    each_damage_is_named("nft", FirewallBackend::Nft);
}

#[needs::test(root, "nft")]
fn nftables_mode_is_read_and_a_dormant_table_enforces_nothing() {
    let mut kernel = Kernel::new();
    let mut table = "table ip calico {
        chain filter-cali-fh-eth0 { tcp dport { 1, 2 } return comment \"cali:hash; serval-stamp=c0ffee Policy db\"
            counter drop comment \"cali:hash;\"; }
        chain filter-cali-INPUT { iifname \"eth0\" goto filter-cali-fh-eth0 comment \"cali:hash;\"; }\n"
        .to_owned();
    for (layer, hook) in HOOKS.iter().flat_map(|(layer, hooks)| hooks.iter().map(move |hook| (layer, hook))) {
        table += &format!(
            "chain {layer}-cali-{hook} {{ continue comment \"cali:hash;\"; }}
            chain {layer}-{hook} {{ type filter hook {} priority 0; counter jump {layer}-cali-{hook}; }}\n",
            hook.to_lowercase()
        );
    }
    kernel.load("nft -f -", &(table + "}"));
    let whole = FelixRules {
        backend: FirewallBackend::Native,
        ipv6: false,
        is_hooked: true,
        defects: Vec::new(),
        interfaces: names(&["eth0"]),
        stamps: names(&["c0ffee"]),
    };
    assert_eq!(kernel.read().felix, [whole]);
    sh("nft insert rule ip calico filter-INPUT tcp dport vmap { 1 : drop, 2 : accept }");
    let ahead = "a foreign rule in filter INPUT may accept packets ahead of cali-INPUT";
    assert_eq!(kernel.read().felix[0].defects, [ahead]);
    sh("nft 'add table ip calico { flags dormant; }'");
    let dormant = kernel.read().felix.remove(0);
    assert!(!dormant.is_hooked && dormant.interfaces.is_empty() && dormant.stamps.is_empty(), "{dormant:?}");
}

#[needs::test(root, "iptables-legacy", "iptables-nft")]
fn felix_is_kept_in_the_back_end_that_has_its_hooked_rules() {
    let kernel = Kernel::new();
    let file = tempfile::NamedTempFile::new().unwrap();
    let kept = || {
        let mut command = tools::serval("serval-agent");
        run(command.arg("keep-dataplane").arg("--dataplane-file").arg(file.path())).unwrap();
        fs::read_to_string(&file).unwrap()
    };
    assert_eq!(kept(), "");
    kernel.load("iptables-legacy-restore", &saved());
    assert_eq!(kept(), "FELIX_NFTABLESMODE=Disabled\nFELIX_IPTABLESBACKEND=legacy\n");
    kernel.load("iptables-nft-restore", &saved());
    assert_eq!(kept(), "FELIX_NFTABLESMODE=Disabled\n");
    sh("iptables-legacy -F");
    assert_eq!(kept(), "FELIX_NFTABLESMODE=Disabled\nFELIX_IPTABLESBACKEND=nft\n");
}
