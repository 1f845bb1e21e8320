//! The whole answer of `servalctl diff`.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use serde::Serialize;
use serval_explain::{
    Verdict,
    exact::{AddressSet, ConnectionSet, ConnectionSpace, FleetAnalysis, OwnAddress, SingleConnection},
};
use serval_flows::PeerKind;

use super::{
    changes::{AccessChange, ChangeDirection, ChangeRow, ChangedGroup, SideChange, Transition},
    findings::{FleetStates, PeerList, SharedChange, known_addresses},
    flows::{CutFlows, FlowWatch},
    interfaces, masquerade,
    objects::{self, EditedObject},
    orphans,
    sides::SideComparer,
    state::ComparedState,
};
use crate::{
    HostWarning,
    blind_spots::blind_spots,
    wording::{AddressCatalog, ConnectionWording},
};

/// The exit code that says that a verdict changes.
const CHANGED: u8 = 3;
const MOVED: &str = "has not reported its interfaces, so what a HostEndpoint on another one opens or closes is unknown";
const ORPHANED: &str = "would lose its last HostEndpoint, and then keep its rules and follow no further change";

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyDiff {
    /// Whether some verdict is known to change.
    pub changed: bool,
    /// Whether it cannot be known of some verdict.
    pub unknown: bool,
    pub objects: Vec<EditedObject>,
    /// Those with known changes come first, and among them hosts and then the largest.
    pub groups: Vec<ChangedGroup>,
    pub address_sets: AddressCatalog,
    /// `None` if no host was to be asked.
    pub flows: Option<CutFlows>,
    pub warnings: Vec<HostWarning>,
    /// The number of hosts before the change.
    #[serde(skip)]
    fleet_size: usize,
}

/// Names what is lost by the peers before, and all else by those after.
struct ChangeWording<'a, 'c> {
    states: &'a FleetStates<'a, 'c>,
    before: ConnectionWording<'a, 'c>,
    after: ConnectionWording<'a, 'c>,
}

impl PolicyDiff {
    pub fn of(before: &ComparedState<'_>, after: &ComparedState<'_>) -> Self {
        Self::within(&ConnectionSpace::default(), before, after)
    }

