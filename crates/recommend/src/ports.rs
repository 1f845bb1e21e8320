//! Joins the ports that programs pick at random into ranges.

use std::collections::BTreeMap;

use serval_flows::FlowPorts;

use crate::{
    evidence::RuleEvidence,
    kind::{FlowKind, IpService, OtherEnd},
};

/// Linux, Windows and the BSDs pick their ports from within this range.
pub(crate) const EPHEMERAL: (u16, u16) = (32_768, u16::MAX);
/// A port with more connections than this from one address is a service's own.
const SELDOM: u64 = 3;
/// So many scattered ephemeral ports with one peer stand for the whole range.
const EPHEMERAL_PORTS: usize = 5;
/// The same however often each is used, or for all bare addresses together, of which each may have used only one.
const MANY_PORTS: usize = 64;
/// So many lower ports, each near the next, are a range that a program was given, as for passive FTP.
const RANGE_PORTS: usize = 16;
const MAX_RANGE_GAP: u16 = 500;
const FIRST_UNPRIVILEGED: u16 = 1024;

pub(crate) fn join_random(mut kinds: BTreeMap<FlowKind, RuleEvidence>) -> BTreeMap<FlowKind, RuleEvidence> {
    let each_peer = |peer: &OtherEnd| match peer {
        OtherEnd::Pod(pod) => Some((None, Some(pod.workload.clone()))),
        peer => Some((Some(peer.clone()), None)),
    };
    kinds = join_within(kinds, MANY_PORTS, u64::MAX, each_peer);
    kinds = join_within(kinds, EPHEMERAL_PORTS, SELDOM, each_peer);
    join_within(kinds, MANY_PORTS, SELDOM, |peer| matches!(peer, OtherEnd::Network(_)).then_some(()))
}

/// Looks at the ports of each class of peers by themselves, but for those with over `most_uses` connections.
fn join_within<C: Ord>(
    kinds: BTreeMap<FlowKind, RuleEvidence>,
    enough: usize,
    most_uses: u64,
    class_of: impl Fn(&OtherEnd) -> Option<C>,
) -> BTreeMap<FlowKind, RuleEvidence> {
    let mut joined = BTreeMap::new();
    let mut classes = BTreeMap::<_, Vec<_>>::new();
    for (mut kind, evidence) in kinds {
        let (first, last) = kind.service.ports.range().unwrap_or_default();
        let is_seldom = first == last && first >= FIRST_UNPRIVILEGED && evidence.activity.busiest <= most_uses;
        if let Some(class) = class_of(&kind.peer).filter(|_| is_seldom) {
            let class = (kind.way, kind.service.protocol, first >= EPHEMERAL.0, class);
            classes.entry(class).or_default().push((first, kind, evidence));
            continue;
        }
        // The host has joined these ports itself.
        if first < last && first >= EPHEMERAL.0 {
            kind.service.ports = FlowPorts::Range(EPHEMERAL.0, EPHEMERAL.1);
        }
        evidence.add_to(&mut joined, kind);
    }
    for ((_, _, is_ephemeral, _), members) in classes {
        let mut ports = Vec::from_iter(members.iter().map(|(port, ..)| *port));
        ports.dedup();
        let ranges = if is_ephemeral { ephemeral_range(&ports, enough) } else { given_ranges(&ports, enough) };
        for (port, kind, evidence) in members {
            let range = ranges.iter().find(|(first, last)| (first..=last).contains(&&port));
            let ports = range.map_or(kind.service.ports, |(first, last)| FlowPorts::Range(*first, *last));
            evidence.add_to(&mut joined, FlowKind { service: IpService { ports, ..kind.service }, ..kind });
        }
    }
    joined
}

/// Ports that lie close together, such as 50051 to 50055, were chosen by a person.
fn ephemeral_range(ports: &[u16], enough: usize) -> Vec<(u16, u16)> {
    let spread = usize::from(ports[ports.len() - 1] - ports[0]);
    Vec::from_iter((ports.len() >= enough && spread > 4 * ports.len()).then_some(EPHEMERAL))
}

fn given_ranges(ports: &[u16], enough: usize) -> Vec<(u16, u16)> {
    let runs =
        ports.chunk_by(|port, next| next - port <= MAX_RANGE_GAP).filter(|run| run.len() >= enough.max(RANGE_PORTS));
    runs.map(|run| (run[0], run[run.len() - 1])).collect()
}
