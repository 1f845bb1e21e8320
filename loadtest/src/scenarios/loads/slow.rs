//! One host joins over a slow link, and keeps being sent changes while it does.

use std::{collections::VecDeque, num::NonZeroU32, slice, time::Duration};

use anyhow::{Result, ensure};
use serval_protocol::message::Compression;

use super::args::LoadsArgs;
use crate::{
    fleet::FleetPlan,
    gateway::StreamScope,
    launcher::Launcher,
    layout::{self, PolicyLayout, PolicyShape},
    pace::{interval, paced, steps_in},
    scenarios::{rounds::TurnOutcome, trial::Trial},
    synthetic_cluster::SyntheticCluster,
};

const PODS_A_SECOND: u32 = 25;
/// A kbit, in bytes.
const KBIT: NonZeroU32 = NonZeroU32::new(125).unwrap();

pub fn turn(settings: &LoadsArgs, launcher: &Launcher, scope: StreamScope) -> Result<TurnOutcome> {
    let layout = PolicyLayout::new(1, PolicyShape::SelectAll, scope);
    let (mut cluster, mut content) = SyntheticCluster::new(layout, settings.pods, 0);
    let mut compressed = Vec::new();
    while compressed.len() < settings.scope_kb.get() as usize * 1000 {
        let set = cluster.network_set(content.len());
        Compression::Zstd.compress(set.value(), &mut compressed);
        content.push(set);
    }
    let speed = settings.link_kbits.saturating_mul(KBIT);
    let patience = settings.trial.patience + Duration::from_secs_f64(compressed.len() as f64 / f64::from(speed.get()));
    let plan = FleetPlan { bytes_per_second: Some(speed), ..layout::agents(1) };
    let mut trial = Trial::start(launcher, (cluster, content), &[], plan, patience)?;
    let worked = start_pods_until_caught_up(&mut trial);
    Ok(trial.finish(worked))
}

/// The host has caught up once it has the pod that started a second ago.
fn start_pods_until_caught_up(trial: &mut Trial) -> Result<()> {
    let mut recent = VecDeque::new();
    let (mut in_sync, mut has_caught_up) = (None, false);
    for _ in paced(0..steps_in(trial.patience, PODS_A_SECOND), interval(PODS_A_SECOND)) {
        let pod = trial.cluster.start_pod(None);
        trial.typha.change(vec![pod.clone()]);
        recent.push_back(pod);
        if trial.fleet.synced()? == 1 {
            in_sync.get_or_insert(trial.started.elapsed());
        }
        if recent.len() > PODS_A_SECOND as usize
            && let Some(pod) = recent.pop_front()
            && trial.fleet.arrival(0..1, slice::from_ref(&pod), Duration::ZERO).is_ok()
        {
            has_caught_up = true;
            break;
        }
    }
    let (took, totals) = (trial.started.elapsed(), trial.fleet.totals());
    trial.cells.extend([
        ("in_sync_ms", "Until the host is in sync, ms", in_sync.unwrap_or(took).as_secs_f64() * 1e3),
        ("caught_up_ms", "Until it is at most a second behind, ms", took.as_secs_f64() * 1e3),
        ("connections_lost", "Connections that it lost", (totals.retries + trial.fleet.reconnects()) as f64),
    ]);
    ensure!(in_sync.is_some(), "the host was not in sync within {:.0?}", trial.patience);
    ensure!(has_caught_up, "the host did not catch up within {:.0?}", trial.patience);
    trial.delay_ms(0..1, recent.make_contiguous(), trial.started).map(drop)
}
