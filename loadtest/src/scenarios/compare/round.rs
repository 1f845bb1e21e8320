//! One server, from its start until it has had the whole fleet and every change.

use std::{
    io::Write,
    os::unix::net::{UnixListener, UnixStream},
    process::Command,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use serde::Serialize;
use serval_protocol::message::{self, Message, ServerHello, SyncStatus, Update};

use super::{args::CompareArgs, server::ComparedServer};
use crate::{
    fleet::{DUE_LABEL, FleetPlan, FleetTarget, KeyCatalog, SimulatedFleet, micros},
    gateway::logged_address,
    layout::{ExpectedValues, PolicyLayout},
    machine::Ticks,
    process::Process,
    progress::{self, ProgressLine},
    scenarios::{
        calico::{CalicoCluster, felix},
        remote::patch,
    },
    usage::{self, Usage},
};

const RATE: u32 = 50;
const PODS_A_SECOND: u32 = 20;
/// Changes over which system calls are counted. Counting slows the server, so these are not timed.
/// They come first, and warm it up.
const COUNTED_CHANGES: u32 = 2;
/// The share of the time from which a core counts as full.
const SATURATED: f64 = 0.9;

/// A bare baseline has no store, so it has only some of these.
#[derive(Debug, Clone, Default, Serialize)]
pub struct RoundFigures {
    pub rss_kib_per_host: Option<f64>,
    pub peak_rss_mib: Option<f64>,
    pub peak_kernel_mib: Option<f64>,
    pub cores_at_rest: Option<f64>,
    pub cpu_us_per_update: Option<f64>,
    pub cpu_ms_per_change: Option<f64>,
    pub cpu_ms_per_pod: Option<f64>,
    pub kb_per_join: Option<f64>,
    pub syscalls_per_update: Option<f64>,
    pub single_p99_ms: Option<f64>,
    pub burst_p99_ms: Option<f64>,
    pub cpu_ms_per_join: Option<f64>,
    pub cpu_ms_per_reconnect: Option<f64>,
    /// Whether the hosts used more CPU than the server or had none to spare, singly and in the burst. Latency is then
    /// theirs in part.
    pub clients_limited: [bool; 2],
}

struct Round<'c> {
    calico: &'c CalicoCluster,
    settings: &'c CompareArgs,
    fleet: SimulatedFleet,
    usage: Usage,
    /// Where a bare baseline takes what it broadcasts.
    feed: Option<UnixStream>,
    is_scoped: bool,
    /// Changes so far.
    made: usize,
    outcome: RoundFigures,
}

pub fn run(calico: &CalicoCluster, server: &ComparedServer, settings: &CompareArgs) -> Result<RoundFigures> {
    let (catalog, dir, hosts) = (Arc::new(KeyCatalog::learning()), calico.dir.path(), settings.hosts.get());
    let witness = |typha| calico.witness(typha, catalog.clone());
    let measure = |usage, target, plan, witness: Option<SimulatedFleet>, feed| {
        let mut run = Round::join(calico, settings, usage, (target, catalog.clone(), plan), feed)?;
        run.is_scoped = matches!(server, ComparedServer::Gateway { is_scoped: true, .. });
        run.measure()?;
        match witness {
            Some(witness) if run.is_scoped => {
                let truth = || {
                    ExpectedValues::from_iter(catalog.keys().into_iter().zip(witness.content()).filter(|it| it.1 != 0))
                };
                calico.layout.check_scopes(&run.fleet, &catalog, truth)?;
            }
            Some(witness) => check(&run.fleet, &witness)?,
            None => {}
        }
        anyhow::Ok(run.outcome)
    };
    match server {
        ComparedServer::Typha => {
            let (typha, address) = calico.cores.for_server(|| calico.start_typha())?;
            measure(Usage::of(typha.id()), calico.target(address)?, felix(hosts), Some(witness(address)?), None)
        }
        ComparedServer::Gateway { program, driver, is_scoped } => {
            let (_typha, address) = calico.start_typha()?;
            let gateway =
                calico.start_gateway(program, driver, if *is_scoped { "host" } else { "cluster" }, address)?;
            let target = calico.tunnel(&gateway)?;
            let plan = FleetPlan { reconnects: true, ..FleetPlan::new(hosts) };
            measure(gateway.usage.clone(), target, plan, Some(witness(address)?), None)
                .map_err(|error| gateway.explain(error))
        }
        ComparedServer::Bare(program) => {
            let socket = tempfile::tempdir_in(dir)?;
            let (listener, mut command) = (UnixListener::bind(socket.path().join("feed"))?, Command::new(program));
            command.args([dir.join("typha-server.crt"), dir.join("typha-server.key"), socket.path().join("feed")]);
            let process = calico.cores.for_server(|| Process::start(&mut command, dir))?;
            let address = process.wait_for(|log| logged_address(log, "address"))?;
            let (mut feed, mut greeting) = (listener.accept()?.0, Vec::new());
            message::server_preamble(&mut greeting);
            Message::ServerHello(ServerHello { supports_node_resource_updates: true, ..ServerHello::default() })
                .encode(&mut greeting);
            Message::SyncStatus(SyncStatus::InSync).encode(&mut greeting);
            send(&mut feed, &greeting)?;
            measure(Usage::of(process.id()), calico.target(address)?, felix(hosts), None, Some(feed))
        }
    }
}

