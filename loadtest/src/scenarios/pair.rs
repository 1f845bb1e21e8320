//! Two drivers, or two builds, doing the same work on the same core at the same moment. Whatever slows the machine
//! slows both, so this shows differences of a few percent, which runs in turn cannot.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    thread::sleep,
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

const SPACING: Duration = Duration::from_millis(500);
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
    #[arg(long, env = "SERVAL_LOADTEST_SAMPLES", default_value = "21")]
    samples: NonZeroU32,

    #[command(flatten)]
    stage: stage::Settings,
}

pub fn run(settings: &Settings) -> Result<Figures> {
    let (mut stage, hosts) = (Stage::new(&settings.stage)?, settings.hosts.get());
    make_room_for(2 * hosts)?;
    let second = match &settings.against {
        Some(build) => stage.gateway_from(build, |_| {})?,
        None => stage.gateway_with(|command| _ = command.env("SERVAL_IO", "epoll"))?,
    };
    let mut gateways = [stage.gateway()?, second];
    let plan = || Plan { reconnects: true, ..Plan::new(hosts) };
    let fleets = [stage.fleet([&gateways[0]], plan())?, stage.fleet([&gateways[1]], plan())?];
    let mut figures = stage.figures(hosts, &gateways[0])?;
    let other = settings.against.as_ref().map_or(gateways[1].driver()?, |build| build.display().to_string());
    figures.row("The second gateway", other);

    let updates = sample(&mut gateways, settings.samples, hosts, |_| {
        stage.change(Instant::now());
        let reached = || fleets.iter().map(|fleet| fleet.reached(stage.workload.last_due)).sum();
        progress::wait("an update", 2 * hosts as u64, reached, |_| {})
    })?;
    report(&mut figures, "cpu_us_per_update", "CPU per delivered update", &updates);

    let some = hosts.min(RECONNECTS);
    let reconnects = sample(&mut gateways, settings.samples, some, |number| {
        let first = number % (hosts / some) * some;
        let reconnect = |fleet: &Fleet| fleet.reconnect(first..first + some);
        std::thread::scope(|scope| {
            let second = scope.spawn(|| reconnect(&fleets[1]));
            reconnect(&fleets[0]).and(second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })?;
    report(&mut figures, "cpu_us_per_reconnect", "CPU per reconnect", &reconnects);
    figures.converged(stage.settle(&fleets[0])? + stage.settle(&fleets[1])?, 2 * hosts);
    Ok(figures)
}

/// Each gateway's microseconds for one of the `units` in each run of `work`. The pings meanwhile are part of it.
fn sample(
    gateways: &mut [Gateway; 2],
    samples: NonZeroU32,
    units: usize,
    mut work: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<[f64; 2]>> {
    let [first, second] = gateways;
    let one = |number| {
        sleep(SPACING);
        let (((), inner), outer) = first.usage.cpu_during(0.0, || second.usage.cpu_during(0.0, || work(number)))?;
        Ok([outer, inner].map(|seconds| seconds * 1e6 / units as f64))
    };
    (0..samples.get() as usize).map(one).collect()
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
