//! Hosts join, rest, and get updates singly and in a burst.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;

use crate::{
    figures::Figures,
    fleet::FleetPlan,
    gateway::GatewayProcess,
    pace::{interval, paced},
    progress::ProgressLine,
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

pub fn run(settings: &FanoutArgs) -> Result<Figures> {
    let mut testbed = Testbed::new(&settings.testbed)?;
    let gateway = testbed.gateway(&[])?;
    measure(&mut testbed, &gateway, settings).map_err(|error| gateway.explain(error))
}

fn measure(testbed: &mut Testbed, gateway: &GatewayProcess, settings: &FanoutArgs) -> Result<Figures> {
    let hosts = settings.hosts.get();
    let mut figures = testbed.figures(hosts, gateway)?;
    let usage = &gateway.usage;
    let (rss_kib_before, started) = (usage.rss_kib()?, Instant::now());
    let plan = FleetPlan { joining: settings.joining.get(), ..FleetPlan::new(hosts) };
    let (fleet, joining) = usage.cpu_during(0.0, || testbed.fleet(&[gateway], plan))?;
    figures.data("join_seconds", started.elapsed().as_secs_f64());
    figures.data("join_retries", fleet.totals().retries);
    figures.add("cpu_ms_per_join", "CPU per join", joining * 1e3 / hosts as f64, "ms");
    figures.add("kb_per_join", "Bytes per join", fleet.totals().join_bytes as f64 / 1e3 / hosts as f64, "kB");

    eprintln!("{:<16} {:?}", "resting", settings.rest);
    let at_rest = usage.cores_over(settings.rest)?;
    figures.add("cpu_cores_at_rest", "CPU at rest", at_rest, "cores");
    let rss_kib = usage.rss_kib()?;
    figures.data("rss_kib_at_rest", rss_kib as u64);
    figures.add("rss_kib_per_host", "Memory per host at rest", (rss_kib - rss_kib_before) / hosts as f64, "KiB");

    let mut report = |name: &str, pace: &str, changes: NonZeroU32, cpu: f64| {
        let latencies = fleet.take_latencies();
        let cost = cpu * 1e6 / latencies.samples() as f64;
        figures.add(&format!("{name}_changes"), &format!("Updates, {pace}"), changes.get().into(), "changes");
        figures.add(&format!("{name}_cpu_us_per_update"), "  CPU per delivered update", cost, "µs");
        figures.latency(&format!("{name}_latency"), "  Latency", &latencies);
    };
    let mut progress = ProgressLine::new("single updates", settings.updates.get().into());
    let change = |number: u32| {
        fleet.wait_for_change(testbed.change(SystemTime::now()), hosts)?;
        progress.show(number.into());
        Ok(())
    };
    let ((), cpu) = usage.cpu_during(at_rest, || (1..=settings.updates.get()).try_for_each(change))?;
    report("single", "one at a time", settings.updates, cpu);

    eprintln!("{:<16} {} changes", "burst", settings.burst);
    let ((), cpu) = usage.cpu_during(at_rest, || {
        for due in paced(1..=settings.burst.get(), interval(settings.rate.get())) {
            testbed.change(due);
        }
        fleet.wait_for_change(testbed.workload.last_due, hosts)
    })?;
    report("burst", &format!("{} a second", settings.rate), settings.burst, cpu);

    figures.add("peak_rss_mib", "Peak memory, joining included", usage.peak_rss_mib()?, "MiB");
    let workers = (0..).map(|worker| gateway.metric(&format!("worker_streams{{worker=\"{worker}\"")).unwrap_or(0.0));
    let workers: Vec<u64> = workers.take_while(|streams| *streams > 0.0).map(|streams| streams as u64).collect();
    figures.row("Hosts on each worker", format!("{workers:?}"));
    figures.data("hosts_by_worker", workers);
    let upstreams = testbed.typha.connections();
    figures.add("upstream_connections", "Connections to Typha", upstreams as f64, "");
    figures.require(upstreams == 1, format!("the gateway made {upstreams} connections to Typha"));
    figures.converged(fleet.holding(&testbed.workload.content), hosts);
    Ok(figures)
}
