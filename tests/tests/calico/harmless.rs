//! Joining and leaving change nothing on a host but Felix's own rules.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use serde_json::json;
use serval_tests::{
    installed::stage::assert_has,
    network::{self, GATEWAY},
    process::eventually,
};

use crate::{
    metal::{Metal, Watch, has_open},
    on_each_calico,
    site::{self, PORTS},
};

/// The unit keeps Felix from this one, and `leave` puts it back where Felix ran without the unit.
const ACCOUNTING: &str = "nf_conntrack_acct";
/// The host's and the cluster's ends of a VXLAN link of the host's own. The addresses lie in one of the pools.
const OVERLAY: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 2, 0, 2), Ipv4Addr::new(10, 2, 0, 1)];

/// Sysctls, `ip rule`s, routes, links and addresses, a line each.
fn network_state(metal: &Metal) -> Vec<String> {
    let sysctls = "grep -rs . /proc/sys/net | grep -v nf_conntrack_count";
    let lists = "for v in -4 -6; do ip $v rule; ip $v route show table all; ip $v -br address; done; ip -o link";
    metal.sh(&format!("{sysctls}; {lists}")).lines().map(str::to_owned).collect()
}

fn firewall(metal: &Metal) -> String {
    let saves =
        "for save in iptables-legacy-save iptables-nft-save ip6tables-legacy-save ip6tables-nft-save; do $save; done";
    metal.sh(&format!(
        "{{ {saves}; ipset list -name; nft list tables; }} | grep -e '^-A' -e cali -e '^own' -e 'inet own'"
    ))
}

/// Whether a packet of the IPIP protocol gets through the host's firewall. The kernel need not have that tunnel.
fn takes_ipip(metal: &Metal) -> bool {
    let count = || metal.sh("nft list counter inet own ipip");
    let before = count();
    network::sh(&format!("echo 12345678901234567890 | socat -u - IP4-SENDTO:{}:4", metal.machine.address));
    count() != before
}

on_each_calico!(joining_and_leaving_leave_the_host_as_it_was);

fn joining_and_leaving_leave_the_host_as_it_was(version: &'static str) {
    let (stage, _typha, _gateway) = site::running(version);
    site::add_pools(&stage);
    site::patch(
        &stage,
        "felixconfigurations",
        "default",
        json!({
            "nftablesMode": "Enabled",
            "ipForwarding": "Enabled",
            "ipipEnabled": true,
            "vxlanEnabled": true,
            "ipv6Support": false,
            "chainInsertMode": "Append",
            "interfacePrefix": "eth",
            "routeTableRanges": [{"min": 1, "max": 20}],
            "wireguardHostEncryptionEnabled": true,
            "wireguardInterfaceName": "own0",
            "healthEnabled": true,
            "prometheusMetricsEnabled": true,
        }),
    );
    let mut metal = Metal::new(version);
    metal.hide(&["nft"]);
    let [near, far] = OVERLAY;
    let vxlan = |address, remote| {
        format!(
            "ip link add own0 up type vxlan id 7 dstport 4789 remote {remote}; ip address add {address}/24 dev own0"
        )
    };
    network::sh(&vxlan(far, metal.machine.address));
    metal.sh(&vxlan(near, GATEWAY));
    metal.sh(&format!(
        "ip rule add from 198.51.100.0/24 lookup 1; ip route add default via {GATEWAY} table 1
        ip -6 rule add from 2001:db8::/32 lookup 2; ip route add 10.1.5.0/26 via {GATEWAY}
        ipset create own hash:ip; iptables-legacy -A INPUT -p tcp --dport {} -j DROP
        nft 'add table inet own; add counter inet own ipip; add chain inet own last {{ type filter hook input priority 900; }}'
        nft add rule inet own last ip protocol 4 counter name ipip",
        PORTS[2],
    ));
    let _service = metal.machine.inside(|| TcpListener::bind((near, PORTS[0])).unwrap());
    let carries_tunnels = |metal: &Metal| {
        TcpStream::connect_timeout(&SocketAddr::from((near, PORTS[0])), Duration::from_secs(2)).is_ok()
            && takes_ipip(metal)
    };
    metal
        .machine
        .inside(|| eventually("its addresses have settled", || !network::sh("ip -6 address").contains("tentative")));
    let (before, own_rules) = (network_state(&metal), firewall(&metal));
    let changes = |metal: &Metal| {
        let now = network_state(metal);
        let differing =
            before.iter().filter(|line| !now.contains(line)).chain(now.iter().filter(|line| !before.contains(line)));
        differing.cloned().collect::<Vec<_>>()
    };
    assert!(carries_tunnels(&metal) && has_open(&metal.machine, &PORTS[..2]));

    metal.run(&["join", &stage.enroll(&["db-1", "--interface=*", "--label=role=db"])]).unwrap();
    let agent = metal.agent();
    metal.until("the doctor is content", |metal| metal.run(&["doctor"]).is_ok());
    // Felix has been through all of its dataplane once the next change has arrived.
    let deny = json!({"action": "Deny", "protocol": "TCP", "destination": {"ports": [PORTS[1]]}});
    site::policy(&stage, json!({"types": ["Ingress"], "ingress": [deny, {"action": "Allow"}]}));
    metal.wait_for_open(&PORTS[..1]);
    assert_eq!(changes(&metal).into_iter().filter(|line| !line.contains(ACCOUNTING)).collect::<Vec<_>>(), [""; 0]);
    assert!(carries_tunnels(&metal));
    assert_has(&metal.sh("ip6tables-legacy-save; ip6tables-nft-save"), "cali-fh-any-interface");
    // This suite's own process is called calico too.
    let (listening, own) = (metal.sh("ss -Hltnp"), format!("pid={},", std::process::id()));
    assert!(!listening.lines().any(|line| line.contains("calico") && !line.contains(&own)), "{listening}");
    let log = metal.felix.as_ref().unwrap().log();
    assert!(!log.contains("Replacing invalid value") && metal.felix_starts == 1, "{log}");

    // The operator's own setting beats the agent's, and a typo changes nothing.
    let overrides = metal.host.path("etc/felix.override.env");
    fs::write(&overrides, "FELIX_HEALTHENABLED=\r\nFELIX_HEALTHPORT=9200\r\n").unwrap();
    metal.until("Felix has the cluster's setting and the operator's", |metal| metal.sh("ss -Hltn").contains(":9200"));
    fs::write(&overrides, "FELIX_HEALTHPORT: 9300").unwrap();
    metal.until("the typo is named", |metal| metal.report(&["status"]).0.contains("is not NAME=value"));
    assert_eq!((metal.host.felix_env()["FELIX_HEALTHPORT"].as_str(), metal.felix_starts), ("9200", 2));

    assert_has(&metal.run(&["leave"]).unwrap_err(), "Felix is still running");
    metal.felix = None;
    assert_has(&metal.run(&["leave"]).unwrap_err(), "the agent is still running");
    drop(agent);
    assert_has(&metal.run(&["leave"]).unwrap(), "servalctl revoke db-1");
    assert_eq!(changes(&metal), [""; 0]);
    assert_eq!(firewall(&metal), own_rules);
    assert!(carries_tunnels(&metal) && has_open(&metal.machine, &PORTS[..2]));
    let files: Vec<_> = metal.host.snapshot().into_keys().filter(|path| !path.is_dir()).collect();
    assert_eq!(files, [overrides]);
    assert_has(&metal.run(&["leave"]).unwrap(), "nothing to remove");
}

