//! The hosts, pods and network sets at the ends of flows, and their groups.

use std::collections::HashMap;

use foldhash::fast::RandomState;
use ipnet::IpNet;
use roaring::RoaringBitmap;
use serval_flows::{
    FleetHost, FlowPeer, PeerKind,
    address::{is_one_address, is_public},
};

use crate::{
    roles::RoleLabels,
    words::{amount, numbered},
};

/// Up to this many hosts that have no role each stand for themselves. More are one group.
const FEW_WITHOUT_ROLE: usize = 20;

/// Who is at one end of a line. Its numbers are places in a [`PartyBook`], and depend on the order of events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FlowEnd {
    Party(u32),
    Group(u32),
    Kind(PeerKind),
    /// It has no name.
    Network(IpNet),
    /// Many that have no name.
    Addresses {
        is_private: bool,
        count: Option<u32>,
    },
    /// What one source has scanned.
    Targets(u32),
}

#[derive(Debug)]
pub(crate) struct NamedParty {
    pub kind: PeerKind,
    pub name: String,
    pub group: Option<u32>,
    pub is_asked: bool,
}

#[derive(Debug)]
pub(crate) struct PartyGroup {
    pub kind: PeerKind,
    pub name: String,
    /// For hosts, all that the fleet has. For others, those that are at the end of a flow.
    pub size: usize,
}

#[derive(Debug, Default)]
pub(crate) struct PartyBook {
    roles: RoleLabels,
    /// The label that the user chose, until a host or a pod is seen to have it.
    unseen_label: Option<String>,
    asked: usize,
    parties: Vec<NamedParty>,
    groups: Vec<PartyGroup>,
    party_ids: HashMap<(PeerKind, String), u32>,
    group_ids: HashMap<(PeerKind, String), u32>,
    by_network: HashMap<IpNet, u32, RandomState>,
}

impl FlowEnd {
    /// Whether it is a private network. `None` unless it is a network.
    pub fn is_private(self) -> Option<bool> {
        let Self::Network(network) = self else { return None };
        Some(!is_public(network, IpNet::default()))
    }
}

impl PartyBook {
    pub fn new(fleet: &[(FleetHost, bool)], label: Option<&str>) -> Self {
        let mut fleet = Vec::from_iter(fleet);
        fleet.sort_by_key(|(host, _)| &host.name);
        let roles = label.map_or_else(|| RoleLabels::of_fleet(fleet.iter().map(|(host, _)| host)), RoleLabels::chosen);
        let without = fleet.iter().filter(|(host, _)| roles.of_host(&host.labels).is_none()).count();
        let rest = label.or((without > FEW_WITHOUT_ROLE).then_some("role")).map(|label| format!("no {label}"));
        let unseen_label = label.filter(|_| without == fleet.len()).map(str::to_owned);
        let mut book = Self { roles, unseen_label, ..Self::default() };
        for (host, is_asked) in fleet {
            let role = book.roles.of_host(&host.labels).map(|(key, value)| format!("{key}={value}"));
            let id = book.enter(PeerKind::Host, &host.name, role.or(rest.clone()));
            book.parties[id as usize].is_asked = *is_asked;
            book.asked += usize::from(*is_asked);
        }
        book
    }

    fn enter(&mut self, kind: PeerKind, name: &str, group: Option<String>) -> u32 {
        *self.party_ids.entry((kind, name.to_owned())).or_insert_with(|| {
            let group = group.map(|name| {
                let id = *self.group_ids.entry((kind, name.clone())).or_insert_with(|| {
                    self.groups.push(PartyGroup { kind, name, size: 0 });
                    self.groups.len() as u32 - 1
                });
                self.groups[id as usize].size += 1;
                id
            });
            self.parties.push(NamedParty { kind, name: name.to_owned(), group, is_asked: false });
            self.parties.len() as u32 - 1
        })
    }

