//! Tells a scan's connections from a source's real traffic.
//!
//! A scan shows in its failures. Its connections to the ports that do listen look like any other, except that they come
//! only while the scan runs, and about as often as it tries each closed port.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serval_flows::{Flow, FlowBreadth};

use crate::{
    evidence::{FlowActivity, RuleEvidence},
    few::Few,
    kind::IpService,
};

/// So many failed targets within an hour make a scan. Each further hour needs one more.
const SCAN_TARGETS: u64 = 8;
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
/// Of the sources whose failures are added up over all hosts.
const MAX_SOURCES: usize = 32_768;

/// The failed attempts of one source.
#[derive(Debug, Clone, Copy)]
struct FailedAttempts {
    targets: u64,
    attempts: u64,
    activity: FlowActivity,
    /// The age of the last target that was new.
    newest_age: u64,
    /// Whether they were too many for the host to keep apart.
    is_summarized: bool,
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
        let is_probe = is_summarized || attempts <= most_connections(MAX_PASSES, activity);
        is_probe.then_some(Self { targets, attempts, activity, newest_age: activity.first_age, is_summarized })
    }

    fn add(&mut self, other: Self) {
        self.targets = self.targets.saturating_add(other.targets);
        self.attempts = self.attempts.saturating_add(other.attempts);
        self.activity.add(other.activity);
        self.newest_age = self.newest_age.min(other.newest_age);
        self.is_summarized |= other.is_summarized;
    }

    fn is_scan(&self) -> bool {
        self.is_summarized || self.targets >= SCAN_TARGETS + (self.activity.first_age - self.newest_age) / 3600
    }

    fn explain(&self, flows: FlowActivity) -> bool {
        let passes = (self.attempts / self.targets.max(1)).clamp(1, MAX_PASSES);
        self.is_scan()
            && !flows.was_open
            && flows.first_age <= self.activity.first_age.saturating_add(SCAN_MARGIN)
            && flows.last_age.saturating_add(SCAN_MARGIN) >= self.activity.last_age
            && flows.busiest <= most_connections(passes, self.activity)
    }
}

/// What a scan makes to one target. Scanners come back to a port that is open.
fn most_connections(passes: u64, scan: FlowActivity) -> u64 {
    2 * passes + scan.seconds() / SCAN_INTERVAL
}

pub(crate) fn is_one_address(network: IpNet) -> bool {
    network.prefix_len() == network.max_prefix_len()
}

/// The scans that one host has seen, or has made.
#[derive(Default)]
pub(crate) struct HostScans<'f>(BTreeMap<IpNet, ProbedTargets<'f>>);

struct ProbedTargets<'f> {
    attempts: FailedAttempts,
    addresses: BTreeSet<IpNet>,
    services: BTreeSet<IpService>,
    summaries: Vec<&'f Flow>,
}

impl<'f> HostScans<'f> {
    pub(crate) fn add_failure(&mut self, flow: &'f Flow, now: u64) {
        let Some(attempts) = FailedAttempts::of(flow, now).filter(|_| is_one_address(flow.key.from)) else { return };
        let probed = self.0.entry(flow.key.from).and_modify(|probed| probed.attempts.add(attempts));
        let probed = probed.or_insert_with(|| ProbedTargets {
            attempts,
            addresses: BTreeSet::new(),
            services: BTreeSet::new(),
            summaries: Vec::new(),
        });
        probed.addresses.insert(flow.key.to);
        probed.services.extend(IpService::of(&flow.key));
        if attempts.is_summarized && probed.summaries.len() < MAX_SUMMARIES {
            probed.summaries.push(flow);
        }
    }

    /// `None` unless the flow's source has scanned its address or its port. Otherwise it says whether that scan would have
    /// made all of the flow's connections.
    pub(crate) fn explain(&self, Flow { key, tally, .. }: &Flow, service: IpService, now: u64) -> Option<bool> {
        let probed = self.0.get(&key.from).filter(|probed| probed.attempts.is_scan())?;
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
            .then(|| probed.attempts.explain(FlowActivity::of(tally, now)))
    }
}

/// Sources that try a few ports on many hosts, which no one host can tell from a mistake.
#[derive(Default)]
pub(crate) struct FleetSweeps(BTreeMap<IpNet, (FailedAttempts, Few<IpService, 32>)>);

impl FleetSweeps {
    pub(crate) fn add_failure(&mut self, flow: &Flow, service: IpService, now: u64) {
        let Some(attempts) = FailedAttempts::of(flow, now) else { return };
        let sweep = self.0.entry(flow.key.from).and_modify(|(earlier, _)| earlier.add(attempts));
        sweep.or_insert((attempts, Few::default())).1.insert(service);
        // The least sources are never dropped, so their sums are whole.
        if self.0.len() > MAX_SOURCES {
            self.0.pop_last();
        }
    }

    /// Whether sweeps of this service would have made all of these connections.
    pub(crate) fn explain(&self, service: IpService, evidence: &RuleEvidence) -> bool {
        let swept = |source| {
            let (attempts, services) = self.0.get(source)?;
            Some(services.kept().contains(&service) && attempts.explain(evidence.activity))
        };
        !evidence.sources.has_more() && evidence.sources.kept().iter().all(|source| swept(source) == Some(true))
    }
}
