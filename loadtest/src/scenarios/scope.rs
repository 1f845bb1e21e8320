//! The whole stream and the scoped stream in turn, on a synthetic cluster with pods.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    path::Path,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};

use super::{
    columns::{Cell, Columns, SCOPES},
    rounds::Rounds,
};
use crate::{
    figures::Figures,
    fleet::{FleetPlan, FleetTarget, KeyCatalog, SimulatedFleet},
    gateway::{self, GatewayProcess},
    layout::{PolicyLayout, PolicyShape},
    machine::{Cores, make_room_for},
    pki::Pki,
    progress::{self, ProgressLine},
    synthetic_cluster::SyntheticCluster,
    typha::SyntheticTypha,
};

/// Hosts that time the gateway alone. They join last, and so are the last to be sent a change.
const PROBES: usize = 10;
const EDITS: usize = 3;
/// So that the change which is timed comes in a batch after the edit's.
const BEHIND_EDIT: Duration = Duration::from_millis(5);

#[derive(Debug, clap::Args)]
pub struct ScopeArgs {
    /// Hosts, each with a tunnel and a HostEndpoint of its own.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "10000")]
    hosts: NonZeroUsize,

    /// Pods, in 500 apps and 100 namespaces.
    #[arg(long, env = "SERVAL_LOADTEST_PODS", default_value = "20000")]
    pods: NonZeroUsize,

    /// Policies in all. Those that no host needs select pods.
    #[arg(long, env = "SERVAL_LOADTEST_POLICIES", default_value_t = 200)]
    policies: usize,

    /// What the hosts' policies select.
    #[arg(long, env = "SERVAL_LOADTEST_SHAPE", default_value = "groups")]
    shape: PolicyShape,

    /// New pods a second. The oldest ends as each starts, so there are twice as many changes.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "20")]
    rate: NonZeroU32,

    /// How long pods come and go.
    #[arg(long, env = "SERVAL_LOADTEST_CHURN", default_value = "10s", value_parser = serval_cli::duration)]
    churn: Duration,

    /// The time between two changes that one host gets, while they are made one at a time.
    #[arg(long, env = "SERVAL_LOADTEST_SPACING", default_value = "500ms", value_parser = serval_cli::duration)]
    spacing: Duration,

    /// Leave out the whole stream, for a cluster so large that the simulated hosts could not hold it.
    #[arg(long, env = "SERVAL_LOADTEST_ONLY_SCOPED")]
    only_scoped: bool,

    #[command(flatten)]
    rounds: Rounds,
}

struct ScopeRun<'s> {
    settings: &'s ScopeArgs,
    is_scoped: bool,
    cluster: SyntheticCluster,
    typha: SyntheticTypha,
    gateway: GatewayProcess,
    catalog: Arc<KeyCatalog>,
    cores_at_rest: f64,
    cells: Vec<Cell>,
}

pub fn run(settings: &ScopeArgs) -> Result<Figures> {
    let ScopeArgs { hosts, pods, policies, shape, rounds, .. } = settings;
    make_room_for(hosts.get() + PROBES)?;
    let (program, cores, mut columns) = (gateway::find("serval-gateway", None)?, Cores::split(1)?, Columns::default());
    for (round, scope) in rounds.turns(SCOPES.len()).filter(|(_, scope)| *scope == 1 || !settings.only_scoped) {
        eprintln!("round {} of {}: {}", round + 1, rounds.count, SCOPES[scope]);
        columns.add(scope, turn(settings, SCOPES[scope], &program, &cores).context(SCOPES[scope])?);
    }
    let size = format!("{hosts} hosts, {pods} pods, at least {policies} policies");
    Ok(columns.report(format!("{size}; the shape {shape:?}; medians of {} rounds", rounds.count)))
}

fn turn(settings: &ScopeArgs, scope: &str, program: &Path, cores: &Cores) -> Result<Vec<Cell>> {
    let dir = tempfile::tempdir()?;
    let pki = Pki::new(dir.path())?;
    let token = gateway::prepare(&pki, dir.path())?;
    let layout = PolicyLayout::new(settings.hosts.get(), settings.shape);
    let (cluster, content) = SyntheticCluster::new(layout, settings.pods.get(), settings.policies);
    let typha = SyntheticTypha::start(&pki, content)?;
    let mut command = gateway::command(program, dir.path(), typha.address);
    command.env("SERVAL_THREADS", "1").env("SERVAL_SCOPE", scope);
    let gateway = cores.for_server(|| GatewayProcess::start(&mut command, dir.path()))?;
    let https = gateway.https;
    let (is_scoped, catalog) = (scope == "host", Arc::new(KeyCatalog::learning()));
    let mut run =
        ScopeRun { settings, is_scoped, cluster, typha, gateway, catalog, cores_at_rest: 0.0, cells: Vec::new() };
    run.measure(|| FleetTarget::tunnel([https], pki.bundle()?, &token)).map_err(|error| run.gateway.explain(error))?;
    Ok(run.cells)
}

