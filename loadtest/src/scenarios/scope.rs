//! The whole stream and the scoped stream in turn, on a synthetic cluster with pods.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;

use super::{
    rounds::{Rounds, RoundsTable, TurnOutcome},
    trial::{Spent, Trial, TrialArgs},
};
use crate::{
    figures::Figures,
    fleet::{FleetPlan, SimulatedFleet},
    gateway::StreamScope,
    launcher::Launcher,
    layout::{self, PolicyLayout, PolicyShape},
    machine::make_room_for,
    pace::{interval, paced, steps_in},
    synthetic_cluster::SyntheticCluster,
    testbed::PROBES,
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

    #[command(flatten)]
    trial: TrialArgs,
}

struct ScopeRun<'s> {
    settings: &'s ScopeArgs,
    trial: Trial,
    cores_at_rest: f64,
}

pub fn run(settings: &ScopeArgs) -> Result<Figures> {
    let ScopeArgs { hosts, pods, policies, shape, rounds, .. } = settings;
    make_room_for(hosts.get() + PROBES)?;
    let launcher = settings.trial.launcher()?;
    let scopes = &StreamScope::BOTH[usize::from(settings.only_scoped)..];
    let table = RoundsTable::measure(scopes, rounds.count, |scope| turn(settings, scopes[scope], &launcher))?;
    let size = format!("{hosts} hosts, {pods} pods, at least {policies} policies");
    Ok(table.report(format!("{size}; the shape {shape:?}; medians of {} rounds", rounds.count)))
}

fn turn(settings: &ScopeArgs, scope: StreamScope, launcher: &Launcher) -> Result<TurnOutcome> {
    let hosts = settings.hosts.get();
    let layout = PolicyLayout::new(hosts, settings.shape, scope);
    let cluster = SyntheticCluster::new(layout, settings.pods.get(), settings.policies);
    let trial = Trial::start(launcher, cluster, &[], layout::agents(hosts), settings.trial.patience)?;
    let mut run = ScopeRun { settings, trial, cores_at_rest: 0.0 };
    let worked = run.measure(launcher);
    Ok(run.trial.finish(worked))
}

impl ScopeRun<'_> {
    fn measure(&mut self, launcher: &Launcher) -> Result<()> {
        self.trial.join()?;
        self.cores_at_rest = self.trial.gateway.usage.cores_over(self.settings.rounds.rest)?;
        self.trial.cells.push(("cores_at_rest", "CPU at rest, cores", self.cores_at_rest));

        self.edit(launcher)?;
        // What an edit takes from a scope leaves it seconds later, and is no part of the next figure.
        self.check()?;
        self.change_singly()?;
        self.churn()?;

        self.check()?;
        self.trial.fleet.work_out_digests();
        let (hosts, Spent { cpu_ms, kb }) = self.cost_of(|run| run.trial.fleet.reconnect_by_tenths(10))?;
        self.trial.cells.extend([
            ("cpu_ms_per_reconnect", "CPU for a reconnect, ms", cpu_ms / hosts as f64),
            ("kb_per_reconnect", "Bytes sent for a reconnect, kB", kb / hosts as f64),
        ]);
        Ok(())
    }

    /// The CPU is less what the gateway would have used at rest. The bytes include the pings.
    fn cost_of<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Spent)> {
        let (before, started) = (self.trial.spent()?, Instant::now());
        let output = work(self)?;
        let mut spent = self.trial.spent_since(before)?;
        spent.cpu_ms -= self.cores_at_rest * started.elapsed().as_secs_f64() * 1e3;
        Ok((output, spent))
    }

    /// Changes a host's endpoint, and waits until the hosts that it concerns have it. Returns when it was due.
    fn change(&mut self, host: usize) -> Result<SystemTime> {
        let (trial, due) = (&mut self.trial, SystemTime::now());
        let change = vec![trial.cluster.host(host, Some(due))];
        trial.typha.change(change.clone());
        trial.fleet.arrival(trial.cluster.layout.concerned(host, &trial.fleet), &change, trial.patience).map(|_| due)
    }

    fn edit(&mut self, launcher: &Launcher) -> Result<()> {
        // They join last, and so are the last to be sent a change.
        let plan = FleetPlan { are_probes: true, ..FleetPlan::new(self.trial.fleet.hosts().min(PROBES)) };
        let probes = SimulatedFleet::start(launcher.target(&[&self.trial.gateway])?, self.trial.fleet.catalog(), plan)?;
        probes.wait_until_synced()?;
        let ((), Spent { cpu_ms, kb }) = self.cost_of(|run| {
            for _ in 0..EDITS {
                run.trial.typha.change(vec![run.trial.cluster.edit_policy_of_all(None)]);
                sleep(BEHIND_EDIT);
                probes.wait_for_change(run.change(0)?, probes.hosts())?;
                sleep(2 * run.settings.spacing);
            }
            Ok(())
        })?;
        let longest = probes.take_latencies().percentile_ms(100);
        self.trial.cells.extend([
            ("cpu_ms_per_edit", "CPU for an edit for all hosts and a change behind it, ms", cpu_ms / EDITS as f64),
            ("kb_per_edit", "Bytes sent for those two, with pings, kB", kb / EDITS as f64),
            ("behind_edit_ms", "Longest wait behind an edit for all hosts, ms", longest),
        ]);
        Ok(())
    }

    fn change_singly(&mut self) -> Result<()> {
        let layout = self.trial.cluster.layout.clone();
        let changes = self.settings.rounds.updates.get() * layout.audiences();
        self.trial.fleet.take_latencies();
        let ((), Spent { cpu_ms, kb }) = self.cost_of(|run| {
            let mut steps = paced(0..changes, run.settings.spacing / layout.audiences()).enumerate();
            steps.try_for_each(|(number, _)| run.change(layout.changed_by(number)).map(drop))
        })?;
        let p99 = self.trial.fleet.take_latencies().percentile_ms(99);
        self.trial.cells.extend([
            ("cpu_ms_per_change", "CPU for one change to a host, ms", cpu_ms / f64::from(changes)),
            ("kb_per_change", "Bytes sent for one change to a host, with pings, kB", kb / f64::from(changes)),
            ("single_p99_ms", "p99 latency of those changes, ms", p99),
        ]);
        Ok(())
    }

    fn churn(&mut self) -> Result<()> {
        let rate = self.settings.rate.get();
        let pods = steps_in(self.settings.churn, rate);
        let (_, Spent { cpu_ms, kb }) = self.cost_of(|run| {
            for due in paced(0..pods, interval(rate)) {
                run.trial.typha.change(run.trial.cluster.replace_pod(due));
            }
            run.change(0)
        })?;
        let (pods, Trial { fleet, cells, .. }) = (f64::from(pods), &mut self.trial);
        cells.extend([
            ("cpu_ms_per_pod", "CPU for a new pod, ms", cpu_ms / pods),
            ("bytes_per_pod", "Bytes to a host for a new pod, with pings", kb * 1e3 / fleet.hosts() as f64 / pods),
            ("churn_p99_ms", "p99 latency while pods come and go, ms", fleet.take_latencies().percentile_ms(99)),
        ]);
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let Trial { cluster, fleet, .. } = &self.trial;
        cluster.layout.check(fleet, || cluster.truth.clone())
    }
}
