//! Finds scans, and makes one line of each.
//!
//! A host merges a scan's flows only when it runs out of room. So they are merged here page by page, before they can
//! fill the fold, and the pages' and the hosts' parts are joined at the end.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use roaring::RoaringBitmap;
use serval_calico::Protocol;
use serval_flows::{Flow, FlowBreadth, FlowKey, FlowPorts};

use crate::{
    fate::FlowFate,
    fold::{FlowLine, FlowService, FlowSum, FoldKey, FoldRow, NamedFlow},
    parties::FlowEnd,
};

/// A source that has tried this many ports of one address in vain has scanned it.
const SCANNED_PORTS: usize = 16;
/// A port that was tried this many times as often as the usual one of a scan is no part of it.
const PERSISTENCE: u64 = 10;
/// A few more attempts belong to a source's scan if they were this close to it, as are those on the next page.
const STRAGGLER_SECONDS: u64 = 600;

/// Much that is sent over UDP is never answered.
fn is_vain(protocol: Protocol, fate: FlowFate) -> bool {
    fate.led_nowhere() && (fate != FlowFate::Silent || protocol == Protocol::TCP)
}

/// Gives all flows of a scan on this page the same key. A port that the source has also reached is left alone.
pub(crate) fn mark(flows: &mut [NamedFlow]) {
    let pair = |key: &FlowKey| (key.direction, key.protocol, key.from, key.to);
    let mut tried = HashMap::<_, Vec<usize>>::new();
    for (place, NamedFlow { flow: Flow { key, .. }, fate, .. }) in flows.iter().enumerate() {
        if key.breadth == FlowBreadth::Single && is_vain(key.protocol, *fate) {
            tried.entry(pair(key)).or_default().push(place);
        }
    }
    tried.retain(|_, places| places.len() >= SCANNED_PORTS);
    if tried.is_empty() {
        return;
    }
    let reached = flows.iter().filter(|it| !it.fate.led_nowhere());
    let reached = HashSet::<_>::from_iter(reached.map(|it| (pair(&it.flow.key), it.flow.key.ports)));
    for (pair, mut places) in tried {
        places.sort_unstable_by_key(|place| flows[*place].flow.tally.count);
        let usual = flows[places[places.len() / 2]].flow.tally.count;
        places.retain(|place| {
            let Flow { key, tally, .. } = &flows[*place].flow;
            tally.count / PERSISTENCE <= usual && !reached.contains(&(pair, key.ports))
        });
        let ports = spanning(places.iter().map(|place| flows[*place].flow.key.ports));
        for place in places.iter().filter(|_| places.len() >= SCANNED_PORTS) {
            let key = &mut flows[*place].flow.key;
            *key = FlowKey { ports, translated: None, breadth: FlowBreadth::Scan, ..*key };
        }
    }
}

fn spanning(ports: impl Iterator<Item = FlowPorts>) -> FlowPorts {
    let range = ports.filter_map(FlowPorts::range).reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)));
    range.map_or(FlowPorts::None, |(first, last)| FlowPorts::Range(first, last))
}

/// A group's row that is about one member alone has that for its source.
fn source((key, sum): &FoldRow) -> FlowEnd {
    sum.members[0].min().filter(|_| sum.members[0].len() == 1).map_or(key.ends[0], FlowEnd::Party)
}

/// Takes the scans out of the rows. Each source gets one line, or with `per_target` one for each of its targets.
pub(crate) fn take_lines(rows: &mut Vec<FoldRow>, per_target: bool) -> Vec<FlowLine> {
    let is_scan = |key: &FoldKey| key.breadth == FlowBreadth::Scan && key.fate >= FlowFate::WouldDeny;
    let mut ages = HashMap::<_, Vec<u64>>::new();
    for row in rows.iter().filter(|(key, _)| is_scan(key)) {
        ages.entry((source(row), row.0.ends[1])).or_default().push(row.1.age);
    }
    let reached = rows.iter().filter(|(key, _)| !ages.is_empty() && !key.fate.led_nowhere());
    let reached = HashSet::<_>::from_iter(reached.map(|(key, _)| (key.ends, key.service)));
    let is_straggler = |row @ (key, sum): &FoldRow| {
        let ages = ages.get(&(source(row), key.ends[1]));
        ages.is_some_and(|ages| ages.iter().any(|age| age.abs_diff(sum.age) <= STRAGGLER_SECONDS))
            && key.breadth == FlowBreadth::Single
            && is_vain(key.service.protocol, key.fate)
            && sum.count / sum.members[1].len().max(1) < PERSISTENCE
            && !reached.contains(&(key.ends, key.service))
    };
    let mut scans = HashMap::<_, Vec<FoldRow>>::new();
    for row in rows.extract_if(.., |row| is_scan(&row.0) || is_straggler(row)) {
        let key = if per_target { (row.0.ends[0], Some(row.0.ends[1])) } else { (source(&row), None) };
        scans.entry(key).or_default().push(row);
    }
    scans.into_iter().filter_map(|((source, _), rows)| line(source, rows)).collect()
}

/// The scanner and its targets may all have reported it, so each target's part is by those who counted most.
fn line(source: FlowEnd, mut rows: Vec<FoldRow>) -> Option<FlowLine> {
    let mut totals = HashMap::<_, BTreeMap<_, u64>>::new();
    for (key, sum) in &rows {
        let total = totals.entry(key.ends[1]).or_default().entry(key.witness).or_default();
        *total = total.saturating_add(sum.count);
    }
    let best = |target| totals[&target].iter().max_by_key(|(_, total)| **total).map(|(witness, _)| *witness);
    rows.retain(|(key, _)| Some(key.witness) == best(key.ends[1]));
    let fate = rows.iter().map(|(key, _)| key.fate).min()?;
    let matching = rows.iter().filter(|(key, _)| key.fate == fate);
    let matching = matching.fold(0, |total, (_, sum)| sum.matching.saturating_add(total));
    let mut ports = BTreeMap::<_, Vec<_>>::new();
    for (FoldKey { service, .. }, _) in &rows {
        ports.entry(service.protocol).or_default().push(service.ports);
    }
    let service =
        |(protocol, ports): (_, Vec<_>)| FlowService { protocol, ports: spanning(ports.into_iter()), translated: None };
    let targets = BTreeSet::from_iter(rows.iter().map(|(key, _)| key.ends[1]));
    let named = rows.iter().fold(RoaringBitmap::new(), |named, (_, sum)| named | &sum.members[1]);
    let unnamed = targets.iter().filter(|end| matches!(end, FlowEnd::Network(_) | FlowEnd::Addresses { .. })).count();
    let to = if targets.len() == 1 { *targets.first()? } else { FlowEnd::Targets(named.len() as u32 + unnamed as u32) };
    // The rule to show is one that did what the line says.
    let ruling = rows.iter().filter(|(key, _)| key.fate == fate).map(|(_, sum)| sum.ruling.clone()).max()?;
    let mut sums = rows.into_iter().map(|(_, sum)| sum);
    let mut sum = sums.next()?;
    sums.for_each(|other| sum.add(other));
    let (services, sum) = (ports.into_iter().map(service).collect(), FlowSum { matching, ruling, ..sum });
    Some(FlowLine { ends: [source, to], services, breadth: FlowBreadth::Scan, fate, sum })
}
