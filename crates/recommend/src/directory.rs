//! Who has which address, and which hosts share a policy.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use serval_flows::{FleetHost, FlowPeer, PeerKind};
use serval_traffic::RoleLabels;

use crate::{
    roles::HostRole,
    selectors::{LabelMap, PodIdentity, SelectorTerm, is_usable},
};

#[derive(Default)]
pub(crate) struct RoleDirectory {
    pub(crate) hosts: BTreeMap<Arc<str>, Arc<KnownHost>>,
    /// The hosts that were asked, by the role whose policy they get.
    pub(crate) groups: BTreeMap<Arc<HostRole>, HostGroupOfRole>,
    /// Hosts by an address that a HostEndpoint lists.
    listed: BTreeMap<IpAddr, Arc<KnownHost>>,
    peers: HashMap<IpNet, AddressOwner>,
}

pub(crate) struct KnownHost {
    pub(crate) name: Arc<str>,
    pub(crate) labels: LabelMap,
    pub(crate) is_asked: bool,
    /// By which rules admit it. It has none unless a selector can tell it from a node.
    pub(crate) role: Option<Arc<HostRole>>,
    /// By which a policy selects it, if it was asked. For want of a role, any label serves.
    pub(crate) group: Option<Arc<HostRole>>,
}

pub(crate) struct HostGroupOfRole {
    pub(crate) hosts: Vec<Arc<KnownHost>>,
    /// Up to 64 labels that all of them have.
    pub(crate) common: Vec<SelectorTerm>,
}

#[derive(Clone)]
pub(crate) enum AddressOwner {
    /// Its HostEndpoint lists the address, so a selector matches that.
    Host(Arc<KnownHost>),
    Pod(Arc<PodIdentity>),
    GonePod,
    Node(Arc<str>),
    /// Its name is only for the reader.
    Other(Arc<str>),
    Nobody,
}

impl RoleDirectory {
    /// `selected_by` has the keys that the user's selector tests.
    pub(crate) fn new(fleet: Vec<(FleetHost, bool)>, group_by: Option<&str>, selected_by: &[String]) -> Self {
        let naming =
            group_by.map_or_else(|| RoleLabels::of_fleet(fleet.iter().map(|(host, _)| host)), RoleLabels::chosen);
        let labels = Vec::from_iter(fleet.iter().map(|(host, _)| &host.labels));
        let roles = HostRole::of_each(&labels, &naming, group_by.is_none());
        let mut directory = Self::default();
        for ((FleetHost { name, labels, addresses }, is_asked), role) in fleet.into_iter().zip(roles) {
            let is_labelled = SelectorTerm::is_host().passes(&labels);
            let as_role = |(key, value): (&String, &String)| {
                (is_labelled && is_usable(key, value)).then(|| Arc::new(HostRole::new(key, value)))
            };
            let selecting = selected_by.iter().filter_map(|key| labels.get_key_value(key));
            let mut others = selecting.chain(&labels).filter(|_| group_by.is_none());
            let group = role.clone().or_else(|| others.find_map(as_role));
            let group = group.filter(|_| is_asked);
            let host = Arc::new(KnownHost { name: name.into(), labels, is_asked, role, group });
            for address in addresses {
                // Several hosts may list a floating address.
                let holder = directory.listed.entry(address).or_insert_with(|| host.clone());
                if host.name < holder.name {
                    *holder = host.clone();
                }
            }
            directory.hosts.insert(host.name.clone(), host);
        }
        for host in directory.hosts.values() {
            let Some(role) = &host.group else { continue };
            let usable = host.labels.iter().filter(|(key, value)| is_usable(key, value));
            let group = directory.groups.entry(role.clone()).or_insert_with(|| HostGroupOfRole {
                hosts: Vec::new(),
                common: usable.map(|(key, value)| SelectorTerm::equal(key, value)).take(u64::BITS as usize).collect(),
            });
            group.common.retain(|term| term.passes(&host.labels));
            group.hosts.push(host.clone());
        }
        directory
    }

    pub(crate) fn add_peer(&mut self, address: IpNet, peer: FlowPeer) {
        let holder = match peer.kind {
            PeerKind::Pod => PodIdentity::of(peer).map_or(AddressOwner::GonePod, |pod| AddressOwner::Pod(pod.into())),
            PeerKind::Pool => AddressOwner::GonePod,
            PeerKind::Node => AddressOwner::Node(format!("the node {}", peer.name).into()),
            PeerKind::NetworkSet => AddressOwner::Other(format!("the network set {}", peer.name).into()),
            PeerKind::Host => AddressOwner::Other(peer.name.into()),
        };
        self.peers.insert(address, holder);
    }

    pub(crate) fn holder(&self, network: IpNet) -> AddressOwner {
        let host = self.listed.get(&network.addr()).filter(|_| network == network.addr().into());
        let named = host.cloned().map(AddressOwner::Host).or_else(|| self.peers.get(&network).cloned());
        named.unwrap_or(AddressOwner::Nobody)
    }

    pub(crate) fn has_host_in(&self, network: IpNet) -> bool {
        self.listed.range(network.network()..=network.broadcast()).next().is_some()
    }
}
