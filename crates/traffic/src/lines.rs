//! Turns a fold's rows into the lines that a person reads: each connection once, a scan as one line, and few in all.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::Hash,
};

use roaring::RoaringBitmap;
use serval_flows::{FlowBreadth, FlowPorts};

use crate::{
    fate::FlowFate,
    fold::{FlowFold, FlowService, FlowSum, FlowWitness, FoldGrain, FoldKey},
    parties::{FlowEnd, PartyBook},
    words::counted,
};

/// A longer table is grouped by role, and if it is still longer, its crowds of addresses are joined.
const SHORT_TABLE: usize = 40;
/// A longer table has its ports joined, and is then cut.
pub(crate) const MAX_LINES: usize = 200;
/// More addresses than this that do the same are a crowd.
const FEW_ADDRESSES: usize = 5;
/// A source that has tried this many ports of one target in vain has scanned it.
const SCANNED_PORTS: usize = 16;
/// A port that was tried this many times as often as the usual one of a scan is no part of it.
const PERSISTENCE: u64 = 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Shortening {
    Nothing,
    ForTable,
    /// By role, with a line for each target of a scan.
    ForMap,
}

#[derive(Debug, Clone)]
pub(crate) struct FlowLine {
    pub ends: [FlowEnd; 2],
    pub services: BTreeSet<FlowService>,
    pub breadth: FlowBreadth,
    pub fate: FlowFate,
    pub sum: FlowSum,
}

type FoldRow = (FoldKey, FlowSum);

/// The lines in order, and sentences on what they leave out.
pub(crate) fn of(fold: &FlowFold, parties: &PartyBook, shortening: Shortening) -> (Vec<FlowLine>, Vec<String>) {
    let at = |grain| {
        let mut rows = fold.rows_at(parties, grain);
        let mut lines = if shortening == Shortening::Nothing { Vec::new() } else { take_scans(&mut rows, shortening) };
        lines.extend(reconcile(&rows));
        lines
    };
    let mut lines = at(if shortening == Shortening::ForMap { FoldGrain::Roles } else { fold.grain });
    let is_over = |lines: &[FlowLine], most| shortening == Shortening::ForTable && lines.len() > most;
    if is_over(&lines, SHORT_TABLE) && fold.grain == FoldGrain::Peers {
        lines = Some(at(FoldGrain::Roles)).filter(|grouped| grouped.len() < lines.len()).unwrap_or(lines);
    }
    if is_over(&lines, SHORT_TABLE) {
        lines = join_crowds(join_crowds(lines, 0), 1);
    }
    if is_over(&lines, MAX_LINES) {
        lines = join(lines, |line| (line.ends, line.breadth, line.fate, line.sum.ruling.disagrees));
    }
    let sort = |lines: &mut [FlowLine]| {
        lines.sort_by_cached_key(|FlowLine { ends: [from, to], services, breadth, fate, sum }| {
            let order = (parties.order(*to), services.clone(), parties.order(*from));
            (fate.is_staged().then_some(*fate), order, Reverse(*fate), *breadth, sum.ruling.disagrees)
        });
    };
    sort(&mut lines);
    let mut remarks = Vec::from_iter(fold.grain.remark());
    if is_over(&lines, MAX_LINES) {
        // What went wrong must not make room for what is merely busy.
        lines.sort_by_key(|line| {
            let gravity = if line.fate <= FlowFate::Denied { line.fate } else { FlowFate::Answered };
            (!line.sum.ruling.disagrees, gravity, Reverse(line.sum.count))
        });
        let rest = counted(lines.split_off(MAX_LINES).len(), "more line");
        remarks.push(format!("The table leaves out {rest}. Add a filter, or give --all."));
        sort(&mut lines);
    }
    (lines, remarks)
}

/// Makes one line of those that have the same key.
fn join<K: Eq + Hash>(lines: impl IntoIterator<Item = FlowLine>, key: impl Fn(&FlowLine) -> K) -> Vec<FlowLine> {
    let mut places = HashMap::new();
    let mut joined = Vec::<FlowLine>::new();
    for line in lines {
        let place = *places.entry(key(&line)).or_insert(joined.len());
        match joined.get_mut(place) {
            Some(first) => {
                first.services.extend(line.services);
                first.sum.add(line.sum);
            }
            None => joined.push(line),
        }
    }
    joined
}

