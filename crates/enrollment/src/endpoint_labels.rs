//! The labels of a HostEndpoint that its host's agent acts on. Typha passes no annotation on.

use std::net::IpAddr;

/// With [`FORWARDING_CLOSED`], the host drops what it would forward, unless a policy with `applyOnForward` allows it.
pub const FORWARDING_LABEL: &str = "serval/forwarding";
pub const FORWARDING_CLOSED: &str = "closed";
/// The host is a router. To the agent this is the same as no label, and commands leave it as it is.
pub const FORWARDING_OPEN: &str = "open";

/// A label that starts so names one of the endpoint's `expectedIPs` that moves between hosts.
pub const FLOATING_LABEL_PREFIX: &str = "floating.serval/";

/// The key of that label. A key can hold no colon, and must start and end with a letter or a digit.
pub fn floating_label(address: IpAddr) -> String {
    let name = match address {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => address.segments().map(|segment| format!("{segment:x}")).join("-"),
    };
    format!("{FLOATING_LABEL_PREFIX}{name}")
}

#[test]
fn a_floating_address_makes_a_valid_key() {
    let labels = ["192.0.2.9", "2001:db8::"].map(|address| floating_label(address.parse().unwrap()));
    assert_eq!(labels, ["floating.serval/192.0.2.9", "floating.serval/2001-db8-0-0-0-0-0-0"]);
}
