//! Typha's design point, with `--keys 500000`.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::{
    figures::Figures,
    fleet::{FleetPlan, HostOrder, Latencies, SimulatedFleet},
    testbed::{self, PROBES, Testbed},
    usage::MIB,
};

const SNAPSHOTS: &str = r#"catchups_built_total{syncer="felix",kind="snapshot""#;
/// Less than the gateway waits for a joiner that does not read.
const BUILD_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, clap::Args)]
pub struct LargeArgs {
    /// Hosts, each with a tunnel of its own.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "1000")]
    hosts: NonZeroUsize,

    /// Changes a second in a burst.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "1000")]
    rate: NonZeroU32,

    /// How long a burst lasts. One that a snapshot is built in goes on until that is done.
    #[arg(long, env = "SERVAL_LOADTEST_BURST_TIME", default_value = "5s", value_parser = serval_cli::duration)]
    burst_time: Duration,

    /// Each round is one burst without a snapshot, and one with.
    #[arg(long, env = "SERVAL_LOADTEST_ROUNDS", default_value = "3")]
    rounds: NonZeroUsize,

    #[command(flatten)]
    testbed: testbed::TestbedArgs,
}

pub fn run(settings: &LargeArgs) -> Result<Figures> {
    let (mut testbed, hosts) = (Testbed::new(&settings.testbed)?, settings.hosts.get());
    let gateway = testbed.gateway(&[])?;
    let fleet = testbed.fleet(&[&gateway], testbed.agents(hosts))?;
    let mut figures = testbed.figures(hosts, &gateway)?;
    // Decoding a million updates a second fills the hosts' cores, and their latency is then their own.
    let probes = testbed.probes(&gateway)?;
    let [mut plain, mut building] = <[Latencies; 2]>::default();
    let mut added = Vec::new();
    let mut joined = 0;
    for round in 1..=settings.rounds.get() {
        eprintln!("round {round} of {}", settings.rounds);
        probes.take_latencies();
        testbed.flow(settings.rate.get(), settings.burst_time);
        testbed.settle(&fleet).and_then(|_| testbed.settle(&probes))?;
        let without = probes.take_latencies();

        // The joiner reads only afterwards. It shares the hosts' cores, so its decoding would be what delays them.
        let (before, started) = (gateway.metric(SNAPSHOTS)?, Instant::now());
        testbed.flow(settings.rate.get(), settings.burst_time / 5);
        let joiner = SimulatedFleet::start(testbed.launcher.target(&[&gateway])?, fleet.catalog(), FleetPlan::new(1))?;
        joiner.order([0], HostOrder::Stall);
        testbed.flow(settings.rate.get(), settings.burst_time * 4 / 5);
        while gateway.metric(SNAPSHOTS)? == before {
            ensure!(started.elapsed() < settings.burst_time + BUILD_TIME, "no snapshot was built in {BUILD_TIME:?}");
            testbed.flow(settings.rate.get(), Duration::from_millis(500));
        }
        testbed.settle(&fleet).and_then(|_| testbed.settle(&probes))?;
        let with = probes.take_latencies();
        joiner.order([0], HostOrder::Read);
        joined += testbed.settle(&joiner)?;
        testbed.settle(&fleet).and_then(|_| testbed.settle(&probes))?;

        added.push(with.percentile_ms(100) - without.percentile_ms(100));
        plain.add(&without);
        building.add(&with);
    }
    let pace = format!("{} of {:?}, at {} changes a second", settings.rounds, settings.burst_time, settings.rate);
    figures.row(&format!("Bursts, timed by {PROBES} more hosts"), pace);
    figures.latency("burst_latency", "  Latency", &plain);
    figures.latency("snapshot_latency", "  In as many while a snapshot is built", &building);
    figures.row("  The slowest update is slower by, each round", format!("{added:.1?} ms"));
    figures.data("snapshot_delay_ms", added);
    figures.latency("fleet_latency", "The whole fleet, with its own decoding", &fleet.take_latencies());
    let right = testbed.settle(&fleet)? + testbed.settle(&probes)? + joined;
    figures.converged(right, hosts + PROBES + settings.rounds.get());
    let peak = gateway.usage.peak_rss_mib()? * MIB;
    figures.add("peak_rss_mib", "Peak RSS", peak / MIB, "MiB");
    figures.add("peak_rss_over_raw", "  Over the bytes of keys and values", peak / testbed.raw_bytes as f64, "times");
    Ok(figures)
}
