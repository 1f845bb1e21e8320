//! What a question about every host's flows takes, and what it costs the replica and its policy updates.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serval_flows::{Flow, SurveyEvent};
use serval_survey::SurveyRequest;
use serval_traffic::{FlowArgs, FlowLookups, FlowView};

use super::trial::{Trial, TrialArgs};
use crate::{
    figures::{Figures, median},
    fleet::{FleetPlan, Latencies},
    flow_reader::{FlowReader, READER_NICENESS},
    gateway::StreamScope,
    layout::{self, PolicyLayout, PolicyShape},
    pace::{interval, paced},
    synthetic_cluster::SyntheticCluster,
    synthetic_flows,
};

const POLICIES: usize = 200;

#[derive(Debug, clap::Args)]
pub struct FlowsArgs {
    /// Hosts, each with a tunnel and a HostEndpoint of its own.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "10000")]
    hosts: NonZeroUsize,

    /// Flows in each host's history.
    #[arg(long, env = "SERVAL_LOADTEST_FLOWS", default_value = "500")]
    flows: NonZeroUsize,

    /// So many of the hosts never answer.
    #[arg(long, env = "SERVAL_LOADTEST_SILENT", default_value_t = 0)]
    silent: usize,

    /// Pods, in 500 apps and 100 namespaces.
    #[arg(long, env = "SERVAL_LOADTEST_PODS", default_value = "20000")]
    pods: NonZeroUsize,

    /// Changes a second, each of which concerns 160 hosts.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "20")]
    rate: NonZeroU32,

    /// Questions. Each is followed by a rest that is as long.
    #[arg(long, env = "SERVAL_LOADTEST_ROUNDS", default_value = "5")]
    rounds: NonZeroUsize,

    #[command(flatten)]
    trial: TrialArgs,
}

/// What shows that every flow came, and came once.
#[derive(Debug, Default, PartialEq)]
struct FlowTotals {
    flows: usize,
    connections: u64,
}

impl FlowTotals {
    fn add(&mut self, flows: &[Flow]) {
        self.flows += flows.len();
        self.connections += flows.iter().map(|flow| flow.tally.count).sum::<u64>();
    }
}

#[derive(Default)]
struct ReadAnswer {
    totals: FlowTotals,
    named_peers: usize,
    unanswered: Vec<String>,
    took: Duration,
}

/// What is measured while changes flow.
#[derive(Default)]
struct PhaseSamples {
    latencies: Latencies,
    peak_mib: f64,
}

