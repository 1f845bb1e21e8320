//! Works out which packets a [`State`] allows, for the kinds of rule that the changes make.

use std::collections::BTreeSet;

use prost::Message;
use serval_calico::ADDED_TIERS;

use super::{changes, dataplane::State};

#[derive(Message)]
struct Endpoint {
    #[prost(string, tag = "1")]
    interface: String,
    #[prost(string, repeated, tag = "2")]
    profiles: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    tiers: Vec<Tier>,
    #[prost(message, repeated, tag = "6")]
    untracked_tiers: Vec<Tier>,
    #[prost(message, repeated, tag = "7")]
    pre_dnat_tiers: Vec<Tier>,
}

/// Felix 3.30 lists policies by name, and later versions by identifier.
#[derive(Message)]
struct Tier {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes, repeated, tag = "2")]
    ingress: Vec<Vec<u8>>,
    #[prost(bytes, repeated, tag = "3")]
    egress: Vec<Vec<u8>>,
    #[prost(string, tag = "4")]
    default_action: String,
}

/// The identifier of a profile, or with both fields that of a policy in 3.30.
#[derive(Message)]
struct Id {
    #[prost(string, tag = "1")]
    first: String,
    #[prost(bytes, tag = "2")]
    second: Vec<u8>,
}

#[derive(Message)]
struct Rules {
    #[prost(message, repeated, tag = "1")]
    ingress: Vec<Rule>,
    #[prost(message, repeated, tag = "2")]
    egress: Vec<Rule>,
}

#[derive(Message)]
struct Rule {
    #[prost(string, tag = "1")]
    action: String,
    #[prost(message, repeated, tag = "7")]
    ports: Vec<PortRange>,
    #[prost(string, repeated, tag = "10")]
    source: Vec<String>,
    #[prost(string, repeated, tag = "11")]
    destination: Vec<String>,
    #[prost(string, repeated, tag = "12")]
    source_named_ports: Vec<String>,
    #[prost(string, repeated, tag = "13")]
    destination_named_ports: Vec<String>,
    #[prost(string, repeated, tag = "15")]
    destination_service: Vec<String>,
    #[prost(string, repeated, tag = "109")]
    not_source: Vec<String>,
    #[prost(string, repeated, tag = "110")]
    not_destination: Vec<String>,
    #[prost(string, repeated, tag = "112")]
    not_source_named_ports: Vec<String>,
    #[prost(string, repeated, tag = "113")]
    not_destination_named_ports: Vec<String>,
}

#[derive(Message)]
struct PortRange {
    #[prost(int32, tag = "1")]
    first: i32,
    #[prost(int32, tag = "2")]
    last: i32,
}

/// A TCP packet between the host and a peer, with the same port at both ends.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Packet {
    interface: &'static str,
    is_inbound: bool,
    peer: String,
    port: u16,
}

/// How sets spell one end of a packet: as an address, as a network, and with the port.
struct End([String; 3]);

impl End {
    fn new(address: &str, port: u16) -> Self {
        Self([address.to_owned(), format!("{address}/32"), format!("{address},tcp:{port}")])
    }
}

impl Rule {
    fn matches(&self, state: &State, [source, destination]: [&End; 2], port: u16) -> bool {
        let has =
            |id: &String, end: &End| state.sets.get(id).is_some_and(|set| end.0.iter().any(|it| set.contains(it)));
        let in_all = |ids: &[String], end| ids.iter().all(|id| has(id, end));
        let in_any = |ids: &[String], end| ids.iter().any(|id| has(id, end));
        let is_in_range = self.ports.iter().any(|range| (range.first..=range.last).contains(&port.into()));
        let is_any_port = self.ports.is_empty() && self.destination_named_ports.is_empty();
        in_all(&self.source, source)
            && in_all(&self.destination, destination)
            && in_all(&self.destination_service, destination)
            && (self.source_named_ports.is_empty() || in_any(&self.source_named_ports, source))
            && (is_any_port || is_in_range || in_any(&self.destination_named_ports, destination))
            && ![&self.not_source, &self.not_source_named_ports].iter().any(|ids| in_any(ids, source))
            && ![&self.not_destination, &self.not_destination_named_ports].iter().any(|ids| in_any(ids, destination))
    }
}

/// The rules of one tier or of the profiles, in order, and whether a packet that matches none is dropped.
type Chain = (Vec<Rule>, bool);

fn chains(state: &State, endpoint: &Endpoint, is_inbound: bool) -> Vec<Chain> {
    let rules = |content: &Vec<u8>| {
        let rules = Rules::decode(&content[..]).unwrap();
        if is_inbound { rules.ingress } else { rules.egress }
    };
    let chain = |tier: &Tier, may_drop: bool| {
        let is_enforced = |id: &&Vec<u8>| !id.escape_ascii().to_string().contains(changes::STAGED);
        let ids = Vec::from_iter(if is_inbound { &tier.ingress } else { &tier.egress }.iter().filter(is_enforced));
        let older = |name: &Vec<u8>| Id { first: tier.name.clone(), second: name.clone() }.encode_to_vec();
        let policies = ids.iter().map(|&id| state.policies.get(id).unwrap_or_else(|| &state.policies[&older(id)]));
        (policies.flat_map(rules).collect(), may_drop && !ids.is_empty() && tier.default_action != "Pass")
    };
    let profile = |name: &String| state.profiles.get(&Id { first: name.clone(), second: vec![] }.encode_to_vec());
    // The agent's own rules go by protocol and network. Those are not read here, so each would match every packet.
    let is_written = |tier: &&Tier| !ADDED_TIERS.contains(&tier.name.as_str());
    let early = endpoint.untracked_tiers.iter().chain(&endpoint.pre_dnat_tiers).filter(is_written);
    let early = early.map(|tier| chain(tier, false));
    let profiles = (endpoint.profiles.iter().filter_map(profile).flat_map(rules).collect(), true);
    early.chain(endpoint.tiers.iter().filter(is_written).map(|tier| chain(tier, true))).chain([profiles]).collect()
}

/// Each own interface is tried with every peer's address, on every port that the changes use.
pub fn allowed(state: &State) -> BTreeSet<Packet> {
    let endpoints = Vec::from_iter(state.endpoints.values().map(|content| Endpoint::decode(&content[..]).unwrap()));
    let (mut allowed, peers) = (BTreeSet::new(), changes::peers());
    for (interface, address) in changes::INTERFACES.into_iter().chain([changes::MARKED]) {
        for is_inbound in [true, false] {
            // An interface without an endpoint has no chains, and so lets everything through.
            let endpoint = endpoints.iter().find(|endpoint| endpoint.interface == interface);
            let chains = endpoint.map(|endpoint| chains(state, endpoint, is_inbound)).unwrap_or_default();
            for (peer, port) in peers.iter().flat_map(|peer| changes::PORTS.map(|(_, port)| (peer, port))) {
                let [own, other] = [address, peer].map(|address| End::new(address, port));
                let ends = if is_inbound { [&other, &own] } else { [&own, &other] };
                let verdict = chains.iter().find_map(|(rules, drops)| {
                    match rules.iter().find(|rule| rule.matches(state, ends, port)).map(|rule| &*rule.action) {
                        Some("allow") => Some(true),
                        Some("deny") => Some(false),
                        Some(_) => None,
                        None => drops.then_some(false),
                    }
                });
                if verdict.unwrap_or(endpoint.is_none()) {
                    allowed.insert(Packet { interface, is_inbound, peer: peer.clone(), port });
                }
            }
        }
    }
    allowed
}
