//! Whether a host's endpoints let in what no rule names.

use std::net::IpAddr;

use serval_calico::{Direction, Protocol};

use crate::{
    Additions, ClusterPolicy, Verdict,
    address_test::SetMembers,
    packet::{Packet, PacketEnd},
    reader::PolicyReader,
    walk::PacketPath,
};

/// From the ranges for documentation, where no policy that names anything has them.
const STRANGERS: [(&str, &str); 2] = [("203.0.113.251", "203.0.113.252"), ("2001:db8:fffb::1", "2001:db8:fffc::1")];
/// No rule can name the port 0. Any one of these may be in a range that a rule allows by name, but hardly two.
const PORTS: [u16; 3] = [0, 4, 65_533];

/// What one HostEndpoint does with a stranger's connection that no rule names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EndpointExposure {
    pub endpoint: String,
    pub admits: bool,
    pub forwards: bool,
}

impl ClusterPolicy<'_> {
    /// What cannot be worked out counts as let in. A quarantine does not count, so that its end is no sign of an opening.
    pub fn defaults_of(&self, host: &str, additions: &Additions) -> Vec<EndpointExposure> {
        let reader = PolicyReader::new(self, None);
        let added = reader.added(Some(&additions.without_quarantines()));
        let endpoints = self.endpoints_of(host).unwrap_or_default();
        let of_endpoint = |endpoint| {
            let firewall = added.clone().and_then(|added| {
                let policies = reader.policies_at(endpoint, &endpoints, &added)?;
                Ok(reader.firewall(endpoint, policies, &added, &Default::default()))
            });
            let members = SetMembers::default();
            let passes = |is_forwarded: bool, (source, destination): (&str, &str), protocol, port: u16| {
                let (Ok(firewall), Ok(source), Ok(destination)) =
                    (&firewall, source.parse::<IpAddr>(), destination.parse())
                else {
                    return true;
                };
                let is_ipv6 = source.is_ipv6();
                let own = endpoint.addresses().find(|address| address.is_ipv6() == is_ipv6);
                let end = |address: IpAddr, port| PacketEnd {
                    addresses: address.into(),
                    ports: Some(port..=port),
                    members: &members,
                };
                let packet = Packet {
                    is_ipv6,
                    protocol,
                    icmp: None,
                    source: end(source, 50_001),
                    destination: end(own.filter(|_| !is_forwarded).unwrap_or(destination), port),
                };
                let route = if is_forwarded { PacketPath::Forwarded(None) } else { PacketPath::Direct };
                firewall.explain(Direction::Ingress, &packet, route).verdict != Verdict::Denied
            };
            let lets_in = |is_forwarded| {
                let mut probes = STRANGERS.into_iter().flat_map(|pair| [(pair, Protocol::TCP), (pair, Protocol::UDP)]);
                probes.any(|(pair, protocol)| {
                    PORTS.into_iter().filter(|port| passes(is_forwarded, pair, protocol, *port)).count() > 1
                })
            };
            EndpointExposure { endpoint: endpoint.name.clone(), admits: lets_in(false), forwards: lets_in(true) }
        };
        endpoints.iter().map(of_endpoint).collect()
    }
}

#[test]
fn a_host_admits_strangers_unless_each_allow_names_something() {
    let admits = |rules: &str| {
        let endpoint = br#"{"name": "*"}"#;
        let policy = format!(r#"{{"tier": "default", "selector": "all()", "inbound_rules": [{rules}]}}"#);
        let entries = [
            (&b"/calico/v1/host/db/endpoint/db"[..], &endpoint[..]),
            (b"/calico/v1/policy/tier/default/metadata", b"{}"),
            (b"/calico/v1/policy/tier/default/policy/default.db", policy.as_bytes()),
        ];
        let additions = Additions::new("db", &Default::default(), [&endpoint[..]].into_iter(), &Default::default());
        ClusterPolicy::read(entries).defaults_of("db", &additions)[0].admits
    };
    let rule =
        |action: &str, ports: &str| format!(r#"{{"action": "{action}", "protocol": "tcp", "dst_ports": [{ports}]}}"#);
    let (deny_udp, allow) = (r#"{"action": "deny", "protocol": "udp"}"#, r#"{"action": "allow"}"#);
    assert!(!admits(&rule("allow", "5432")) && !admits(&rule("allow", r#""60000:65535""#)));
    assert!(admits(&rule("allow", r#""1:65535""#)));
    assert!(admits(&format!("{}, {deny_udp}, {allow}", rule("deny", r#""1:1023""#))));
    assert!(admits(&format!(r#"{{"action": "deny", "protocol": "tcp"}}, {allow}"#)));
}