/// Fails unless every host comes to hold what the witness does.
pub fn check(fleet: &SimulatedFleet, witness: &SimulatedFleet) -> Result<()> {
    let holding = || Ok(fleet.holding(&witness.content()) as u64);
    progress::wait("hosts with Typha's content", fleet.hosts() as u64, holding, |_| {})
}

fn send(feed: &mut UnixStream, bytes: &[u8]) -> Result<()> {
    Ok(feed.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat())?)
}

impl<'c> Round<'c> {
    fn join(
        calico: &'c CalicoCluster,
        settings: &'c CompareArgs,
        mut usage: Usage,
        (target, catalog, plan): (FleetTarget, Arc<KeyCatalog>, FleetPlan),
        feed: Option<UnixStream>,
    ) -> Result<Self> {
        let (hosts, rss, cpu, kernel) = (plan.hosts, usage.rss_kib()?, usage.cpu()?, usage::kernel_tcp_bytes()?);
        let (fleet, mut peak) = (SimulatedFleet::start(target, catalog, plan)?, kernel);
        ProgressLine::new("hosts in sync", hosts as u64).follow(|| {
            peak = peak.max(usage::kernel_tcp_bytes()?);
            fleet.synced()
        })?;
        let mut outcome = RoundFigures::default();
        if feed.is_none() {
            outcome.cpu_ms_per_join = Some((usage.cpu()? - cpu).as_secs_f64() * 1000.0 / hosts as f64);
            outcome.kb_per_join = Some(fleet.totals().join_bytes as f64 / 1000.0 / hosts as f64);
            outcome.peak_kernel_mib = Some((peak - kernel) as f64 / 1024.0 / 1024.0);
            // Typha's first pings and its last collections are still part of joining.
            sleep(settings.rounds.rest / 2);
            outcome.cores_at_rest = Some(usage.cores_over(settings.rounds.rest)?);
        }
        outcome.rss_kib_per_host = Some((usage.rss_kib()? as f64 - rss as f64) / hosts as f64);
        Ok(Self { calico, settings, fleet, usage, feed, is_scoped: false, made: 0, outcome })
    }

    fn measure(&mut self) -> Result<()> {
        let (hosts, updates) = (self.fleet.hosts() as f64, self.settings.rounds.updates.get());
        let (counted, updates) = (COUNTED_CHANGES * self.groups(), updates * self.groups());
        let concerned = self.concerned(0) as f64;
        let calls = self.usage.clone().count_system_calls(|| self.change(counted, None))?;
        self.outcome.syscalls_per_update = calls.map(|calls| calls as f64 / concerned / f64::from(counted));
        let (cpu, p99, limited) = self.timed(updates, None)?;
        self.outcome.cpu_us_per_update = Some(cpu * 1e6 / concerned / f64::from(updates));
        (self.outcome.single_p99_ms, self.outcome.clients_limited[0]) = (Some(p99), limited);
        if self.feed.is_some() {
            return Ok(());
        }
        self.outcome.cpu_ms_per_change = Some(cpu * 1e3 / f64::from(updates));
        let (_, p99, limited) = self.timed(self.settings.burst.get(), Some(RATE))?;
        (self.outcome.burst_p99_ms, self.outcome.clients_limited[1]) = (Some(p99), limited);
        let (pods, cpu) = self.usage.clone().cpu_during(self.outcome.cores_at_rest.unwrap_or(0.0), || {
            let pods = self.calico.churn(PODS_A_SECOND, self.settings.churn)?;
            // A host that has this change has had the pods.
            self.change(1, None).map(|()| pods)
        })?;
        self.outcome.cpu_ms_per_pod = Some(cpu * 1e3 / f64::from(pods));
        self.outcome.peak_rss_mib = Some(self.usage.peak_rss_kib()? as f64 / 1024.0);

        // Typha sends each of these a snapshot again. An agent resumes.
        let (all, totals) = (self.fleet.hosts(), self.fleet.totals());
        ensure!(totals.resumes + totals.snapshots == all as u64, "hosts lost their connections");
        let by_tenths = || (0..10).try_for_each(|tenth| self.fleet.reconnect(all * tenth / 10..all * (tenth + 1) / 10));
        let ((), cpu) = self.usage.cpu_during(self.outcome.cores_at_rest.unwrap_or(0.0), by_tenths)?;
        self.outcome.cpu_ms_per_reconnect = Some(cpu * 1000.0 / hosts);
        Ok(())
    }

