//! Whether memory creeps while keys and connections come and go.

use std::{num::NonZeroU32, time::Duration};

use anyhow::Result;

use crate::{
    figures::{Figures, rounded},
    fleet::Order,
    progress::Progress,
    stage::{Size, Stage},
};

const SAMPLES: u64 = 20;

#[derive(Debug, clap::Args)]
pub struct Settings {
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
    size: Size,
}

pub fn run(Settings { time, rate, reconnects, size }: &Settings) -> Result<Figures> {
    let (mut stage, hosts) = (Stage::new(&size.stage)?, size.hosts.get());
    let gateway = stage.gateway()?;
    let (fleet, mut figures) = (stage.fleet([&gateway], stage.agents(size.hosts))?, stage.figures(hosts, &gateway)?);
    let (mut rss, mut turn, mut progress) = (Vec::new(), (0..hosts).cycle(), Progress::new("samples", SAMPLES));
    for sample in 1..=SAMPLES {
        for _ in 0..time.as_secs().div_ceil(SAMPLES) {
            fleet.order(turn.by_ref().take(*reconnects), Order::Reconnect);
            let mut changes: Vec<_> = (0..rate.get()).map(|_| stage.workload.change()).collect();
            changes.extend(stage.workload.replace_key());
            stage.typha.change(changes);
            std::thread::sleep(Duration::from_secs(1));
            fleet.synced()?;
        }
        rss.push(gateway.usage.rss_kib()? as f64 / 1024.0);
        progress.show(sample);
    }
    let (quarter, end) = (rss[rss.len() / 4 - 1], rss[rss.len() - 1]);
    figures.row("RSS over time", Vec::from_iter(rss.iter().copied().map(rounded)).join(", ") + " MiB");
    figures.data("rss_mib", rss);
    figures.add("rss_growth_percent", "RSS at the end, over that after a quarter", 100.0 * (end / quarter - 1.0), "%");
    figures.converged(stage.settle(&fleet)?, hosts);
    figures.add(
        "reconnects",
        "Reconnects",
        (fleet.totals().resumes + fleet.totals().snapshots) as f64 - hosts as f64,
        "",
    );
    Ok(figures)
}
