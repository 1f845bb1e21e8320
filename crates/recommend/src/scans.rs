//! Tells a scan's connections from a source's real traffic.
//!
//! A scan shows in its failures. Its connections to the ports that do listen look like any other, except that they come
//! only while the scan runs, and about as often as it tries each closed port.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serval_flows::{Flow, FlowBreadth, FlowTally, address::is_one_address};

use crate::{
    evidence::{FlowActivity, RuleEvidence},
    kind::IpService,
};

/// So many failed targets within an hour make a scan. A slower one needs one more for each further hour.
const SCAN_TARGETS: usize = 8;
const HOUR: u64 = 3600;
/// A connection this many seconds before or after a scan's failures may still be the scan's.
const SCAN_MARGIN: u64 = 600;
/// The most times that a scan is taken to try each target, beside one for each `SCAN_INTERVAL` that it goes on.
const MAX_PASSES: u64 = 5;
/// In seconds. An hourly job is more regular than that.
const SCAN_INTERVAL: u64 = 7200;
/// The kernel counts each retry of a denied connection.
const TRIES_WHEN_DENIED: u64 = 3;
/// Of one source's summaries on one host, each of which is compared with each of its flows.
const MAX_SUMMARIES: usize = 64;
/// Of the failures over all hosts: one for each source, and one for each of its ports.
const MAX_SUMS: usize = 65_536;

/// The failed attempts of one source.
#[derive(Debug, Clone, Copy)]
struct FailedAttempts {
    targets: u64,
    attempts: u64,
    activity: FlowActivity,
    /// The age of the last target that was new.
    newest_age: u64,
    /// Whether they were too many for the host to keep apart, or enough within one hour.
    is_burst: bool,
}

impl FailedAttempts {
    /// `None` for what is tried too often for a probe, as by a client whose server is down.
    fn of(Flow { key, tally, .. }: &Flow, now: u64) -> Option<Self> {
        let activity = FlowActivity::of(tally, now);
        let attempts = if key.allowed { tally.count } else { tally.count.div_ceil(TRIES_WHEN_DENIED) };
        let is_summarized = key.breadth != FlowBreadth::Single;
        let targets = match key.ports.range() {
            _ if !is_summarized => 1,
            Some((first, last)) if first < last && is_one_address(key.to) => attempts.min(u64::from(last - first) + 1),
            _ => attempts,
        };
        let is_probe = is_summarized || !has_lasted(tally) && attempts <= most_connections(MAX_PASSES, activity);
        is_probe.then_some(Self {
            targets,
            attempts,
            activity,
            newest_age: activity.first_age,
            is_burst: is_summarized,
        })
    }

    fn add(&mut self, other: Self) {
        self.targets = self.targets.saturating_add(other.targets);
        self.attempts = self.attempts.saturating_add(other.attempts);
        self.activity.add(other.activity);
        self.newest_age = self.newest_age.min(other.newest_age);
        self.is_burst |= other.is_burst;
    }

    fn is_scan(&self) -> bool {
        self.is_burst || self.targets >= SCAN_TARGETS as u64 + (self.activity.first_age - self.newest_age) / HOUR
    }

    fn explain(&self, flows: FlowActivity) -> bool {
        let passes = (self.attempts / self.targets.max(1)).clamp(1, MAX_PASSES);
        let scan = self.activity;
        // A scanner that examines a service makes any number of connections, but it comes and goes with its scans.
        let is_in_step =
            flows.first_age.abs_diff(scan.first_age).max(flows.last_age.abs_diff(scan.last_age)) <= SCAN_MARGIN;
        let has_left = flows.last_age > SCAN_MARGIN + scan.seconds().min(SCAN_INTERVAL)
            && (scan.seconds() < SCAN_INTERVAL || is_in_step);
        self.is_scan()
            && !flows.was_open
            && flows.first_age <= scan.first_age.saturating_add(SCAN_MARGIN)
            && flows.last_age.saturating_add(SCAN_MARGIN) >= scan.last_age
            && (has_left || flows.busiest <= most_connections(passes, scan))
    }
}

/// Whether a connection, or a stream of datagrams, has stayed open for longer than a scanner waits.
fn has_lasted(tally: &FlowTally) -> bool {
    tally.was_open || tally.count == 1 && tally.last.saturating_sub(tally.first) >= 60
}

/// What a scan makes to one target. Scanners come back to a port that is open.
fn most_connections(passes: u64, scan: FlowActivity) -> u64 {
    2 * passes + scan.seconds() / SCAN_INTERVAL
}

/// The scans that one host has seen, or has made.
pub(crate) struct HostScans<'f>(BTreeMap<IpNet, ProbedTargets<'f>>);

