//! Finds the denied flows whose connections used to succeed.

use std::{
    cell::LazyCell,
    collections::{BTreeSet, HashMap, HashSet},
};

use ipnet::IpNet;
use serval_calico::Protocol;
use serval_flows::{
    Decider, Decision, Flow, FlowBreadth, FlowDirection, FlowKey, FlowPorts, PolicyOutcome,
    address::{is_one_address, is_public},
};
use serval_report::NewlyDenied;

use crate::row::{Interruption, Row, Rows};

/// The signal ends this long after a flow's last denial.
const QUIET: u64 = 300;
/// After this long, a denial is taken to be meant.
const MEANT_AFTER: u64 = 3600;
/// A source that has tried this many ports or addresses in vain is a scanner.
const SCANNED_TARGETS: u64 = 16;
/// A client on the internet is a regular from this many answered connections on. A scanner needs as many for each scan.
const REGULAR_CONNECTIONS: u64 = 3;
/// Merged clients on the internet are cut off if one reading has this many denied, and none let in.
const PUBLIC_CROWD: usize = 8;

/// What a flow goes to, whoever its peer is.
type Service = (Protocol, FlowPorts);

fn service(key: &FlowKey) -> Service {
    (key.protocol, key.ports)
}

fn is_from_internet(key: &FlowKey) -> bool {
    key.direction != FlowDirection::Out && is_public(key.from, key.to)
}

/// A denial may come before the NAT rule that would have had the connection forwarded.
fn directions(key: &FlowKey) -> &'static [FlowDirection] {
    match key.direction {
        FlowDirection::Out => &[FlowDirection::Out],
        _ => &[FlowDirection::In, FlowDirection::Forward],
    }
}

/// The rows with the same ends as `key`, whatever became of their connections.
fn twins(rows: &Rows, key: FlowKey) -> impl Iterator<Item = (&FlowKey, &Row)> {
    let ends = |key: &FlowKey| FlowKey { translated: None, allowed: false, breadth: FlowBreadth::Single, ..*key };
    directions(&key).iter().flat_map(move |&direction| {
        let first = FlowKey { direction, ..ends(&key) };
        rows.range(first..).take_while(move |(key, _)| ends(key) == first)
    })
}

fn holds(merged: &FlowKey, key: &FlowKey) -> bool {
    let ports = merged.ports.range().zip(key.ports.range());
    directions(key).contains(&merged.direction)
        && merged.from.contains(&key.from)
        && merged.to.contains(&key.to)
        && is_from_internet(merged) == is_from_internet(key)
        && ports.map_or(merged.ports == key.ports, |(outer, inner)| outer.0 <= inner.0 && inner.1 <= outer.1)
}

/// An open connection outlives a rule against it, so only a new one shows that a flow works.
fn is_success(Flow { key, tally, .. }: &Flow) -> bool {
    let taken_up = if key.direction == FlowDirection::Out { tally.count } else { tally.answered };
    key.allowed && taken_up > 0 && !tally.was_open
}

/// What the connections of a newly denied flow were before.
struct Precedent {
    key: FlowKey,
    answered: u64,
    last: u64,
    is_merged: bool,
    was_open: bool,
}

/// Takes note of a reading's `flows`, which `rows` already has.
pub fn note(rows: &mut Rows, flows: &[Flow], now: u64, is_denied_now: impl Fn(&FlowKey) -> bool) {
    let mut fresh = Vec::new();
    for Flow { key, .. } in flows.iter().filter(|flow| !flow.key.allowed && flow.key.breadth == FlowBreadth::Single) {
        match rows.get_mut(key).and_then(|row| row.interruption.as_mut()) {
            Some(known) if !known.is_mended || now.saturating_sub(known.denied) <= QUIET => {
                known.denied = now;
                known.is_mended = false;
            }
            _ => fresh.push(*key),
        }
    }
    let precedents = precedents(rows, flows, &fresh);
    if !precedents.is_empty() {
        interrupt(rows, &precedents, now);
    }
    for flow in flows.iter().filter(|flow| is_success(flow)) {
        let interrupted = twins(rows, flow.key).filter(|(_, row)| row.interruption.is_some());
        for key in Vec::from_iter(interrupted.map(|(key, _)| *key)) {
            if let Some(interruption) = rows.get_mut(&key).and_then(|row| row.interruption.as_mut()) {
                // A client that has just been let in has both outcomes in one reading, as has one that was just cut off.
                interruption.is_mended = interruption.denied < now || !is_denied_now(&key);
            }
        }
    }
}

fn precedents(rows: &Rows, flows: &[Flow], denied: &[FlowKey]) -> Vec<Precedent> {
    // A range of ports is under no port.
    let merged = LazyCell::new(|| {
        let mut merged = HashMap::<Service, Vec<_>>::new();
        for (key, row) in rows.iter().filter(|(key, row)| key.breadth == FlowBreadth::Merged && row.has_succeeded(key))
        {
            let ports = if matches!(key.ports, FlowPorts::Range(..)) { FlowPorts::None } else { key.ports };
            merged.entry((key.protocol, ports)).or_default().push((key, row));
        }
        merged
    });
    let shut = LazyCell::new(|| {
        let public = || flows.iter().filter(|flow| is_from_internet(&flow.key));
        let mut denials = HashMap::<Service, usize>::new();
        public().filter(|flow| !flow.key.allowed).for_each(|flow| *denials.entry(service(&flow.key)).or_default() += 1);
        public().filter(|flow| is_success(flow)).for_each(|flow| _ = denials.remove(&service(&flow.key)));
        denials.retain(|_, denied| *denied >= PUBLIC_CROWD);
        denials
    });
    let precedent = |key: &FlowKey| {
        let own = twins(rows, *key).filter(|(key, row)| row.has_succeeded(key)).max_by_key(|(_, row)| row.tally.last);
        let (earlier, row) = own.or_else(|| {
            let lists = [service(key), (key.protocol, FlowPorts::None)].map(|service| merged.get(&service));
            let found = lists.into_iter().flatten().flatten().copied().find(|(merged, _)| holds(merged, key));
            found.filter(|_| !is_from_internet(key) || shut.contains_key(&service(key)))
        })?;
        Some(Precedent {
            key: *key,
            answered: row.tally.answered,
            last: row.tally.last,
            is_merged: earlier.breadth == FlowBreadth::Merged,
            was_open: row.tally.was_open || row.has_lasted,
        })
    };
    denied.iter().filter_map(precedent).collect()
}

