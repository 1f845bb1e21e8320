//! Which hosts get the Nodes, and when.

use serde_json::json;

use super::cases::{Pair, index_of, scope, steps, v1};
use crate::{FelixNeeds, Index};

fn cluster() -> Index<Pair> {
    index_of([
        ("/calico/resources/v3/projectcalico.org/nodes/n".into(), "{}".into()),
        ("/calico/v1/host/n/bird_ip".into(), "10.0.0.1".into()),
    ])
}

fn pool(cidr: &str, mode: &str) -> Pair {
    let version = if cidr.contains(':') { 6 } else { 4 };
    v1(&format!("ipam/v{version}/pool/pool"), json!({"cidr": cidr, mode: "cross-subnet"}))
}

fn setting(path: &str, value: &str) -> Pair {
    (format!("/calico/v1/{path}"), value.into())
}

#[test]
fn the_nodes_go_where_a_pool_or_a_setting_puts_them_into_the_firewall() {
    let ipip = pool("10.0.0.0/16", "ipip_mode");
    let ipip_off = setting("config/IpInIpEnabled", "false");
    for (records, with_tunnels_off, if_unstated) in [
        (vec![pool("10.0.0.0/16", "other")], false, false),
        (vec![ipip.clone()], false, true),
        (vec![pool("10.0.0.0/16", "vxlan_mode"), ipip_off.clone()], false, true),
        (vec![pool("fd00::/48", "vxlan_mode"), setting("config/VXLANEnabled", "false")], true, true),
        (vec![ipip.clone(), ipip_off.clone()], false, false),
        (vec![ipip.clone(), setting("host/h/config/ipinipenabled", "No")], false, false),
        (vec![ipip.clone(), setting("host/other/config/IpInIpEnabled", "false")], false, true),
        (vec![ipip, ipip_off, setting("host/h/config/IpInIpEnabled", "none")], false, true),
        (vec![setting("config/VXLANEnabled", "true")], false, true),
        (vec![setting("host/h/config/NATOutgoingExclusions", "IPPoolsAndHostIPs")], true, true),
        (vec![setting("config/NATOutgoingExclusions", "IPPoolsOnly")], false, false),
        (vec![v1("ipam/v4/pool/pool", json!(7))], true, true),
    ] {
        let found = [FelixNeeds::TunnelsOff, FelixNeeds::Unstated, FelixNeeds::Nodes].map(|felix| {
            let mut index = cluster();
            assert_eq!(index.apply(records.clone()), []);
            let (h, _) = index.attach("h", felix);
            scope(&index, h).starts_with(&["n", "bird_ip"])
        });
        assert_eq!(found, [with_tunnels_off, if_unstated, true], "{records:?}");
    }
}

#[test]
fn the_nodes_come_before_the_pool_that_needs_them_and_leave_well_after_it() {
    let mut index = cluster();
    let (h, _) = index.attach("h", FelixNeeds::Unstated);
    let (pinned, _) = index.attach("i", FelixNeeds::TunnelsOff);
    let runs = index.apply([pool("10.0.0.0/16", "ipip_mode")]);
    assert_eq!(steps(&runs, h), ["+n", "+bird_ip", "+pool"]);
    assert_eq!(steps(&runs, pinned), ["+pool"]);
    assert_eq!(steps(&index.apply([setting("ipam/v4/pool/pool", "")]), h), ["-pool"]);
    assert_eq!([(); 2].map(|()| steps(&index.release(), h)), [&[][..], &["-n", "-bird_ip"]]);
}

#[test]
fn the_clients_of_one_name_all_get_what_any_of_them_needs() {
    let mut index = cluster();
    let (h, _) = index.attach("h", FelixNeeds::TunnelsOff);
    let (_, runs) = index.attach("h", FelixNeeds::Nodes);
    assert_eq!(steps(&runs, h), ["+n", "+bird_ip"]);
    assert_eq!(index.attach("h", FelixNeeds::Nodes), (h, vec![]));
    index.detach(h, FelixNeeds::Nodes);
    assert!(!index.is_lingering());
    index.detach(h, FelixNeeds::Nodes);
    assert_eq!([(); 2].map(|()| steps(&index.release(), h)), [&[][..], &["-n", "-bird_ip"]]);
}
