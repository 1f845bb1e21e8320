//! Hosts join, rest, and get updates singly and in a burst.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    figures::Figures,
    fleet::{FleetPlan, SimulatedFleet},
    gateway::GatewayProcess,
    progress::{self, ProgressLine},
    testbed::{self, Testbed},
};

#[derive(Debug, clap::Args)]
pub struct FanoutArgs {
    /// Hosts, each with a tunnel of its own.
    #[arg(long, alias = "clients", env = "SERVAL_LOADTEST_HOSTS", default_value = "1000")]
    hosts: NonZeroUsize,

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

    #[command(flatten)]
    testbed: testbed::TestbedArgs,
}

struct FanoutRun {
    testbed: Testbed,
    gateway: GatewayProcess,
    fleet: SimulatedFleet,
    figures: Figures,
    cores_at_rest: f64,
}

pub fn run(settings: &FanoutArgs) -> Result<Figures> {
    let (testbed, hosts) = (Testbed::new(&settings.testbed)?, settings.hosts.get());
    let mut gateway = testbed.gateway()?;
    let mut figures = testbed.figures(hosts, &gateway)?;
    let (rss_kib_before, cpu, started) = (gateway.usage.rss_kib()?, gateway.usage.cpu()?, Instant::now());
    let fleet = testbed.fleet([&gateway], FleetPlan { joining: settings.joining.get(), ..FleetPlan::new(hosts) })?;
    let (totals, join_ms) = (fleet.totals(), (gateway.usage.cpu()? - cpu).as_secs_f64() * 1000.0);
    figures.data("join_seconds", started.elapsed().as_secs_f64());
    figures.data("join_retries", totals.retries);
    figures.add("cpu_ms_per_join", "CPU per join", join_ms / hosts as f64, "ms");
    figures.add("kb_per_join", "Bytes per join", totals.join_bytes as f64 / 1000.0 / hosts as f64, "kB");

    let mut run = FanoutRun { testbed, gateway, fleet, figures, cores_at_rest: 0.0 };
    run.measure(settings, rss_kib_before).map_err(|error| run.gateway.explain(error))?;
    Ok(run.figures)
}

impl FanoutRun {
    fn measure(&mut self, settings: &FanoutArgs, rss_kib_before: u64) -> Result<()> {
        eprintln!("{:<16} {:?}", "resting", settings.rest);
        let hosts = self.fleet.hosts();
        self.cores_at_rest = self.gateway.usage.cores_over(settings.rest)?;
        self.figures.add("cpu_cores_at_rest", "CPU at rest", self.cores_at_rest, "cores");
        let rss_kib = self.gateway.usage.rss_kib()?;
        self.figures.data("rss_kib_at_rest", rss_kib);
        let per_host = (rss_kib as f64 - rss_kib_before as f64) / hosts as f64;
        self.figures.add("rss_kib_per_host", "Memory per host at rest", per_host, "KiB");

        self.update("single", settings.updates.get(), None)?;
        self.update("burst", settings.burst.get(), Some(settings.rate.get()))?;
        let Self { testbed, gateway, fleet, figures, .. } = self;
        figures.add(
            "peak_rss_mib",
            "Peak memory, joining included",
            gateway.usage.peak_rss_kib()? as f64 / 1024.0,
            "MiB",
        );
        let workers =
            (0..).map(|worker| gateway.metric(&format!("worker_streams{{worker=\"{worker}\"")).unwrap_or(0.0));
        let workers: Vec<u64> = workers.take_while(|streams| *streams > 0.0).map(|streams| streams as u64).collect();
        figures.row("Hosts on each worker", format!("{workers:?}"));
        figures.data("hosts_by_worker", workers);
        let upstreams = testbed.typha.connections();
        figures.add("upstream_connections", "Connections to Typha", upstreams as f64, "");
        figures.require(upstreams == 1, format!("the gateway made {upstreams} connections to Typha"));
        figures.converged(fleet.holding(&testbed.workload.content), hosts);
        Ok(())
    }

    /// With no `rate`, each change waits until every host has the one before.
    fn update(&mut self, name: &str, changes: u32, rate: Option<u32>) -> Result<()> {
        let Self { testbed, gateway, fleet, figures, cores_at_rest } = self;
        let mut progress = ProgressLine::new(if rate.is_some() { "burst" } else { "single updates" }, changes.into());
        let started = Instant::now();
        let ((), busy) = gateway.usage.cpu_during(*cores_at_rest, || {
            for number in 1..=changes {
                testbed
                    .change(rate.map_or_else(Instant::now, |rate| started + Duration::from_secs(number.into()) / rate));
                if rate.is_none() || number == changes {
                    progress::wait(
                        "an update",
                        fleet.hosts() as u64,
                        || fleet.reached(testbed.workload.last_due),
                        |_| {},
                    )?;
                }
                progress.show(number.into());
            }
            Ok(())
        })?;
        let latency = fleet.take_latencies().summary();
        let pace = rate.map_or("one at a time".to_owned(), |rate| format!("{rate} a second"));
        figures.add(&format!("{name}_changes"), &format!("Updates, {pace}"), changes.into(), "changes");
        let cost = busy * 1e6 / latency.samples as f64;
        figures.add(&format!("{name}_cpu_us_per_update"), "  CPU per delivered update", cost, "µs");
        figures.latency(&format!("{name}_latency"), latency);
        Ok(())
    }
}