impl ScopeRun<'_> {
    fn measure(&mut self, target: impl Fn() -> Result<FleetTarget>) -> Result<()> {
        let (hosts, cpu) = (self.settings.hosts.get(), self.gateway.usage.cpu()?);
        let fleet = SimulatedFleet::start(
            target()?,
            self.catalog.clone(),
            FleetPlan { reconnects: true, ..FleetPlan::new(hosts) },
        )?;
        ProgressLine::new("hosts in sync", hosts as u64).follow(|| fleet.synced())?;
        let joining = (self.gateway.usage.cpu()? - cpu).as_secs_f64();
        self.cells.extend([
            ("kb_per_join", "Bytes for a first join, kB", fleet.totals().join_bytes as f64 / 1e3 / hosts as f64),
            ("cpu_ms_per_join", "CPU for a first join, ms", joining * 1e3 / hosts as f64),
        ]);
        self.cores_at_rest = self.gateway.usage.cores_over(self.settings.rounds.rest)?;
        self.cells.push(("cores_at_rest", "CPU at rest, cores", self.cores_at_rest));

        let probes = SimulatedFleet::probes(target()?, self.catalog.clone(), FleetPlan::new(hosts.min(PROBES)))?;
        progress::wait("probes in sync", probes.hosts() as u64, || probes.synced(), |_| {})?;
        self.edit(&fleet, &probes)?;
        drop(probes);
        // What an edit takes from a scope leaves it seconds later, and is no part of the next figure.
        self.check(&fleet)?;
        self.change_singly(&fleet)?;
        self.churn(&fleet)?;

        self.check(&fleet)?;
        fleet.work_out_digests();
        let by_tenths = || (0..10).try_for_each(|tenth| fleet.reconnect(hosts * tenth / 10..hosts * (tenth + 1) / 10));
        let ((), cpu) = self.gateway.usage.cpu_during(self.cores_at_rest, by_tenths)?;
        self.cells.extend([
            ("cpu_ms_per_reconnect", "CPU for a reconnect, ms", cpu * 1e3 / hosts as f64),
            ("cpu_seconds", "CPU for all of this, s", self.gateway.usage.cpu()?.as_secs_f64()),
            ("peak_rss_mib", "Peak memory, MiB", self.gateway.usage.peak_rss_kib()? as f64 / 1024.0),
        ]);
        self.check(&fleet)
    }

    /// Changes a host's endpoint, and waits until each of `fleets` has the change where it should.
    fn change(&mut self, host: usize, fleets: &[&SimulatedFleet]) -> Result<()> {
        let (due, layout) = (SystemTime::now(), &self.cluster.layout);
        let concerned = if self.is_scoped { layout.concerned_with(host) } else { 0..layout.hosts };
        self.typha.change(vec![self.cluster.host(host, Some(due))]);
        fleets.iter().try_for_each(|fleet| {
            let hosts = concerned.end.min(fleet.hosts()).saturating_sub(concerned.start);
            progress::wait("an update", hosts as u64, || fleet.reached(due), |_| {})
        })
    }

    fn edit(&mut self, fleet: &SimulatedFleet, probes: &SimulatedFleet) -> Result<()> {
        for _ in 0..EDITS {
            self.typha.change(vec![self.cluster.edit_policy_of_all()]);
            sleep(BEHIND_EDIT);
            self.change(0, &[probes, fleet])?;
            sleep(2 * self.settings.spacing);
        }
        let longest = probes.take_latencies().summary().max_ms;
        self.cells.push(("behind_edit_ms", "Longest wait behind an edit for all hosts, ms", longest));
        Ok(())
    }

    fn change_singly(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let layout = self.cluster.layout.clone();
        // One change to a group costs too little to tell from the pings, so every group gets one in each interval.
        let side_by_side =
            if self.is_scoped && layout.shape != PolicyShape::SelectAll { layout.groups() as u32 } else { 1 };
        let (changes, spacing) = (self.settings.rounds.updates.get() * side_by_side, self.settings.spacing);
        let started = Instant::now();
        let ((), cpu) = self.gateway.usage.clone().cpu_during(self.cores_at_rest, || {
            (0..changes).try_for_each(|number| {
                sleep((spacing * number / side_by_side).saturating_sub(started.elapsed()));
                self.change(layout.changed_by(number as usize), &[fleet])
            })
        })?;
        self.cells.push(("cpu_ms_per_change", "CPU for one change to a host, ms", cpu * 1e3 / f64::from(changes)));
        Ok(())
    }

    fn churn(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let (rate, sent) = (self.settings.rate.get(), self.gateway.metric("stream_sent_bytes_total")?);
        let pods = ((self.settings.churn.as_secs_f64() * f64::from(rate)) as u32).max(1);
        let (started, wall) = (Instant::now(), SystemTime::now());
        fleet.take_latencies();
        let ((), cpu) = self.gateway.usage.clone().cpu_during(self.cores_at_rest, || {
            for after in (0..pods).map(|pod| Duration::from_secs(pod.into()) / rate) {
                sleep(after.saturating_sub(started.elapsed()));
                self.typha.change(self.cluster.replace_pod(wall + after));
            }
            self.change(0, &[fleet])
        })?;
        let sent = (self.gateway.metric("stream_sent_bytes_total")? - sent) / fleet.hosts() as f64;
        self.cells.extend([
            ("cpu_ms_per_pod", "CPU for a new pod, ms", cpu * 1e3 / f64::from(pods)),
            ("bytes_per_pod", "Bytes to a host for a new pod, with pings", sent / f64::from(pods)),
            ("churn_p99_ms", "p99 latency while pods come and go, ms", fleet.take_latencies().summary().p99_ms),
        ]);
        Ok(())
    }

    fn check(&self, fleet: &SimulatedFleet) -> Result<()> {
        let SyntheticCluster { layout, truth, .. } = &self.cluster;
        if self.is_scoped {
            return layout.check_scopes(fleet, &self.catalog, || truth.clone());
        }
        let holding = || {
            let content = Vec::from_iter(self.catalog.keys().iter().map(|key| truth.get(key).copied().unwrap_or(0)));
            let is_complete = content.iter().filter(|value| **value != 0).count() == truth.len();
            fleet.synced().map(|_| if is_complete { fleet.holding(&content) as u64 } else { 0 })
        };
        progress::wait("hosts with Typha's content", fleet.hosts() as u64, holding, |_| {})
    }
}
