//! Whether a host's endpoints let in what no rule names.

use crate::{
    Additions, Cluster, Protocol, Verdict,
    firewall::{Firewall, Route},
    packet::{Direction, End, Packet},
};

/// From the ranges for documentation, and near both ends of the ports, where no policy that names anything has them.
const STRANGERS: [(&str, &str); 2] = [("203.0.113.251", "203.0.113.252"), ("2001:db8:fffb::1", "2001:db8:fffc::1")];
const PORTS: [u16; 2] = [4, 65_533];

/// What one HostEndpoint does with a stranger's connection that no rule names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Defaults {
    pub endpoint: String,
    pub admits: bool,
    pub forwards: bool,
}

impl Cluster<'_> {
    /// What cannot be worked out counts as let in.
    pub fn defaults_of(&self, host: &str, additions: &Additions) -> Vec<Defaults> {
        let endpoints = self.endpoints_of(host).unwrap_or_default();
        let of_endpoint = |endpoint| {
            let policies = self.policies_at(endpoint, &endpoints, Some(additions));
            let passes = |is_forwarded: bool, (source, destination): (&str, &str), port: u16| {
                let Ok(policies) = &policies else { return true };
                let is_ipv6 = source.contains(':');
                let own = endpoint.addresses().find(|address| address.is_ipv6() == is_ipv6);
                let end = |address, port| End { address, ports: Some(port..=port), members: &[] };
                let packet = Packet {
                    is_ipv6,
                    protocol: Protocol::TCP,
                    icmp: None,
                    source: end(source.parse().ok(), 50_001),
                    destination: end(own.filter(|_| !is_forwarded).or(destination.parse().ok()), port),
                };
                let firewall = Firewall {
                    cluster: self,
                    endpoint,
                    policies: policies.iter().filter(|policy| !policy.key.is_staged).collect(),
                    failsafes: &Default::default(),
                    additions: Some(additions),
                    drops_invalid: false,
                };
                let route = if is_forwarded { Route::Forwarded(&packet) } else { Route::Direct };
                firewall.follow(Direction::Ingress, &packet, route).0 != Verdict::Denied
            };
            let lets_in = |is_forwarded| {
                STRANGERS.into_iter().any(|pair| PORTS.into_iter().all(|port| passes(is_forwarded, pair, port)))
            };
            Defaults { endpoint: endpoint.name.clone(), admits: lets_in(false), forwards: lets_in(true) }
        };
        endpoints.iter().map(of_endpoint).collect()
    }
}
