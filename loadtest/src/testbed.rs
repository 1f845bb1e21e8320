//! What most scenarios start from: keys, a token, a synthetic Typha, and a way to start gateways and hosts.

use std::{
    num::NonZeroUsize,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};

use crate::{
    figures::Figures,
    fleet::{FleetPlan, SimulatedFleet},
    gateway::{GatewayProcess, StreamScope},
    launcher::Launcher,
    machine::make_room_for,
    pace::{interval, paced, steps_in},
    progress,
    typha::SyntheticTypha,
    workload::Workload,
};

/// Hosts that time the gateway alone.
pub const PROBES: usize = 10;

#[derive(Debug, Clone, clap::Args)]
pub struct TestbedArgs {
    /// Keys in the snapshot.
    #[arg(long, env = "SERVAL_LOADTEST_KEYS", default_value = "10000")]
    pub keys: NonZeroUsize,

    /// The gateway's driver.
    #[arg(long, env = "SERVAL_IO", default_value = "auto", value_parser = ["auto", "uring", "epoll"])]
    io: String,

    /// The gateway's workers.
    #[arg(long, env = "SERVAL_THREADS", default_value = "1")]
    threads: NonZeroUsize,

    /// The gateway's binary. By default the one beside this program, or in PATH.
    #[arg(long, env = "SERVAL_LOADTEST_GATEWAY", value_name = "FILE")]
    gateway: Option<PathBuf>,

    /// Picks the changes.
    #[arg(long, env = "SERVAL_LOADTEST_SEED", default_value_t = 1)]
    seed: u64,
}

/// The size of a scenario that is about a whole fleet.
#[derive(Debug, clap::Args)]
pub struct FleetSizeArgs {
    /// Hosts, each with a tunnel of its own.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "10000")]
    pub hosts: NonZeroUsize,

    #[command(flatten)]
    pub testbed: TestbedArgs,
}

pub struct Testbed {
    pub workload: Workload,
    pub typha: SyntheticTypha,
    pub launcher: Launcher,
    /// Of the first keys and values.
    pub raw_bytes: usize,
    settings: TestbedArgs,
}

impl Testbed {
    pub fn new(settings: &TestbedArgs) -> Result<Self> {
        let launcher = Launcher::new(settings.gateway.clone(), &settings.io, settings.threads.get())?;
        let mut workload = Workload::new(settings.keys.get(), settings.seed);
        let content = workload.initial();
        let raw_bytes = content.iter().map(|entry| entry.key().len() + entry.value().len()).sum();
        let typha = SyntheticTypha::start(&launcher.pki, content)?;
        Ok(Self { workload, typha, launcher, raw_bytes, settings: settings.clone() })
    }

    /// It sends every host all data.
    pub fn gateway(&self, variables: &[(&str, &str)]) -> Result<GatewayProcess> {
        self.launcher.gateway(self.typha.address, StreamScope::Cluster, variables)
    }

    /// Hosts that come back when they are closed. They start with the content, so they join by a resume.
    pub fn agents(&self, hosts: usize) -> FleetPlan {
        FleetPlan { held: Some(self.workload.content.clone()), ..FleetPlan::reconnecting(hosts) }
    }

    /// Returns when every host is in sync.
    pub fn fleet(&self, gateways: &[&GatewayProcess], plan: FleetPlan) -> Result<SimulatedFleet> {
        let fleet = self.joining_fleet(gateways, plan)?;
        fleet.wait_until_synced().map_err(|error| gateways[0].explain(error))?;
        Ok(fleet)
    }

    /// Returns at once.
    pub fn joining_fleet(&self, gateways: &[&GatewayProcess], plan: FleetPlan) -> Result<SimulatedFleet> {
        let hosts = plan.hosts;
        make_room_for(hosts)?;
        let limit = gateways.iter().map(|gateway| gateway.metric("connection_limit")).sum::<Result<f64>>()?;
        ensure!(hosts as f64 <= limit, "the descriptor limit (ulimit -Hn) lets the gateway take only {limit} hosts");
        SimulatedFleet::start(self.launcher.target(gateways)?, self.workload.catalog.clone(), plan)
    }

    /// Returns when all [`PROBES`] have had a change.
    pub fn probes(&mut self, gateway: &GatewayProcess) -> Result<SimulatedFleet> {
        let probes = self.joining_fleet(&[gateway], FleetPlan { are_probes: true, ..self.agents(PROBES) })?;
        self.settle(&probes).map(|_| probes)
    }

    /// Makes one change whose latency counts from `due`, and returns that at once.
    pub fn change(&mut self, due: SystemTime) -> SystemTime {
        self.typha.change(vec![self.workload.change_due(due)]);
        due
    }

    /// Makes `rate` changes a second for `time`.
    pub fn flow(&mut self, rate: u32, time: Duration) {
        for due in paced(1..=steps_in(time, rate), interval(rate)) {
            self.change(due);
        }
    }

    /// Waits until every host has had the last change, and returns how many hold exactly the right content.
    pub fn settle(&mut self, fleet: &SimulatedFleet) -> Result<usize> {
        progress::wait("hosts in sync", fleet.hosts() as u64, || fleet.synced())?;
        fleet.wait_for_change(self.change(SystemTime::now()), fleet.hosts())?;
        Ok(fleet.holding(&self.workload.content))
    }

    /// Starts a report with what was run.
    pub fn figures(&self, hosts: usize, gateway: &GatewayProcess) -> Result<Figures> {
        let TestbedArgs { keys, threads, .. } = self.settings;
        let (driver, pinned) = (gateway.driver()?, self.launcher.cores.are_apart());
        let cores = if pinned { "on cores of their own" } else { "sharing cores with the hosts" };
        let megabytes = self.raw_bytes as f64 / 1e6;
        let title =
            format!("{hosts} hosts, {keys} keys ({megabytes:.1} MB); driver {driver}; workers: {threads}, {cores}");
        let mut figures = Figures::new(title);
        figures.data("hosts", hosts);
        figures.data("keys", keys);
        figures.data("threads", threads);
        figures.data("raw_bytes", self.raw_bytes);
        figures.data("driver", driver);
        figures.data("pinned", pinned);
        Ok(figures)
    }
}
