//! The two drivers side by side behind real Typha. They differ by less than one round does from the next.

use std::time::SystemTime;

use anyhow::Result;

use super::args::CompareArgs;
use crate::{
    figures::Figures,
    fleet::{FleetPlan, SimulatedFleet},
    gateway::StreamScope,
    machine::{make_room_for, room},
    scenarios::{
        calico::CalicoCluster,
        side_by_side::{Samples, SideBySide},
    },
};

pub const NAMES: [&str; 2] = ["uring", "epoll"];
/// For the API server, the witness and two runtimes.
const OTHER_CONNECTIONS: usize = 64;

pub fn compare(calico: &CalicoCluster, settings: &CompareArgs, figures: &mut Figures) -> Result<()> {
    // One process holds both fleets, so each may have fewer hosts than in the other rows.
    let hosts = settings.hosts.get().min(room().saturating_sub(OTHER_CONNECTIONS) / 2).max(1);
    make_room_for(2 * hosts)?;
    let mut with_pings = Samples::default();
    let mut less_rest = Samples::default();
    // The drivers take turns at starting and joining first, which is worth about 1%. So the rounds are even in number.
    let rounds = settings.rounds.count.get().next_multiple_of(2);
    for round in 0..rounds {
        eprintln!("round {} of {rounds}: both drivers", round + 1);
        let (_typha, address) = calico.start_typha()?;
        let witness = calico.witness(address)?;
        let start = |turn: usize| {
            calico.launcher.gateway(address, StreamScope::Cluster, &[("SERVAL_IO", NAMES[(turn + round) % 2])])
        };
        let mut both = SideBySide::join([start(0)?, start(1)?], |gateway| {
            SimulatedFleet::start(calico.launcher.target(&[gateway])?, witness.catalog(), FleetPlan::new(hosts))
        })?;
        if round % 2 == 1 {
            both.swap();
        }
        let change = |number| {
            let (api, due) = (&calico.cluster.api, SystemTime::now());
            api.finish([api.mark_due(&calico.endpoint_path(number), due)]).map(|_| due)
        };
        let mut sample = || {
            let at_rest = both.cores_at_rest(settings.rounds.rest)?;
            let samples = both.updates(settings.side_by_side, settings.spacing, change)?;
            less_rest.extend(samples.less(at_rest));
            with_pings.extend(samples);
            both.fleets.iter().try_for_each(|fleet| calico.layout.check(fleet, || witness.values()))
        };
        sample().map_err(|error| both.explain(error))?;
    }
    figures.add("side_by_side_hosts", "The drivers side by side", hosts as f64, "hosts each");
    less_rest.report(figures, "side_by_side_cpu_us_per_update", "CPU per delivered update", NAMES);
    with_pings.report(figures, "side_by_side_cpu_us_with_pings", "The same, with nothing subtracted", NAMES);
    Ok(())
}
