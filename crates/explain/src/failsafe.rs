//! Felix's failsafe ports, which no policy can close.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{
    Protocol,
    packet::{Direction, End, Match, Packet},
};

/// Linux takes the ports of its own connections from within this range.
const EPHEMERAL_PORTS: &str = "32768:65535";

/// The names of Felix's two settings: inbound, then outbound.
pub const SETTINGS: [&str; 2] = ["FailsafeInboundHostPorts", "FailsafeOutboundHostPorts"];
/// Their defaults in Calico 3.30 to 3.33.
pub const DEFAULTS: [&str; 2] = [
    "tcp:22,udp:68,tcp:179,tcp:2379,tcp:2380,tcp:5473,tcp:6443,tcp:6666,tcp:6667",
    "udp:53,udp:67,tcp:179,tcp:2379,tcp:2380,tcp:5473,tcp:6443,tcp:6666,tcp:6667",
];

/// What the agent keeps open where nobody has set a list.
pub const AGENT_DEFAULTS: [&str; 2] = ["tcp:22", "none"];

/// The entries of a list in Felix's spelling.
pub fn split(list: &str) -> Vec<String> {
    let entries = list.split(',').map(|entry| entry.trim().to_ascii_lowercase());
    entries.filter(|entry| !["", "none"].contains(&entry.as_str())).collect()
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failsafe {
    protocol: Protocol,
    /// Of the other end.
    network: Option<IpNet>,
    port: u16,
}

impl Failsafe {
    /// Reads `port`, `protocol:port` or `protocol:network:port`. Felix does not start with any other entry.
    pub fn parse(entry: &str) -> Option<Self> {
        let (front, port) = entry.rsplit_once(':').unwrap_or(("tcp", entry));
        let (protocol, network) = front.split_once(':').map_or((front, None), |(name, network)| (name, Some(network)));
        let read_network = |text: &str| {
            let bracketed = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']'));
            let text = bracketed.or(Some(text).filter(|text| !text.contains(':')))?;
            text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
        };
        Some(Self {
            protocol: ["tcp", "udp"].contains(&protocol).then(|| protocol.parse().ok())??,
            network: network.map_or(Some(None), |text| read_network(text).map(Some))?,
            port: port.parse().ok()?,
        })
    }

    /// A policy's rule for the packets that go to its port or, `as_reply`, come from there.
    pub(crate) fn rule(&self, action: &str, direction: Direction, as_reply: bool) -> Value {
        let mut rule = json!({"action": action, "protocol": self.protocol.to_string().to_lowercase()});
        rule[if as_reply { "src_ports" } else { "dst_ports" }] = json!([self.port]);
        if let Some(network) = self.network {
            rule[if direction == Direction::Ingress { "src_nets" } else { "dst_nets" }] = json!([network.trunc()]);
        } else if as_reply && direction == Direction::Ingress {
            // Anybody can claim a source port, so this must lead to no service.
            rule["dst_ports"] = json!([EPHEMERAL_PORTS]);
        }
        rule
    }

    /// Whether `serving` has its port, and `remote` is in its network.
    pub(crate) fn covers(&self, packet: &Packet<'_>, serving: &End<'_>, remote: &End<'_>) -> Match {
        let is_near = match self.network {
            Some(network) if network.addr().is_ipv6() != packet.is_ipv6 => Match::No,
            Some(network) => remote.is_in(&network),
            None => Match::Yes,
        };
        Match::all([(self.protocol == packet.protocol).into(), serving.has_port_in(&(self.port..=self.port)), is_near])
    }
}
