//! The fan-out scenario: hosts join, rest, and get updates singly and in a burst.

mod report;

use std::{
    fs,
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub use report::Report;
use report::Updates;
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use crate::{
    fleet::{Fleet, Target},
    gateway::{self, Gateway},
    pki::Pki,
    progress::{self, Progress},
    typha::Typha,
    workload::Workload,
};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// Hosts, each with a tunnel of its own.
    #[arg(long, alias = "clients", env = "SERVAL_LOADTEST_HOSTS", default_value = "1000")]
    hosts: NonZeroUsize,

    /// Keys in the snapshot.
    #[arg(long, env = "SERVAL_LOADTEST_KEYS", default_value = "10000")]
    keys: NonZeroUsize,

    /// Hosts that join at once.
    #[arg(long, env = "SERVAL_LOADTEST_JOINING", default_value = "1000")]
    joining: NonZeroUsize,

    /// How long the hosts rest. It takes 10s for each to be pinged once.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "10s", value_parser = serval_cli::duration)]
    rest: Duration,

    /// Changes that are made one at a time.
    #[arg(long, env = "SERVAL_LOADTEST_UPDATES", default_value = "30")]
    updates: NonZeroU32,

    /// Changes in the burst.
    #[arg(long, env = "SERVAL_LOADTEST_BURST", default_value = "300")]
    burst: NonZeroU32,

    /// Changes a second in the burst.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "50")]
    rate: NonZeroU32,

    /// The gateway's driver.
    #[arg(long, env = "SERVAL_IO", default_value = "auto", value_parser = ["auto", "uring", "epoll"])]
    io: String,

    /// The gateway's workers.
    #[arg(long, env = "SERVAL_THREADS", default_value = "1")]
    threads: NonZeroUsize,

    /// The gateway's binary. By default the one beside this program, or in PATH.
    #[arg(long, env = "SERVAL_LOADTEST_GATEWAY", value_name = "FILE")]
    gateway: Option<PathBuf>,

    /// Picks the changes.
    #[arg(long, env = "SERVAL_LOADTEST_SEED", default_value_t = 1)]
    seed: u64,
}

struct Run {
    workload: Workload,
    typha: Typha,
    gateway: Gateway,
    fleet: Fleet,
    hosts: u64,
}

pub fn run(settings: &Settings) -> Result<Report> {
    let (hosts, threads) = (settings.hosts.get(), settings.threads.get());
    make_room_for(hosts)?;
    let (dir, token) = (tempfile::tempdir()?, format!("{:032x}", rand::random::<u128>()));
    fs::write(dir.path().join("tokens.csv"), format!("{token},loadtest,1\n"))?;
    let (pki, mut workload) = (Pki::new(dir.path())?, Workload::new(settings.keys.get(), settings.seed));
    let content = workload.initial();
    let snapshot_raw_bytes = content.iter().map(|entry| entry.key().len() + entry.value().len()).sum();

    // A thread or a child inherits the cores of the thread that starts it.
    let cores = split_cores(threads)?;
    let move_to = |side: usize| cores.as_ref().map_or(Ok(()), |cores| sched_setaffinity(None, &cores[side]));
    move_to(1)?;
    let typha = Typha::start(&pki, content)?;
    let mut command = gateway::command(&gateway::find(settings.gateway.as_deref())?, &pki, typha.address)?;
    command.env("SERVAL_TOKEN_FILE", dir.path().join("tokens.csv"));
    command.env("SERVAL_IO", &settings.io).env("SERVAL_THREADS", threads.to_string());
    move_to(0)?;
    let mut gateway = Gateway::start(&mut command, dir.path())?;
    move_to(1)?;
    let limit = gateway::metric(gateway.health, "serval_connection_limit")?;
    ensure!(hosts as f64 <= limit, "the descriptor limit (ulimit -Hn) lets the gateway take only {limit} hosts");

    let (rss_kib_before_hosts, cpu, started) = (gateway.usage.rss_kib()?, gateway.usage.cpu()?, Instant::now());
    let target = Target::new(gateway.https, pki.bundle()?, &token)?;
    let fleet = Fleet::start(target, workload.numbers.clone(), hosts, settings.joining.get())?;
    let mut run = Run { workload, typha, gateway, fleet, hosts: hosts as u64 };
    let mut measure = || {
        Progress::new("hosts in sync", run.hosts).follow(|| run.fleet.synced())?;
        let (join_seconds, join_cpu) = (started.elapsed().as_secs_f64(), run.gateway.usage.cpu()? - cpu);
        let sent = gateway::metric(run.gateway.health, "serval_stream_sent_bytes_total")?;
        let cpu_cores_at_rest = run.rest(settings.rest)?;
        let rss_kib_at_rest = run.gateway.usage.rss_kib()?;
        let single = run.update(settings.updates.get(), None, cpu_cores_at_rest)?;
        let burst = run.update(settings.burst.get(), Some(settings.rate.get()), cpu_cores_at_rest)?;
        anyhow::Ok(Report {
            hosts,
            keys: settings.keys.get(),
            snapshot_raw_bytes,
            driver: run.gateway.driver()?,
            threads,
            pinned: cores.is_some(),
            hosts_converged: run.fleet.holding(&run.workload.content),
            upstream_connections: run.typha.connections(),
            join_seconds,
            join_retries: run.fleet.retries(),
            sent_bytes_per_join: sent / hosts as f64,
            cpu_ms_per_join: join_cpu.as_secs_f64() * 1000.0 / hosts as f64,
            rss_kib_before_hosts,
            rss_kib_at_rest,
            rss_kib_per_host: (rss_kib_at_rest as f64 - rss_kib_before_hosts as f64) / hosts as f64,
            peak_rss_mib: run.gateway.usage.peak_rss_kib()? as f64 / 1024.0,
            cpu_cores_at_rest,
            single,
            burst_rate: settings.rate.get(),
            burst,
        })
    };
    measure().map_err(|error| match run.gateway.last_warning() {
        Some(warning) => anyhow::anyhow!("{error:#}; the gateway last said: {warning}"),
        None => error,
    })
}

