//! What most scenarios start from: keys, a token, a synthetic Typha, and a way to start gateways and hosts.

use std::{
    net::SocketAddr,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::{
    cluster::write_kubeconfig,
    figures::Figures,
    fleet::{FleetPlan, FleetTarget, SimulatedFleet},
    gateway::{self, GatewayProcess},
    machine::{Cores, make_room_for},
    pki::Pki,
    progress::{self, ProgressLine},
    typha::SyntheticTypha,
    workload::Workload,
};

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
    pub pki: Pki,
    pub token: String,
    /// Of the first keys and values.
    pub raw_bytes: usize,
    pub dir: TempDir,
    settings: TestbedArgs,
    cores: Cores,
}

impl Testbed {
    pub fn new(settings: &TestbedArgs) -> Result<Self> {
        let (dir, cores) = (tempfile::tempdir()?, Cores::split(settings.threads.get())?);
        let (pki, mut workload) = (Pki::new(dir.path())?, Workload::new(settings.keys.get(), settings.seed));
        let (token, content) = (gateway::prepare(&pki, dir.path())?, workload.initial());
        let raw_bytes = content.iter().map(|entry| entry.key().len() + entry.value().len()).sum();
        let typha = SyntheticTypha::start(&pki, content)?;
        Ok(Self { workload, typha, pki, token, raw_bytes, dir, settings: settings.clone(), cores })
    }

    pub fn gateway(&self) -> Result<GatewayProcess> {
        self.gateway_with(|_| {})
    }

    pub fn gateway_with(&self, adjust: impl FnOnce(&mut Command)) -> Result<GatewayProcess> {
        self.gateway_from(&gateway::find("serval-gateway", self.settings.gateway.as_deref())?, adjust)
    }

    pub fn gateway_from(&self, program: &Path, adjust: impl FnOnce(&mut Command)) -> Result<GatewayProcess> {
        let TestbedArgs { io, threads, .. } = &self.settings;
        let mut command = gateway::command(program, self.dir.path(), self.typha.address);
        adjust(command.env("SERVAL_IO", io).env("SERVAL_THREADS", threads.to_string()));
        self.cores.for_server(|| GatewayProcess::start(&mut command, self.dir.path()))
    }

    /// A host's kubeconfig.
    pub fn kubeconfig(&self, gateway: &GatewayProcess) -> Result<PathBuf> {
        let path = self.dir.path().join("kubeconfig");
        write_kubeconfig(&path, &format!("https://{}", gateway.https), &self.pki.ca_path(), &self.token).map(|()| path)
    }

    pub fn target(&self, addresses: impl IntoIterator<Item = SocketAddr>) -> Result<FleetTarget> {
        FleetTarget::tunnel(addresses, self.pki.bundle()?, &self.token)
    }

    /// Hosts that come back when they are closed. They start with the content, so they join by a resume.
    pub fn agents(&self, hosts: NonZeroUsize) -> FleetPlan {
        FleetPlan { held: Some(self.workload.content.clone()), reconnects: true, ..FleetPlan::new(hosts.get()) }
    }

    /// Returns when every host is in sync.
    pub fn fleet<'g>(
        &self,
        gateways: impl IntoIterator<Item = &'g GatewayProcess>,
        plan: FleetPlan,
    ) -> Result<SimulatedFleet> {
        let (gateways, hosts): (Vec<_>, _) = (gateways.into_iter().collect(), plan.hosts);
        let fleet = self.joining_fleet(&gateways, plan)?;
        let joined = ProgressLine::new("hosts in sync", hosts as u64).follow(|| fleet.synced());
        joined.map_err(|error| gateways[0].explain(error)).map(|()| fleet)
    }

    /// Returns at once.
    pub(crate) fn joining_fleet(&self, gateways: &[&GatewayProcess], plan: FleetPlan) -> Result<SimulatedFleet> {
        let hosts = plan.hosts;
        make_room_for(hosts)?;
        let limit = gateways.iter().map(|gateway| gateway.metric("connection_limit")).sum::<Result<f64>>()?;
        ensure!(hosts as f64 <= limit, "the descriptor limit (ulimit -Hn) lets the gateway take only {limit} hosts");
        SimulatedFleet::start(
            self.target(gateways.iter().map(|gateway| gateway.https))?,
            self.workload.catalog.clone(),
            plan,
        )
    }

    /// Makes one change, and returns at once. Its latency counts from `due`.
    pub fn change(&mut self, due: Instant) {
        sleep(due.saturating_duration_since(Instant::now()));
        self.typha.change(vec![self.workload.change_due(SystemTime::now() - due.elapsed())]);
    }

    /// Makes `rate` changes a second for `time`.
    pub fn flow(&mut self, rate: u32, time: Duration) {
        let started = Instant::now();
        let changes = (time.as_secs_f64() * f64::from(rate)).ceil() as u32;
        (1..=changes).for_each(|number| self.change(started + Duration::from_secs(number.into()) / rate));
    }

    /// Waits until every host has had the last change, and returns how many hold exactly the right content.
    pub fn settle(&mut self, fleet: &SimulatedFleet) -> Result<usize> {
        let hosts = fleet.hosts() as u64;
        progress::wait("hosts in sync", hosts, || fleet.synced(), |_| {})?;
        self.change(Instant::now());
        progress::wait("the last change", hosts, || fleet.reached(self.workload.last_due), |_| {})?;
        Ok(fleet.holding(&self.workload.content))
    }

    /// Starts a report with what was run.
    pub fn figures(&self, hosts: usize, gateway: &GatewayProcess) -> Result<Figures> {
        let (TestbedArgs { keys, threads, .. }, driver) = (&self.settings, gateway.driver()?);
        let cores = if self.cores.are_apart() { "on cores of their own" } else { "sharing cores with the hosts" };
        let megabytes = self.raw_bytes as f64 / 1e6;
        let title =
            format!("{hosts} hosts, {keys} keys ({megabytes:.1} MB); driver {driver}; workers: {threads}, {cores}");
        let mut figures = Figures::new(title);
        for (key, value) in
            [("hosts", hosts), ("keys", keys.get()), ("threads", threads.get()), ("raw_bytes", self.raw_bytes)]
        {
            figures.data(key, value);
        }
        figures.data("driver", driver);
        figures.data("pinned", self.cores.are_apart());
        Ok(figures)
    }
}