    pub fn add(&mut self, peers: Vec<(IpNet, FlowPeer)>) {
        for (network, FlowPeer { kind, name, labels }) in peers {
            let namespace = name.split('/').next().unwrap_or_default();
            let group = match kind {
                PeerKind::Host => self.roles.of_host(&labels).map(|(key, value)| format!("{key}={value}")),
                PeerKind::Pod => Some(match self.roles.of_pod(&labels) {
                    Some((key, value)) => {
                        self.unseen_label.take_if(|label| label == key);
                        format!("{namespace}/{}={value}", key.rsplit('/').next().unwrap_or(key))
                    }
                    None => format!("{namespace}/*"),
                }),
                PeerKind::Node => Some("nodes".to_owned()),
                PeerKind::NetworkSet | PeerKind::Pool => None,
            };
            let id = self.enter(kind, &name, group);
            self.by_network.insert(network, id);
        }
    }

    pub fn host(&mut self, name: &str) -> u32 {
        self.enter(PeerKind::Host, name, None)
    }

    pub fn find_host(&self, name: &str) -> Option<u32> {
        self.party_ids.get(&(PeerKind::Host, name.to_owned())).copied()
    }

    pub fn at(&self, network: IpNet) -> Option<u32> {
        self.by_network.get(&network).copied()
    }

    pub fn party(&self, id: u32) -> &NamedParty {
        &self.parties[id as usize]
    }

    pub fn group(&self, id: u32) -> &PartyGroup {
        &self.groups[id as usize]
    }

    pub fn group_of(&self, party: u32) -> FlowEnd {
        self.party(party).group.map_or(FlowEnd::Party(party), FlowEnd::Group)
    }

    /// How many hosts are asked.
    pub fn asked(&self) -> usize {
        self.asked
    }

    pub fn remark(&self) -> Option<String> {
        self.unseen_label.as_ref().map(|label| format!("No host has the label {label}."))
    }

    /// `None` for addresses.
    pub fn kind(&self, end: FlowEnd) -> Option<PeerKind> {
        match end {
            FlowEnd::Party(id) => Some(self.party(id).kind),
            FlowEnd::Group(id) => Some(self.group(id).kind),
            FlowEnd::Kind(kind) => Some(kind),
            _ => None,
        }
    }

    pub fn name(&self, end: FlowEnd) -> String {
        match end {
            FlowEnd::Party(id) => self.party(id).name.clone(),
            FlowEnd::Group(id) => self.group(id).name.clone(),
            FlowEnd::Kind(kind) => format!("{}s", noun(kind)),
            FlowEnd::Network(one) if is_one_address(one) => one.addr().to_string(),
            FlowEnd::Network(network) => network.to_string(),
            FlowEnd::Addresses { is_private, count } => {
                let count = count.map(|count| amount(count.into()) + " ").unwrap_or_default();
                format!("{count}{} addresses", if is_private { "private" } else { "public" })
            }
            FlowEnd::Targets(count) => format!("{} targets", amount(count.into())),
        }
    }

    /// The name in a table, where a group says how many of its members the line is about. One host stands for itself,
    /// unless the user has asked for groups.
    pub fn cell(&self, end: FlowEnd, members: &RoaringBitmap) -> String {
        let name = self.name(end);
        match (end, self.kind(end), members.min()) {
            (FlowEnd::Party(_), Some(PeerKind::NetworkSet), _) => format!("set {name}"),
            (FlowEnd::Party(_), Some(kind @ (PeerKind::Node | PeerKind::Pool)), _) => format!("{kind} {name}"),
            (FlowEnd::Party(_), ..) | (_, None, _) => name,
            (_, Some(PeerKind::Host), Some(one)) if members.len() == 1 && !self.roles.is_chosen() => {
                self.party(one).name.clone()
            }
            _ => format!("{name} ({})", amount(members.len())),
        }
    }

    /// A key that does not depend on the order of events. Hosts come first, and addresses last.
    pub fn order(&self, end: FlowEnd) -> impl Ord + use<'_> {
        let (name, unnamed) = match end {
            FlowEnd::Party(id) => (&*self.party(id).name, None),
            FlowEnd::Group(id) => (&*self.group(id).name, None),
            _ => ("", Some(end)),
        };
        (unnamed, self.kind(end), numbered(name), name)
    }
}

pub(crate) fn noun(kind: PeerKind) -> &'static str {
    match kind {
        PeerKind::Host => "host",
        PeerKind::Node => "node",
        PeerKind::Pod => "pod",
        PeerKind::NetworkSet => "network set",
        PeerKind::Pool => "IP pool",
    }
}
