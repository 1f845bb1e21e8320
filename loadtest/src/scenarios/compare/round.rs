//! One server, from its start until it has had the whole fleet and every change.

use std::{
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};

use super::{
    api_work::{ApiWork, collect_garbage},
    args::CompareArgs,
    server::{BareBroadcaster, ComparedServer},
};
use crate::{
    enrollment::EnrolledFleet,
    fleet::{FleetPlan, FleetTarget, KeyCatalog, SimulatedFleet},
    gateway::{GatewayProcess, StreamScope},
    layout::{self, PolicyLayout},
    machine::Ticks,
    pace::{interval, paced},
    progress::ProgressLine,
    scenarios::{calico::CalicoCluster, rounds::Cell},
    usage::{self, MIB, Usage},
};

const RATE: u32 = 50;
const PODS_A_SECOND: u32 = 20;
/// Changes over which system calls are counted. Counting slows the server, so these are not timed.
/// They come first, and warm it up.
const COUNTED_CHANGES: u32 = 2;
/// The share of the time from which a core counts as full.
const SATURATED: f64 = 0.9;
/// Hosts that join at once. The API server shares their core, and must review them all before the gateway gives up.
const JOINING: usize = 500;
/// The gateway's default for the longest time between two reviews of a connected host.
const REVIEW_INTERVAL: Duration = Duration::from_secs(30 * 60);
/// The tenths of Typha's hosts that reconnect. Each costs it the same, and all would take a minute.
const TENTHS_OF_TYPHA: usize = 5;

#[derive(Default)]
pub struct RoundOutcome {
    pub cells: Vec<Cell>,
    /// The paces at which the hosts used more CPU than the server or had none to spare. Latency is then theirs in part.
    pub limited_by_hosts: Vec<&'static str>,
}

struct Round<'c> {
    calico: &'c CalicoCluster,
    settings: &'c CompareArgs,
    /// Of the hosts that are connected.
    layout: PolicyLayout,
    usage: Usage,
    /// Changes go to this instead of the API server.
    bare: Option<BareBroadcaster>,
    /// Whether the API server reviews the hosts. Its work for that then counts as the server's.
    has_reviews: bool,
    cores_at_rest: f64,
    api_at_rest: ApiWork,
    /// Changes so far.
    made: usize,
    outcome: RoundOutcome,
}

pub fn run(
    calico: &CalicoCluster,
    enrolled: &EnrolledFleet,
    server: &ComparedServer,
    settings: &CompareArgs,
) -> Result<RoundOutcome> {
    let (launcher, hosts) = (&calico.launcher, settings.hosts.get());
    let new_round = |usage, scope| Round {
        calico,
        settings,
        layout: PolicyLayout { hosts: calico.layout.hosts.min(hosts), scope, ..calico.layout.clone() },
        usage,
        bare: None,
        has_reviews: false,
        cores_at_rest: 0.0,
        api_at_rest: ApiWork::default(),
        made: 0,
        outcome: RoundOutcome::default(),
    };
    match *server {
        ComparedServer::Typha => {
            let (typha, address) = launcher.cores.for_server(|| calico.start_typha())?;
            let witness = calico.witness(address)?;
            let mut round = new_round(Usage::of(typha.id()), StreamScope::Cluster);
            let fleet = round.measure(calico.target(address)?, witness.catalog(), FleetPlan::felixes(hosts))?;
            round.reconnect_in_place(&fleet)?;
            round.layout.check(&fleet, || witness.values()).map(|()| round.outcome)
        }
        ComparedServer::Gateway(kind) => {
            let (_typha, address) = calico.start_typha()?;
            let witness = calico.witness(address)?;
            let start = || kind.start(launcher, address, enrolled);
            let gateway = start()?;
            let mut round = Round { has_reviews: true, ..new_round(gateway.usage.clone(), kind.scope) };
            let target = launcher.target(&[&gateway])?.with_tokens(&enrolled.tokens)?;
            let fleet =
                round.measure(target, witness.catalog(), layout::agents(hosts)).map_err(|it| gateway.explain(it))?;
            let _successor = round.replace_gateway(&fleet, start)?;
            round.layout.check(&fleet, || witness.values()).map(|()| round.outcome)
        }
        ComparedServer::Bare(program) => {
            let bare = BareBroadcaster::start(launcher, program)?;
            let (usage, target) = (Usage::of(bare.process.id()), calico.target(bare.address)?);
            let mut round = Round { bare: Some(bare), ..new_round(usage, StreamScope::Cluster) };
            let rss = round.usage.rss_kib()?;
            let fleet = SimulatedFleet::start(target, Arc::new(KeyCatalog::learning()), FleetPlan::felixes(hosts))?;
            fleet.wait_until_synced()?;
            round.add_memory(&fleet, rss)?;
            round.time_single_changes(&fleet).map(|()| round.outcome)
        }
    }
}

