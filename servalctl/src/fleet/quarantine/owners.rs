//! Who else has or needs an address, so that a quarantine cuts nobody else off. Nothing here does I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serval_listing::ListedStream;

use crate::fleet::stored_hosts::StoredHosts;

/// What is known of the addresses of all but one host. No other quarantined host has a say.
#[derive(Debug, Default)]
pub struct AddressOwners {
    /// With the Node's name.
    nodes: BTreeMap<IpAddr, String>,
    /// By a HostEndpoint, with its host.
    listed: BTreeMap<IpAddr, String>,
    /// By the word of a host that is connected, with that word.
    claimed: BTreeMap<IpAddr, String>,
    /// The gateway, proxies and DNS servers, with the hosts that need each.
    needed: BTreeMap<IpAddr, BTreeSet<String>>,
    /// Whether some host's tunnel comes from an address of its own, so that nothing in front of the gateway hides that.
    pub sees_sources: bool,
}

/// An enrolled host speaks only for itself, whatever name it gives.
pub fn host_of(stream: &ListedStream) -> &str {
    stream.enrolled().unwrap_or(&stream.hostname)
}

pub fn source_of(stream: &ListedStream) -> Option<IpAddr> {
    stream.peer.parse::<SocketAddr>().ok().map(|peer| peer.ip().to_canonical())
}

/// The addresses that its agent says the host has.
pub fn reported_by(stream: &ListedStream) -> impl Iterator<Item = IpAddr> {
    let network = stream.report.iter().flat_map(|report| &report.network);
    network.flat_map(|network| network.addresses.keys().chain(&network.link_local)).map(IpAddr::to_canonical)
}

fn first_in(owners: &BTreeMap<IpAddr, String>, network: IpNet) -> Option<&String> {
    owners.range(network.network()..=network.broadcast()).next().map(|(_, owner)| owner)
}

impl AddressOwners {
    /// `counts` says whether a host is one of the others.
    pub fn new(
        nodes: &BTreeMap<String, Vec<IpAddr>>,
        hosts: &StoredHosts,
        streams: &[ListedStream],
        counts: impl Fn(&str) -> bool,
    ) -> Self {
        let mut owners = Self::default();
        for (node, addresses) in nodes.iter().filter(|(node, _)| counts(node)) {
            owners.nodes.extend(addresses.iter().map(|address| (*address, node.clone())));
        }
        for (host, stored) in hosts.iter().filter(|(host, _)| counts(host)) {
            owners.listed.extend(stored.addresses().into_iter().map(|address| (address.to_canonical(), host.clone())));
        }
        for stream in streams.iter().filter(|stream| counts(host_of(stream))) {
            owners.hear(stream);
        }
        owners
    }

    fn hear(&mut self, stream: &ListedStream) {
        let host = host_of(stream);
        if let Some(source) = source_of(stream) {
            self.sees_sources |= self.listed.get(&source).is_some_and(|owner| owner == host)
                || reported_by(stream).any(|own| own == source);
            self.claimed.entry(source).or_insert_with(|| format!("the tunnel of {host} comes from it"));
        }
        self.claimed.extend(reported_by(stream).map(|address| (address, format!("{host} has it too"))));
        let Some(report) = &stream.report else { return };
        for target in report.network.iter().flat_map(|it| &it.translations).filter_map(|it| it.to_address) {
            self.claimed.entry(target).or_insert_with(|| format!("{host} forwards a port to it"));
        }
        for address in report.needs.addresses() {
            self.needed.entry(address.to_canonical()).or_default().insert(host.to_owned());
        }
    }

    /// A Node that has an address in `network`.
    pub fn node_in(&self, network: IpNet) -> Option<String> {
        first_in(&self.nodes, network).map(|node| format!("the Node {node} has it"))
    }

    /// Who has an address in `network`, by the cluster's own word.
    pub fn stored_in(&self, network: IpNet) -> Option<String> {
        let listed = || first_in(&self.listed, network).map(|host| format!("a HostEndpoint of {host} lists it"));
        self.node_in(network).or_else(listed)
    }

    /// Who has or needs an address, by anybody's word.
    pub fn any_of(&self, address: IpAddr) -> Option<String> {
        let needs = |host| format!("{host} needs it for its tunnel, as its gateway, proxy or DNS server");
        let needed = || self.needed.get(&address)?.first().map(needs);
        self.stored_in(address.into()).or_else(|| self.claimed.get(&address).cloned()).or_else(needed)
    }

    /// The host whose HostEndpoint lists an address, unless a Node has that.
    pub fn host_with(&self, address: IpAddr) -> Option<&String> {
        self.listed.get(&address).filter(|_| !self.nodes.contains_key(&address))
    }

    /// The hosts whose tunnels need an address in `network`.
    pub fn dependants(&self, network: IpNet) -> impl Iterator<Item = &str> {
        self.needed.range(network.network()..=network.broadcast()).flat_map(|(_, hosts)| hosts).map(String::as_str)
    }
}
