//! Many hosts in one process, each with a real connection.

mod catalog;
mod host;
mod meter;
mod target;
mod timing;
mod view;

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use anyhow::{Result, bail};
use catalog::Mirror;
pub use catalog::{KeyCatalog, fingerprint};
use host::Host;
pub use host::Order;
use serval_protocol::{
    content::Digest,
    message::{ClientHello, Compression, SyncerType},
};
pub use target::FleetTarget;
use timing::Timing;
pub use timing::{DUE_LABEL, DUE_PREFIX, Latencies, Latency, micros};
use tokio::{runtime::Runtime, sync::Semaphore};

use crate::progress;

#[derive(Debug, Clone)]
pub struct FleetPlan {
    pub hosts: usize,
    /// Hosts that are between their first packet and their first InSync at any time.
    pub joining: usize,
    /// What each host holds at the start, by [`fingerprint`].
    pub held: Option<Vec<u32>>,
    /// Whether a host that loses its connection comes back. Otherwise that fails the run.
    pub reconnects: bool,
    pub compression: Compression,
}

impl FleetPlan {
    pub fn new(hosts: usize) -> Self {
        Self { hosts, joining: 1000, held: None, reconnects: false, compression: Compression::Zstd }
    }

    fn hello(&self, number: usize) -> ClientHello {
        let hello = ClientHello::agent(&format!("host-{number}"), "serval-loadtest", SyncerType::Felix);
        ClientHello { compression: vec![self.compression], ..hello }
    }
}

/// Dropping it closes every connection.
pub struct SimulatedFleet {
    _runtime: Runtime,
    shared: Arc<Shared>,
    hosts: Vec<Arc<Host>>,
}

struct Shared {
    target: FleetTarget,
    plan: FleetPlan,
    catalog: Arc<KeyCatalog>,
    mirror: Mutex<Mirror>,
    joining: Semaphore,
    synced: AtomicU64,
    totals: Mutex<Totals>,
    timing: Mutex<Timing>,
    /// What each host says of itself on each connection, as an agent does.
    report: Mutex<Option<String>>,
    /// The first host's failure.
    failure: Mutex<Option<String>>,
}

/// Over all hosts, since they started.
#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    /// Connections that failed before they were in sync.
    pub retries: u64,
    pub snapshots: u64,
    pub resumes: u64,
    /// On the wire, both ways, from the upgrade to InSync.
    pub join_bytes: u64,
    /// The longest that a host went from losing a connection to being in sync again.
    pub longest_gap_seconds: f64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
        let hosts: Vec<_> = (0..plan.hosts).map(|number| Arc::new(Host::new(number, plan.held.clone()))).collect();
        let (mirror, synced, totals, timing, report, failure) = Default::default();
        let joining = Semaphore::new(plan.joining);
        let shared =
            Arc::new(Shared { target, plan, catalog, mirror, joining, synced, totals, timing, report, failure });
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
    pub fn set_report(&self, report: &str) {
        *lock(&self.shared.report) = Some(report.to_owned());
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

    pub fn totals(&self) -> Totals {
        *lock(&self.shared.totals)
    }

    pub fn order(&self, hosts: impl IntoIterator<Item = usize>, order: Order) {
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
        self.order(hosts, Order::Reconnect);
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