struct ProbedTargets<'f> {
    attempts: FailedAttempts,
    addresses: BTreeSet<IpNet>,
    services: BTreeSet<IpService>,
    summaries: Vec<&'f Flow>,
}

impl<'f> ProbedTargets<'f> {
    /// `None` unless these failures of one source have a scan among them.
    fn of(mut failures: Vec<(FailedAttempts, &'f Flow)>) -> Option<Self> {
        failures.sort_by_key(|(attempts, _)| attempts.newest_age);
        for end in SCAN_TARGETS..=failures.len() {
            let run = &mut failures[end - SCAN_TARGETS..end];
            if run[SCAN_TARGETS - 1].0.newest_age - run[0].0.newest_age < HOUR {
                run.iter_mut().for_each(|(attempts, _)| attempts.is_burst = true);
            }
        }
        // A mistake on another day must neither hide a scan nor stretch it.
        if failures.iter().any(|(attempts, _)| attempts.is_burst) {
            failures.retain(|(attempts, _)| attempts.is_burst);
        }
        let mut attempts = failures.first()?.0;
        failures[1..].iter().for_each(|(other, _)| attempts.add(*other));
        let flows = || failures.iter().map(|(_, flow)| *flow);
        attempts.is_scan().then(|| Self {
            attempts,
            addresses: flows().map(|flow| flow.key.to).collect(),
            services: flows().filter_map(|flow| IpService::of(&flow.key)).collect(),
            summaries: flows().filter(|flow| flow.key.breadth != FlowBreadth::Single).take(MAX_SUMMARIES).collect(),
        })
    }
}

impl<'f> HostScans<'f> {
    pub(crate) fn among(failures: impl Iterator<Item = &'f Flow>, now: u64) -> Self {
        let mut sources = BTreeMap::<_, Vec<_>>::new();
        for flow in failures.filter(|flow| is_one_address(flow.key.from)) {
            sources.entry(flow.key.from).or_default().extend(FailedAttempts::of(flow, now).map(|it| (it, flow)));
        }
        Self(sources.into_iter().filter_map(|(source, all)| Some((source, ProbedTargets::of(all)?))).collect())
    }

    /// `None` unless the flow's source has scanned its address or its port. Otherwise it says whether that scan would have
    /// made all of the flow's connections.
    pub(crate) fn explain(&self, Flow { key, tally, .. }: &Flow, service: IpService, now: u64) -> Option<bool> {
        let probed = self.0.get(&key.from)?;
        let covers = |summary: &&Flow| {
            let ports = summary.key.ports.range().zip(key.ports.range());
            // Where one port was swept, the other ports of those addresses were not tried.
            let is_vertical = summary.key.ports.range().is_some_and(|(first, last)| first < last);
            let has_port = ports.is_some_and(|((first, last), (port, _))| (first..=last).contains(&port));
            let is_narrow = summary.key.to.prefix_len() > 0;
            summary.key.protocol == key.protocol
                && summary.key.to.contains(&key.to)
                && (has_port || is_vertical && is_narrow)
        };
        let is_probed = probed.addresses.contains(&key.to) || probed.services.contains(&service);
        (is_probed || probed.summaries.iter().any(covers))
            .then(|| !has_lasted(tally) && probed.attempts.explain(FlowActivity::of(tally, now)))
    }
}

/// Sources that try a few ports on many hosts, which no one host can tell from a mistake.
#[derive(Default)]
pub(crate) struct FleetSweeps(BTreeMap<(IpNet, Option<IpService>), FailedAttempts>);

impl FleetSweeps {
    pub(crate) fn add_failure(&mut self, flow: &Flow, service: IpService, now: u64) {
        let Some(attempts) = FailedAttempts::of(flow, now) else { return };
        for service in [None, Some(service)] {
            self.0.entry((flow.key.from, service)).and_modify(|earlier| earlier.add(attempts)).or_insert(attempts);
            // The least keys are never dropped, so their sums are whole.
            if self.0.len() > MAX_SUMS {
                self.0.pop_last();
            }
        }
    }

    /// Whether sweeps of this service would have made all of these connections.
    pub(crate) fn explain(&self, service: IpService, evidence: &RuleEvidence) -> bool {
        let swept = |source: &IpNet| {
            let of_port = self.0.get(&(*source, Some(service)))?;
            let sweep = if of_port.is_scan() { of_port } else { self.0.get(&(*source, None))? };
            Some(sweep.explain(evidence.activity))
        };
        !evidence.sources.has_more() && evidence.sources.kept().iter().all(|source| swept(source) == Some(true))
    }
}
