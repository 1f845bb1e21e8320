//! One server, from its start until it has had the whole fleet and every change.

use std::{
    io::Write,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    process::Command,
    sync::Arc,
    thread::sleep,
    time::SystemTime,
};

use anyhow::{Result, ensure};
use serval_protocol::message::{self, Message, ServerHello, SyncStatus, Update};

use super::args::CompareArgs;
use crate::{
    fleet::{DUE_LABEL, FleetPlan, KeyCatalog, SimulatedFleet, micros},
    gateway::logged_address,
    layout::PolicyLayout,
    machine::Ticks,
    pace::{interval, paced},
    process::Process,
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

pub enum ComparedServer<'a> {
    Typha,
    Gateway { driver: &'a str, scope: &'a str },
    Bare(&'a Path),
}

impl ComparedServer<'_> {
    pub fn name(&self) -> String {
        match self {
            Self::Typha => "typha".to_owned(),
            Self::Gateway { scope: "host", .. } => "scoped".to_owned(),
            Self::Gateway { driver, .. } => (*driver).to_owned(),
            Self::Bare(program) => program.file_name().unwrap_or_default().display().to_string(),
        }
    }
}

#[derive(Default)]
pub struct RoundOutcome {
    pub cells: Vec<Cell>,
    /// The paces at which the hosts used more CPU than the server or had none to spare. Latency is then theirs in part.
    pub limited_by_hosts: Vec<&'static str>,
}

/// Where a server's content comes from.
enum ContentSource {
    /// Typha, whose witness says what the hosts must end with.
    Typha(SimulatedFleet),
    /// A bare baseline broadcasts what it is fed. It has no store, so it has only some of the figures.
    Feed(UnixStream),
}

struct Round<'c> {
    calico: &'c CalicoCluster,
    settings: &'c CompareArgs,
    /// Of the hosts that are connected.
    layout: PolicyLayout,
    usage: Usage,
    source: ContentSource,
    cores_at_rest: f64,
    /// Changes so far.
    made: usize,
    outcome: RoundOutcome,
}

pub fn run(calico: &CalicoCluster, server: &ComparedServer, settings: &CompareArgs) -> Result<RoundOutcome> {
    let (launcher, hosts) = (&calico.launcher, settings.hosts.get());
    let measure = |usage, target, plan, source| {
        let catalog = match &source {
            ContentSource::Typha(witness) => witness.catalog(),
            ContentSource::Feed(_) => Arc::new(KeyCatalog::learning()),
        };
        let is_scoped = matches!(server, ComparedServer::Gateway { scope: "host", .. });
        let layout = PolicyLayout { hosts: calico.layout.hosts.min(hosts), is_scoped, ..calico.layout.clone() };
        let outcome = RoundOutcome::default();
        let mut round = Round { calico, settings, layout, usage, source, cores_at_rest: 0.0, made: 0, outcome };
        let fleet = round.join(|| SimulatedFleet::start(target, catalog, plan))?;
        round.measure(&fleet)?;
        if let ContentSource::Typha(witness) = &round.source {
            round.layout.check(&fleet, || witness.values())?;
        }
        anyhow::Ok(round.outcome)
    };
    let felixes = FleetPlan::felixes(hosts);
    match *server {
        ComparedServer::Typha => {
            let (typha, address) = launcher.cores.for_server(|| calico.start_typha())?;
            let source = ContentSource::Typha(calico.witness(address)?);
            measure(Usage::of(typha.id()), calico.target(address)?, felixes, source)
        }
        ComparedServer::Gateway { driver, scope } => {
            let (_typha, address) = calico.start_typha()?;
            let gateway = launcher.gateway(address, &[("SERVAL_IO", driver), ("SERVAL_SCOPE", scope)])?;
            let source = ContentSource::Typha(calico.witness(address)?);
            measure(gateway.usage.clone(), launcher.target(&[&gateway])?, FleetPlan::reconnecting(hosts), source)
                .map_err(|error| gateway.explain(error))
        }
        ComparedServer::Bare(program) => {
            let (dir, socket) = (launcher.dir.path(), tempfile::tempdir()?);
            let listener = UnixListener::bind(socket.path().join("feed"))?;
            let mut command = Command::new(program);
            command.args([dir.join("typha-server.crt"), dir.join("typha-server.key"), socket.path().join("feed")]);
            let process = launcher.cores.for_server(|| Process::start(&mut command))?;
            let address = process.wait_for(|log| logged_address(log, "address"))?;
            let feed = listener.accept()?.0;
            greet(&feed)?;
            measure(Usage::of(process.id()), calico.target(address)?, felixes, ContentSource::Feed(feed))
        }
    }
}

