//! The whole stream and the scoped stream in turn, on a synthetic cluster with pods.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    thread::sleep,
    time::{Duration, SystemTime},
};

use anyhow::Result;

use super::rounds::{Cell, Rounds, RoundsTable, SCOPES};
use crate::{
    figures::Figures,
    fleet::{FleetPlan, KeyCatalog, SimulatedFleet},
    gateway::GatewayProcess,
    launcher::Launcher,
    layout::{PolicyLayout, PolicyShape},
    machine::make_room_for,
    pace::{interval, paced, steps_in},
    synthetic_cluster::SyntheticCluster,
    testbed::PROBES,
    typha::SyntheticTypha,
};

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
    cluster: SyntheticCluster,
    typha: SyntheticTypha,
    gateway: GatewayProcess,
    cores_at_rest: f64,
    cells: Vec<Cell>,
}

pub fn run(settings: &ScopeArgs) -> Result<Figures> {
    let ScopeArgs { hosts, pods, policies, shape, rounds, .. } = settings;
    make_room_for(hosts.get() + PROBES)?;
    let launcher = Launcher::new(None, "auto", 1)?;
    let scopes = if settings.only_scoped { &SCOPES[1..] } else { &SCOPES[..] };
    let table = RoundsTable::measure(scopes, rounds.count, |scope| turn(settings, scopes[scope], &launcher))?;
    let size = format!("{hosts} hosts, {pods} pods, at least {policies} policies");
    Ok(table.report(format!("{size}; the shape {shape:?}; medians of {} rounds", rounds.count)))
}

fn turn(settings: &ScopeArgs, scope: &str, launcher: &Launcher) -> Result<Vec<Cell>> {
    let layout = PolicyLayout { is_scoped: scope == "host", ..PolicyLayout::new(settings.hosts.get(), settings.shape) };
    let (cluster, content) = SyntheticCluster::new(layout, settings.pods.get(), settings.policies);
    let typha = SyntheticTypha::start(&launcher.pki, content)?;
    let gateway = launcher.gateway(typha.address, &[("SERVAL_SCOPE", scope)])?;
    let mut run = ScopeRun { settings, cluster, typha, gateway, cores_at_rest: 0.0, cells: Vec::new() };
    run.measure(launcher).map_err(|error| run.gateway.explain(error))?;
    Ok(run.cells)
}

impl ScopeRun<'_> {
    fn measure(&mut self, launcher: &Launcher) -> Result<()> {
        let (hosts, cpu) = (self.settings.hosts.get(), self.gateway.usage.cpu()?);
        let catalog = Arc::new(KeyCatalog::learning());
        let fleet = SimulatedFleet::start(launcher.target(&[&self.gateway])?, catalog, FleetPlan::reconnecting(hosts))?;
        fleet.wait_until_synced()?;
        let joining = (self.gateway.usage.cpu()? - cpu).as_secs_f64();
        self.cells.extend([
            ("kb_per_join", "Bytes for a first join, kB", fleet.totals().join_bytes as f64 / 1e3 / hosts as f64),
            ("cpu_ms_per_join", "CPU for a first join, ms", joining * 1e3 / hosts as f64),
        ]);
        self.cores_at_rest = self.gateway.usage.cores_over(self.settings.rounds.rest)?;
        self.cells.push(("cores_at_rest", "CPU at rest, cores", self.cores_at_rest));

        // They join last, and so are the last to be sent a change.
        let plan = FleetPlan { are_probes: true, ..FleetPlan::new(hosts.min(PROBES)) };
        let probes = SimulatedFleet::start(launcher.target(&[&self.gateway])?, fleet.catalog(), plan)?;
        probes.wait_until_synced()?;
        self.edit(&fleet, &probes)?;
        drop(probes);
        // What an edit takes from a scope leaves it seconds later, and is no part of the next figure.
        self.check(&fleet)?;
        self.change_singly(&fleet)?;
        self.churn(&fleet)?;

        self.check(&fleet)?;
        fleet.work_out_digests();
        let ((), cpu) = self.gateway.usage.cpu_during(self.cores_at_rest, || fleet.reconnect_by_tenths())?;
        self.cells.extend([
            ("cpu_ms_per_reconnect", "CPU for a reconnect, ms", cpu * 1e3 / hosts as f64),
            ("cpu_seconds", "CPU for all of this, s", self.gateway.usage.cpu()?.as_secs_f64()),
            ("peak_rss_mib", "Peak memory, MiB", self.gateway.usage.peak_rss_mib()?),
        ]);
        self.check(&fleet)
    }

    /// Changes a host's endpoint, and waits until each of `fleets` has the change where it should.
    fn change(&mut self, host: usize, fleets: &[&SimulatedFleet]) -> Result<()> {
        let due = SystemTime::now();
        self.typha.change(vec![self.cluster.host(host, Some(due))]);
        fleets.iter().try_for_each(|fleet| fleet.wait_for_change(due, self.cluster.layout.concerned(host, fleet)))
    }

    fn edit(&mut self, fleet: &SimulatedFleet, probes: &SimulatedFleet) -> Result<()> {
        for _ in 0..EDITS {
            self.typha.change(vec![self.cluster.edit_policy_of_all()]);
            sleep(BEHIND_EDIT);
            self.change(0, &[probes, fleet])?;
            sleep(2 * self.settings.spacing);
        }
        let longest = probes.take_latencies().percentile_ms(100);
        self.cells.push(("behind_edit_ms", "Longest wait behind an edit for all hosts, ms", longest));
        Ok(())
    }

    fn change_singly(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let layout = self.cluster.layout.clone();
        let changes = self.settings.rounds.updates.get() * layout.audiences();
        let ((), cpu) = self.gateway.usage.clone().cpu_during(self.cores_at_rest, || {
            let mut steps = paced(0..changes, self.settings.spacing / layout.audiences()).enumerate();
            steps.try_for_each(|(number, _)| self.change(layout.changed_by(number), &[fleet]))
        })?;
        self.cells.push(("cpu_ms_per_change", "CPU for one change to a host, ms", cpu * 1e3 / f64::from(changes)));
        Ok(())
    }

    fn churn(&mut self, fleet: &SimulatedFleet) -> Result<()> {
        let (rate, sent) = (self.settings.rate.get(), self.gateway.metric("stream_sent_bytes_total")?);
        let pods = steps_in(self.settings.churn, rate);
        fleet.take_latencies();
        let ((), cpu) = self.gateway.usage.clone().cpu_during(self.cores_at_rest, || {
            for due in paced(0..pods, interval(rate)) {
                self.typha.change(self.cluster.replace_pod(due));
            }
            self.change(0, &[fleet])
        })?;
        let sent = (self.gateway.metric("stream_sent_bytes_total")? - sent) / fleet.hosts() as f64;
        self.cells.extend([
            ("cpu_ms_per_pod", "CPU for a new pod, ms", cpu * 1e3 / f64::from(pods)),
            ("bytes_per_pod", "Bytes to a host for a new pod, with pings", sent / f64::from(pods)),
            ("churn_p99_ms", "p99 latency while pods come and go, ms", fleet.take_latencies().percentile_ms(99)),
        ]);
        Ok(())
    }

    fn check(&self, fleet: &SimulatedFleet) -> Result<()> {
        self.cluster.layout.check(fleet, || self.cluster.truth.clone())
    }
}
