//! The same fleet and the same changes against real Typha, against the gateway behind it, and against bare baselines.

mod args;
mod chart;
mod drivers;
mod round;
mod server;
mod table;

use std::fs;

use anyhow::{Context, Result};
pub use args::CompareArgs;
use drivers::DriverComparison;
use server::ComparedServer;
use table::ComparisonTable;

use super::{
    calico::{self, CalicoCluster},
    rounds::Rounds,
};
use crate::{figures::Figures, gateway, machine::make_room_for};

pub fn run(settings: &CompareArgs) -> Result<Figures> {
    make_room_for(settings.hosts.get())?;
    let program = gateway::find("serval-gateway", None)?;
    let gateway = |driver: &String, is_scoped| ComparedServer::Gateway {
        program: program.clone(),
        driver: driver.clone(),
        is_scoped,
    };
    let whole = settings.drivers.iter().map(|driver| gateway(driver, false));
    let gateways = whole.chain(settings.drivers.first().map(|driver| gateway(driver, true)));
    let servers: Vec<_> = [ComparedServer::Typha]
        .into_iter()
        .chain(gateways)
        .chain(settings.baselines.iter().cloned().map(ComparedServer::Bare))
        .collect();
    let (calico, mut table) = (
        CalicoCluster::start(&settings.cluster)?,
        ComparisonTable::new(servers.iter().map(ComparedServer::name), settings.drivers.len() + 1),
    );
    for (round, number) in settings.rounds.turns(servers.len()) {
        let name = servers[number].name();
        eprintln!("round {} of {}: {name}", round + 1, settings.rounds.count);
        let outcome = round::run(&calico, &servers[number], settings).context(name)?;
        eprintln!("{outcome:.3?}");
        table.add(number, outcome);
    }
    let cores =
        if calico.cores.are_apart() { "the server on one core, all else on the others" } else { "all on one core" };
    let CompareArgs {
        hosts,
        cluster: calico::CalicoArgs { endpoints, pods, .. },
        rounds: Rounds { count: rounds, .. },
        ..
    } = settings;
    let title = format!("{hosts} hosts, {endpoints} HostEndpoints, {pods} pods; medians of {rounds} rounds; {cores}");
    if let Some(path) = &settings.svg {
        fs::write(path, chart::draw(&format!("{hosts} hosts"), &table.gains()))
            .with_context(|| path.display().to_string())?;
    }
    let mut figures = table.report(title);
    if drivers::NAMES.iter().all(|name| settings.drivers.iter().any(|driver| driver == name)) {
        match DriverComparison::measure(&calico, &program, settings) {
            Ok(drivers) => drivers.report(&mut figures),
            Err(error) => figures.require(false, format!("side by side: {error:#}")),
        }
    }
    Ok(figures)
}
