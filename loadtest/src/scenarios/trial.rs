//! One gateway with a fleet on a synthetic cluster. What goes wrong in it is a fault of its turn, and ends no run.

use std::{
    ops::Range,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use serval_protocol::Entry;

use super::rounds::{Cell, TurnOutcome};
use crate::{
    fleet::{FleetPlan, KeyCatalog, SimulatedFleet},
    gateway::GatewayProcess,
    launcher::Launcher,
    machine::make_room_for,
    synthetic_cluster::SyntheticCluster,
    typha::SyntheticTypha,
};

#[derive(Debug, clap::Args)]
pub struct TrialArgs {
    /// The gateway's binary. By default the one beside this program, or in PATH.
    #[arg(long, env = "SERVAL_LOADTEST_GATEWAY", value_name = "FILE")]
    gateway: Option<PathBuf>,

    /// How long hosts may take to join or to get a change, before that counts as a fault.
    #[arg(long, env = "SERVAL_LOADTEST_PATIENCE", default_value = "60s", value_parser = serval_cli::duration)]
    pub patience: Duration,
}

impl TrialArgs {
    pub fn launcher(&self) -> Result<Launcher> {
        Launcher::new(self.gateway.clone(), "auto", 1)?.with_controllers_key()
    }
}

/// What a gateway has used so far.
#[derive(Debug, Clone, Copy)]
pub struct Spent {
    pub cpu_ms: f64,
    /// Sent on streams, after encryption.
    pub kb: f64,
}

impl Spent {
    fn by(gateway: &GatewayProcess) -> Result<Self> {
        let cpu_ms = gateway.usage.cpu()?.as_secs_f64() * 1e3;
        Ok(Self { cpu_ms, kb: gateway.metric("stream_sent_bytes_total")? / 1e3 })
    }
}

pub struct Trial {
    pub cluster: SyntheticCluster,
    pub fleet: SimulatedFleet,
    pub gateway: GatewayProcess,
    pub typha: SyntheticTypha,
    pub patience: Duration,
    /// When the first host began to connect.
    pub started: Instant,
    /// Until then.
    at_start: Spent,
    pub cells: Vec<Cell>,
    /// Whether a host may hold more than it needs, as it does where the gateway has passed a limit.
    pub may_widen: bool,
}

impl Trial {
    /// Returns while the hosts are joining. The cluster's layout says which stream they get.
    pub fn start(
        launcher: &Launcher,
        (cluster, content): (SyntheticCluster, Vec<Entry>),
        variables: &[(&str, &str)],
        plan: FleetPlan,
        patience: Duration,
    ) -> Result<Self> {
        make_room_for(plan.hosts)?;
        let typha = SyntheticTypha::start(&launcher.pki, content)?;
        let gateway = launcher.gateway(typha.address, cluster.layout.scope, variables)?;
        let at_start = Spent::by(&gateway)?;
        let started = Instant::now();
        let plan = FleetPlan { shares_decoding: true, ..plan };
        let fleet = SimulatedFleet::start(launcher.target(&[&gateway])?, Arc::new(KeyCatalog::learning()), plan)?;
        Ok(Self { cluster, fleet, gateway, typha, patience, started, at_start, cells: Vec::new(), may_widen: false })
    }

    pub fn everyone(&self) -> Range<usize> {
        0..self.fleet.hosts()
    }

    pub fn spent(&self) -> Result<Spent> {
        Spent::by(&self.gateway)
    }

    pub fn spent_since(&self, earlier: Spent) -> Result<Spent> {
        self.spent().map(|now| Spent { cpu_ms: now.cpu_ms - earlier.cpu_ms, kb: now.kb - earlier.kb })
    }

    /// Waits until every host is in sync.
    pub fn join(&mut self) -> Result<()> {
        self.delay_ms(self.everyone(), &[], self.started).context("joining")?;
        let (hosts, cpu_ms) = (self.fleet.hosts() as f64, self.spent_since(self.at_start)?.cpu_ms);
        self.cells.extend([
            ("kb_per_join", "Bytes for a first join, kB", self.fleet.totals().join_bytes as f64 / 1e3 / hosts),
            ("cpu_ms_per_join", "CPU for a first join, ms", cpu_ms / hosts),
        ]);
        Ok(())
    }

    /// The time from `since` until the last of `hosts` held all of `entries`, on whichever connection.
    pub fn delay_ms(&self, hosts: Range<usize>, entries: &[Entry], since: Instant) -> Result<f64> {
        let arrived = self.fleet.arrival(hosts, entries, self.patience)?;
        Ok(arrived.saturating_duration_since(since).as_secs_f64() * 1e3)
    }

    /// Adds the figures that every trial has, and checks what each host holds. `worked` is how the trial went.
    pub fn finish(mut self, worked: Result<()>) -> TurnOutcome {
        let mut faults = Vec::from_iter(worked.err());
        match self.audit() {
            Ok(found) => faults.extend(found.into_iter().map(|fault| anyhow!(fault))),
            Err(error) => faults.push(error),
        }
        let last = faults.pop().map(|fault| self.gateway.explain(fault));
        TurnOutcome {
            cells: self.cells,
            faults: faults.iter().chain(&last).map(|fault| format!("{fault:#}")).collect(),
        }
    }

    fn audit(&mut self) -> Result<Vec<String>> {
        let Spent { cpu_ms, kb } = self.spent_since(self.at_start)?;
        let closed = self.gateway.metric("streams_closed_total")?
            - self.gateway.metric(r#"streams_closed_total{reason="client_closed""#)?;
        let holdings = self.cluster.layout.holdings(&self.fleet, &self.cluster.truth);
        let (wrong, widened) = (self.fleet.hosts() - holdings.complete, holdings.complete - holdings.exact);
        self.cells.extend([
            ("start_cpu_ms", "CPU for the gateway to start, ms", self.at_start.cpu_ms),
            ("total_cpu_ms", "CPU from the first join on, ms", cpu_ms),
            ("total_kb", "Bytes sent from the first join on, kB", kb),
            ("peak_rss_mib", "Peak memory, MiB", self.gateway.usage.peak_rss_mib()?),
            ("tunnels_closed", "Tunnels that the gateway closed", closed),
            ("hosts_wrong", "Hosts that ended without the right data", wrong as f64),
            ("hosts_widened", "Hosts that ended with more than they need", widened as f64),
        ]);
        let faults = [
            (closed > 0.0).then(|| format!("the gateway closed {closed} tunnels")),
            (wrong > 0).then(|| format!("{wrong} hosts ended without the right data")),
            (widened > 0 && !self.may_widen).then(|| format!("{widened} hosts ended with more than they need")),
        ];
        Ok(faults.into_iter().flatten().collect())
    }
}
