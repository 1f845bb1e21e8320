//! Folds hosts, Nodes and pods into groups that have a label or a namespace in common.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    rc::Rc,
};

use serval_explain::exact::{FleetAnalysis, FleetPeerId};
use serval_flows::{FleetHost, PeerKind};
use serval_traffic::{RoleLabels, amount, counted, name_list};

/// Names, or runs of names, that follow a group.
const MAX_NAMED: usize = 3;
const SERVICE_ACCOUNT_LABEL: &str = "projectcalico.org/serviceaccount";

/// A host, a Node or a pod.
pub(crate) struct GroupedPeer {
    pub kind: PeerKind,
    pub name: Rc<str>,
    pub addresses: Vec<IpAddr>,
    /// Those that it is in, the most telling first.
    groups: Rc<[usize]>,
}

/// What all members of a group have, and no other peer.
#[derive(Clone, PartialEq, Eq, Hash)]
struct GroupMark {
    kind: PeerKind,
    namespace: Option<String>,
    label: Option<(String, String)>,
}

struct PeerGroup {
    mark: GroupMark,
    /// Of two groups with the same members, the lower one tells more.
    rank: usize,
    members: Vec<usize>,
}

/// Some or all members of one group.
pub(crate) struct FoldedPeers {
    pub group: usize,
    pub members: Vec<usize>,
}

/// A peer is known by its place in `peers`.
#[derive(Default)]
pub(crate) struct PeerGroups {
    pub peers: Vec<GroupedPeer>,
    pub places: HashMap<FleetPeerId, usize>,
    groups: Vec<PeerGroup>,
}

/// The groups of a peer, the most telling first: that of its role, that of its namespace, and then any other.
fn marks(
    kind: PeerKind,
    namespace: Option<&str>,
    labels: &BTreeMap<String, String>,
    roles: &RoleLabels,
) -> Vec<GroupMark> {
    let mark = |namespace: Option<&str>, label: Option<(&str, &str)>| GroupMark {
        kind,
        namespace: namespace.map(str::to_owned),
        label: label.map(|(key, value)| (key.to_owned(), value.to_owned())),
    };
    let role = if kind == PeerKind::Pod { roles.of_pod(labels) } else { roles.of_host(labels) };
    let tells =
        |key: &str| key == SERVICE_ACCOUNT_LABEL || !key.contains("projectcalico.org/") && !key.ends_with("-hash");
    let labels = labels.iter().map(|(key, value)| (&**key, &**value)).filter(|(key, _)| tells(key));
    let mut marks = Vec::from_iter(role.map(|role| mark(namespace, Some(role))));
    marks.push(mark(namespace, None));
    marks.extend(labels.clone().filter(|label| Some(*label) != role).map(|label| mark(namespace, Some(label))));
    if namespace.is_some() {
        marks.extend([None].into_iter().chain(labels.map(Some)).map(|label| mark(None, label)));
    }
    marks
}

impl PeerGroups {
    pub fn of(analysis: &FleetAnalysis<'_>) -> Self {
        let host = |id| FleetHost { name: String::new(), labels: analysis.labels(id), addresses: Vec::new() };
        let hosts = analysis.peers().filter(|(_, peer)| peer.kind == PeerKind::Host).map(|(id, _)| host(id));
        let roles = RoleLabels::of_fleet(&Vec::from_iter(hosts));
        let mut all = Self::default();
        let mut numbers = HashMap::new();
        // The pods of a Deployment are all in the same groups.
        let mut known = HashMap::<_, Rc<[usize]>>::new();
        for (id, peer) in analysis.peers().filter(|(_, peer)| peer.kind != PeerKind::NetworkSet) {
            let namespace = peer.name.split_once('/').filter(|_| peer.kind == PeerKind::Pod).map(|it| it.0);
            let groups = known.entry((peer.kind, namespace, analysis.labels(id))).or_insert_with_key(|(.., labels)| {
                let number = |(rank, mark): (usize, GroupMark)| {
                    *numbers.entry(mark.clone()).or_insert_with(|| {
                        all.groups.push(PeerGroup { mark, rank, members: Vec::new() });
                        all.groups.len() - 1
                    })
                };
                marks(peer.kind, namespace, labels, &roles).into_iter().enumerate().map(number).collect()
            });
            groups.iter().for_each(|group| all.groups[*group].members.push(all.peers.len()));
            all.places.insert(id, all.peers.len());
            all.peers.push(GroupedPeer {
                kind: peer.kind,
                name: peer.name.as_str().into(),
                addresses: peer.networks.iter().map(|network| network.addr()).collect(),
                groups: groups.clone(),
            });
        }
        all
    }