fn join_alike(lines: impl IntoIterator<Item = FlowLine>) -> Vec<FlowLine> {
    join(lines, |line| (line.ends, line.services.clone(), line.breadth, line.fate))
}

/// Makes one account of what the hosts on a connection's way say of it. The last of them knows best.
fn reconcile(rows: &[FoldRow]) -> Vec<FlowLine> {
    let connections = |key: &FoldKey| (key.ends, key.service, key.breadth, key.is_asked);
    let mut lines = Vec::new();
    for rows in rows.chunk_by(|(one, _), (other, _)| connections(one) == connections(other)) {
        let mut fates = BTreeMap::new();
        for said in rows.chunk_by(|(one, _), (other, _)| one.witness == other.witness).rev() {
            add_earlier_witness(&mut fates, said);
        }
        let FoldKey { ends, service, breadth, .. } = rows[0].0;
        lines.extend(fates.into_iter().map(|(fate, sum)| FlowLine {
            ends,
            services: [service].into(),
            breadth,
            fate,
            sum,
        }));
    }
    join_alike(lines)
}

fn add_earlier_witness(fates: &mut BTreeMap<FlowFate, FlowSum>, said: &[FoldRow]) {
    // Later hosts have seen this many that the witness has yet to be matched with.
    let mut unmatched = fates.values().fold(0, |total, sum| sum.count.saturating_add(total));
    let failed_later = unmatched.saturating_sub(fates.get(&FlowFate::Answered).map_or(0, |sum| sum.count));
    for (key, sum) in said.iter().rev() {
        let (mut fate, mut sum) = (key.fate, sum.clone());
        match fate {
            FlowFate::Answered => {
                unmatched = unmatched.saturating_sub(sum.count);
                sum.count = sum.count.saturating_sub(failed_later).max(sum.matching);
            }
            FlowFate::Silent if unmatched > 0 && !fates.contains_key(&fate) => {
                sum.count = sum.count.saturating_sub(unmatched);
                sum.matching = sum.count;
                fate = fates.keys().next().copied().filter(|_| sum.count == 0).unwrap_or(fate);
            }
            _ => {}
        }
        match fates.get_mut(&fate) {
            // What a host denies, no later one sees.
            Some(later) if key.fate == FlowFate::Denied => later.add(sum),
            Some(later) => later.overlap(sum),
            None => drop(fates.insert(fate, sum)),
        }
    }
}

/// Takes the rows of scans out: those that a host calls so, and many ports of one target that one source tried in vain.
fn take_scans(rows: &mut Vec<FoldRow>, shortening: Shortening) -> Vec<FlowLine> {
    let source = |(key, sum): &FoldRow| match (key.ends[0], sum.members[0].min()) {
        (_, Some(one)) if sum.members[0].len() == 1 => Some(FlowEnd::Party(one)),
        (end @ FlowEnd::Network(_), _) => Some(end),
        _ => None,
    };
    let pair = |row: &FoldRow| Some([source(row)?, row.0.ends[1]]);
    let used = rows.iter().filter(|(key, _)| !key.fate.led_nowhere());
    let used = HashSet::<_>::from_iter(used.map(|(key, _)| (key.ends, key.service)));
    let is_vain = |(key, _): &FoldRow| key.breadth == FlowBreadth::Single && !used.contains(&(key.ends, key.service));
    let mut tried = HashMap::<_, BTreeMap<FlowService, u64>>::new();
    for (row, pair) in rows.iter().filter(|row| is_vain(row)).filter_map(|row| Some((row, pair(row)?))) {
        let count = tried.entry(pair).or_default().entry(row.0.service).or_default();
        *count = row.1.count.max(*count);
    }
    tried.retain(|_, ports| ports.len() >= SCANNED_PORTS);
    for ports in tried.values_mut() {
        let mut counts = Vec::from_iter(ports.values().copied());
        counts.sort_unstable();
        ports.retain(|_, count| *count / PERSISTENCE <= counts[counts.len() / 2]);
    }
    let is_of_a_scan = |row: &mut FoldRow| match row.0.breadth {
        FlowBreadth::Scan => row.0.fate >= FlowFate::WouldDeny,
        _ => {
            is_vain(row)
                && pair(row).and_then(|pair| tried.get(&pair)).is_some_and(|it| it.contains_key(&row.0.service))
        }
    };
    let mut scans = HashMap::<_, Vec<FoldRow>>::new();
    for row in rows.extract_if(.., is_of_a_scan) {
        let key = match shortening {
            Shortening::ForMap => (row.0.ends[0], Some(row.0.ends[1])),
            _ => (source(&row).unwrap_or(row.0.ends[0]), None),
        };
        scans.entry(key).or_default().push(row);
    }
    scans.into_iter().filter_map(|((source, _), rows)| scan_line(source, rows)).collect()
}

