//! Many hosts in one process, each with a real connection.

mod catalog;
mod fingerprints;
mod frames;
mod host;
mod meter;
mod state;
mod target;
mod timing;
mod view;

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, bail, ensure};
pub use catalog::{ExpectedValues, KeyCatalog, fingerprint};
pub use fingerprints::Fingerprints;
pub use host::HostOrder;
use host::SimulatedHost;
use serval_protocol::{Entry, content::Digest};
use state::FleetState;
pub use state::{FleetPlan, JoinTotals};
pub use target::FleetTarget;
pub use timing::{DUE_LABEL, DUE_PREFIX, Latencies, micros};
use tokio::{runtime::Runtime, sync::Semaphore};

use crate::progress::{self, ProgressLine};

/// Dropping it closes every connection.
pub struct SimulatedFleet {
    _runtime: Runtime,
    shared: Arc<FleetState>,
    hosts: Vec<Arc<SimulatedHost>>,
}

impl SimulatedFleet {
    pub fn start(mut target: FleetTarget, catalog: Arc<KeyCatalog>, plan: FleetPlan) -> Result<Self> {
        // Whatever makes the changes shares the hosts' cores, and must not wait for them.
        let niceness = if plan.are_probes { 0 } else { 5 };
        // On Linux this is per thread.
        let give_way = move || _ = rustix::process::nice(niceness);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("fleet")
            .on_thread_start(give_way)
            .enable_all()
            .build()?;
        let host = |number| Arc::new(SimulatedHost::new(number, plan.held.as_deref().map(Fingerprints::from)));
        let hosts = Vec::from_iter((plan.first..plan.first + plan.hosts).map(host));
        target.has_small_buffers = plan.bytes_per_second.is_some();
        let frames = plan.shares_decoding.then(Default::default);
        let (mirror, synced, totals, timing, report, failure) = Default::default();
        let joining = Semaphore::new(plan.joining);
        let shared = Arc::new(FleetState {
            target,
            plan,
            catalog,
            mirror,
            frames,
            joining,
            synced,
            totals,
            timing,
            report,
            failure,
        });
        hosts.iter().for_each(|host| _ = runtime.spawn(host.clone().run(shared.clone())));
        Ok(Self { _runtime: runtime, shared, hosts })
    }

    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    pub fn catalog(&self) -> Arc<KeyCatalog> {
        self.shared.catalog.clone()
    }

    pub fn target(&self) -> &FleetTarget {
        &self.shared.target
    }

    /// For new connections.
    pub fn set_report(&self, report: serval_report::HostReport) {
        *self.shared.report.lock() = Some(report.into());
    }

    fn check(&self) -> Result<()> {
        match &*self.shared.failure.lock() {
            Some(failure) => bail!("{failure}"),
            None => Ok(()),
        }
    }

    /// Hosts that are connected and in sync. Fails if any host has.
    pub fn synced(&self) -> Result<u64> {
        self.check().map(|()| self.shared.synced.load(Relaxed))
    }

    /// Hosts that have the change that was due then, while it is the latest. Fails if any host has.
    pub fn reached(&self, due: SystemTime) -> Result<u64> {
        self.check().map(|()| self.shared.timing.lock().reached(due))
    }

    /// Waits until every host is in sync, and shows how many are.
    pub fn wait_until_synced(&self) -> Result<()> {
        ProgressLine::new("hosts in sync", self.hosts() as u64).follow(|| self.synced())
    }

    /// Waits until this many hosts have the change that was due then.
    pub fn wait_for_change(&self, due: SystemTime, hosts: usize) -> Result<()> {
        progress::wait("an update", hosts as u64, || self.reached(due))
    }

    /// Waits until each of `hosts` is in sync and holds all of `entries`, and returns when the last of them was changed.
    /// Unlike a timed change, this also sees what a host got by a resume.
    pub fn arrival(&self, hosts: Range<usize>, entries: &[Entry], patience: Duration) -> Result<Instant> {
        let wanted = Vec::from_iter(entries.iter().map(|it| (self.shared.catalog.record(it), fingerprint(it.value()))));
        let has_all =
            |_, content: &Fingerprints| wanted.iter().rev().all(|&(number, value)| content.get(number) == value);
        let (started, mut last) = (Instant::now(), None);
        for host in hosts {
            let settled = loop {
                if let Some(settled) = self.hosts[host].passes(has_all) {
                    break settled;
                }
                self.check()?;
                ensure!(started.elapsed() < patience, "host {host} is not up to date after {patience:?}");
                sleep(progress::POLL);
            };
            last = last.max(Some(settled));
        }
        Ok(last.unwrap_or(started))
    }

    /// How often a host has come back, once all have joined.
    pub fn reconnects(&self) -> u64 {
        let JoinTotals { resumes, snapshots, .. } = self.totals();
        (resumes + snapshots).saturating_sub(self.hosts() as u64)
    }

    pub fn totals(&self) -> JoinTotals {
        *self.shared.totals.lock()
    }

    pub fn order(&self, hosts: impl IntoIterator<Item = usize>, order: HostOrder) {
        hosts.into_iter().for_each(|number| self.hosts[number].order(order));
    }

    /// Hashes what each host holds now. Otherwise hosts whose content differs queue for that when they reconnect, and
    /// reach the server more slowly than hosts that all hold the same.
    pub fn work_out_digests(&self) {
        for host in &self.hosts {
            host.work_out_digest(&self.shared);
        }
    }

    /// Has these hosts connect again, and returns when they are in sync.
    pub fn reconnect(&self, hosts: Range<usize>) -> Result<()> {
        let (before, count) = (self.reconnects(), hosts.len());
        self.order(hosts, HostOrder::Reconnect);
        progress::wait("reconnects", count as u64, || self.check().map(|()| self.reconnects() - before))
    }

    /// Has so many tenths of the fleet reconnect, one after another, and returns how many hosts those are.
    pub fn reconnect_by_tenths(&self, tenths: usize) -> Result<usize> {
        let end = |tenth| self.hosts() * tenth / 10;
        (0..tenths).try_for_each(|tenth| self.reconnect(end(tenth)..end(tenth + 1))).map(|()| end(tenths))
    }

    /// The latencies since the last call.
    pub fn take_latencies(&self) -> Latencies {
        std::mem::take(&mut self.shared.timing.lock().latencies)
    }

    /// What the first host holds.
    pub fn content(&self) -> Vec<u32> {
        let content = self.hosts[0].content();
        (0..self.shared.catalog.index().keys()).map(|number| content.get(number)).collect()
    }

    /// The same, by key.
    pub fn values(&self) -> ExpectedValues {
        self.shared.catalog.keys().into_iter().zip(self.content()).filter(|(_, value)| *value != 0).collect()
    }

    /// Of what the first host holds.
    pub fn digest(&self) -> Digest {
        let (content, index) = (self.hosts[0].content(), self.shared.catalog.index());
        self.shared.mirror.lock().of(&content, &index).digest()
    }

    /// Hosts that are in sync, and whose number and content pass `check`.
    pub fn count(&self, mut check: impl FnMut(usize, &Fingerprints) -> bool) -> usize {
        self.hosts.iter().filter(|host| host.passes(&mut check).is_some()).count()
    }

    /// Hosts that hold exactly `content`.
    pub fn holding(&self, content: &[u32]) -> usize {
        let content = Fingerprints::from(content);
        self.count(|_, own| own.differences(&content).next().is_none())
    }
}
