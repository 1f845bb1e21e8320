//! The JSON of the records. Those of flows have the fields that Tigera's manual gives, as far as a host counts them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Map, Value, json};
use serval_flows::{
    Decider, Decision, Flow, FlowDirection, FlowKey, FlowPeer, FlowPorts, PeerKind, PolicyOutcome, RulePlace,
    address::is_one_address,
};

/// Of one end's labels. Further ones are left out.
const MAX_LABEL_BYTES: usize = 2048;
/// Stands for a name or a namespace that there is not.
const NONE: &str = "-";
const PROFILES: &str = "__PROFILE__";

/// The connections of one flow that had the same decision and owner.
pub struct FlowRecord {
    pub flow: Flow,
    /// Those that were not open before counting began.
    pub started: u64,
    /// Who had the addresses of [`ends`].
    pub peers: [Option<FlowPeer>; 2],
}

/// The connections that one rule matched.
pub struct RuleRecord {
    pub action: String,
    pub count: u64,
    pub from: u64,
    pub until: u64,
}

/// The source, and the destination that the connection reached.
pub fn ends(key: &FlowKey) -> [IpNet; 2] {
    [key.from, key.translated.map_or(key.to, |to| to.ip().into())]
}

impl FlowRecord {
    pub fn json(&self, host: &str) -> Value {
        let Flow { key, tally, decision, .. } = &self.flow;
        let protocol = key.protocol.to_string().to_lowercase();
        let port = if let FlowPorts::One(port) = key.ports { Some(port) } else { None };
        let (reporter, policies) = match key.direction {
            FlowDirection::In => ("dst", "enforced_policies"),
            FlowDirection::Out => ("src", "enforced_policies"),
            FlowDirection::Forward => ("fwd", "transit_policies"),
        };
        let mut record = json!({
            "host": host,
            "start_time": tally.first,
            "end_time": tally.last,
            "proto": protocol.trim_start_matches("protocol "),
            "action": action(key.allowed),
            "reporter": reporter,
            "source_port": null,
            "dest_port": key.translated.map(|to| to.port()).filter(|port| *port != 0).or(port),
            "num_flows": tally.count,
            "num_flows_started": self.started,
            "policies": {policies: Vec::from_iter(decision.as_deref().and_then(deciding_policy))},
            "serval": own_fields(&self.flow),
        });
        for ((side, end), peer) in ["source", "dest"].into_iter().zip(ends(key)).zip(&self.peers) {
            for (field, value) in end_fields(end, peer.as_ref()) {
                record[format!("{side}_{field}")] = value;
            }
        }
        record
    }
}

impl RuleRecord {
    pub fn json(&self, host: &str, place: &RulePlace) -> Value {
        json!({
            "host": host,
            "start_time": self.from,
            "end_time": self.until,
            "tier": place.tier,
            "policy": with_tier(&place.tier, &place.policy),
            "direction": if place.is_egress { "egress" } else { "ingress" },
            "rule_index": place.rule.saturating_sub(1),
            "action": self.action,
            "num_flows": self.count,
        })
    }
}

pub fn action(allowed: bool) -> &'static str {
    if allowed { "allow" } else { "deny" }
}

fn single(end: IpNet) -> Option<IpAddr> {
    is_one_address(end).then(|| end.addr())
}