pub fn run(FlowsArgs { hosts, flows, silent, pods, rate, rounds, trial }: &FlowsArgs) -> Result<Figures> {
    let mut expected = FlowTotals::default();
    let answer_of = |host| {
        if host < *silent {
            return Vec::new();
        }
        let history = synthetic_flows::history(host, hosts.get(), pods.get(), flows.get());
        expected.add(&history.flows);
        history.pages()
    };
    let pages = Arc::<[_]>::from_iter((0..hosts.get()).map(answer_of));
    let page_bytes: usize = pages.iter().flatten().map(Vec::len).sum();

    let launcher = trial.launcher()?;
    let layout = PolicyLayout::new(hosts.get(), PolicyShape::Groups, StreamScope::Host);
    let plan = FleetPlan { flow_pages: Some(pages), ..layout::agents(hosts.get()) };
    let cluster = SyntheticCluster::new(layout, pods.get(), POLICIES);
    let mut trial = Trial::start(&launcher, cluster, &[], plan, trial.patience)?;
    trial.join()?;
    let reader =
        FlowReader { replica: trial.gateway.https, ca: launcher.pki.bundle()?, token: launcher.admin_token.clone() };

    let megabytes = page_bytes as f64 / 1e6;
    let mut figures =
        Figures::new(format!("{hosts} hosts with {flows} flows each ({megabytes:.0} MB), and {pods} pods"));
    let before_mib = trial.gateway.usage.rss_mib()?;
    let [mut asking, mut resting] = <[PhaseSamples; 2]>::default();
    let mut seconds = Vec::new();
    let mut cpu_seconds = Vec::new();
    for round in 1..=rounds.get() {
        eprintln!("round {round} of {rounds}");
        let start = trial.spent()?;
        let answer = thread::scope(|scope| {
            let reading = scope.spawn(|| read(&reader));
            change_until(&mut trial, *rate, &mut asking, || reading.is_finished())?;
            reading.join().ok().context("the reader crashed")?
        })?;
        let asked_cpu_ms = trial.spent_since(start)?.cpu_ms;
        let (start, end) = (trial.spent()?, Instant::now() + answer.took);
        change_until(&mut trial, *rate, &mut resting, || Instant::now() >= end)?;
        cpu_seconds.push((asked_cpu_ms - trial.spent_since(start)?.cpu_ms) / 1e3);
        seconds.push(answer.took.as_secs_f64());

        let ReadAnswer { totals, named_peers, unanswered, .. } = answer;
        let first = unanswered.first().cloned().unwrap_or_default();
        figures.require(
            unanswered.len() == *silent,
            format!("{} hosts did not answer, such as {first}", unanswered.len()),
        );
        figures.require(totals == expected, format!("the reader got {totals:?} of {expected:?}"));
        figures.data("flows_read", totals.flows);
        figures.data("named_peers", named_peers);
    }
    figures.rounds("Time for the question, s", &seconds, "until the table is ready");
    figures.data("seconds", median(seconds));
    figures.add("cpu_seconds", "The replica's CPU for it", median(cpu_seconds), "s");
    figures.add("rss_mib", "The replica's memory before", before_mib, "MiB");
    figures.add("growth_mib", "  Its largest growth", asking.peak_mib.max(resting.peak_mib) - before_mib, "MiB");
    figures.latency("latency_at_rest", "Policy updates at rest", &resting.latencies);
    figures.latency("latency_asking", "  During the questions", &asking.latencies);
    let ratio = asking.latencies.percentile_ms(99) / resting.latencies.percentile_ms(99);
    figures.add("p99_ratio", "  Ratio of p99", ratio, "");
    trial.finish(Ok(())).faults.into_iter().for_each(|fault| figures.require(false, fault));
    Ok(figures)
}

/// Does what `servalctl flows` does with the answer, up to its table.
fn read(reader: &FlowReader) -> Result<ReadAnswer> {
    rustix::process::nice(READER_NICENESS)?;
    let started = Instant::now();
    let mut answer = ReadAnswer::default();
    let mut view = FlowView::new(&FlowArgs::default(), false, FlowLookups::default())?;
    reader.survey(&SurveyRequest::new(view.query().clone()), |event| {
        match &event {
            SurveyEvent::Fleet(_) => {}
            SurveyEvent::Peers(peers) => answer.named_peers += peers.len(),
            SurveyEvent::Page { page, .. } => answer.totals.add(&page.flows),
            SurveyEvent::Unanswered { host, why } => answer.unanswered.push(format!("{host}: {why}")),
        }
        drop(view.take(event));
    })?;
    view.finish().outcome?;
    Ok(ReadAnswer { took: started.elapsed(), ..answer })
}

/// Makes at least one change, and returns when the last has arrived.
fn change_until(
    trial: &mut Trial,
    rate: NonZeroU32,
    samples: &mut PhaseSamples,
    is_over: impl Fn() -> bool,
) -> Result<()> {
    for (number, due) in paced(1.., interval(rate.get())).enumerate() {
        samples.peak_mib = samples.peak_mib.max(trial.gateway.usage.rss_mib()?);
        let host = trial.cluster.layout.changed_by(number);
        let change = vec![trial.cluster.host(host, Some(due))];
        trial.typha.change(change.clone());
        if is_over() {
            trial.fleet.arrival(trial.cluster.layout.concerned(host, &trial.fleet), &change, trial.patience)?;
            break;
        }
    }
    samples.latencies.add(&trial.fleet.take_latencies());
    Ok(())
}
