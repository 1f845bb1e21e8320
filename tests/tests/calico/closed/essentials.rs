//! Joining opens nothing and cuts nothing, and a closed host keeps only what it needs.

use std::{
    net::{Ipv6Addr, UdpSocket},
    time::Duration,
};

use serde_json::json;
use serval_tests::{
    installed::stage::assert_has,
    network::{Machine, sh},
};

use super::{
    lab::{CLUSTER_PORTS, FOUR, Lab, SERVICES, SIX, SSH, listen, scan, scan_all},
    on_each_firewall,
};
use crate::site;

on_each_firewall!(no_failsafe_passes_the_hosts_own_firewall);

fn no_failsafe_passes_the_hosts_own_firewall(mut lab: Lab) {
    lab.sh("iptables -A INPUT -p tcp -m multiport --dports 22,2379 -j DROP");
    let before = scan(FOUR);
    assert!(!before.contains(&SSH) && before.contains(&2380));
    lab.join(&["--interface=eth0"]);
    lab.metal.until("Felix has written its rules", |metal| metal.rules().contains("cali-fh-eth0"));
    assert_eq!(scan(FOUR), before);

    lab.join(&["--deny", "--update"]);
    lab.until_open(FOUR, &[]);
    lab.until_open(SIX, &[SSH]);
    listen(&CLUSTER_PORTS);
    assert_eq!(lab.metal.machine.inside(|| scan_all(&["192.0.2.1", "2001:db8::1"], &CLUSTER_PORTS)), [].into());

    // The operator's list takes the place of SSH, and does not pass the host's own rules either.
    let list = [SERVICES[0], 2379].map(|port| json!({"protocol": "TCP", "port": port}));
    site::configure(&lab.stage, "default", json!({"failsafeInboundHostPorts": list}));
    lab.until_open(FOUR, &SERVICES[..1]);
    lab.until_open(SIX, &[2379, SERVICES[0]]);
}

on_each_firewall!(a_closed_host_keeps_its_neighbours_its_loopback_and_its_tunnel);

fn a_closed_host_keeps_its_neighbours_its_loopback_and_its_tunnel(mut lab: Lab) {
    // The kernel would otherwise drop these claims by itself.
    lab.sh("for name in accept_local route_localnet; do echo 1 >/proc/sys/net/ipv4/conf/eth0/$name; done");
    let [service, dhcp, dhcp_6] = [SERVICES[1], 68, 546]
        .map(|port| lab.metal.machine.inside(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)).unwrap()));
    let arrives = |socket: &UdpSocket, from: &str| {
        let port = socket.local_addr().unwrap().port();
        let to = if from.starts_with('[') { format!("UDP6-SENDTO:[{SIX}]") } else { format!("UDP4-SENDTO:{FOUR}") };
        sh(&format!("echo ? | socat -u - {to}:{port},ip-transparent,bind={from}"));
        socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
        socket.recv(&mut [0]).is_ok()
    };
    let claims = ["192.0.2.10:999", "[2001:db8::10]:999", "192.0.2.1:53", "192.0.2.1:67", "[2001:db8::1]:547"];
    assert_eq!(claims.map(|from| arrives(&service, from)), [true; 5]);
    lab.sh("conntrack -F");

    lab.allow(&SERVICES[..1], false);
    lab.join(&["--interface=*", "--deny"]);
    lab.metal.until("a denied port is shut", |_| !scan(FOUR).contains(&SERVICES[1]));
    let keeps_everything = |lab: &mut Lab| {
        sh("ip neighbour flush dev bridge0");
        lab.sh("ip neighbour flush all");
        lab.metal.until("IPv6 finds its neighbours", |_| scan(SIX).contains(&SSH));
        let to_itself = lab.metal.machine.inside(|| scan_all(&["127.0.0.1", "::1", FOUR, SIX], &SERVICES));
        assert_eq!(to_itself.len(), 12, "{to_itself:?}");
        assert!(arrives(&dhcp, "192.0.2.1:67") && arrives(&dhcp_6, "[2001:db8::1]:547"));
        assert_eq!(claims.map(|from| arrives(&service, from)), [false; 5]);
    };
    keeps_everything(&mut lab);
    lab.until_open(SIX, &[SSH, SERVICES[0]]);
    assert_has(&lab.stage.ctl(&["policies", "db-1"]), "Serval.essentials");
    assert_has(&lab.explain("192.0.2.1", "db-1", SSH).to_string(), "Serval.essentials");

    // Nor can the policies that come before connection tracking and before NAT take any of that away.
    site::create(&lab.stage, "HostEndpoint", "card", json!({"node": "db-1", "interfaceName": "eth0"}));
    let deny = json!([{"action": "Deny"}]);
    for (name, mut spec) in [
        ("default.early", json!({"preDNAT": true, "types": ["Ingress"]})),
        ("default.untracked", json!({"doNotTrack": true, "types": ["Ingress", "Egress"], "egress": deny})),
    ] {
        (spec["selector"], spec["applyOnForward"], spec["ingress"]) = (json!("all()"), json!(true), deny.clone());
        site::create(&lab.stage, "GlobalNetworkPolicy", name, spec);
    }
    lab.stage.ctl(&["wait"]);
    lab.gateway.restart();
    lab.metal.felix = None;
    lab.until_listed("InSync", "closed");
    keeps_everything(&mut lab);
}

on_each_firewall!(a_router_that_sees_one_direction_keeps_routing);

fn a_router_that_sees_one_direction_keeps_routing(mut lab: Lab) {
    // The stranger reaches the server directly, and the server answers through the host.
    let [router, _] = lab.add_card(1);
    let server = Machine::bare(1, &[SERVICES[0]]);
    lab.sh("echo 1 >/proc/sys/net/ipv4/ip_forward; echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects");
    server.inside(|| sh(&format!("ip route add 198.51.1.0/24 via {FOUR}")));
    let answers = || {
        let connect = format!("socat -u TCP:{}:{},bind=198.51.1.1,connect-timeout=1 -", server.address, SERVICES[0]);
        sh(&format!("{connect} && echo yes || true")).contains("yes")
    };
    assert!(answers() && !scan(&router).is_empty());
    lab.join(&["--interface=*"]);
    lab.metal.until("Felix has written its rules", |metal| metal.rules().contains("cali-fh-any"));
    assert!(answers());
}
