//! Turns a fold's rows into the lines that a person reads: each connection once, a scan as one line, and few in all.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

use serval_flows::FlowBreadth;

use crate::{
    fate::FlowFate,
    fold::{FlowFold, FlowLine, FlowSum, FoldGrain, FoldKey, FoldRow},
    parties::{FlowEnd, PartyBook},
    scans,
    words::counted,
};

/// A longer table is grouped by role, and if it is still longer, its crowds of addresses are joined.
const SHORT_TABLE: usize = 40;
/// A longer table has its ports joined, and is then cut.
pub(crate) const MAX_LINES: usize = 200;
/// More addresses than this that do the same are a crowd.
const FEW_ADDRESSES: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Shortening {
    Nothing,
    ScansAlone,
    ForTable,
    /// By role, with a line for each target of a scan.
    ForMap,
}

/// The lines in order, and sentences on what they leave out.
pub(crate) fn of(fold: &FlowFold, parties: &PartyBook, shortening: Shortening) -> (Vec<FlowLine>, Vec<String>) {
    let at = |grain| {
        let mut rows = fold.rows_at(parties, grain);
        let mut lines = if shortening == Shortening::Nothing {
            Vec::new()
        } else {
            scans::take_lines(&mut rows, shortening == Shortening::ForMap)
        };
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
        lines = by_turns(lines, |line| line.sum.count, |line| (line.fate, line.breadth, line.sum.ruling.disagrees));
        let rest = counted(lines.split_off(MAX_LINES).len(), "more line");
        remarks.push(format!("The table leaves out {rest}. Add a filter, or give --all."));
        sort(&mut lines);
    }
    (lines, remarks)
}

/// The busiest first, but the kinds take turns. Then neither what fails nor what works can crowd the other out.
pub(crate) fn by_turns<T, K: Eq + Hash>(
    mut items: Vec<T>,
    count: impl Fn(&T) -> u64,
    kind: impl Fn(&T) -> K,
) -> Vec<T> {
    items.sort_by_key(|item| Reverse(count(item)));
    let mut turns = HashMap::<K, usize>::new();
    let turn = |item| (*turns.entry(kind(&item)).and_modify(|turn| *turn += 1).or_default(), item);
    let mut items = Vec::from_iter(items.into_iter().map(turn));
    items.sort_by_key(|(turn, _)| *turn);
    items.into_iter().map(|(_, item)| item).collect()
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