impl Round<'_> {
    fn add(&mut self, key: &'static str, label: &'static str, value: f64) {
        self.outcome.cells.push((key, label, value));
    }

    /// Everything but the reconnects.
    fn measure(&mut self, target: FleetTarget, catalog: Arc<KeyCatalog>, plan: FleetPlan) -> Result<SimulatedFleet> {
        let (rss, kernel) = (self.usage.rss_kib()?, usage::kernel_tcp_bytes()?);
        let mut peak = kernel;
        let join = || {
            let fleet = SimulatedFleet::start(target, catalog, FleetPlan { joining: JOINING, ..plan })?;
            let joined = ProgressLine::new("hosts in sync", fleet.hosts() as u64).follow(|| {
                peak = peak.max(usage::kernel_tcp_bytes()?);
                fleet.synced()
            });
            joined.map(|()| fleet)
        };
        let ((fleet, joining), api) = ApiWork::during(&self.calico.cluster, || self.usage.cpu_during(0.0, join))?;
        let hosts = fleet.hosts() as f64;
        // Typha's first pings and its last collections are still part of joining.
        sleep(self.settings.rounds.rest / 2);
        (self.cores_at_rest, self.api_at_rest) =
            ApiWork::during(&self.calico.cluster, || self.usage.cores_over(self.settings.rounds.rest))?;
        let reviewing = self.share_of(api);
        self.add(
            "cpu_ms_per_join",
            "CPU per first join, with the API server's, ms",
            (joining + reviewing) * 1e3 / hosts,
        );
        self.add("own_cpu_ms_per_join", "The server's own CPU per first join, ms", joining * 1e3 / hosts);
        self.add("reviews_per_join", "Reviews per first join", api.reviews / hosts);
        self.add("kb_per_join", "Bytes for a first join, kB", fleet.totals().join_bytes as f64 / 1e3 / hosts);
        self.add("peak_kernel_mib", "Peak kernel TCP memory, both ends, MiB", (peak - kernel) as f64 / MIB);
        self.add_memory(&fleet, rss)?;

        self.time_single_changes(&fleet)?;
        self.add_rest(reviewing, api.reviews);
        collect_garbage(&self.calico.cluster)?;
        let (_, p99) = self.timed(&fleet, "at 50 a second", |round| round.burst(&fleet))?;
        self.add("burst_p99_ms", "p99 latency at 50 updates a second, ms", p99);
        let (pods, cpu) = self.usage.clone().cpu_during(self.cores_at_rest, || {
            let pods = self.calico.churn(PODS_A_SECOND, self.settings.churn)?;
            // A host that has this change has had the pods.
            self.change_singly(&fleet, 1).map(|()| pods)
        })?;
        self.add("cpu_ms_per_pod", "CPU for a new pod, whole fleet, ms", cpu * 1e3 / f64::from(pods));
        self.add("peak_rss_mib", "Peak RSS, MiB", self.usage.peak_rss_mib()?);
        ensure!(fleet.reconnects() == 0, "hosts lost their connections");
        Ok(fleet)
    }

    /// The CPU seconds in `work` that count as the server's.
    fn share_of(&self, work: ApiWork) -> f64 {
        if self.has_reviews { work.cpu_beyond(self.api_at_rest) } else { 0.0 }
    }

    fn add_memory(&mut self, fleet: &SimulatedFleet, kib_before: f64) -> Result<()> {
        let each = (self.usage.rss_kib()? - kib_before) / fleet.hosts() as f64;
        self.add("rss_kib_per_host", "RSS per host at rest, KiB", each);
        Ok(())
    }

    /// The API server's own CPU at rest varies by more than a gateway uses. So its share is the number of reviews, at the
    /// price that they had when the fleet joined, which took `reviews` and `cpu` seconds.
    fn add_rest(&mut self, cpu: f64, reviews: f64) {
        let seen = self.api_at_rest.reviews_a_second() * cpu / reviews.max(1.0);
        // No host's review comes due within a run, and in the long run each is reviewed as when it joined.
        let due = cpu / REVIEW_INTERVAL.as_secs_f64();
        let own = self.cores_at_rest;
        self.add("cores_at_rest", "CPU at rest, with the API server's for the reviews seen, cores", own + seen);
        self.add(
            "lasting_cores_at_rest",
            "CPU at rest, with a review of each host in 30 minutes, cores",
            own + seen.max(due),
        );
        self.add("own_cores_at_rest", "The server's own CPU at rest, cores", own);
        self.add("api_cores_at_rest", "All of the API server's CPU meanwhile, cores", self.api_at_rest.cores());
    }

    fn time_single_changes(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let rest = self.settings.rounds.rest;
        let counted = COUNTED_CHANGES * self.layout.audiences();
        let updates = self.settings.rounds.updates.get() * self.layout.audiences();
        let concerned = self.layout.concerned(0, fleet).len() as f64;
        if let Some(calls) = self.usage.clone().count_system_calls(|| self.change_singly(fleet, counted))? {
            let each = calls as f64 / concerned / f64::from(counted);
            self.add("syscalls_per_update", "System calls per delivered update, pings included", each);
        }
        let mut seconds = 0.0;
        let (with_rest, p99) = self.timed(fleet, "one at a time", |round| {
            let started = Instant::now();
            round.change_singly(fleet, updates)?;
            // Pings come in waves, so the time is a multiple of that in which the CPU at rest is measured.
            sleep(rest.mul_f64(started.elapsed().div_duration_f64(rest).ceil()).saturating_sub(started.elapsed()));
            seconds = started.elapsed().as_secs_f64();
            Ok(())
        })?;
        if self.bare.is_none() {
            // With one time of rest before the changes and one after, the machine's drift cancels out.
            self.cores_at_rest = self.cores_at_rest.midpoint(self.usage.cores_over(rest)?);
        }
        let each = (with_rest - self.cores_at_rest * seconds) / f64::from(updates);
        self.add("cpu_us_per_update", "CPU per delivered update, µs", each * 1e6 / concerned);
        self.add("single_p99_ms", "p99 latency, one at a time, ms", p99);
        if self.bare.is_none() {
            self.add("cpu_ms_per_change", "CPU for one change, whole fleet, ms", each * 1e3);
            let subtracted = self.cores_at_rest * seconds * 1e3 / f64::from(updates);
            self.add("rest_ms_per_change", "The CPU at rest that was subtracted from that, ms", subtracted);
        }
        Ok(())
    }

    /// Typha sends each host a snapshot again. It stays the same process, which spares it the cost of growing.
    fn reconnect_in_place(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let (hosts, cpu) = self.usage.cpu_during(self.cores_at_rest, || fleet.reconnect_by_tenths(TENTHS_OF_TYPHA))?;
        self.add_reconnects(hosts, cpu, ApiWork::default());
        Ok(())
    }

    /// Each host resumes on a process that has never seen it. The CPU of both gateways counts.
    fn replace_gateway(
        &mut self,
        fleet: &SimulatedFleet,
        start: impl Fn() -> Result<GatewayProcess>,
    ) -> Result<GatewayProcess> {
        let cluster = &self.calico.cluster;
        let (new, starting) = ApiWork::during(cluster, start)?;
        let to_start = new.usage.cpu()?.as_secs_f64() + self.share_of(starting);
        fleet.target().move_to([new.https])?;
        // An agent always has its digest at hand.
        fleet.work_out_digests();
        let snapshots = fleet.totals().snapshots;
        let reconnect = || new.usage.cpu_during(0.0, || fleet.reconnect_by_tenths(10));
        let moved = ApiWork::during(cluster, || self.usage.cpu_during(self.cores_at_rest, reconnect));
        let (((hosts, of_new), of_old), mut api) = moved.map_err(|error| new.explain(error))?;
        api.reviews += starting.reviews;
        self.add_reconnects(hosts, of_new + of_old, api);
        let resumed = 1.0 - (fleet.totals().snapshots - snapshots) as f64 / hosts as f64;
        self.add("resumed_share", "The share of those hosts that resumed", resumed);
        self.add("start_cpu_ms", "CPU for the new replica to start, with the API server's, ms", to_start * 1e3);
        Ok(new)
    }

    fn add_reconnects(&mut self, hosts: usize, cpu: f64, api: ApiWork) {
        let (hosts, together) = (hosts.max(1) as f64, cpu + self.share_of(api));
        self.add("cpu_ms_per_reconnect", "CPU per reconnect, with the API server's, ms", together * 1e3 / hosts);
        self.add("own_cpu_ms_per_reconnect", "The server's own CPU per reconnect, ms", cpu * 1e3 / hosts);
        self.add("reviews_per_move", "Reviews for each host when every replica is replaced", api.reviews / hosts);
    }

    /// All of the server's CPU seconds, and the p99 latency. It notes `pace` if the hosts were the bottleneck.
    fn timed(
        &mut self,
        fleet: &SimulatedFleet,
        pace: &'static str,
        changes: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<(f64, f64)> {
        sleep(self.settings.spacing);
        let own = Usage::of(std::process::id());
        let (own_cpu, ticks) = (own.cpu()?, Ticks::now()?);
        fleet.take_latencies();
        let ((), cpu) = self.usage.clone().cpu_during(0.0, || changes(self))?;
        // The hosts share their cores with the API server, so they can be short of CPU while using less than the server.
        if (own.cpu()? - own_cpu).as_secs_f64() > cpu || Ticks::now()?.busy_since(ticks) >= SATURATED {
            self.outcome.limited_by_hosts.push(pace);
        }
        Ok((cpu, fleet.take_latencies().percentile_ms(99)))
    }

    /// The host whose endpoint the next change is made to.
    fn next_host(&mut self) -> usize {
        self.made += 1;
        self.layout.changed_by(self.made - 1)
    }

    /// Each change waits until every host has the one before, and is timed from then.
    fn change_singly(&mut self, fleet: &SimulatedFleet, changes: u32) -> Result<()> {
        let api = &self.calico.cluster.api;
        for _ in paced(0..changes, self.settings.spacing / self.layout.audiences()) {
            let (host, due) = (self.next_host(), SystemTime::now());
            match &self.bare {
                Some(bare) => bare.broadcast(due)?,
                None => _ = api.finish([api.mark_due(&self.calico.endpoint_path(host), due)])?,
            }
            fleet.wait_for_change(due, self.layout.concerned(host, fleet).len())?;
        }
        Ok(())
    }

    fn burst(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let api = &self.calico.cluster.api;
        let mut writes = Vec::new();
        let (mut last_host, mut last_due) = (0, SystemTime::now());
        for due in paced(1..=self.settings.burst.get(), interval(RATE)) {
            (last_host, last_due) = (self.next_host(), due);
            writes.push(api.mark_due(&self.calico.endpoint_path(last_host), due));
        }
        api.finish(writes)?;
        fleet.wait_for_change(last_due, self.layout.concerned(last_host, fleet).len())
    }
}