/// Whose failures are added up. In a month a host fails to reach many servers, so each of those counts by itself.
fn prober(key: &FlowKey) -> (IpNet, Option<IpNet>) {
    let is_to_one = key.direction == FlowDirection::Out && is_one_address(key.to);
    (key.from, is_to_one.then_some(key.to))
}

fn interrupt(rows: &mut Rows, precedents: &[Precedent], now: u64) {
    let fresh = HashSet::<_>::from_iter(precedents.iter().map(|it| it.key));
    let sources = HashSet::<_>::from_iter(precedents.iter().map(|it| it.key.from));
    // The attempts and the targets of each source that never came to anything.
    let mut in_vain = HashMap::<_, (u64, u64)>::new();
    let mut signalled = HashMap::<Service, BTreeSet<u64>>::new();
    for (key, row) in rows.iter().filter(|(key, _)| !fresh.contains(key)) {
        match &row.interruption {
            Some(it) if it.is_signal && !it.is_mended && key.direction != FlowDirection::Out => {
                signalled.entry(service(key)).or_default().insert(it.since);
            }
            None if sources.contains(&key.from) && !row.has_succeeded(key) => {
                let ports = key.ports.range().map_or(1, |(first, last)| u64::from(last.saturating_sub(first)) + 1);
                let least = if key.breadth == FlowBreadth::Scan { SCANNED_TARGETS } else { 1 };
                let (attempts, targets) = in_vain.entry(prober(key)).or_default();
                *attempts = attempts.saturating_add(row.tally.count);
                *targets += ports.min(row.tally.count).max(least);
            }
            _ => {}
        }
    }
    for Precedent { key, answered, last, is_merged, was_open } in precedents {
        let mut failures = [prober(key), (key.from, None)].into_iter().filter_map(|prober| in_vain.get(&prober));
        let scanned = failures.find(|(_, targets)| *targets >= SCANNED_TARGETS);
        let is_regular = match scanned.map(|(attempts, targets)| attempts.div_ceil(*targets)) {
            // Only a flow that needs no answer can have succeeded without one.
            _ if key.direction == FlowDirection::Out && *answered == 0 => true,
            Some(scans) => !is_merged && (*was_open || *answered >= scans.saturating_mul(REGULAR_CONNECTIONS)),
            None => *was_open || !is_from_internet(key) || *answered >= REGULAR_CONNECTIONS,
        };
        // The internet's clients come back to a closed port for weeks, and that is one event.
        let earlier = signalled.get(&service(key)).filter(|_| is_from_internet(key));
        let since = earlier.and_then(|starts| starts.range(*last..).next().copied()).unwrap_or(now);
        if let Some(row) = rows.get_mut(key) {
            row.interruption =
                Some(Interruption { since, denied: now, is_mended: false, is_signal: is_regular }.into());
        }
    }
}

fn culprit(decision: Option<&Decision>) -> &str {
    let Some(Decision { outcome, decider }) = decision else { return NewlyDenied::UNKNOWN };
    match (outcome, decider) {
        (PolicyOutcome::Allowed, _) => NewlyDenied::OTHER_FIREWALL,
        (PolicyOutcome::Denied, Decider::Rule(place)) => &place.policy,
        (PolicyOutcome::Denied, Decider::EndOfTier { policy, .. }) => policy,
        (PolicyOutcome::Denied, Decider::Profile { .. } | Decider::EndOfProfiles) => NewlyDenied::PROFILES,
        (PolicyOutcome::Denied, Decider::Other(why)) if why == Decider::CLOSED_FORWARDING => NewlyDenied::FORWARDING,
        _ => NewlyDenied::UNKNOWN,
    }
}

pub fn signal(rows: &Rows, now: u64) -> NewlyDenied {
    let mut signal = NewlyDenied::default();
    for (key, Row { interruption, decision, .. }) in rows {
        let Some(it) = interruption.as_ref().filter(|it| it.is_signal && !it.is_mended) else { continue };
        let is_news = now.saturating_sub(it.since) < MEANT_AFTER && now.saturating_sub(it.denied) < QUIET;
        // Programs such as fail2ban shut the internet's clients out all day.
        let is_banned = is_from_internet(key) && decision.as_ref().is_none_or(|it| it.outcome != PolicyOutcome::Denied);
        if is_news && !is_banned {
            // Each of these characters takes one byte of a report.
            let plain = culprit(decision.as_deref()).chars().filter(|c| matches!(c, ' ' | '!' | '#'..='[' | ']'..='~'));
            *signal.0.entry(plain.take(NewlyDenied::MAX_NAME_BYTES).collect()).or_default() += 1;
        }
    }
    signal.abridge(NewlyDenied::MAX_NAMES);
    signal
}
