//! Typha's design point, with `--keys 500000`.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use anyhow::Result;

use crate::{
    figures::Figures,
    fleet::{Fleet, Plan},
    stage::{self, Stage},
};

const BURST: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// Hosts, each with a tunnel of its own.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "1000")]
    hosts: NonZeroUsize,

    /// Changes a second in a burst.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "1000")]
    rate: NonZeroU32,

    #[command(flatten)]
    stage: stage::Settings,
}

pub fn run(settings: &Settings) -> Result<Figures> {
    let (mut stage, hosts) = (Stage::new(&settings.stage)?, settings.hosts.get());
    let gateway = stage.gateway()?;
    let (fleet, mut figures) =
        (stage.fleet([&gateway], stage.agents(settings.hosts))?, stage.figures(hosts, &gateway)?);
    let mut joiner = None;
    for (key, label) in [("burst", "A burst"), ("snapshot", "The same while a snapshot is built and sent")] {
        eprintln!("{label}");
        fleet.take_latencies();
        stage.flow(settings.rate.get(), BURST / 5);
        if key == "snapshot" {
            joiner = Some(Fleet::start(stage.target([gateway.https])?, stage.workload.catalog.clone(), Plan::new(1))?);
        }
        stage.flow(settings.rate.get(), BURST * 4 / 5);
        stage.settle(&fleet)?;
        figures.row(label, format!("{} changes a second for {BURST:?}", settings.rate));
        figures.latency(&format!("{key}_latency"), fleet.take_latencies().summary());
    }
    let joined = joiner.map_or(Ok(0), |joiner| stage.settle(&joiner))?;
    figures.converged(stage.settle(&fleet)? + joined, hosts + 1);
    let peak = gateway.usage.peak_rss_kib()? as f64 * 1024.0;
    figures.add("peak_rss_mib", "Peak RSS", peak / 1024.0 / 1024.0, "MiB");
    figures.add("peak_rss_over_raw", "  Over the bytes of keys and values", peak / stage.raw_bytes as f64, "times");
    Ok(figures)
}