    /// The largest groups that are `chosen` whole, and then the other peers by their roles. Whole groups may overlap.
    pub fn fold(&self, chosen: &[usize]) -> Vec<FoldedPeers> {
        let (mut counts, mut whole) = (vec![0_u32; self.groups.len()], Vec::new());
        for &group in chosen.iter().flat_map(|peer| &*self.peers[*peer].groups) {
            counts[group] += 1;
            whole.extend(
                (counts[group] > 1 && counts[group] as usize == self.groups[group].members.len()).then_some(group),
            );
        }
        whole.sort_by_key(|&group| (Reverse(counts[group]), self.groups[group].rank, group));
        let (mut is_named, mut folded) = (vec![false; self.peers.len()], Vec::new());
        for group in whole {
            let members = &self.groups[group].members;
            if members.iter().filter(|peer| !is_named[**peer]).count() * 2 > members.len() {
                members.iter().for_each(|peer| is_named[*peer] = true);
                folded.push(FoldedPeers { group, members: members.clone() });
            }
        }
        let mut rest = BTreeMap::<usize, Vec<usize>>::new();
        for &peer in chosen.iter().filter(|peer| !is_named[**peer]) {
            rest.entry(self.peers[peer].groups[0]).or_default().push(peer);
        }
        folded.extend(rest.into_iter().map(|(group, members)| FoldedPeers { group, members }));
        folded.sort_by_key(|it| (self.kind(it), Reverse(it.members.len())));
        folded
    }

    pub fn kind(&self, folded: &FoldedPeers) -> PeerKind {
        self.groups[folded.group].mark.kind
    }

    pub fn is_whole(&self, folded: &FoldedPeers) -> bool {
        folded.members.len() == self.groups[folded.group].members.len()
    }

    /// Such as `all pods except the 12 pods in shop`, if that is shorter than `folded`, which is of one kind.
    pub fn by_exception(&self, folded: &[FoldedPeers]) -> Option<String> {
        let kind = self.kind(folded.first().filter(|_| folded.len() > MAX_NAMED)?);
        let mut is_left_out = Vec::from_iter(self.peers.iter().map(|peer| peer.kind == kind));
        folded.iter().flat_map(|it| &it.members).for_each(|peer| is_left_out[*peer] = false);
        let left_out = Vec::from_iter((0..self.peers.len()).filter(|peer| is_left_out[*peer]));
        let is_minority = left_out.len() < folded.iter().map(|it| it.members.len()).sum();
        let [exception] = &is_minority.then(|| self.fold(&left_out))?[..] else { return None };
        Some(format!("all {}s except {}", noun(kind), self.text(exception, |_| true)))
    }

    /// A single peer comes with those of its addresses that `is_meant`.
    pub fn text(&self, folded: &FoldedPeers, is_meant: impl Fn(IpAddr) -> bool) -> String {
        let PeerGroup { mark: GroupMark { kind, namespace, label }, members: all, .. } = &self.groups[folded.group];
        if let [peer] = folded.members[..] {
            let GroupedPeer { name, addresses, .. } = &self.peers[peer];
            let addresses = Vec::from_iter(addresses.iter().filter(|it| is_meant(**it)).map(ToString::to_string));
            let addresses = name_list(addresses.iter().map(String::as_str), MAX_NAMED);
            return format!("{} {name} ({addresses})", noun(*kind)).trim_end_matches(" ()").to_owned();
        }
        let further = if self.is_whole(folded) { None } else { self.label_of_just(folded) };
        let labels = Vec::from_iter(label.iter().chain(further).map(|(key, value)| format!("{key}={value}")));
        let is_exact = self.is_whole(folded) || further.is_some();
        let mut text = match counted(if is_exact { folded.members.len() } else { all.len() }, noun(*kind)) {
            count if !is_exact => format!("{} of the {count}", amount(folded.members.len() as u64)),
            count if labels.is_empty() => format!("all {count}"),
            count => count,
        };
        text.extend(namespace.as_ref().map(|namespace| format!(" in {namespace}")));
        text.extend((!labels.is_empty()).then(|| format!(" with {}", labels.join(","))));
        // Pods come and go, so their names say less than their labels.
        if *kind != PeerKind::Pod || !is_exact {
            let names = folded.members.iter().map(|peer| &*self.peers[*peer].name);
            let names = names.map(|name| namespace.as_ref().and(name.split_once('/')).map_or(name, |it| it.1));
            text.extend([": ", &name_list(names, MAX_NAMED)]);
        }
        text
    }

    /// A label that, within their group, these members have and no others.
    fn label_of_just(&self, FoldedPeers { group, members }: &FoldedPeers) -> Option<&(String, String)> {
        let having =
            |peers: &[usize], other: &usize| peers.iter().filter(|it| self.peers[**it].groups.contains(other)).count();
        let is_theirs = |other: &&usize| {
            having(members, other) == members.len() && having(&self.groups[*group].members, other) == members.len()
        };
        self.peers[members[0]].groups.iter().filter(is_theirs).find_map(|other| self.groups[*other].mark.label.as_ref())
    }
}

pub(crate) fn noun(kind: PeerKind) -> &'static str {
    match kind {
        PeerKind::Host => "host",
        PeerKind::Node => "Node",
        PeerKind::Pod => "pod",
        PeerKind::NetworkSet => "network set",
        PeerKind::Pool => "pool",
    }
}
