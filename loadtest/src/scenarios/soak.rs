//! Whether memory creeps while keys and connections come and go.

use std::{num::NonZeroU32, time::Duration};

use anyhow::Result;

use crate::{
    figures::Figures,
    fleet::HostOrder,
    progress::ProgressLine,
    testbed::{FleetSizeArgs, Testbed},
};

const SAMPLES: u64 = 20;

#[derive(Debug, clap::Args)]
pub struct SoakArgs {
    /// How long it runs.
    #[arg(long, env = "SERVAL_LOADTEST_TIME", default_value = "20m", value_parser = serval_cli::duration)]
    time: Duration,

    /// Changes in the burst of each second. Each burst also deletes a key, and makes one that never existed before.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "20")]
    rate: NonZeroU32,

    /// Hosts that reconnect each second.
    #[arg(long, env = "SERVAL_LOADTEST_RECONNECTS", default_value_t = 50)]
    reconnects: usize,

    #[command(flatten)]
    size: FleetSizeArgs,
}

pub fn run(SoakArgs { time, rate, reconnects, size }: &SoakArgs) -> Result<Figures> {
    let (mut testbed, hosts) = (Testbed::new(&size.testbed)?, size.hosts.get());
    let gateway = testbed.gateway(&[])?;
    let fleet = testbed.fleet(&[&gateway], testbed.agents(hosts))?;
    let mut figures = testbed.figures(hosts, &gateway)?;
    let (mut rss, mut turn, mut progress) = (Vec::new(), (0..hosts).cycle(), ProgressLine::new("samples", SAMPLES));
    for sample in 1..=SAMPLES {
        for _ in 0..time.as_secs().div_ceil(SAMPLES) {
            fleet.order(turn.by_ref().take(*reconnects), HostOrder::Reconnect);
            let mut changes: Vec<_> = (0..rate.get()).map(|_| testbed.workload.change()).collect();
            changes.extend(testbed.workload.replace_key());
            testbed.typha.change(changes);
            std::thread::sleep(Duration::from_secs(1));
            fleet.synced()?;
        }
        rss.push(gateway.usage.rss_mib()?);
        progress.show(sample);
    }
    let (quarter, end) = (rss[rss.len() / 4 - 1], rss[rss.len() - 1]);
    figures.mebibytes("rss_mib", "RSS over time", &rss);
    figures.add("rss_growth_percent", "RSS at the end, over that after a quarter", 100.0 * (end / quarter - 1.0), "%");
    figures.converged(testbed.settle(&fleet)?, hosts);
    figures.add("reconnects", "Reconnects", fleet.reconnects() as f64, "");
    Ok(figures)
}
