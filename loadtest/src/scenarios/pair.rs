//! Two drivers, or two builds, that both keep their hosts and take turns on one core. The machine's speed hardly
//! drifts from one turn to the next, so this shows differences of a few percent, which whole runs cannot.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    panic::resume_unwind,
    path::PathBuf,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;

use super::median;
use crate::{
    figures::{Figures, rounded},
    fleet::{Fleet, Plan},
    gateway::Gateway,
    machine::make_room_for,
    progress,
    stage::{self, Stage},
};

const SPACING: Duration = Duration::from_millis(250);
/// Hosts of each gateway that reconnect in one sample.
const RECONNECTS: usize = 500;

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// Hosts of each gateway.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "9000")]
    hosts: NonZeroUsize,

    /// Another build for the second gateway. Without it, that is the same build on epoll.
    #[arg(long, env = "SERVAL_LOADTEST_AGAINST", value_name = "FILE")]
    against: Option<PathBuf>,

    /// Samples of each figure.
    #[arg(long, env = "SERVAL_LOADTEST_SAMPLES", default_value = "41")]
    samples: NonZeroU32,

    #[command(flatten)]
    stage: stage::Settings,
}

struct Side {
    fleet: Fleet,
    gateway: Gateway,
    stage: Stage,
}

pub fn run(settings: &Settings) -> Result<Figures> {
    let hosts = settings.hosts.get();
    make_room_for(2 * hosts)?;
    // A stage moves its thread off the gateway's cores, and the next would not find them.
    let other = thread::scope(|scope| scope.spawn(|| Stage::new(&settings.stage)).join());
    let (other, stage) = (other.unwrap_or_else(|panic| resume_unwind(panic))?, Stage::new(&settings.stage)?);
    let second = match &settings.against {
        Some(build) => other.gateway_from(build, |_| {})?,
        None => other.gateway_with(|command| _ = command.env("SERVAL_IO", "epoll"))?,
    };
    let side = |gateway, stage: Stage| {
        let fleet = stage.fleet([&gateway], Plan { reconnects: true, ..Plan::new(hosts) })?;
        anyhow::Ok(Side { fleet, gateway, stage })
    };
    let mut sides = [side(stage.gateway()?, stage)?, side(second, other)?];
    let mut figures = sides[0].stage.figures(hosts, &sides[0].gateway)?;
    let other = settings.against.as_ref().map_or(sides[1].gateway.driver()?, |build| build.display().to_string());
    figures.row("The second gateway", other);

    let updates = sample(&mut sides, settings.samples, hosts, |Side { fleet, stage, .. }, _| {
        stage.change(Instant::now());
        progress::wait("an update", hosts as u64, || fleet.reached(stage.workload.last_due), |_| {})
    })?;
    report(&mut figures, "cpu_us_per_update", "CPU per delivered update", &updates);

    let some = hosts.min(RECONNECTS);
    let reconnects = sample(&mut sides, settings.samples, some, |side, number| {
        let first = number % (hosts / some) * some;
        side.fleet.reconnect(first..first + some)
    })?;
    report(&mut figures, "cpu_us_per_reconnect", "CPU per reconnect", &reconnects);
    let right = sides.iter_mut().map(|Side { fleet, stage, .. }| stage.settle(fleet)).sum::<Result<_>>()?;
    figures.converged(right, 2 * hosts);
    Ok(figures)
}

/// Each gateway's microseconds for one of the `units` in each run of `work`. The pings meanwhile are part of it.
fn sample(
    sides: &mut [Side; 2],
    samples: NonZeroU32,
    units: usize,
    work: impl Fn(&mut Side, usize) -> Result<()>,
) -> Result<Vec<[f64; 2]>> {
    let mut costs = vec![[0.0; 2]; samples.get() as usize];
    for (number, costs) in costs.iter_mut().enumerate() {
        for (side, cost) in sides.iter_mut().zip(costs) {
            sleep(SPACING);
            let ((), seconds) = side.gateway.usage.clone().cpu_during(0.0, || work(side, number))?;
            *cost = seconds * 1e6 / units as f64;
        }
    }
    Ok(costs)
}

fn report(figures: &mut Figures, key: &str, label: &str, samples: &[[f64; 2]]) {
    let medians = [0, 1].map(|side| median(samples.iter().map(|sample| sample[side]).collect()));
    figures.row(label, format!("{} µs; the second, {} µs", rounded(medians[0]), rounded(medians[1])));
    figures.data(key, medians);
    let ratios: Vec<f64> = samples.iter().map(|[first, second]| second / first).collect();
    let dearer = ratios.iter().filter(|ratio| **ratio > 1.0).count();
    let unit = format!("(over 1 in {dearer} of {} samples)", samples.len());
    figures.add(&format!("{key}_ratio"), "  The second over the first", median(ratios), &unit);
}
