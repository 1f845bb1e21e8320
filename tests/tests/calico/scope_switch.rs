//! Switching the scope under a running host.

use std::{thread, time::Duration};

use serde_json::json;
use serval_protocol::limits::LINGER_INTERVAL;
use serval_tests::network::GATEWAY;

use crate::{
    metal::{Metal, Watch},
    on_each_calico,
    site::{self, PORTS},
};

/// The rules without their counters, the agent's stamp and the hashes that depend on it, and the sets' members in order.
/// The set of the host's own addresses changes when the kernel has checked its link-local one.
fn firewall(metal: &Metal) -> String {
    metal.sh("{ iptables-legacy-save; iptables-nft-save; } | grep '^-A' | sed -E 's/(cali:|serval-stamp=)[^\" ]*//g'
        ipset save | grep '^add' | grep -v this-host | sort")
}

on_each_calico!(switching_the_scope_drops_no_felix_and_changes_no_firewall);

fn switching_the_scope_drops_no_felix_and_changes_no_firewall(version: &'static str) {
    let (stage, _typha, mut gateway) = site::running(version);
    stage.enroll(&["client", &format!("--address={GATEWAY}"), "--label=role=client"]);
    stage.enroll(&["stranger", "--address=198.51.100.1", "--label=role=other"]);
    let from_clients = |action: &str, port: u16| {
        let source = json!({"selector": "role == 'client'"});
        json!({"action": action, "protocol": "TCP", "source": source, "destination": {"ports": [port]}})
    };
    // The port that is watched would open if the client left its set.
    let others = json!({"action": "Allow", "protocol": "TCP", "destination": {"ports": [PORTS[1]]}});
    let ingress = [from_clients("Allow", PORTS[0]), from_clients("Deny", PORTS[1]), others];
    site::policy(&stage, json!({"types": ["Ingress"], "ingress": ingress}));
    let mut metal = Metal::join(version, &stage.enroll(&["db-1", "--interface=eth0", "--label=role=db"]));
    let _agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);
    let keys = |metal: &Metal| metal.host.status()["keys"].as_u64().unwrap();
    let (whole, before, starts) = (keys(&metal), firewall(&metal), metal.felix_starts);
    assert!(before.contains(&GATEWAY.to_string()), "{before}");

    let watch = Watch::start(&metal.machine, PORTS[1]);
    for scope in ["host", "cluster", "host"] {
        gateway.setup = gateway.setup.set("SCOPE", scope);
        gateway.restart();
        metal.until("the agent has the other stream", |metal| (keys(metal) < whole) == (scope == "host"));
        // Time for Felix to act on what it was sent.
        thread::sleep(LINGER_INTERVAL + Duration::from_secs(1));
        metal.supervise();
        assert_eq!((firewall(&metal), metal.felix_starts), (before.clone(), starts), "{scope}");
    }
    watch.was_never_open();
    site::allow_only(&stage, PORTS[2]);
    metal.wait_for_open(&PORTS[2..]);
}
