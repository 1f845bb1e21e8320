//! Many hosts in one process, each with a real connection.

mod catalog;
mod host;
mod lock;
mod meter;
mod state;
mod target;
mod timing;
mod view;

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use anyhow::{Result, bail};
use host::SimulatedHost;
use lock::lock;
use serval_protocol::content::Digest;
use state::FleetState;
use tokio::{runtime::Runtime, sync::Semaphore};

use crate::progress;

pub use catalog::{KeyCatalog, fingerprint};
pub use host::HostOrder;
pub use state::{FleetPlan, JoinTotals};
pub use target::FleetTarget;
pub use timing::{DUE_LABEL, DUE_PREFIX, Latencies, Latency, micros};

/// Dropping it closes every connection.
pub struct SimulatedFleet {
    _runtime: Runtime,
    shared: Arc<FleetState>,
    hosts: Vec<Arc<SimulatedHost>>,
}

impl SimulatedFleet {
    pub fn start(target: FleetTarget, catalog: Arc<KeyCatalog>, plan: FleetPlan) -> Result<Self> {
        // Whatever makes the changes shares the hosts' cores, and must not wait for them.
        Self::start_with_niceness(target, catalog, plan, 5)
    }

    /// A few hosts that time the server alone: they go ahead of other fleets, however far behind those are.
    pub fn probes(target: FleetTarget, catalog: Arc<KeyCatalog>, plan: FleetPlan) -> Result<Self> {
        Self::start_with_niceness(target, catalog, plan, 0)
    }

    fn start_with_niceness(
        target: FleetTarget,
        catalog: Arc<KeyCatalog>,
        plan: FleetPlan,
        niceness: i32,
    ) -> Result<Self> {
        // On Linux this is per thread.
        let give_way = move || _ = rustix::process::nice(niceness);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .thread_name("fleet")
            .on_thread_start(give_way)
            .enable_all()
            .build()?;
        let hosts: Vec<_> =
            (0..plan.hosts).map(|number| Arc::new(SimulatedHost::new(number, plan.held.clone()))).collect();
        let (mirror, synced, totals, timing, report, failure) = Default::default();
        let joining = Semaphore::new(plan.joining);
        let shared =
            Arc::new(FleetState { target, plan, catalog, mirror, joining, synced, totals, timing, report, failure });
        hosts.iter().for_each(|host| _ = runtime.spawn(host.clone().run(shared.clone())));
        Ok(Self { _runtime: runtime, shared, hosts })
    }

    pub fn hosts(&self) -> usize {
        self.hosts.len()
    }

    pub fn target(&self) -> &FleetTarget {
        &self.shared.target
    }

    /// For new connections.
    pub fn set_report(&self, report: serval_report::HostReport) {
        *lock(&self.shared.report) = Some(report.into());
    }

    fn check(&self) -> Result<()> {
        match &*lock(&self.shared.failure) {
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
        self.check().map(|()| lock(&self.shared.timing).reached(due))
    }

    pub fn totals(&self) -> JoinTotals {
        *lock(&self.shared.totals)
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
        let joins = || self.check().map(|()| self.totals()).map(|totals| totals.resumes + totals.snapshots);
        let (before, count) = (joins()?, hosts.len());
        self.order(hosts, HostOrder::Reconnect);
        progress::wait("reconnects", count as u64, || Ok(joins()? - before), |_| {})
    }

    /// The latencies since the last call.
    pub fn take_latencies(&self) -> Latencies {
        std::mem::take(&mut lock(&self.shared.timing).latencies)
    }

    /// What the first host holds.
    pub fn content(&self) -> Vec<u32> {
        self.hosts[0].content()
    }

    /// Of what the first host holds.
    pub fn digest(&self) -> Digest {
        let (content, index) = (self.content(), self.shared.catalog.index());
        lock(&self.shared.mirror).of(&content, &index).digest()
    }

    /// Hosts that are in sync, and whose number and content pass `check`.
    pub fn count(&self, check: impl Fn(usize, &[u32]) -> bool) -> usize {
        self.hosts.iter().filter(|host| host.passes(&check)).count()
    }

    /// Hosts that hold exactly `content`.
    pub fn holding(&self, content: &[u32]) -> usize {
        self.hosts.iter().filter(|host| host.holds(content)).count()
    }
}
