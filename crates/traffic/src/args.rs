//! The flags of `servalctl flows` and `serval-agent flows`.

use std::{net::IpAddr, path::PathBuf};

use ipnet::IpNet;
use serval_calico::Protocol;
use serval_flows::{FlowDirection, FlowFilter};

/// The variables start with `SERVAL_FLOWS_`, since `SERVAL_PORT` and its like belong to other commands.
#[derive(Debug, Clone, Default, clap::Args)]
#[group(skip)]
pub struct FlowArgs {
    /// Only flows that were seen within this time, such as 15m or 7d.
    #[arg(long, env = "SERVAL_FLOWS_SINCE", value_name = "DURATION", value_parser = age)]
    since: Option<u64>,

    /// Only flows that were first seen at least this long ago.
    #[arg(long, env = "SERVAL_FLOWS_UNTIL", value_name = "DURATION", value_parser = age)]
    until: Option<u64>,

    /// Only flows that go in, out or forward, as the host that counts them sees it.
    #[arg(long, env = "SERVAL_FLOWS_DIRECTION", value_parser = direction)]
    direction: Option<FlowDirection>,

    /// Only these ports, such as 22,8000-8099.
    #[arg(long, env = "SERVAL_FLOWS_PORT", value_delimiter = ',', value_parser = port_range)]
    port: Vec<(u16, u16)>,

    /// Only TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite, or the protocol with this number.
    #[arg(long, env = "SERVAL_FLOWS_PROTOCOL")]
    protocol: Option<Protocol>,

    /// Only flows with these peers: hosts, namespace/pod, network sets, addresses or CIDRs.
    #[arg(long, env = "SERVAL_FLOWS_PEER", value_delimiter = ',', value_parser = peer)]
    peer: Vec<PeerChoice>,

    /// Only flows that the kernel allowed, or only those that it denied.
    #[arg(long, env = "SERVAL_FLOWS_OUTCOME", value_enum, ignore_case = true)]
    outcome: Option<KernelOutcome>,

    /// Group hosts and pods by this label [default: by role, if the table would be long]
    #[arg(long, env = "SERVAL_FLOWS_GROUP_BY", value_name = "LABEL", conflicts_with = "unused_rules")]
    pub(crate) group_by: Option<String>,

    /// Shorten nothing: give each pair of peers and each port a line, and print every name in full.
    #[arg(long, env = "SERVAL_FLOWS_ALL")]
    pub(crate) all: bool,

    /// Print the last minute's connections, and then new ones as they come.
    #[arg(long, short = 'f', env = "SERVAL_FLOWS_FOLLOW", group = "topic", conflicts_with_all = ["since", "until"])]
    pub follow: bool,

    /// List the connections that the staged policies would cut, or newly allow.
    #[arg(long, env = "SERVAL_FLOWS_STAGED", group = "topic")]
    pub staged: bool,

    /// List the ports that listen.
    #[arg(long, env = "SERVAL_FLOWS_LISTENING", group = "topic")]
    #[arg(conflicts_with_all = ["since", "until", "direction", "peer", "outcome"])]
    pub(crate) listening: bool,

    /// List the rules that no connection in the history matches.
    #[arg(long, env = "SERVAL_FLOWS_UNUSED_RULES", group = "topic")]
    #[arg(conflicts_with_all = ["since", "until", "direction", "port", "protocol", "peer", "outcome"])]
    pub(crate) unused_rules: bool,

    /// Also draw who talks to whom, into this SVG file.
    #[arg(long, env = "SERVAL_FLOWS_MAP", value_name = "FILE", group = "topic")]
    pub map: Option<PathBuf>,
}

#[derive(Debug, Clone)]
enum PeerChoice {
    Network(IpNet),
    Name(String),
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
enum KernelOutcome {
    #[value(alias = "allow")]
    Allowed,
    #[value(alias = "deny")]
    Denied,
}

impl FlowArgs {
    /// The peers that are given by name. The caller finds their addresses, and fails if it knows no such peer.
    pub fn peer_names(&self) -> impl Iterator<Item = &str> {
        self.peer.iter().filter_map(|peer| if let PeerChoice::Name(name) = peer { Some(&**name) } else { None })
    }

    /// `named` has the addresses of [`Self::peer_names`].
    pub(crate) fn filter(&self, named: &[IpNet]) -> FlowFilter {
        let given =
            self.peer.iter().filter_map(|peer| if let PeerChoice::Network(net) = peer { Some(net) } else { None });
        FlowFilter {
            since: self.since,
            until: self.until,
            direction: self.direction,
            protocol: self.protocol.map(|protocol| protocol.0),
            ports: self.port.clone(),
            networks: IpNet::aggregate(&given.chain(named).copied().collect()),
            allowed: self.outcome.map(|outcome| outcome == KernelOutcome::Allowed),
        }
    }
}

fn age(text: &str) -> Result<u64, String> {
    let age = humantime::parse_duration(text.trim().trim_end_matches(" ago"));
    age.map(|age| age.as_secs()).map_err(|_| "expected a time before now, such as 90s, 15m, 1h30m or 7d".to_owned())
}

fn direction(text: &str) -> Result<FlowDirection, &'static str> {
    match &*text.to_ascii_lowercase() {
        "ingress" | "inbound" => Ok(FlowDirection::In),
        "egress" | "outbound" => Ok(FlowDirection::Out),
        other => other.parse().map_err(|_| "expected in, out or forward"),
    }
}

/// Reads a port, or the first and the last of a range.
pub fn port_range(text: &str) -> Result<(u16, u16), &'static str> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let range = first.trim().parse().ok().zip(last.trim().parse().ok());
    range.filter(|(first, last)| first <= last).ok_or("expected a port up to 65535, or a range such as 8000-8099")
}

fn peer(text: &str) -> Result<PeerChoice, &'static str> {
    let text = text.trim();
    let address = text.split('/').next().unwrap_or(text).parse::<IpAddr>();
    match (text.parse::<IpNet>(), address) {
        (Ok(network), _) => Ok(PeerChoice::Network(network.trunc())),
        (_, Ok(_)) if text.contains('/') => Err("the CIDR's length does not fit its address"),
        (_, Ok(address)) => Ok(PeerChoice::Network(address.into())),
        _ if text.split('/').count() > 2 || !text.split('/').all(is_name) => {
            Err("expected a host, namespace/pod, a network set, an address or a CIDR")
        }
        _ => Ok(PeerChoice::Name(text.to_ascii_lowercase())),
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}