    /// What does not fit into the budget of `space` is unknown.
    pub fn within(space: &ConnectionSpace, before: &ComparedState<'_>, after: &ComparedState<'_>) -> Self {
        if before.is_same_as(after) {
            return Self { objects: objects::edited(before, after, None), ..Self::default() };
        }
        let has_same_peers = before.has_the_peers_of(after);
        let orphans = if has_same_peers { BTreeSet::new() } else { orphans::orphans(before, after) };
        let last = (!orphans.is_empty()).then(|| orphans::last_state(&orphans, before, after));
        let last = last.filter(|last| !last.is_same_as(before)).map(|last| (last.cluster(), last));
        let (old_cluster, new_cluster) = (before.cluster(), after.cluster());
        let old = FleetAnalysis::new(space, &old_cluster, before.facts, before.staged);
        let new = FleetAnalysis::new(space, &new_cluster, after.facts, after.staged);
        let last = last.as_ref().map(|(cluster, last)| FleetAnalysis::new(space, cluster, last.facts, last.staged));

        let states = FleetStates { before: &old, after: &new, orphans: &orphans, of_orphans: last.as_ref() };
        let findings = states.findings(&SideComparer { space, files: [before.files, after.files] });
        let end_to_end = if has_same_peers { Vec::new() } else { masquerade::changes([before, after], [&old, &new]) };
        let mut diff = Self {
            objects: objects::edited(before, after, Some(&new)),
            fleet_size: old.peers().filter(|(_, peer)| peer.kind == PeerKind::Host).count(),
            ..Self::default()
        };
        if !(findings.is_empty() && end_to_end.is_empty()) {
            let before = ConnectionWording::new(&old, &diff.address_sets);
            let after = match has_same_peers {
                true => before.of_same_peers(&new),
                false => ConnectionWording::new(&new, &diff.address_sets),
            };
            diff.groups = ChangeWording { states: &states, before, after }.groups(findings, end_to_end);
        }
        let changes =
            Vec::from_iter(diff.groups.iter().flat_map(|group| &group.changes).map(|it| it.transition.change));
        diff.changed = changes.iter().any(|change| *change != AccessChange::Unknown);
        let moved = interfaces::moved(before, after);
        diff.unknown = changes.contains(&AccessChange::Unknown) || !moved.is_empty();
        for (text, hosts) in [(ORPHANED, orphans.iter().cloned().collect()), (MOVED, moved)] {
            diff.warnings.extend((!hosts.is_empty()).then(|| HostWarning { text: text.to_owned(), hosts }));
        }
        // Of all hosts, since an assumption can hide a change.
        let hosts = new.peers().filter(|(_, peer)| peer.kind == PeerKind::Host).map(|(_, peer)| &*peer.name);
        diff.warnings.extend(blind_spots(hosts, after.entries.iter().copied(), after.facts));
        diff
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self { changed: true, .. } => CHANGED,
            Self { unknown: true, .. } => Verdict::Unknown.exit_code(),
            _ => 0,
        }
    }

    /// The hosts that have a change, known or not.
    pub fn hosts(&self) -> BTreeSet<&str> {
        let groups = self.groups.iter().filter(|group| group.kind == PeerKind::Host);
        groups.flat_map(|group| &group.names).map(String::as_str).collect()
    }

    /// What the rows say of one connection of a host or a pod. `None` if its verdict there stays. An own address
    /// that is unspecified stands for one that nothing lists.
    pub fn change_of(
        &self,
        name: &str,
        direction: ChangeDirection,
        connection: &SingleConnection,
    ) -> Option<AccessChange> {
        let own = if direction == ChangeDirection::Outbound { connection.from } else { connection.to };
        let own = OwnAddress { is_ipv6: own.is_ipv6(), address: Some(own).filter(|it| !it.is_unspecified()) };
        let is_its = |group: &&ChangedGroup| {
            (direction == ChangeDirection::EndToEnd || group.names.iter().any(|listed| listed == name))
                && group.addresses.get(name).is_none_or(|some| some.contains(&own))
        };
        let has_it = |change: &&SideChange| {
            change.transition.direction == direction
                && (change.rows.is_empty() || change.rows.iter().any(|row| row.connections.contains(connection)))
        };
        let changes = self.groups.iter().filter(is_its).flat_map(|group| &group.changes).filter(has_it);
        changes.map(|change| change.transition.change).min()
    }

    /// `None` if no host can have recorded a connection that may be lost.
    pub fn flow_watch(&self) -> Option<FlowWatch> {
        FlowWatch::new(&self.groups, self.fleet_size)
    }
}

impl<'a, 'c> ChangeWording<'a, 'c> {
    fn groups(&self, findings: Vec<SharedChange>, end_to_end: Vec<(Transition, ConnectionSet)>) -> Vec<ChangedGroup> {
        let (mut groups, mut places) = (Vec::new(), HashMap::new());
        for SharedChange { transition, connections, of } in findings {
            let place = *places.entry(of).or_insert_with_key(|list| {
                groups.push(self.group(list));
                groups.len() - 1
            });
            let change = self.change(&groups[place], transition, connections);
            groups[place].changes.push(change);
        }
        if !end_to_end.is_empty() {
            let (names, addresses, own) = Default::default();
            let text = "pods whose masquerading changes, from end to end".to_owned();
            let group = ChangedGroup { kind: PeerKind::Pod, text, names, addresses, changes: Vec::new(), own };
            let changes =
                end_to_end.into_iter().map(|(transition, set)| self.change(&group, transition, set)).collect();
            groups.push(ChangedGroup { changes, ..group });
        }
        for group in &mut groups {
            group.changes.sort_by(|one, other| one.transition.cmp(&other.transition));
        }
        groups.sort_by_cached_key(|group| {
            let is_unknown = group.changes.iter().all(|it| it.transition.change == AccessChange::Unknown);
            (is_unknown, group.kind, Reverse(group.names.len()), group.names.first().cloned())
        });
        // This spends budget, so it comes after all that must be known.
        groups.iter_mut().for_each(|group| self.mark_stopped_senders(group));
        groups
    }

