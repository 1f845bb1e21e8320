//! The two drivers side by side behind real Typha. They differ by less than one round does from the next.

use std::{path::Path, sync::Arc, time::Instant};

use anyhow::Result;

use super::args::CompareArgs;
use crate::{
    figures::Figures,
    fleet::{FleetPlan, KeyCatalog, SimulatedFleet},
    machine::{make_room_for, room},
    scenarios::{
        calico::CalicoCluster,
        remote::patch,
        side_by_side::{Samples, SideBySide},
    },
};

pub const NAMES: [&str; 2] = ["uring", "epoll"];
/// For the API server, the witness and two runtimes.
const OTHER_CONNECTIONS: usize = 64;

/// Over all rounds, in the order of [`NAMES`].
pub struct DriverComparison {
    /// Of each gateway. One process holds both fleets, so there may be fewer than in the other rows.
    hosts: usize,
    with_pings: Samples,
    less_rest: Samples,
}

impl DriverComparison {
    pub fn measure(calico: &CalicoCluster, program: &Path, settings: &CompareArgs) -> Result<Self> {
        let hosts = settings.hosts.get().min(room().saturating_sub(OTHER_CONNECTIONS) / 2).max(1);
        make_room_for(2 * hosts)?;
        let mut drivers = Self { hosts, with_pings: Samples::default(), less_rest: Samples::default() };
        let rounds = settings.rounds.count.get().next_multiple_of(2);
        for round in 0..rounds {
            eprintln!("round {} of {rounds}: both drivers", round + 1);
            drivers.run(calico, program, settings, round)?;
        }
        Ok(drivers)
    }

    /// The drivers take turns at starting and joining first, which is worth about 1%. So the rounds are even in number.
    fn run(&mut self, calico: &CalicoCluster, program: &Path, settings: &CompareArgs, round: usize) -> Result<()> {
        let ((_typha, address), catalog) = (calico.start_typha()?, Arc::new(KeyCatalog::learning()));
        let witness = calico.witness(address, catalog.clone())?;
        let start = |turn: usize| calico.start_gateway(program, NAMES[(turn + round) % 2], "cluster", address);
        let mut both = SideBySide::join([start(0)?, start(1)?], |gateway| {
            SimulatedFleet::start(calico.tunnel(gateway)?, catalog.clone(), FleetPlan::new(self.hosts))
        })?;
        if round % 2 == 1 {
            both.swap();
        }
        self.sample(&mut both, calico, settings)
            .and_then(|()| both.fleets.iter().try_for_each(|fleet| super::round::check(fleet, &witness)))
            .map_err(|error| both.explain(error))
    }

    fn sample(&mut self, both: &mut SideBySide, calico: &CalicoCluster, settings: &CompareArgs) -> Result<()> {
        let at_rest = both.cores_at_rest(settings.rounds.rest)?;
        let change = |number| {
            let (write, due) = patch(&calico.cluster.api, &calico.endpoint_path(number), Instant::now());
            calico.cluster.api.finish([write]).map(|_| due)
        };
        let samples = both.updates(settings.side_by_side, settings.spacing, change)?;
        self.less_rest.extend(samples.less(at_rest));
        self.with_pings.extend(samples);
        Ok(())
    }

    pub fn report(&self, figures: &mut Figures) {
        figures.add("side_by_side_hosts", "The drivers side by side", self.hosts as f64, "hosts each");
        self.less_rest.report(figures, "side_by_side_cpu_us_per_update", "CPU per delivered update", NAMES);
        self.with_pings.report(figures, "side_by_side_cpu_us_with_pings", "The same, with nothing subtracted", NAMES);
    }
}
