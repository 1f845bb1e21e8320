//! A change for a few hosts, on a gateway with many workers and on one with one.
//!
//! The two have a Typha each, and get their changes by turns. The machine's drift then falls on both alike, and neither
//! waits for the other.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::args::LoadsArgs;
use crate::{
    figures::median,
    gateway::StreamScope,
    launcher::Launcher,
    layout::{self, PolicyLayout, PolicyShape},
    machine::make_room_for,
    pace::paced,
    scenarios::{rounds::TurnOutcome, trial::Trial},
    synthetic_cluster::SyntheticCluster,
};

/// From a change for one gateway to the next for the other.
const SPACING: Duration = Duration::from_millis(10);

/// The outcome with many workers, and then that with one.
pub fn round(settings: &LoadsArgs, launcher: &Launcher, round: usize) -> Result<Vec<TurnOutcome>> {
    let hosts = settings.hosts_or(1000);
    make_room_for(2 * hosts)?;
    let start = |turn: usize| {
        let layout = PolicyLayout::new(hosts, PolicyShape::Groups, StreamScope::Host);
        let threads = [settings.threads, 1][(turn + round) % 2].to_string();
        let cluster = SyntheticCluster::new(layout, settings.pods, 0);
        Trial::start(launcher, cluster, &[("SERVAL_THREADS", &threads)], layout::agents(hosts), settings.trial.patience)
    };
    let mut trials = [start(0)?, start(1)?];
    let mut worked = Some(measure(settings, &mut trials));
    trials.rotate_left(round % 2);
    Ok(trials.into_iter().map(|trial| trial.finish(worked.take().unwrap_or(Ok(())))).collect())
}

fn measure(settings: &LoadsArgs, trials: &mut [Trial; 2]) -> Result<()> {
    trials.iter_mut().try_for_each(Trial::join)?;
    let few = 0..trials[0].fleet.hosts().min(settings.concerned.into());
    let before = [trials[0].spent()?, trials[1].spent()?];
    // The CPU so far before each change, and the change's delay.
    let [mut clocks, mut delays] = <[[Vec<f64>; 2]; 2]>::default();
    let clock = |trial: &Trial| anyhow::Ok(trial.gateway.usage.cpu()?.as_secs_f64() * 1e3);
    for (step, _) in paced(1..=2 * settings.updates.get(), SPACING).enumerate() {
        let (side, trial) = (step % 2, &mut trials[step % 2]);
        clocks[side].push(clock(trial)?);
        let deny = vec![trial.cluster.deny(few.clone())];
        let sent = Instant::now();
        trial.typha.change(deny.clone());
        delays[side].push(trial.delay_ms(few.clone(), &deny, sent)?);
    }
    sleep(SPACING);
    let changes = f64::from(settings.updates.get());
    for (side, trial) in trials.iter_mut().enumerate() {
        clocks[side].push(clock(trial)?);
        let costs = Vec::from_iter(clocks[side].windows(2).map(|pair| pair[1] - pair[0]));
        let (mean, kb) = (costs.iter().sum::<f64>() / changes, trial.spent_since(before[side])?.kb);
        trial.cells.extend([
            ("cpu_ms", "Median CPU for a change, ms", median(costs)),
            ("mean_cpu_ms", "Mean CPU for a change, with pings, ms", mean),
            ("kb", "Bytes sent for a change, with pings, kB", kb / changes),
            ("delay_ms", "Median delay of a change, ms", median(delays[side].clone())),
        ]);
    }
    Ok(())
}
