//! A change to the IP pools alters no firewall, but it can alter the address from which a pod's traffic arrives.

use std::collections::BTreeMap;

use serval_calico::{
    Key,
    value::{IpPool, object},
};
use serval_explain::exact::{ConnectionSet, ConnectionSpace, FleetAnalysis};
use serval_flows::{PeerKind, PolicyOutcome};

use super::{
    changes::{ChangeDirection, Ruling, Transition},
    findings::known_addresses,
    state::ComparedState,
};

const SETTINGS: [&str; 2] = ["NATOutgoingAddress", "NATOutgoingExclusions"];

/// The connections that leave a pool with `natOutgoing` for an address in no pool, and the settings that bear on those.
fn masquerading<'a>(space: &ConnectionSpace, state: &ComparedState<'a>) -> (ConnectionSet, Vec<[&'a [u8]; 2]>) {
    let (mut pools, mut settings) = (Vec::new(), Vec::new());
    for &(key, value) in &state.entries {
        match Key::parse(key) {
            Key::Pool => pools.extend(object::<IpPool>(value)),
            Key::GlobalSetting(name) | Key::HostSetting { name, .. } if SETTINGS.contains(&name) => {
                settings.push([key, value]);
            }
            _ => {}
        }
    }
    let sources = space.networks(pools.iter().filter(|pool| pool.masquerade).map(|pool| pool.cidr));
    let spared = space.networks(pools.iter().map(|pool| pool.cidr));
    (space.from(&sources).difference(&space.to(&spared)), settings)
}

/// What pods send to their own nodes, which is never masqueraded.
fn to_own_nodes(analysis: &FleetAnalysis<'_>) -> ConnectionSet {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for (id, node) in analysis.peers().filter_map(|(id, peer)| Some((id, analysis.named(peer.node.as_ref()?)?))) {
        pods.entry(node).or_default().push(id);
    }
    let space = analysis.space();
    let between = |(node, pods)| {
        space.from(&analysis.addresses_of(pods)).intersection(&space.to(&known_addresses(analysis, [node])))
    };
    ConnectionSet::union_of(pods.into_iter().map(between))
}

/// Of the connections whose masquerading may change, those whose verdict from end to end does. Each pair is before and after.
pub(super) fn changes(
    states: [&ComparedState<'_>; 2],
    analyses: [&FleetAnalysis<'_>; 2],
) -> Vec<(Transition, ConnectionSet)> {
    let space = analyses[0].space();
    let [(was, old_settings), (is, new_settings)] = [masquerading(space, states[0]), masquerading(space, states[1])];
    if was == is && old_settings == new_settings {
        return Vec::new();
    }
    let untouched = if old_settings == new_settings { was.intersection(&is) } else { ConnectionSet::default() };
    let touched =
        was.union(&is).difference(&untouched).intersection(&space.openers()).difference(&to_own_nodes(analyses[1]));
    let addresses = |kinds: &[PeerKind]| {
        let peers = analyses[1].peers().filter(|(_, peer)| kinds.contains(&peer.kind));
        known_addresses(analyses[1], peers.map(|(id, _)| id))
    };
    let from = addresses(&[PeerKind::Pod]).intersection(&touched.sources());
    let to = addresses(&[PeerKind::Host, PeerKind::Node, PeerKind::Pod]).intersection(&touched.destinations());
    let [before, after] = analyses.map(|analysis| analysis.between(&from, &to, &touched));
    let is_too_complex = before.is_too_complex || after.is_too_complex;

    let parts = |allowed, denied, unknown, masqueraded: &ConnectionSet| {
        let verdicts: [(_, ConnectionSet); 3] =
            [(PolicyOutcome::Allowed, allowed), (PolicyOutcome::Denied, denied), (PolicyOutcome::Unknown, unknown)];
        Vec::from_iter(verdicts.into_iter().flat_map(|(verdict, set)| {
            let ways = [
                ("it leaves a pool that has natOutgoing", set.intersection(masqueraded)),
                ("it keeps the address of the pod", set.difference(masqueraded)),
            ];
            ways.map(|(by, set)| (Ruling::new(verdict, by), set))
        }))
    };
    let before = parts(before.allowed, before.denied, before.unknown, &was);
    let after = parts(after.allowed, after.denied, after.unknown, &is);
    let pairs = before.iter().flat_map(|old| after.iter().map(move |new| (old, new)));
    let pairs =
        pairs.filter(|((old, _), (new, _))| old.verdict != new.verdict || old.verdict == PolicyOutcome::Unknown);
    let all = pairs.map(|((old, was), (new, is))| {
        (Transition::new(ChangeDirection::EndToEnd, old.clone(), new.clone()), was.intersection(is))
    });
    let all = Vec::from_iter(all.filter(|(_, connections)| !connections.is_empty()));
    match is_too_complex || all.iter().any(|(_, connections)| connections.is_too_complex()) {
        true => vec![(Transition::too_complex(ChangeDirection::EndToEnd), touched)],
        false => all,
    }
}
