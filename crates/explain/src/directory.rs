//! Who has which address, in little enough memory to keep.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use serval_calico::{
    Labels,
    api::{AUTOMATIC_ENDPOINT_LABEL, NON_CLUSTER_HOST_LABEL},
    value::{EndpointValue, NodeValue, object},
};
use serval_flows::{FleetHost, FlowPeer, PeerKind};

use crate::{ClusterPolicy, endpoint::identify, networks::NetworkIndex};

/// The hosts, Nodes, pods, network sets and pools of a store. An object whose value is unreadable is left out.
#[derive(Debug, Default)]
pub struct PeerDirectory {
    peers: Vec<ListedPeer>,
    /// It has places in `peers`.
    index: NetworkIndex<u32>,
    /// In the order of their names.
    hosts: Vec<ListedHost>,
}

#[derive(Debug)]
struct ListedPeer {
    kind: PeerKind,
    name: Box<str>,
    labels: Arc<Labels>,
}

#[derive(Debug)]
struct ListedHost {
    name: Box<str>,
    /// Those of each HostEndpoint.
    labels: Vec<Arc<Labels>>,
    addresses: Vec<IpAddr>,
}

#[derive(Default)]
struct DirectoryBuilder {
    peers: Vec<ListedPeer>,
    networks: Vec<(IpNet, u32)>,
    /// The pods of a Deployment all have the same.
    labels: HashSet<Arc<Labels>>,
}

impl DirectoryBuilder {
    fn add(
        &mut self,
        kind: PeerKind,
        name: &str,
        labels: Labels,
        networks: impl Iterator<Item = IpNet>,
    ) -> Arc<Labels> {
        let labels = self.labels.get(&labels).cloned().unwrap_or_else(|| {
            let labels = Arc::new(labels);
            self.labels.insert(labels.clone());
            labels
        });
        let place = self.peers.len() as u32;
        self.networks.extend(networks.map(|network| (network, place)));
        self.peers.push(ListedPeer { kind, name: name.into(), labels: labels.clone() });
        labels
    }

    fn add_endpoint(&mut self, kind: PeerKind, name: &str, mut endpoint: EndpointValue<Labels>) -> Arc<Labels> {
        self.add(kind, name, std::mem::take(&mut endpoint.labels), endpoint.networks())
    }
}

impl ClusterPolicy<'_> {
    /// `labels` are those of each of its HostEndpoints.
    pub(crate) fn kind_of_host(&self, name: &str, labels: &[&Labels]) -> PeerKind {
        let has = |(label, value)| labels.iter().any(|labels| labels.get(label) == Some(value));
        // A scope may have a Node's HostEndpoint without the Node.
        let is_node = self.nodes.contains_key(name) || has(AUTOMATIC_ENDPOINT_LABEL);
        if is_node && !has(NON_CLUSTER_HOST_LABEL) { PeerKind::Node } else { PeerKind::Host }
    }
}

/// Those that several endpoints all have.
pub(crate) fn shared_labels(all: &[&Labels]) -> BTreeMap<String, String> {
    let mut labels = all.first().map(|first| as_map(first)).unwrap_or_default();
    labels.retain(|name, value| all.iter().all(|other| other.get(name) == Some(value.as_str())));
    labels
}

