//! Felix's failsafe ports, which no policy can close.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::Protocol;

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

/// One entry in Felix's spelling. `network` may be empty.
pub fn entry(protocol: &str, network: &str, port: u16) -> String {
    match network {
        "" => format!("{protocol}:{port}"),
        _ if network.contains(':') => format!("{protocol}:[{network}]:{port}"),
        _ => format!("{protocol}:{network}:{port}"),
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Failsafe {
    /// TCP or UDP.
    pub protocol: Protocol,
    /// Of the other end.
    pub network: Option<IpNet>,
    pub port: u16,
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
            protocol: Some(protocol).filter(|name| ["tcp", "udp"].contains(name))?.parse().ok()?,
            network: network.map_or(Some(None), |text| read_network(text).map(Some))?,
            port: port.parse().ok()?,
        })
    }
}