    /// Sets of hosts that a change concerns. A change to one group costs too little to tell from the pings, so each
    /// group gets one in the time in which the whole stream gets one. For a host the spacing is the same.
    fn groups(&self) -> u32 {
        if self.is_scoped { self.layout().groups() as u32 } else { 1 }
    }

    /// Of the hosts that are connected.
    fn layout(&self) -> PolicyLayout {
        PolicyLayout { hosts: self.calico.layout.hosts.min(self.fleet.hosts()), ..self.calico.layout.clone() }
    }

    /// How many hosts get a change to the endpoint of `host`.
    fn concerned(&self, host: usize) -> usize {
        if self.is_scoped { self.layout().concerned_with(host).len() } else { self.fleet.hosts() }
    }

    /// The server's CPU seconds, the p99 latency, and whether the hosts were the bottleneck.
    fn timed(&mut self, changes: u32, rate: Option<u32>) -> Result<(f64, f64, bool)> {
        sleep(self.settings.spacing);
        let mut own = Usage::of(std::process::id());
        let (own_cpu, ticks) = (own.cpu()?, Ticks::now()?);
        self.fleet.take_latencies();
        let at_rest = self.outcome.cores_at_rest.unwrap_or(0.0);
        let ((), cpu) = self.usage.clone().cpu_during(at_rest, || self.change(changes, rate))?;
        // The hosts share their cores with the API server, so they can be short of CPU while using less than the server.
        let limited = (own.cpu()? - own_cpu).as_secs_f64() > cpu || Ticks::now()?.busy_since(ticks) >= SATURATED;
        Ok((cpu, self.fleet.take_latencies().summary().p99_ms, limited))
    }

    /// With no `rate`, each change waits until every host has the one before.
    fn change(&mut self, changes: u32, rate: Option<u32>) -> Result<()> {
        let (api, started, mut writes) = (&self.calico.cluster.api, Instant::now(), Vec::new());
        for number in 1..=changes {
            let host = self.layout().changed_by(self.made);
            self.made += 1;
            let after = rate.map_or(self.settings.spacing * (number - 1) / self.groups(), |rate| {
                Duration::from_secs(number.into()) / rate
            });
            if rate.is_none() {
                sleep(after.saturating_sub(started.elapsed()));
            }
            let due = match &mut self.feed {
                Some(feed) => broadcast(feed)?,
                None => {
                    let due = if rate.is_some() { started + after } else { Instant::now() };
                    let (write, due) = patch(api, &self.calico.endpoint_path(host), due);
                    writes.push(write);
                    due
                }
            };
            if rate.is_none() || number == changes {
                api.finish(writes.drain(..))?;
                progress::wait("an update", self.concerned(host) as u64, || self.fleet.reached(due), |_| {})?;
            }
        }
        Ok(())
    }
}

/// An update of the size that a HostEndpoint's is on the wire.
fn broadcast(feed: &mut UnixStream) -> Result<SystemTime> {
    let (due, mut bytes) = (SystemTime::now(), Vec::new());
    let value = format!("{:220}\"{DUE_LABEL}\":\"{}\"", "", micros(due));
    Message::Updates(vec![Update {
        key: b"/calico/v1/host/host-1/endpoint/host-1",
        value: value.as_bytes(),
        ..Update::default()
    }])
    .encode(&mut bytes);
    send(feed, &bytes).map(|()| due)
}