fn end_fields(end: IpNet, peer: Option<&FlowPeer>) -> [(&'static str, Value); 6] {
    let kind = match peer.map(|peer| peer.kind) {
        Some(PeerKind::Host | PeerKind::Node) => "hep",
        Some(PeerKind::Pod) => "wep",
        Some(PeerKind::NetworkSet) => "ns",
        Some(PeerKind::Pool) | None => "net",
    };
    let peer = peer.filter(|peer| peer.kind != PeerKind::Pool);
    let (namespace, name) = peer.map_or((NONE, NONE), |peer| peer.name.split_once('/').unwrap_or((NONE, &peer.name)));
    let is_private = match end.addr() {
        IpAddr::V4(address) => address.is_private() || address.is_link_local(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_unicast_link_local(),
    };
    let network = if is_private { "pvt" } else { "pub" };
    let mut bytes = 0;
    let labels = peer.iter().flat_map(|peer| &peer.labels).map(|(name, value)| format!("{name}={value}"));
    let labels = Vec::from_iter(labels.take_while(|label| {
        bytes += label.len();
        bytes <= MAX_LABEL_BYTES
    }));
    [
        ("ip", json!(single(end))),
        ("type", json!(kind)),
        ("namespace", json!(namespace)),
        ("name", json!(name)),
        ("name_aggr", json!(if peer.is_some() { name } else { network })),
        ("labels", json!({"labels": labels})),
    ]
}

/// The published format always has the tier in front of a policy's name.
fn with_tier(tier: &str, policy: &str) -> String {
    let prefix = format!("{tier}.");
    format!("{prefix}{}", policy.strip_prefix(&prefix).unwrap_or(policy))
}

/// As `index|tier|policy|action|rule`.
fn deciding_policy(Decision { outcome, decider }: &Decision) -> Option<String> {
    let (tier, policy, rule) = match decider {
        _ if *outcome == PolicyOutcome::Unknown => return None,
        Decider::Rule(place) => (&*place.tier, with_tier(&place.tier, &place.policy), place.rule),
        Decider::EndOfTier { tier, policy } => (&**tier, with_tier(tier, policy), 0),
        Decider::Profile { name, rule } => (PROFILES, format!("{PROFILES}.{name}"), *rule),
        Decider::EndOfProfiles | Decider::Failsafe | Decider::Unfiltered | Decider::Other(_) | Decider::BreakGlass => {
            return None;
        }
    };
    Some(format!("0|{tier}|{policy}|{}|{}", action(*outcome == PolicyOutcome::Allowed), i64::from(rule) - 1))
}

/// What the published format has no field for.
fn own_fields(Flow { key, tally, owner, decision, .. }: &Flow) -> Map<String, Value> {
    let decider = decision.as_ref().filter(|it| it.outcome != PolicyOutcome::Unknown).map(|it| &it.decider);
    let decider = match decider {
        Some(Decider::Rule(_)) => "rule",
        Some(Decider::EndOfTier { .. }) => "end_of_tier",
        Some(Decider::Profile { .. }) => "profile",
        Some(Decider::EndOfProfiles) => "end_of_profiles",
        Some(Decider::Failsafe) => "failsafe",
        Some(Decider::Unfiltered) => "unfiltered",
        Some(Decider::BreakGlass) => "break_glass",
        Some(Decider::Other(_)) | None => "unknown",
    };
    let [source_net, dest_net] = ends(key).map(|end| single(end).is_none().then(|| end.to_string()));
    let icmp = if let FlowPorts::Icmp { kind, code } = key.ports { Some((kind, code)) } else { None };
    let (first_port, last_port) = key.ports.range().unzip();
    let original = key.translated.map(|_| (single(key.to), first_port));
    let fields = [
        ("decider", json!(decider)),
        ("disagrees", json!(decision.as_ref().is_some_and(|it| it.disagrees_with(key.allowed)))),
        ("num_answered", json!(tally.answered)),
        ("breadth", json!(key.breadth)),
        ("source_net", json!(source_net)),
        ("dest_net", json!(dest_net)),
        ("dest_ports", json!((first_port != last_port).then_some([first_port, last_port]))),
        ("original_dest_ip", json!(original.and_then(|(address, _)| address))),
        ("original_dest_port", json!(original.and_then(|(_, port)| port))),
        ("icmp_type", json!(icmp.map(|(kind, _)| kind))),
        ("icmp_code", json!(icmp.map(|(_, code)| code))),
        ("unit", json!(owner.as_ref().map(|owner| &owner.unit))),
        ("user", json!(owner.as_ref().map(|owner| &owner.user))),
    ];
    fields.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| (name.to_owned(), value)).collect()
}
