//! The same fleet and the same changes against real Typha, against the gateway behind it, and against bare baselines.

mod chart;
mod drivers;
mod round;
mod table;

use std::{
    fs,
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use drivers::Drivers;
use table::Table;

use super::{
    calico::{self, Calico},
    rounds::Rounds,
};
use crate::{figures::Figures, gateway, machine::make_room_for};

#[derive(Debug, clap::Args)]
pub struct Settings {
    /// Hosts, each with a connection of its own.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "10000")]
    hosts: NonZeroUsize,

    #[command(flatten)]
    cluster: calico::Settings,

    #[command(flatten)]
    rounds: Rounds,

    /// The time between two changes that one host gets. It is the same for every server, because TCP acknowledges differently after a pause.
    #[arg(long, env = "SERVAL_LOADTEST_SPACING", default_value = "1500ms", value_parser = serval_cli::duration)]
    spacing: Duration,

    /// Changes in the burst, at 50 a second.
    #[arg(long, env = "SERVAL_LOADTEST_BURST", default_value = "300")]
    burst: NonZeroU32,

    /// Changes in each round that go to both drivers side by side.
    #[arg(long, env = "SERVAL_LOADTEST_SIDE_BY_SIDE", value_name = "CHANGES", default_value = "40")]
    side_by_side: NonZeroU32,

    /// How long 20 pods a second start, and as many end.
    #[arg(long, env = "SERVAL_LOADTEST_CHURN", default_value = "5s", value_parser = serval_cli::duration)]
    churn: Duration,

    /// Bare broadcasters, built from benches/baselines. The first is the floor.
    #[arg(long, env = "SERVAL_LOADTEST_BASELINES", value_name = "FILE,..", value_delimiter = ',')]
    baselines: Vec<PathBuf>,

    /// The gateway's drivers. The first also runs with scopes.
    #[arg(long, env = "SERVAL_LOADTEST_DRIVERS", default_value = "uring,epoll", value_delimiter = ',', value_parser = ["uring", "epoll"])]
    drivers: Vec<String>,

    /// Where to write a chart of the ratios.
    #[arg(long, env = "SERVAL_LOADTEST_SVG", value_name = "FILE")]
    svg: Option<PathBuf>,
}

enum Server {
    Typha,
    Gateway { program: PathBuf, driver: String, is_scoped: bool },
    Bare(PathBuf),
}

impl Server {
    fn name(&self) -> String {
        match self {
            Self::Typha => "typha".to_owned(),
            Self::Gateway { is_scoped: true, .. } => "scoped".to_owned(),
            Self::Gateway { driver, .. } => driver.clone(),
            Self::Bare(program) => program.file_name().unwrap_or_default().display().to_string(),
        }
    }
}

pub fn run(settings: &Settings) -> Result<Figures> {
    make_room_for(settings.hosts.get())?;
    let program = gateway::find("serval-gateway", None)?;
    let gateway =
        |driver: &String, is_scoped| Server::Gateway { program: program.clone(), driver: driver.clone(), is_scoped };
    let whole = settings.drivers.iter().map(|driver| gateway(driver, false));
    let gateways = whole.chain(settings.drivers.first().map(|driver| gateway(driver, true)));
    let servers: Vec<_> = [Server::Typha]
        .into_iter()
        .chain(gateways)
        .chain(settings.baselines.iter().cloned().map(Server::Bare))
        .collect();
    let (calico, mut table) =
        (Calico::start(&settings.cluster)?, Table::new(servers.iter().map(Server::name), settings.drivers.len() + 1));
    for (round, number) in settings.rounds.turns(servers.len()) {
        let name = servers[number].name();
        eprintln!("round {} of {}: {name}", round + 1, settings.rounds.count);
        let outcome = round::run(&calico, &servers[number], settings).context(name)?;
        eprintln!("{outcome:.3?}");
        table.add(number, outcome);
    }
    let cores =
        if calico.cores.are_apart() { "the server on one core, all else on the others" } else { "all on one core" };
    let Settings {
        hosts, cluster: calico::Settings { endpoints, pods, .. }, rounds: Rounds { count: rounds, .. }, ..
    } = settings;
    let title = format!("{hosts} hosts, {endpoints} HostEndpoints, {pods} pods; medians of {rounds} rounds; {cores}");
    if let Some(path) = &settings.svg {
        fs::write(path, chart::draw(&format!("{hosts} hosts"), &table.gains()))
            .with_context(|| path.display().to_string())?;
    }
    let mut figures = table.report(title);
    if drivers::NAMES.iter().all(|name| settings.drivers.iter().any(|driver| driver == name)) {
        match Drivers::measure(&calico, &program, settings) {
            Ok(drivers) => drivers.report(&mut figures),
            Err(error) => figures.require(false, format!("side by side: {error:#}")),
        }
    }
    Ok(figures)
}
