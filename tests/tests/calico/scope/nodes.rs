//! The Nodes reach a scoped firewall whenever pools or settings put them into the whole stream's. Felix restarts for each
//! such change, so they are no part of the seeded ones.

use std::{thread::sleep, time::Duration};

use serde_json::{Value, json};
use serval_tests::process::PATIENCE;

use super::{
    SETTINGS,
    changes::{calico, object},
    kernel, start_scoping, within,
};
use crate::world::{Way, World};

fn the_nodes_come_and_go(version: &str) {
    let mut world = World::unscoped(version, "epoll");
    world.run_typha(version);
    // One host with the agent's settings, and one that leaves tunnels to the cluster.
    let start = |world: &World| {
        [("pinned", &SETTINGS[..1]), ("following", &SETTINGS)]
            .map(|(name, settings)| world.start_felix(version, Way::Tunnel, world.machine(), name.into(), settings))
    };
    let [whole_pinned, whole_following] = start(&world);
    let _scoping = start_scoping(&mut world);
    let [pinned, following] = start(&world);
    let mut pairs = [[whole_pinned, pinned], [whole_following, following]];

    let pool = |name, spec: Value| calico("IPPool", None, name, json!({}), spec);
    let v4 = |field: &str, value: Value| pool("v4", json!({"cidr": "10.20.0.0/16", field: value}));
    let v6 = |mode| pool("v6", json!({"cidr": "fd20::/48", "vxlanMode": mode}));
    let setting = |spec| calico("FelixConfiguration", None, "default", json!({}), spec);
    // Each with whether the Nodes are then in the firewall of each kind of host.
    let mut steps = vec![
        (v4("ipipMode", "Always".into()), [false, true]),
        (setting(json!({"ipipEnabled": false})), [false, false]),
        (v4("vxlanMode", "Always".into()), [false, true]),
        (v4("natOutgoing", true.into()), [false, false]),
        (v6("Always"), [true, true]),
        (v6("Never"), [false, false]),
    ];
    if version != "3.30" {
        steps.push((setting(json!({"natOutgoingExclusions": "IPPoolsAndHostIPs"})), [true, true]));
    }
    for (turn, (change, expected)) in (1..).zip(steps) {
        let addresses = [format!("10.7.0.{turn}"), format!("fd07::{turn}")];
        let annotations = json!({
            "projectcalico.org/IPv4Address": format!("{}/16", addresses[0]),
            "projectcalico.org/IPv6Address": format!("{}/64", addresses[1]),
            "projectcalico.org/IPv4VXLANTunnelAddr": "10.20.0.1",
            "projectcalico.org/IPv6VXLANTunnelAddr": "fd20::1",
        });
        object("/api/v1/nodes", "node", json!({"metadata": {"annotations": annotations}}))
            .write(&world.site.cluster.api);
        let what = change.write(&world.site.cluster.api);

        let mut firewalls = Vec::new();
        let is_settled = within(PATIENCE, || {
            sleep(Duration::from_millis(200));
            pairs.iter_mut().flatten().for_each(|host| host.supervise());
            firewalls = Vec::from_iter(pairs.iter().map(|pair| pair.each_ref().map(kernel::firewall)));
            firewalls.iter().zip(expected).all(|([whole, scoped], has_nodes)| {
                let names_nodes = |line: &String| line.contains("all-hosts-net") || line.contains("all-vxlan-net");
                let has_address = |line: &String| addresses.iter().any(|address| line.ends_with(address));
                whole == scoped
                    && if has_nodes { whole.iter().any(has_address) } else { !whole.iter().any(names_nodes) }
            })
        });
        let differing = Vec::from_iter(firewalls.iter().map(kernel::differences));
        assert!(is_settled, "after {what}, the Nodes are not in {expected:?}, or the kernels differ in {differing:#?}");
    }
}

#[needs::test(calico)]
fn felix_3_30_has_the_nodes_in_its_scope_whenever_its_firewall_has() {
    the_nodes_come_and_go("3.30");
}

#[needs::test(calico)]
fn felix_3_32_has_the_nodes_in_its_scope_whenever_its_firewall_has() {
    the_nodes_come_and_go("3.32");
}

#[needs::test(calico)]
fn felix_3_33_has_the_nodes_in_its_scope_whenever_its_firewall_has() {
    the_nodes_come_and_go("3.33");
}
