//! What a tenth of the fleet costs the rest when it stops reading.

use std::{
    num::NonZeroU32,
    time::{Duration, SystemTime},
};

use anyhow::Result;

use super::stragglers;
use crate::{
    figures::{Figures, median},
    fleet::{HostOrder, SimulatedFleet},
    testbed::{FleetSizeArgs, Testbed},
    usage::{self, MIB},
};

const ROUNDS: usize = 3;
const SAMPLES: u32 = 8;
/// Changes of 50 kB that fill the socket buffers of a host that has stalled.
const FILLING: usize = 6;

#[derive(Debug, clap::Args)]
pub struct StallArgs {
    /// Changes a second. Much more than this, and one core of hosts is what is measured.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "4")]
    rate: NonZeroU32,

    /// Each half of a round. The last stall, in which memory is sampled, takes eight times as long. With `--stragglers`,
    /// the time before they read again.
    #[arg(long, env = "SERVAL_LOADTEST_STEP", default_value = "10s", value_parser = serval_cli::duration)]
    step: Duration,

    /// Stall every host, each at another position, and time other hosts and `/liveness` while they all catch up.
    #[arg(long, env = "SERVAL_LOADTEST_STRAGGLERS")]
    stragglers: bool,

    #[command(flatten)]
    size: FleetSizeArgs,
}

pub fn run(StallArgs { rate, step, stragglers, size }: &StallArgs) -> Result<Figures> {
    let (mut testbed, hosts) = (Testbed::new(&size.testbed)?, size.hosts.get());
    // Otherwise it would simply close them.
    let gateway = testbed.gateway(&[("SERVAL_PONG_TIMEOUT", "1h")])?;
    let fleet = testbed.fleet(&[&gateway], testbed.agents(hosts))?;
    if *stragglers {
        return stragglers::run(&mut testbed, &gateway, &fleet, rate.get(), *step);
    }
    let mut figures = testbed.figures(hosts, &gateway)?;
    let tenth = |round: usize| (round..hosts).step_by(10);

    let (mut p99s, mut full) = ([Vec::new(), Vec::new()], Vec::new());
    for round in 0..ROUNDS {
        for (order, p99s) in [HostOrder::Time, HostOrder::Stall].into_iter().zip(&mut p99s) {
            eprintln!("round {} of {ROUNDS}: {order:?}", round + 1);
            fleet.order(tenth(round), order);
            if order == HostOrder::Stall {
                fill(&mut testbed, &fleet, tenth(round).count())?;
                full.push(usage::send_queue_bytes(gateway.https.port())? as f64 / 1024.0 / tenth(round).count() as f64);
            }
            fleet.take_latencies();
            testbed.flow(rate.get(), *step);
            p99s.push(fleet.take_latencies().percentile_ms(99));
        }
        fleet.order(tenth(round), HostOrder::Read);
        testbed.settle(&fleet)?;
        fleet.order(tenth(round), HostOrder::Time);
    }
    let [without, with] = p99s.map(median);
    figures.add("p99_ms_without_stalls", "p99 latency with nobody stalled", without, "ms");
    figures.add("p99_ms_with_stalls", "p99 of the others with a tenth stalled", with, "ms");
    figures.add("queued_kib_per_stalled_host", "  Queued in the kernel for each of those", median(full), "KiB");
    figures.add("p99_ratio", "  Ratio", with / without, "");

    eprintln!("a long stall");
    fleet.order(tenth(ROUNDS), HostOrder::Stall);
    fill(&mut testbed, &fleet, tenth(ROUNDS).count())?;
    let (mut rss, mut queued) = (Vec::new(), Vec::new());
    for _ in 0..SAMPLES {
        testbed.flow(rate.get(), *step);
        rss.push(gateway.usage.rss_mib()?);
        queued.push(usage::send_queue_bytes(gateway.https.port())? as f64 / MIB);
    }
    figures.mebibytes("rss_mib", &format!("RSS, every {step:?}"), &rss);
    figures.mebibytes("send_queues_mib", &format!("Kernel send queues, every {step:?}"), &queued);
    fleet.order(tenth(ROUNDS), HostOrder::Read);
    figures.converged(testbed.settle(&fleet)?, hosts);
    Ok(figures)
}

/// Returns when the hosts that still read have had it all.
fn fill(testbed: &mut Testbed, fleet: &SimulatedFleet, stalled: usize) -> Result<()> {
    for _ in 0..FILLING {
        testbed.typha.change(vec![testbed.workload.noise(50_000)]);
        fleet.wait_for_change(testbed.change(SystemTime::now()), fleet.hosts() - stalled)?;
    }
    Ok(())
}