/// The scanner and its targets may all have reported it, so the line is by those who counted most.
fn scan_line(source: FlowEnd, mut rows: Vec<FoldRow>) -> Option<FlowLine> {
    let total = |rows: &[FoldRow], counts: &dyn Fn(&FoldKey) -> bool| {
        rows.iter().filter(|(key, _)| counts(key)).fold(0, |total, (_, sum)| sum.count.saturating_add(total))
    };
    let witnesses = BTreeSet::<FlowWitness>::from_iter(rows.iter().map(|(key, _)| key.witness));
    let best = witnesses.into_iter().max_by_key(|witness| total(&rows, &|key| key.witness == *witness))?;
    rows.retain(|(key, _)| key.witness == best);
    let fate = rows.iter().map(|(key, _)| key.fate).min()?;
    let fate = if fate == FlowFate::Answered { FlowFate::Silent } else { fate };
    let matching = total(&rows, &|key| key.fate == fate || fate != FlowFate::Denied);
    let mut ranges = BTreeMap::new();
    for (FoldKey { service, .. }, _) in &rows {
        let range = ranges.entry(service.protocol).or_insert(None);
        *range = service.ports.range().into_iter().chain(*range).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    }
    let services = ranges.into_iter().map(|(protocol, range)| {
        let ports = range.map_or(FlowPorts::None, |(first, last)| FlowPorts::Range(first, last));
        FlowService { protocol, ports, translated: None }
    });
    let targets = BTreeSet::from_iter(rows.iter().map(|(key, _)| key.ends[1]));
    let named = rows.iter().fold(RoaringBitmap::new(), |named, (_, sum)| named | &sum.members[1]);
    let unnamed = targets.iter().filter(|end| matches!(end, FlowEnd::Network(_) | FlowEnd::Addresses { .. })).count();
    let to = if targets.len() == 1 { *targets.first()? } else { FlowEnd::Targets(named.len() as u32 + unnamed as u32) };
    // The rule to show is one that did what the line says.
    let ruling = rows.iter().filter(|(key, _)| key.fate == fate).map(|(_, sum)| sum.ruling.clone()).max();
    let mut sums = rows.into_iter().map(|(_, sum)| sum);
    let mut sum = sums.next()?;
    sums.for_each(|other| sum.add(other));
    let sum = FlowSum { matching, ruling: ruling.unwrap_or(sum.ruling), ..sum };
    Some(FlowLine { ends: [source, to], services: services.collect(), breadth: FlowBreadth::Scan, fate, sum })
}

/// `end` is 0 for senders, and 1 for receivers.
fn join_crowds(mut lines: Vec<FlowLine>, end: usize) -> Vec<FlowLine> {
    let crowd = |line: &FlowLine| {
        // No two scans have quite the same range.
        let services = (line.breadth != FlowBreadth::Scan).then(|| line.services.clone());
        Some((line.ends[end].is_private()?, line.ends[1 - end], services, line.breadth, line.fate))
    };
    let mut sizes = HashMap::<_, u32>::new();
    for crowd in lines.iter().filter_map(crowd) {
        *sizes.entry(crowd).or_default() += 1;
    }
    sizes.retain(|_, size| *size as usize > FEW_ADDRESSES);
    let members = Vec::from_iter(lines.extract_if(.., |line| crowd(line).is_some_and(|it| sizes.contains_key(&it))));
    for mut line in join(members, crowd) {
        let Some(crowd) = crowd(&line) else { continue };
        line.ends[end] = FlowEnd::Addresses { is_private: crowd.0, count: sizes.get(&crowd).copied() };
        lines.push(line);
    }
    lines
}
