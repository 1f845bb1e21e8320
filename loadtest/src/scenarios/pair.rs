//! Two drivers, or two builds, side by side on a synthetic Typha.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;

use super::side_by_side::SideBySide;
use crate::{
    figures::{Figures, rounded},
    fleet::{FleetPlan, KeyCatalog, SimulatedFleet},
    gateway::{GatewayProcess, StreamScope},
    launcher::Launcher,
    layout::{self, GROUP, PolicyLayout, PolicyShape},
    machine::make_room_for,
    pace::paced,
    synthetic_cluster::SyntheticCluster,
    testbed::{self, Testbed},
    typha::SyntheticTypha,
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

    /// What both gateways send. With `host`, the keys are a HostEndpoint for each host, and then pods.
    #[arg(long, env = "SERVAL_LOADTEST_SCOPE", default_value = "cluster")]
    scope: StreamScope,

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
    let mut figures;
    let right = if settings.scope == StreamScope::Cluster {
        let gateways = start(settings, &testbed.launcher, &testbed.typha)?;
        figures = testbed.figures(hosts, &gateways[0])?;
        let plan = FleetPlan::reconnecting(hosts);
        let mut both = SideBySide::join(gateways, |gateway| testbed.joining_fleet(&[gateway], plan.clone()))?;
        measure(settings, &mut both, &mut figures, |_| Ok(testbed.change(SystemTime::now())))?;
        both.fleets.iter().map(|fleet| testbed.settle(fleet)).sum::<Result<_>>()?
    } else {
        let (launcher, pods) = (&testbed.launcher, settings.testbed.keys.get().saturating_sub(hosts));
        let layout = PolicyLayout::new(hosts, PolicyShape::Groups, StreamScope::Host);
        let (mut cluster, content) = SyntheticCluster::new(layout, pods, 0);
        let (typha, catalog) = (SyntheticTypha::start(&launcher.pki, content)?, Arc::new(KeyCatalog::learning()));
        figures = Figures::new(format!("{hosts} hosts with scopes, {pods} pods"));
        let mut both = SideBySide::join(start(settings, launcher, &typha)?, |gateway| {
            SimulatedFleet::start(launcher.target(&[gateway])?, catalog.clone(), layout::agents(hosts))
        })?;
        // Each group gets a change of its own, so that each host gets one update.
        let groups = hosts.div_ceil(GROUP) as u32;
        measure(settings, &mut both, &mut figures, |_| {
            let due = SystemTime::now();
            for (group, _) in paced(0..groups, settings.spacing / groups).enumerate() {
                typha.change(vec![cluster.host(group * GROUP, Some(due))]);
            }
            Ok(due)
        })?;
        both.fleets.iter().map(|fleet| cluster.layout.holdings(fleet, &cluster.truth).exact).sum()
    };
    figures.converged(right, 2 * hosts);
    Ok(figures)
}

fn start(settings: &PairArgs, launcher: &Launcher, typha: &SyntheticTypha) -> Result<[GatewayProcess; 2]> {
    let first = launcher.gateway(typha.address, settings.scope, &[])?;
    let second = match &settings.against {
        Some(build) => launcher.gateway_from(build, typha.address, settings.scope, &[])?,
        None => launcher.gateway(typha.address, settings.scope, &[("SERVAL_IO", "epoll")])?,
    };
    Ok([first, second])
}

/// `change` gives each host one update, and says when that was due.
fn measure(
    settings: &PairArgs,
    both: &mut SideBySide,
    figures: &mut Figures,
    change: impl FnMut(usize) -> Result<SystemTime>,
) -> Result<()> {
    let other = settings.against.as_ref().map_or(both.gateways[1].driver()?, |build| build.display().to_string());
    figures.row("The second gateway", other);
    let at_rest = both.cores_at_rest(settings.rest)?;
    let [first, second] = at_rest.map(rounded);
    figures.row("CPU at rest", format!("the first {first} cores, the second {second} cores"));
    figures.data("cores_at_rest", at_rest);
    let updates = both.updates(settings.samples, settings.spacing, change)?;
    updates.report(figures, "cpu_us_per_update", "CPU per delivered update", NAMES);
    both.fleets.iter().for_each(SimulatedFleet::work_out_digests);
    both.reconnects(settings.samples)?.report(figures, "cpu_us_per_reconnect", "CPU per reconnect", NAMES);
    Ok(())
}
