//! What is asked.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use serval_calico::{PolicyName, Protocol};
use serval_report::{BreakGlass, HostReport, Network, Opening, TunnelNeeds};

/// The connection, as a person gives it. The doc comments are the help text.
#[derive(Debug, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ConnectionArgs {
    /// Who opens the connection: a host's name, an IP address, or namespace/pod.
    #[arg(long, env = "SERVAL_FROM", value_name = "PEER")]
    pub from: String,

    /// Who it goes to.
    #[arg(long, env = "SERVAL_TO", value_name = "PEER")]
    pub to: String,

    /// The port that it goes to. TCP, UDP and SCTP need one.
    #[arg(long, env = "SERVAL_TO_PORT", value_name = "N")]
    pub port: Option<u16>,

    /// TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite, or a number.
    #[arg(long, env = "SERVAL_PROTOCOL", value_name = "NAME", default_value = "TCP")]
    pub protocol: Protocol,

    /// The port that it comes from [default: any from 32768 to 60999, which Linux picks from]
    #[arg(long, env = "SERVAL_FROM_PORT", value_name = "N")]
    pub source_port: Option<u16>,

    /// The type of an ICMP packet [default: an echo request]
    #[arg(long, env = "SERVAL_ICMP_TYPE", value_name = "N")]
    pub icmp_type: Option<u8>,

    /// The code of an ICMP packet.
    #[arg(long, env = "SERVAL_ICMP_CODE", value_name = "N", default_value_t = 0)]
    #[serde(default)]
    pub icmp_code: u8,

    /// Use the IPv6 addresses of peers that have both kinds.
    #[arg(long, env = "SERVAL_IPV6")]
    #[serde(default)]
    pub ipv6: bool,

    /// Answer as if the staged policies were enforced.
    #[arg(long, env = "SERVAL_STAGED")]
    #[serde(default)]
    pub staged: bool,
}

/// A connection, with what the asker knows beyond Typha's keys.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Question {
    #[serde(flatten)]
    pub connection: ConnectionArgs,
    /// The policies whose deletion is staged. Typha passes no such object on.
    #[serde(default)]
    pub staged_deletions: Vec<PolicyName>,
    /// By name. A host in here is known even if it has no HostEndpoint.
    #[serde(default)]
    pub hosts: BTreeMap<String, HostFacts>,
    /// The host whose own keys these are. They may be its scope, so only its side is worked out.
    #[serde(default)]
    pub own_host: Option<String>,
}

/// What only a host knows of itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostFacts {
    /// The inbound and outbound ports that no policy can close, in Felix's spelling.
    pub failsafes: Option<[String; 2]>,
    /// Whether its agent adds [policies](crate::Additions) for those ports, and gives Felix no failsafes.
    pub adds_rules: bool,
    /// Why its firewall is not the one that the cluster's policy describes.
    pub diverges: Option<String>,
    pub network: Option<Network>,
    #[serde(skip_serializing_if = "TunnelNeeds::is_empty")]
    pub needs: TunnelNeeds,
    /// Whether what policy allows skips the host's own firewall.
    pub accepts_outright: bool,
    /// Of the break-glasses that stand.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub openings: Vec<Opening>,
}

impl From<HostReport> for HostFacts {
    fn from(report: HostReport) -> Self {
        let openings = BreakGlass::openings(&report.break_glass);
        let HostReport { failsafes, firewall, diverges, network, needs, accepts_outright, .. } = report;
        Self { failsafes, adds_rules: firewall.is_some(), diverges, network, needs, accepts_outright, openings }
    }
}

impl HostFacts {
    /// Why no verdict can be given for the host.
    pub(crate) fn divergence(&self) -> Option<String> {
        self.diverges.as_ref().map(|cause| format!("its firewall is not the one that policy describes: {cause}"))
    }

    /// Each of its addresses, with the HostEndpoint that is for that address's interface alone.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = (&IpAddr, &Option<String>)> {
        self.network.iter().flat_map(|network| &network.addresses)
    }
}

impl Question {
    pub fn new(connection: ConnectionArgs) -> Self {
        Self { connection, staged_deletions: Vec::new(), hosts: BTreeMap::new(), own_host: None }
    }

    /// The staged deletions, if the staged policies are taken to be enforced.
    pub(crate) fn staging(&self) -> Option<&[PolicyName]> {
        self.connection.staged.then_some(&self.staged_deletions[..])
    }

    pub fn tcp(from: &str, to: &str, port: u16) -> Self {
        Self::new(ConnectionArgs {
            from: from.to_owned(),
            to: to.to_owned(),
            port: Some(port),
            protocol: Protocol::TCP,
            source_port: None,
            icmp_type: None,
            icmp_code: 0,
            ipv6: false,
            staged: false,
        })
    }
}