    fn group(&self, list: &PeerList) -> ChangedGroup {
        let (analysis, wording) =
            (self.states.analysis_of(list), if list.are_gone { &self.before } else { &self.after });
        let name = |id| analysis.peer(id).name.clone();
        let (whole, partial): (Vec<_>, Vec<_>) = list.peers.iter().partition(|peer| peer.addresses.is_empty());
        let of_partial = partial.iter().flat_map(|peer| &peer.addresses);
        let listed = analysis.space().addresses(of_partial.clone().filter_map(|own| own.address));
        let unlisted = BTreeSet::from_iter(of_partial.filter(|own| own.address.is_none()).map(|own| own.is_ipv6));
        let known = known_addresses(analysis, partial.iter().map(|peer| peer.id));
        let of_partial = unlisted
            .into_iter()
            .fold(listed, |all, is_ipv6| all.union(&AddressSet::of_version(is_ipv6).difference(&known)));
        ChangedGroup {
            kind: list.kind,
            text: wording.peers(list.peers.iter().map(|peer| peer.id)),
            names: list.peers.iter().map(|peer| name(peer.id)).collect(),
            addresses: partial.iter().map(|peer| (name(peer.id), peer.addresses.clone())).collect(),
            changes: Vec::new(),
            own: known_addresses(analysis, whole.iter().map(|peer| peer.id)).union(&of_partial),
        }
    }

    fn wording_of(&self, transition: &Transition) -> &ConnectionWording<'a, 'c> {
        if transition.may_cut() { &self.before } else { &self.after }
    }

    fn change(&self, group: &ChangedGroup, transition: Transition, connections: ConnectionSet) -> SideChange {
        let too_complex = Transition::too_complex(transition.direction);
        let rows = self.wording_of(&transition).rows(&connections).ok().filter(|_| transition != too_complex);
        let Some(rows) = rows else {
            return SideChange { transition, rows: Vec::new(), connections, witnesses: Vec::new() };
        };
        let rows = rows.into_iter().map(|connections| ChangeRow { connections, stopped_by_own_egress: None }).collect();
        let witnesses =
            if transition.may_cut() { self.witnesses(group, &transition, &connections) } else { Vec::new() };
        SideChange { transition, rows, connections, witnesses }
    }

    /// Pods and Nodes record no flows, so for them it takes the hosts at the other end.
    fn witnesses(&self, group: &ChangedGroup, transition: &Transition, connections: &ConnectionSet) -> Vec<String> {
        let before = self.states.before;
        let others = match transition.direction {
            _ if group.kind == PeerKind::Host => {
                return group.names.iter().filter(|name| before.named(name).is_some()).cloned().collect();
            }
            ChangeDirection::Inbound => connections.sources(),
            ChangeDirection::Outbound | ChangeDirection::EndToEnd => connections.destinations(),
            ChangeDirection::Forwarded | ChangeDirection::Routed => AddressSet::default(),
        };
        let owners = before.owners_in(&others).into_iter().map(|(_, id)| before.peer(id));
        let hosts = BTreeSet::from_iter(owners.filter(|peer| peer.kind == PeerKind::Host).map(|peer| &peer.name));
        hosts.into_iter().cloned().collect()
    }

    fn mark_stopped_senders(&self, group: &mut ChangedGroup) {
        for SideChange { transition, rows, .. } in &mut group.changes {
            let is_inbound = [ChangeDirection::Inbound, ChangeDirection::Forwarded].contains(&transition.direction);
            for row in rows.iter_mut().filter(|_| is_inbound && transition.change != AccessChange::Unknown) {
                row.stopped_by_own_egress = self.wording_of(transition).stopped_senders(&row.connections, &group.own);
            }
        }
    }
}
