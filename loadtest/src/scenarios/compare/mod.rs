//! The same fleet and the same changes against real Typha, against the gateway behind it, and against bare baselines.

mod api_work;
mod args;
mod chart;
mod drivers;
mod round;
mod server;

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
pub use args::CompareArgs;
use server::{ComparedServer, GatewayKind};

use super::{
    calico::{CalicoArgs, CalicoCluster},
    rounds::RoundsTable,
};
use crate::{enrollment::EnrolledFleet, figures::Figures, gateway::StreamScope, machine::make_room_for};

pub fn run(settings: &CompareArgs) -> Result<Figures> {
    let CompareArgs { hosts, rounds, drivers, .. } = settings;
    make_room_for(hosts.get())?;
    let gateway = |driver, scope| ComparedServer::Gateway(GatewayKind { driver, scope });
    let scoped = gateway(drivers.first().map_or("auto", String::as_str), StreamScope::Host);
    let mut servers = vec![ComparedServer::Typha, scoped];
    servers.extend(drivers.iter().map(|driver| gateway(driver, StreamScope::Cluster)));
    let floor = servers.len();
    servers.extend(settings.baselines.iter().map(|program| ComparedServer::Bare(program)));
    let names = Vec::from_iter(servers.iter().map(ComparedServer::name));

    let calico = CalicoCluster::start(&settings.cluster)?;
    let enrolled = EnrolledFleet::new(&calico.cluster, &calico.signer, hosts.get())?;
    let mut limited_by_hosts = BTreeSet::new();
    let table = RoundsTable::measure(&names, rounds.count, |server| {
        let outcome = round::run(&calico, &enrolled, &servers[server], settings)?;
        eprintln!("{:.3?}", Vec::from_iter(outcome.cells.iter().map(|(key, _, value)| (key, value))));
        limited_by_hosts.extend(outcome.limited_by_hosts.iter().map(|pace| format!("{} {pace}", names[server])));
        Ok(outcome.cells)
    })?;
    if let Some(path) = &settings.svg {
        let chart = chart::draw(&format!("{hosts} hosts"), |key| table.ratio(key, 0, 1));
        fs::write(path, chart).with_context(|| path.display().to_string())?;
    }

    let are_apart = calico.launcher.cores.are_apart();
    let cores = if are_apart { "the server on one core, all else on the others" } else { "all on one core" };
    let CalicoArgs { endpoints, pods, .. } = settings.cluster;
    let size = format!("{hosts} hosts, {endpoints} HostEndpoints, {pods} pods");
    let mut figures = table.report(format!("{size}; medians of {} rounds; {cores}", rounds.count));
    // The first gateway that sends the whole stream, as the baselines do, if there is one.
    let base = if drivers.is_empty() { 1 } else { 2 };
    for (server, name) in names.iter().enumerate().skip(1).filter(|(server, _)| *server != base) {
        let role = if server == floor { ", the floor" } else { "" };
        let label = format!("CPU per update, {} over {name}{role}", names[base]);
        if let Some(ratio) = table.ratio("cpu_us_per_update", base, server) {
            figures.add(&format!("cpu_per_update_over_{name}"), &label, ratio, "");
        }
    }
    let limited = Vec::from_iter(limited_by_hosts);
    figures.row("The hosts were the bottleneck", if limited.is_empty() { "never".into() } else { limited.join(", ") });
    figures.data("limited_by_hosts", limited);

    if drivers::NAMES.iter().all(|name| drivers.iter().any(|driver| driver == name))
        && let Err(error) = drivers::compare(&calico, settings, &mut figures)
    {
        figures.require(false, format!("side by side: {error:#}"));
    }
    Ok(figures)
}
