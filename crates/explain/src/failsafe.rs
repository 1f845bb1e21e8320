//! What a failsafe port does to a packet.

use serde_json::{Value, json};
use serval_calico::{Direction, failsafe::Failsafe};

use crate::packet::{Match, Packet, PacketEnd};

/// Linux takes the ports of its own connections from within this range.
const EPHEMERAL_PORTS: &str = "32768:65535";

/// A policy's rule for the packets that go to its port or, `as_reply`, come from there.
pub fn rule(failsafe: &Failsafe, action: &str, direction: Direction, as_reply: bool) -> Value {
    let mut rule = json!({"action": action, "protocol": failsafe.protocol.to_string().to_lowercase()});
    rule[if as_reply { "src_ports" } else { "dst_ports" }] = json!([failsafe.port]);
    if let Some(network) = failsafe.network {
        rule[if direction == Direction::Ingress { "src_nets" } else { "dst_nets" }] = json!([network.trunc()]);
    } else if as_reply && direction == Direction::Ingress {
        // Anybody can claim a source port, so this must lead to no service.
        rule["dst_ports"] = json!([EPHEMERAL_PORTS]);
    }
    rule
}

/// Whether `serving` has its port, and `remote` is in its network.
pub fn covers(failsafe: &Failsafe, packet: &Packet<'_>, serving: &PacketEnd<'_>, remote: &PacketEnd<'_>) -> Match {
    let is_near = match failsafe.network {
        Some(network) if network.addr().is_ipv6() != packet.is_ipv6 => Match::No,
        Some(network) => remote.is_in(&network),
        None => Match::Yes,
    };
    Match::all([
        (failsafe.protocol == packet.protocol).into(),
        serving.has_port_in(&(failsafe.port..=failsafe.port)),
        is_near,
    ])
}
