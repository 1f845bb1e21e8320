//! What a host says that a quarantine rests on.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

const SYSTEMD_RESOLVED: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

/// Whom a host must reach to open its tunnel.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TunnelNeeds {
    /// The gateway, or the proxy in front of it.
    pub servers: Vec<SocketAddr>,
    /// Its DNS servers.
    pub resolvers: Vec<IpAddr>,
}

impl TunnelNeeds {
    pub fn is_empty(&self) -> bool {
        self.servers.is_empty() && self.resolvers.is_empty()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.servers.iter().map(SocketAddr::ip).chain(self.resolvers.iter().copied())
    }
}

/// Whether one of a host's DNS servers is on the host itself, and asks servers that are not among them. Only systemd's
/// lists those.
pub fn has_unknown_resolvers(resolvers: &[IpAddr]) -> bool {
    let has_named_servers = !resolvers.iter().all(IpAddr::is_loopback);
    resolvers.iter().any(|ip| ip.is_loopback() && !(*ip == SYSTEMD_RESOLVED && has_named_servers))
}

/// What a host's firewall has of the cluster's list of quarantines.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum QuarantineProgress {
    /// The host knows of none, and has no rule for one.
    #[default]
    Absent,
    /// The list has changed, and that is not both enforced and stored yet.
    Pending,
    /// The list with this edition is both.
    InForce(u32),
    /// As that, but an override of Felix's settings leaves IPv6, or an interface, without its rules.
    Partial(u32),
}

impl QuarantineProgress {
    pub fn is_absent(&self) -> bool {
        *self == Self::Absent
    }
}
