//! Two drivers, or two builds, side by side on a synthetic Typha.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::Result;

use super::side_by_side::SideBySide;
use crate::{
    figures::{Figures, rounded},
    fleet::FleetPlan,
    machine::make_room_for,
    testbed::{self, Testbed},
};

const NAMES: [&str; 2] = ["the first", "the second"];

#[derive(Debug, clap::Args)]
pub struct PairArgs {
    /// Hosts of each gateway.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "9000")]
    hosts: NonZeroUsize,

    /// Another build for the second gateway. Without it, that is the same build on epoll.
    #[arg(long, env = "SERVAL_LOADTEST_AGAINST", value_name = "FILE")]
    against: Option<PathBuf>,

    /// Samples of each figure.
    #[arg(long, env = "SERVAL_LOADTEST_SAMPLES", default_value = "41")]
    samples: NonZeroU32,

    /// The least time between changes.
    #[arg(long, env = "SERVAL_LOADTEST_SPACING", default_value = "500ms", value_parser = serval_cli::duration)]
    spacing: Duration,

    /// How long the hosts rest. It takes 10s for each to be pinged once.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "10s", value_parser = serval_cli::duration)]
    rest: Duration,

    #[command(flatten)]
    testbed: testbed::TestbedArgs,
}

pub fn run(settings: &PairArgs) -> Result<Figures> {
    let hosts = settings.hosts.get();
    make_room_for(2 * hosts)?;
    let mut testbed = Testbed::new(&settings.testbed)?;
    let first = testbed.gateway(&[])?;
    let second = match &settings.against {
        Some(build) => testbed.launcher.gateway_from(build, testbed.typha.address, &[])?,
        None => testbed.gateway(&[("SERVAL_IO", "epoll")])?,
    };
    let mut figures = testbed.figures(hosts, &first)?;
    let other = settings.against.as_ref().map_or(second.driver()?, |build| build.display().to_string());
    figures.row("The second gateway", other);

    let plan = FleetPlan::reconnecting(hosts);
    let mut both = SideBySide::join([first, second], |gateway| testbed.joining_fleet(&[gateway], plan.clone()))?;
    let at_rest = both.cores_at_rest(settings.rest)?;
    let [first, second] = at_rest.map(rounded);
    figures.row("CPU at rest", format!("the first {first} cores, the second {second} cores"));
    figures.data("cores_at_rest", at_rest);
    let updates = both.updates(settings.samples, settings.spacing, |_| Ok(testbed.change(SystemTime::now())))?;
    updates.report(&mut figures, "cpu_us_per_update", "CPU per delivered update", NAMES);
    both.reconnects(settings.samples)?.report(&mut figures, "cpu_us_per_reconnect", "CPU per reconnect", NAMES);
    let right = both.fleets.iter().map(|fleet| testbed.settle(fleet)).sum::<Result<_>>()?;
    figures.converged(right, 2 * hosts);
    Ok(figures)
}