on_each_calico!(a_change_of_dataplane_waits_for_a_boot);

fn a_change_of_dataplane_waits_for_a_boot(version: &'static str) {
    let (stage, _typha, _gateway) = site::running(version);
    site::allow_only(&stage, PORTS[0]);
    let mut metal = Metal::new(version);
    metal.run(&["join", &stage.enroll(&["db-1", "--interface=*", "--label=role=db"])]).unwrap();
    let overrides = metal.host.path("etc/felix.override.env");
    fs::write(&overrides, "FELIX_NFTABLESMODE=Enabled\n").unwrap();
    let mut agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);
    assert_has(&metal.run(&["doctor"]).unwrap(), "ok    firewall");
    assert!(!agent.log().contains("no upstream connection") && metal.felix_starts == 1, "{}", agent.log());

    let dataplanes = |metal: &Metal| {
        let iptables = metal.sh("iptables-legacy-save; iptables-nft-save");
        (iptables.contains("cali-INPUT"), metal.sh("nft list tables").contains("table ip calico"))
    };
    for (text, before, [old, new]) in [
        ("", (false, true), [PORTS[0], PORTS[1]]),
        ("FELIX_NFTABLESMODE=Enabled\n", (true, false), [PORTS[1], PORTS[0]]),
    ] {
        metal.wait_for_open(&[old]);
        let (watch, starts) = (Watch::start(&metal.machine, PORTS[2]), metal.felix_starts);
        fs::write(&overrides, text).unwrap();
        metal.until("Felix has restarted", |metal| metal.felix_starts > starts);
        site::allow_only(&stage, new);
        metal.wait_for_open(&[new]);
        watch.was_never_open();
        assert_eq!(dataplanes(&metal), before);

        metal.reboot(agent);
        agent = metal.agent();
        metal.wait_for_open(&[new]);
        assert_eq!(dataplanes(&metal), (before.1, before.0));
    }

    metal.felix = None;
    drop(agent);
    metal.hide(&["iptables-legacy", "iptables-nft", "nft"]);
    assert_has(&metal.run(&["leave"]).unwrap_err(), "cannot remove Felix's rules");
    metal.mounts.clear();
    metal.run(&["leave"]).unwrap();
    assert!(!metal.sh("iptables-legacy-save; nft list ruleset").contains("cali"));
}
