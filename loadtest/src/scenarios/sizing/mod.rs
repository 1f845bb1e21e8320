//! A fleet that is too large for one replica and one process: it joins, rests, takes changes and loses a replica.

mod generator;

use std::{
    fs,
    num::{NonZeroU32, NonZeroUsize},
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use generator::{FleetPart, GeneratorOrder, GeneratorProcess, GeneratorStatus};
pub use generator::{GeneratorArgs, run as generate};

use super::trial::TrialArgs;
use crate::{
    figures::{Figures, median},
    fleet::{JoinTotals, Latencies},
    gateway::{GatewayProcess, StreamScope},
    launcher::Launcher,
    layout::{GROUP, PolicyLayout, PolicyShape},
    machine::room,
    pace::{interval, paced, steps_in},
    progress::ProgressLine,
    synthetic_cluster::SyntheticCluster,
    typha::SyntheticTypha,
};

/// Over all generators.
const JOINING: usize = 1000;
/// Between two looks at the generators, which share their core with this process.
const POLL: Duration = Duration::from_millis(100);
/// A replica's hosts after the loss of another. From half of Linux's 28,232 ephemeral ports on, each further connection
/// to one address costs a long search.
const MAX_HOSTS_PER_REPLICA: usize = 14_300;

#[derive(Debug, clap::Args)]
pub struct SizingArgs {
    /// Hosts, each with a tunnel and a HostEndpoint of its own. They share a token.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "100000")]
    hosts: NonZeroUsize,

    /// HostEndpoints in the cluster, if there are to be more than hosts.
    #[arg(long, env = "SERVAL_LOADTEST_ENDPOINTS")]
    endpoints: Option<usize>,

    /// Pods, in 500 apps and 100 namespaces.
    #[arg(long, env = "SERVAL_LOADTEST_PODS", default_value_t = 2000)]
    pods: usize,

    /// Replicas, which share one core. By default one more than the hosts need.
    #[arg(long, env = "SERVAL_LOADTEST_REPLICAS", value_parser = clap::value_parser!(u16).range(2..))]
    replicas: Option<u16>,

    /// Processes that simulate the hosts. By default as many as the limit on descriptors calls for.
    #[arg(long, env = "SERVAL_LOADTEST_GENERATORS")]
    generators: Option<NonZeroUsize>,

    /// How long the hosts rest, and then how long they take changes. It takes 10s for each to be pinged once.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "20s", value_parser = serval_cli::duration)]
    rest: Duration,

    /// Changes a second. Each is to one host's endpoint, and concerns its group of 160.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "50")]
    rate: NonZeroU32,

    #[command(flatten)]
    trial: TrialArgs,
}

struct SizingRun<'s> {
    settings: &'s SizingArgs,
    generators: Vec<GeneratorProcess>,
    replicas: Vec<GatewayProcess>,
    typha: SyntheticTypha,
    cluster: SyntheticCluster,
    /// The layout of the hosts that are connected.
    connected: PolicyLayout,
    /// Changes so far.
    made: usize,
    cores_at_rest: f64,
    figures: Figures,
}

pub fn run(settings: &SizingArgs) -> Result<Figures> {
    let (launcher, hosts) = (settings.trial.launcher()?, settings.hosts.get());
    let endpoints = settings.endpoints.unwrap_or(0).max(hosts);
    let layout = |hosts| PolicyLayout::new(hosts, PolicyShape::Groups, StreamScope::Host);
    let (cluster, content) = SyntheticCluster::new(layout(endpoints), settings.pods, 0);
    let mut figures = Figures::new(format!("{hosts} hosts, {endpoints} HostEndpoints, {} pods", settings.pods));
    let bytes: usize = content.iter().map(|entry| entry.key().len() + entry.value().len()).sum();
    figures.add("store_mb", "Keys and values", bytes as f64 / 1e6, "MB");
    let mut run = SizingRun {
        settings,
        generators: Vec::new(),
        replicas: Vec::new(),
        typha: SyntheticTypha::start(&launcher.pki, content)?,
        cluster,
        connected: layout(hosts),
        made: 0,
        cores_at_rest: 0.0,
        figures,
    };
    if let Err(error) = run.measure(&launcher) {
        let error = run.replicas.iter().take(1).fold(error, |error, replica| replica.explain(error));
        run.figures.require(false, format!("{error:#}"));
    }
    Ok(run.figures)
}

