//! A host that has no IPv4 address but loopback.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use serde_json::json;
use serval_tests::{installed::stage::assert_has, network};

use crate::{
    metal::Metal,
    site::{self, PORTS},
};

#[needs::test(calico)]
fn a_host_joins_and_enforces_on_ipv6_alone() {
    let (stage, endpoint) = (site::cluster("3.32"), "[2001:db8::1]:8449".parse().unwrap());
    network::sh("ip address add 2001:db8::1/64 dev bridge0 nodad");
    let _typha = site::typha(&stage, "3.32", 5473);
    stage.declare(endpoint);
    let mut gateway = site::gateway(&stage, endpoint);
    let mut metal = Metal::new("3.32");
    metal.sh("ip -4 address flush dev eth0; ip address add 2001:db8::7/64 dev eth0 nodad");
    let ports = PORTS.map(|port| SocketAddr::new("2001:db8::7".parse().unwrap(), port));
    let _listeners = metal.machine.inside(|| ports.map(|address| TcpListener::bind(address).unwrap()));
    metal.run(&["join", &stage.enroll(&["db-1", "--address=2001:db8::7", "--label=role=db"])]).unwrap();
    let _agent = metal.agent();

    for open in &PORTS[..2] {
        let discovery = json!({"action": "Allow", "protocol": "ICMPv6", "ipVersion": 6});
        let ingress = json!([discovery, {"action": "Allow", "protocol": "TCP", "destination": {"ports": [open]}}]);
        site::policy(&stage, json!({"types": ["Ingress", "Egress"], "ingress": ingress, "egress": [discovery]}));
        let is_open = |address: &SocketAddr| TcpStream::connect_timeout(address, Duration::from_millis(250)).is_ok();
        metal.until("only that port is open", |_| ports.iter().all(|it| is_open(it) == (it.port() == *open)));
        assert_has(&metal.run(&["doctor"]).unwrap(), "ok    firewall");
        gateway.restart();
    }
}
