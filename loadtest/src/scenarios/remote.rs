//! A deployed gateway, driven from any number of machines whose reports are then merged.

use std::{
    collections::BTreeSet,
    fs,
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serval_files::Files;
use serval_kubeconfig::Access;

use crate::{
    cluster::ApiClient,
    figures::Figures,
    fleet::{FleetPlan, FleetTarget, KeyCatalog, Latencies, SimulatedFleet},
    machine::make_room_for,
    pace::{interval, paced, steps_in},
};

/// How long hosts get to agree once the time is up, in tries a second apart. The cluster may still be changing.
const TRIES_TO_AGREE: usize = 10;

#[derive(Debug, clap::Args)]
pub struct RemoteArgs {
    /// A host's kubeconfig.
    #[arg(long, env = "SERVAL_KUBECONFIG", value_name = "FILE")]
    kubeconfig: PathBuf,

    /// Hosts on this machine.
    #[arg(long, env = "SERVAL_LOADTEST_HOSTS", default_value = "1000")]
    hosts: NonZeroUsize,

    /// How long they stay after the last has joined.
    #[arg(long, env = "SERVAL_LOADTEST_TIME", default_value = "60s", value_parser = serval_cli::duration)]
    time: Duration,

    /// On one machine: the API path of a spare HostEndpoint. A label on it says when each change was due, and every
    /// machine times that by its own clock.
    #[arg(long, env = "SERVAL_LOADTEST_PATCH", value_name = "PATH", requires = "admin_kubeconfig")]
    patch: Option<String>,

    /// With the right to patch it.
    #[arg(long, env = "SERVAL_LOADTEST_ADMIN_KUBECONFIG", value_name = "FILE")]
    admin_kubeconfig: Option<PathBuf>,

    /// Patches a second.
    #[arg(long, env = "SERVAL_LOADTEST_RATE", default_value = "1")]
    rate: NonZeroU32,
}

#[derive(Debug, clap::Args)]
pub struct MergeArgs {
    /// What `remote --json` printed on each machine.
    #[arg(required = true, value_name = "FILE")]
    reports: Vec<PathBuf>,
}

/// What adds up over machines.
#[derive(Default, Serialize, Deserialize)]
struct MachineTotals {
    machines: usize,
    hosts: usize,
    /// Hosts that hold the same as their machine's first.
    agreeing: usize,
    reconnects: u64,
    /// Of what each machine ended with. They differ if the cluster changed between two machines' ends.
    digests: BTreeSet<String>,
    latencies: Latencies,
}

pub fn run(settings: &RemoteArgs) -> Result<Figures> {
    let (hosts, catalog) = (settings.hosts.get(), Arc::new(KeyCatalog::learning()));
    make_room_for(hosts)?;
    let access = Access::from_kubeconfig(&mut Files::default(), std::slice::from_ref(&settings.kubeconfig))
        .context("--kubeconfig")?;
    let token = access.authorization.context("--kubeconfig: the user has no token")?;
    let admin =
        settings.admin_kubeconfig.as_deref().map(ApiClient::connect).transpose().context("--admin-kubeconfig")?;
    let target = FleetTarget::new(access.server, access.server_name, access.tls, Some(token));
    let fleet = SimulatedFleet::start(target, catalog, FleetPlan::reconnecting(hosts))?;
    fleet.wait_until_synced()?;

    let started = Instant::now();
    if let Some((api, path)) = admin.as_ref().zip(settings.patch.as_deref()) {
        let rate = settings.rate.get();
        api.finish(paced(0..steps_in(settings.time, rate), interval(rate)).map(|due| api.mark_due(path, due)))?;
    }
    sleep(settings.time.saturating_sub(started.elapsed()));
    let mut agreeing = 0;
    for _ in 0..TRIES_TO_AGREE {
        sleep(Duration::from_secs(1));
        agreeing = fleet.holding(&fleet.content());
        if agreeing == hosts {
            break;
        }
    }
    fleet.synced()?;
    let reconnects = fleet.reconnects();
    let digests = [format!("{:?}", fleet.digest())].into();
    Ok(MachineTotals { machines: 1, hosts, agreeing, reconnects, digests, latencies: fleet.take_latencies() }.report())
}

pub fn merge(MergeArgs { reports }: &MergeArgs) -> Result<Figures> {
    #[derive(Deserialize)]
    struct PrintedReport {
        part: MachineTotals,
    }
    let mut all = MachineTotals::default();
    for path in reports {
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
        let PrintedReport { part } =
            read().with_context(|| format!("{} is not a report of `remote --json`", path.display()))?;
        ensure!(part.agreeing <= part.hosts, "{} counts more hosts than it has", path.display());
        (all.machines, all.hosts) = (all.machines + part.machines, all.hosts + part.hosts);
        (all.agreeing, all.reconnects) = (all.agreeing + part.agreeing, all.reconnects + part.reconnects);
        all.digests.extend(part.digests);
        all.latencies.add(&part.latencies);
    }
    Ok(all.report())
}

impl MachineTotals {
    fn report(self) -> Figures {
        let mut figures = Figures::new(format!("{} hosts; machines: {}", self.hosts, self.machines));
        figures.converged(self.agreeing, self.hosts);
        figures.add("contents", "Different contents at the end", self.digests.len() as f64, "");
        figures.add("reconnects", "Reconnects", self.reconnects as f64, "");
        figures.add("timed_updates", "Timed updates", self.latencies.samples() as f64, "");
        figures.latency("latency", "  Latency", &self.latencies);
        figures.data("part", self);
        figures
    }
}