impl Round<'_> {
    fn add(&mut self, key: &'static str, label: &'static str, value: f64) {
        self.outcome.cells.push((key, label, value));
    }

    fn join(&mut self, start: impl FnOnce() -> Result<SimulatedFleet>) -> Result<SimulatedFleet> {
        let (rss, cpu, kernel) = (self.usage.rss_kib()?, self.usage.cpu()?, usage::kernel_tcp_bytes()?);
        let fleet = start()?;
        let hosts = fleet.hosts() as f64;
        let mut peak = kernel;
        ProgressLine::new("hosts in sync", fleet.hosts() as u64).follow(|| {
            peak = peak.max(usage::kernel_tcp_bytes()?);
            fleet.synced()
        })?;
        if let ContentSource::Typha(_) = self.source {
            let joining = (self.usage.cpu()? - cpu).as_secs_f64();
            self.add("cpu_ms_per_join", "CPU per first join, ms", joining * 1e3 / hosts);
            self.add("kb_per_join", "Bytes for a first join, kB", fleet.totals().join_bytes as f64 / 1e3 / hosts);
            self.add("peak_kernel_mib", "Peak kernel TCP memory, both ends, MiB", (peak - kernel) as f64 / MIB);
            // Typha's first pings and its last collections are still part of joining.
            sleep(self.settings.rounds.rest / 2);
            self.cores_at_rest = self.usage.cores_over(self.settings.rounds.rest)?;
            self.add("cores_at_rest", "CPU at rest, cores", self.cores_at_rest);
        }
        self.add("rss_kib_per_host", "RSS per host at rest, KiB", (self.usage.rss_kib()? - rss) / hosts);
        Ok(fleet)
    }

    fn measure(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let counted = COUNTED_CHANGES * self.layout.audiences();
        let updates = self.settings.rounds.updates.get() * self.layout.audiences();
        let concerned = self.layout.concerned(0, fleet) as f64;
        if let Some(calls) = self.usage.clone().count_system_calls(|| self.change_singly(fleet, counted))? {
            let each = calls as f64 / concerned / f64::from(counted);
            self.add("syscalls_per_update", "System calls per delivered update, pings included", each);
        }
        let (cpu, p99) = self.timed(fleet, "one at a time", |round| round.change_singly(fleet, updates))?;
        self.add("cpu_us_per_update", "CPU per delivered update, µs", cpu * 1e6 / concerned / f64::from(updates));
        self.add("single_p99_ms", "p99 latency, one at a time, ms", p99);
        let ContentSource::Typha(_) = self.source else { return Ok(()) };
        self.add("cpu_ms_per_change", "CPU for one change, whole fleet, ms", cpu * 1e3 / f64::from(updates));
        let (_, p99) = self.timed(fleet, "at 50 a second", |round| round.burst(fleet))?;
        self.add("burst_p99_ms", "p99 latency at 50 updates a second, ms", p99);
        let (pods, cpu) = self.usage.clone().cpu_during(self.cores_at_rest, || {
            let pods = self.calico.churn(PODS_A_SECOND, self.settings.churn)?;
            // A host that has this change has had the pods.
            self.change_singly(fleet, 1).map(|()| pods)
        })?;
        self.add("cpu_ms_per_pod", "CPU for a new pod, whole fleet, ms", cpu * 1e3 / f64::from(pods));
        self.add("peak_rss_mib", "Peak RSS, MiB", self.usage.peak_rss_mib()?);

        // Typha sends each of these a snapshot again. An agent resumes.
        ensure!(fleet.reconnects() == 0, "hosts lost their connections");
        let ((), cpu) = self.usage.cpu_during(self.cores_at_rest, || fleet.reconnect_by_tenths())?;
        self.add("cpu_ms_per_reconnect", "CPU per reconnect, ms", cpu * 1e3 / fleet.hosts() as f64);
        Ok(())
    }

    /// The server's CPU seconds and the p99 latency. It notes `pace` if the hosts were the bottleneck.
    fn timed(
        &mut self,
        fleet: &SimulatedFleet,
        pace: &'static str,
        changes: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<(f64, f64)> {
        sleep(self.settings.spacing);
        let mut own = Usage::of(std::process::id());
        let (own_cpu, ticks) = (own.cpu()?, Ticks::now()?);
        fleet.take_latencies();
        let ((), cpu) = self.usage.clone().cpu_during(self.cores_at_rest, || changes(self))?;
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
            match &self.source {
                ContentSource::Feed(feed) => broadcast(feed, due)?,
                ContentSource::Typha(_) => _ = api.finish([api.mark_due(&self.calico.endpoint_path(host), due)])?,
            }
            fleet.wait_for_change(due, self.layout.concerned(host, fleet))?;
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
        fleet.wait_for_change(last_due, self.layout.concerned(last_host, fleet))
    }
}

/// What a bare baseline sends each host first.
fn greet(feed: &UnixStream) -> Result<()> {
    let mut bytes = Vec::new();
    message::server_preamble(&mut bytes);
    let hello = ServerHello { supports_node_resource_updates: true, ..ServerHello::default() };
    Message::ServerHello(hello).encode(&mut bytes);
    Message::SyncStatus(SyncStatus::InSync).encode(&mut bytes);
    send(feed, &bytes)
}

/// An update of the size that a HostEndpoint's is on the wire.
fn broadcast(feed: &UnixStream, due: SystemTime) -> Result<()> {
    let value = format!("{:220}\"{DUE_LABEL}\":\"{}\"", "", micros(due));
    let update =
        Update { key: b"/calico/v1/host/host-1/endpoint/host-1", value: value.as_bytes(), ..Update::default() };
    let mut bytes = Vec::new();
    Message::Updates(vec![update]).encode(&mut bytes);
    send(feed, &bytes)
}

fn send(mut feed: &UnixStream, bytes: &[u8]) -> Result<()> {
    Ok(feed.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat())?)
}