impl SizingRun<'_> {
    fn measure(&mut self, launcher: &Launcher) -> Result<()> {
        self.start_replicas(launcher).context("starting the replicas")?;
        let empty_mib = self.sum(|replica| replica.usage.rss_mib())?;
        self.join(launcher).context("joining")?;
        self.rest(empty_mib)?;
        self.change_groups().context("changing endpoints")?;
        self.change_everyone().context("editing the policy of all hosts")?;
        self.lose_replica().context("after the loss of a replica")?;
        let right = self.converge()?;
        self.figures.converged(right, self.connected.hosts);
        let peaks = self.replicas.iter().map(|replica| replica.usage.peak_rss_mib()).collect::<Result<Vec<_>>>()?;
        self.figures.add("peak_rss_mib", "A replica's peak memory", peaks.into_iter().fold(0.0, f64::max), "MiB");
        let fallbacks = self.sum(|replica| replica.metric("scope_fallbacks"))?;
        self.figures.add("fallbacks", "Keys that widen a scope", fallbacks, "");
        Ok(())
    }

    fn start_replicas(&mut self, launcher: &Launcher) -> Result<()> {
        let hosts = self.connected.hosts;
        let needed = hosts.div_ceil(MAX_HOSTS_PER_REPLICA.min(room() / 4 * 3).max(1)) + 1;
        let count = self.settings.replicas.map_or(needed, usize::from);
        let mut seconds = Vec::new();
        for _ in 0..count {
            let started = Instant::now();
            self.replicas.push(launcher.gateway(self.typha.address, StreamScope::Host, &[])?);
            seconds.push(started.elapsed().as_secs_f64());
        }
        let limit = self.replicas[0].metric("connection_limit")?;
        let (cpu, rss) = (self.cpu()?, self.sum(|replica| replica.usage.rss_mib())?);
        self.figures.add("replicas", "Replicas", count as f64, "");
        self.figures.add("connection_limit", "  The most hosts that each takes", limit, "");
        self.figures.add("start_seconds", "  Until one is ready", median(seconds), "s");
        self.figures.add("start_cpu_seconds", "  CPU for that", cpu / count as f64, "s");
        self.figures.add("empty_rss_mib", "  Its memory with no hosts, index included", rss / count as f64, "MiB");
        ensure!(limit as usize * (count - 1) >= hosts, "the others have no room for the hosts of a lost replica");
        Ok(())
    }

    fn join(&mut self, launcher: &Launcher) -> Result<()> {
        let hosts = self.connected.hosts;
        let count = self.settings.generators.map_or(hosts.div_ceil(room().max(1)), NonZeroUsize::get).min(hosts);
        self.figures.add("generators", "Processes that simulate hosts", count as f64, "");
        let (cpu, started) = (self.cpu()?, Instant::now());
        for number in 0..count {
            let part = FleetPart {
                hosts: hosts * number / count..hosts * (number + 1) / count,
                joining: JOINING.div_ceil(count),
                replicas: self.replicas.iter().map(|replica| replica.https).collect(),
                ca: fs::read_to_string(launcher.pki.ca_path())?,
                token: launcher.tokens[0].clone(),
            };
            self.generators.push(GeneratorProcess::start(launcher.dir.path(), &part)?);
        }
        ProgressLine::new("hosts in sync", hosts as u64).follow(|| {
            sleep(POLL);
            Ok(self.ask(&GeneratorOrder::Status)?.synced)
        })?;
        let (cpu, seconds) = (self.cpu()? - cpu, started.elapsed().as_secs_f64());
        let bytes = self.ask(&GeneratorOrder::Status)?.totals.join_bytes as f64;
        self.figures.add("join_seconds", "Until all hosts have joined", seconds, "s");
        self.figures.add("join_cpu_seconds", "  CPU for that", cpu, "s");
        self.figures.add("cpu_ms_per_join", "  For each host", cpu * 1e3 / hosts as f64, "ms");
        self.figures.add("kb_per_join", "  Bytes for each host", bytes / 1e3 / hosts as f64, "kB");
        Ok(())
    }

    fn rest(&mut self, empty_mib: f64) -> Result<()> {
        eprintln!("{:<16} {:?}", "resting", self.settings.rest);
        sleep(self.settings.rest / 4);
        let (cpu, started) = (self.cpu()?, Instant::now());
        sleep(self.settings.rest);
        self.cores_at_rest = (self.cpu()? - cpu) / started.elapsed().as_secs_f64();
        let (mib, hosts) = (self.sum(|replica| replica.usage.rss_mib())?, self.connected.hosts as f64);
        self.figures.add("cores_at_rest", "CPU at rest, over all replicas", self.cores_at_rest, "cores");
        self.figures.add("rss_mib", "A replica's memory at rest", mib / self.replicas.len() as f64, "MiB");
        self.figures.add("rss_kib_per_host", "  What a host adds", (mib - empty_mib) * 1024.0 / hosts, "KiB");
        self.figures.add("all_rss_kib_per_host", "  All replicas' memory, for each host", mib * 1024.0 / hosts, "KiB");
        Ok(())
    }

    fn change_groups(&mut self) -> Result<()> {
        eprintln!("{:<16} {:?}", "changing", self.settings.rest);
        let (before, rate) = ((self.cpu()?, Instant::now()), self.settings.rate.get());
        let changes = steps_in(self.settings.rest, rate);
        paced(1..=changes, interval(rate)).for_each(|due| self.change(due));
        let latencies = self.latencies(u64::from(changes) * self.connected.hosts.min(GROUP) as u64)?;
        let each = self.cpu_since(before)? * 1e3 / f64::from(changes);
        self.figures.add("cpu_ms_per_change", "CPU for a change to a host, over all replicas", each, "ms");
        self.figures.latency("latency", &format!("  Latency at {rate} a second"), &latencies);
        Ok(())
    }

    fn change_everyone(&mut self) -> Result<()> {
        let before = (self.cpu()?, Instant::now());
        self.typha.change(vec![self.cluster.edit_policy_of_all(Some(SystemTime::now()))]);
        let latencies = self.latencies(self.connected.hosts as u64)?;
        let cpu = self.cpu_since(before)?;
        self.figures.add("cpu_seconds_for_all", "CPU for a change that concerns every host", cpu, "s");
        self.figures.latency("latency_for_all", "  Latency", &latencies);
        Ok(())
    }

    fn lose_replica(&mut self) -> Result<()> {
        eprintln!("killing a replica");
        let earlier = self.ask(&GeneratorOrder::WorkOutDigests)?.totals;
        let lost = self.replicas.pop().context("there is no replica")?.metric("streams")? as u64;
        let before = (self.cpu()?, Instant::now());
        self.ask(&GeneratorOrder::MoveTo(self.replicas.iter().map(|replica| replica.https).collect()))?;
        let moves = |now: &JoinTotals| now.resumes + now.snapshots - earlier.resumes - earlier.snapshots;
        let totals = loop {
            self.change(SystemTime::now());
            sleep(POLL);
            let GeneratorStatus { synced, totals, .. } = self.ask(&GeneratorOrder::Status)?;
            if moves(&totals) >= lost && synced == self.connected.hosts as u64 {
                break totals;
            }
            let patience = self.settings.trial.patience;
            ensure!(
                before.1.elapsed() < patience,
                "{} of its {lost} hosts are back after {patience:?}",
                moves(&totals)
            );
        };
        let (cpu, moved) = (self.cpu_since(before)?, moves(&totals));
        let bytes = (totals.join_bytes - earlier.join_bytes) as f64;
        self.figures.add("hosts_moved", "Hosts that moved when a replica was killed", moved as f64, "");
        self.figures.add(
            "move_snapshots",
            "  Those that needed a snapshot",
            (totals.snapshots - earlier.snapshots) as f64,
            "",
        );
        self.figures.add("move_retries", "  Attempts that failed", (totals.retries - earlier.retries) as f64, "");
        self.figures.add("longest_gap_seconds", "  Longest time without a tunnel", totals.longest_gap_seconds, "s");
        self.figures.add("cpu_ms_per_move", "  CPU for each", cpu * 1e3 / moved.max(1) as f64, "ms");
        self.figures.add("kb_per_move", "  Bytes for each", bytes / 1e3 / moved.max(1) as f64, "kB");
        let others = (totals.resumes + totals.snapshots).saturating_sub(self.connected.hosts as u64 + lost);
        self.figures.add("other_reconnects", "Reconnects of other hosts, in the whole run", others as f64, "");
        self.figures.require(others == 0, format!("{others} hosts lost a tunnel to a replica that was not killed"));
        let latencies = self.latencies(0)?;
        self.figures.latency("loss_latency", "Latency for the hosts that had a tunnel meanwhile", &latencies);
        Ok(())
    }

    /// How many hosts come to hold exactly their scope.
    fn converge(&mut self) -> Result<usize> {
        let truth = self.cluster.truth.iter().map(|(key, value)| (String::from_utf8_lossy(key).into_owned(), *value));
        let PolicyLayout { hosts: endpoints, edits, .. } = self.cluster.layout;
        let (check, started) = (GeneratorOrder::Check { endpoints, edits, truth: truth.collect() }, Instant::now());
        loop {
            sleep(POLL);
            let right = self.ask(&check)?.right;
            if right == self.connected.hosts || started.elapsed() > self.settings.trial.patience {
                return Ok(right);
            }
        }
    }

    fn change(&mut self, due: SystemTime) {
        self.typha.change(vec![self.cluster.host(self.connected.changed_by(self.made), Some(due))]);
        self.made += 1;
    }

    /// Takes the generators' latencies until there are `samples`.
    fn latencies(&mut self, samples: u64) -> Result<Latencies> {
        let (mut all, started, patience) = (Latencies::default(), Instant::now(), self.settings.trial.patience);
        loop {
            sleep(POLL);
            all.add(&self.ask(&GeneratorOrder::TakeLatencies)?.latencies.unwrap_or_default());
            if all.samples() >= samples {
                return Ok(all);
            }
            ensure!(started.elapsed() < patience, "{} of {samples} updates arrived in {patience:?}", all.samples());
        }
    }

    /// The sum of all generators' answers.
    fn ask(&mut self, order: &GeneratorOrder) -> Result<GeneratorStatus> {
        let mut all = GeneratorStatus::default();
        for generator in &mut self.generators {
            let GeneratorStatus { synced, totals, latencies, right } = generator.ask(order)?;
            all.synced += synced;
            all.totals.add(&totals);
            all.right += right;
            if let Some(latencies) = latencies {
                all.latencies.get_or_insert_default().add(&latencies);
            }
        }
        Ok(all)
    }

    fn sum(&self, figure: impl Fn(&GatewayProcess) -> Result<f64>) -> Result<f64> {
        self.replicas.iter().map(figure).sum()
    }

    /// In seconds, over all replicas.
    fn cpu(&self) -> Result<f64> {
        self.sum(|replica| Ok(replica.usage.cpu()?.as_secs_f64()))
    }

    /// Less what they would have used at rest.
    fn cpu_since(&self, (cpu, then): (f64, Instant)) -> Result<f64> {
        Ok(self.cpu()? - cpu - self.cores_at_rest * then.elapsed().as_secs_f64())
    }
}