fn as_map(labels: &Labels) -> BTreeMap<String, String> {
    labels.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

impl PeerDirectory {
    pub fn of(cluster: &ClusterPolicy<'_>) -> Self {
        let mut builder = DirectoryBuilder::default();
        for (name, value) in &cluster.nodes {
            let NodeValue { labels, addresses, tunnel_addresses } = NodeValue::read(value);
            builder.add(PeerKind::Node, name, labels, addresses.into_iter().chain(tunnel_addresses).map(IpNet::from));
        }
        let mut hosts = Vec::new();
        for (name, pairs) in &cluster.host_endpoints {
            let sorted = BTreeMap::from_iter(pairs.iter().copied());
            let endpoints = Vec::from_iter(sorted.into_values().filter_map(object::<EndpointValue<Labels>>));
            let kind = cluster.kind_of_host(name, &Vec::from_iter(endpoints.iter().map(|endpoint| &endpoint.labels)));
            let addresses = BTreeSet::from_iter(endpoints.iter().flat_map(EndpointValue::addresses).copied());
            let labels = Vec::from_iter(endpoints.into_iter().map(|it| builder.add_endpoint(kind, name, it)));
            if kind == PeerKind::Host && !labels.is_empty() {
                hosts.push(ListedHost { name: (**name).into(), labels, addresses: addresses.into_iter().collect() });
            }
        }
        for (kind, pairs) in [(PeerKind::Pod, &cluster.pods), (PeerKind::NetworkSet, &cluster.network_sets)] {
            for (key, endpoint) in pairs.iter().filter_map(|(key, value)| Some((key, object(value)?))) {
                builder.add_endpoint(kind, &identify(key).2, endpoint);
            }
        }
        // A disabled pool usually covers hosts, to spare the traffic to them from being masqueraded.
        for pool in cluster.pools_of_pods().filter(|pool| !pool.disabled) {
            builder.add(PeerKind::Pool, &pool.cidr.to_string(), Labels::default(), [pool.cidr].into_iter());
        }
        builder.peers.shrink_to_fit();
        Self { peers: builder.peers, index: NetworkIndex::new(builder.networks), hosts }
    }

    /// The narrowest object that has all of `network`, and of several the first by kind and name. A host has the labels of
    /// the HostEndpoint that lists the address. A pool is named by its network, since Typha passes no other name on.
    /// No network set hides a pool, whose addresses go from one pod to the next.
    pub fn peer(&self, network: IpNet) -> Option<FlowPeer> {
        let at = |place: &u32| &self.peers[*place as usize];
        let narrowest = self.index.narrowest(network).map(at).min_by_key(|peer| (peer.kind, &peer.name))?;
        let pool = || self.index.holding(network).map(at).find(|peer| peer.kind == PeerKind::Pool);
        let ListedPeer { kind, name, labels } =
            if narrowest.kind == PeerKind::NetworkSet { pool().unwrap_or(narrowest) } else { narrowest };
        Some(FlowPeer { kind: *kind, name: name.to_string(), labels: as_map(labels) })
    }

    /// The addresses and networks of the peers that have this name.
    pub fn networks_of(&self, name: &str) -> Vec<IpNet> {
        self.index.networks_where(|place| *self.peers[*place as usize].name == *name).collect()
    }

    /// The hosts outside the cluster, in the order of their names.
    pub fn fleet(&self) -> Vec<FleetHost> {
        self.hosts.iter().map(ListedHost::described).collect()
    }

    /// As [`Self::fleet`], each with whether `selects` holds for the labels of any one of its HostEndpoints. That is how
    /// `servalctl hosts -l` selects.
    pub fn fleet_selected_by(&self, selects: impl Fn(&BTreeMap<String, String>) -> bool) -> Vec<(FleetHost, bool)> {
        let is_selected = |host: &ListedHost| host.labels.iter().any(|labels| selects(&as_map(labels)));
        self.hosts.iter().map(|host| (host.described(), is_selected(host))).collect()
    }
}

impl ListedHost {
    fn described(&self) -> FleetHost {
        let labels = shared_labels(&Vec::from_iter(self.labels.iter().map(|labels| &**labels)));
        FleetHost { name: self.name.to_string(), labels, addresses: self.addresses.clone() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn directory(is_reversed: bool) -> PeerDirectory {
        let host = |address: &str, labels| json!({"expected_ipv4_addrs": [address], "labels": labels});
        let pod = |address: &str| json!({"ipv4_nets": [address], "labels": {"app": "shop"}});
        let spec = json!({"bgp": {"ipv4Address": "192.0.2.50/24"}, "ipv4VXLANTunnelAddr": "10.1.0.1"});
        let automatic = json!({AUTOMATIC_ENDPOINT_LABEL.0: AUTOMATIC_ENDPOINT_LABEL.1});
        let mut keys = [
            ("v1/host/db/endpoint/a", host("192.0.2.1", json!({"role": "db", "side": "front"}))),
            ("v1/host/db/endpoint/b", host("192.0.2.2", json!({"role": "db", "side": "back"}))),
            ("v1/host/standby/endpoint/a", host("192.0.2.2", json!({}))),
            ("v1/host/broken/endpoint/a", json!([])),
            ("v1/host/node/endpoint/a", host("192.0.2.50", json!({}))),
            ("v1/host/unsent/endpoint/a", host("192.0.2.51", automatic)),
            ("resources/v3/projectcalico.org/nodes/node", json!({"metadata": {"labels": {"zone": "a"}}, "spec": spec})),
            ("v1/host/node/workload/k8s/team%2fweb/endpoint/eth0", pod("10.1.0.2/32")),
            ("v1/host/node/workload/k8s/team%2fa-thief/endpoint/eth0", pod("192.0.2.1/32")),
            ("v1/netset/all", json!({"nets": ["0.0.0.0/0"]})),
            ("v1/netset/team%2foffice", json!({"nets": ["198.51.100.0/24"]})),
            ("v1/netset/pods", json!({"nets": ["10.1.0.0/17"]})),
            ("v1/ipam/v4/pool/10.2.0.0-24", json!({"cidr": "10.2.0.0/24", "allowed_uses": ["LoadBalancer"]})),
            ("v1/ipam/v4/pool/10.1.0.0-16", json!({"cidr": "10.1.0.0/16"})),
            ("v1/ipam/v4/pool/192.0.2.0-24", json!({"cidr": "192.0.2.0/24", "disabled": true})),
        ]
        .map(|(key, value)| (format!("/calico/{key}"), value.to_string()));
        if is_reversed {
            keys.reverse();
        }
        PeerDirectory::of(&ClusterPolicy::read(keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()))))
    }

    #[test]
    fn the_narrowest_object_has_an_address_whatever_the_order_of_the_keys() {
        for directory in [false, true].map(directory) {
            for (network, wanted) in [
                ("192.0.2.1/32", r#"host db {"role": "db", "side": "front"}"#),
                ("192.0.2.2/32", r#"host db {"role": "db", "side": "back"}"#),
                ("192.0.2.50/32", r#"node node {"zone": "a"}"#),
                ("10.1.0.1/32", r#"node node {"zone": "a"}"#),
                ("10.1.0.2/32", r#"pod team/web {"app": "shop"}"#),
                ("10.1.0.0/24", "pool 10.1.0.0/16 {}"),
                ("10.2.0.7/32", "networkSet all {}"),
                ("198.51.100.7/32", "networkSet team/office {}"),
                ("198.51.0.0/16", "networkSet all {}"),
                ("192.0.2.3/32", "networkSet all {}"),
            ] {
                let FlowPeer { kind, name, labels } = directory.peer(network.parse().unwrap()).unwrap();
                assert_eq!(format!("{kind} {name} {labels:?}"), wanted);
            }
            assert_eq!(directory.peer("fd00::1/128".parse().unwrap()), None);
        }
    }

    #[test]
    fn the_fleet_has_no_node_and_any_endpoint_selects_its_host() {
        let fleet = directory(false).fleet_selected_by(|labels| labels.get("side").is_some_and(|side| side == "back"));
        let line = |(host, is_selected): &(FleetHost, bool)| {
            format!("{} {:?} {:?} {is_selected}", host.name, host.labels, host.addresses)
        };
        let wanted = [r#"db {"role": "db"} [192.0.2.1, 192.0.2.2] true"#, "standby {} [192.0.2.2] false"];
        assert_eq!(Vec::from_iter(fleet.iter().map(line)), wanted);
    }
}