impl Run {
    /// Returns the cores that the gateway used meanwhile.
    fn rest(&mut self, time: Duration) -> Result<f64> {
        eprintln!("{:<16} {time:?}", "resting");
        let (cpu, started) = (self.gateway.usage.cpu()?, Instant::now());
        sleep(time);
        Ok((self.gateway.usage.cpu()? - cpu).div_duration_f64(started.elapsed()))
    }

    /// With no `rate`, each change waits until every host has the one before.
    fn update(&mut self, changes: u32, rate: Option<u32>, cores_at_rest: f64) -> Result<Updates> {
        let mut progress = Progress::new(if rate.is_some() { "burst" } else { "single updates" }, changes.into());
        let (cpu, started) = (self.gateway.usage.cpu()?, Instant::now());
        for number in 1..=changes {
            let entry = self.workload.change();
            let due = rate.map_or_else(Instant::now, |rate| started + Duration::from_secs(number.into()) / rate);
            sleep(due.saturating_duration_since(Instant::now()));
            self.fleet.expect(self.workload.revision, due);
            self.typha.change(vec![entry]);
            if rate.is_none() || number == changes {
                progress::wait("an update", self.hosts, || self.fleet.current(), |_| {})?;
            }
            progress.show(number.into());
        }
        let busy = (self.gateway.usage.cpu()? - cpu).as_secs_f64() - cores_at_rest * started.elapsed().as_secs_f64();
        let latency = self.fleet.take_latency();
        Ok(Updates { changes, cpu_us_per_delivered_update: busy * 1e6 / latency.samples as f64, latency })
    }
}

/// Raises this process's descriptor limit.
pub fn make_room_for(connections: usize) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let (needed, hard) = (connections as u64 + 64, maximum.unwrap_or(u64::MAX));
    ensure!(needed <= hard, "{connections} hosts need {needed} descriptors, and the limit (ulimit -Hn) is {hard}");
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// Cores for the gateway and cores for the rest, if there are enough to keep them apart.
fn split_cores(threads: usize) -> Result<Option<[CpuSet; 2]>> {
    let (allowed, mut sides) = (sched_getaffinity(None)?, [CpuSet::new(), CpuSet::new()]);
    for (position, core) in (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).enumerate() {
        sides[usize::from(position >= threads)].set(core);
    }
    Ok((sides[1].count() > 0).then_some(sides))
}
