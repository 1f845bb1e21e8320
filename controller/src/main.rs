//! Turns a NonClusterHost into a running gateway, on one thread that campaigns for the Lease and leads while it holds it.
//!
//! The crate `serval-plan` decides what should exist. The leader watches whatever the plan reads and writes the difference.

#![forbid(unsafe_code)]

mod beacon;
mod cache;
mod context;
mod discards;
mod drivers;
mod fleet;
mod health;
mod joins;
mod leader;
mod lease;
mod metrics;
mod ownership;
mod reconcile;
mod retry;
mod scope_move;
mod signer;
mod status;
mod summaries;
mod watch;
mod write_history;
mod writer;

use std::{net::IpAddr, process::ExitCode, sync::Arc};

use anyhow::Result;
use serval_k8s::api::Api;
use serval_plan::{names, site::Site};
use tracing::{info, warn};

use self::{lease::LeaderElection, metrics::Metrics};

/// Turns the NonClusterHost tigera-secure into a running gateway, and scales it with the number of hosts.
///
/// It reaches the cluster through KUBECONFIG or ~/.kube/config, else as the pod that it runs in.
#[derive(Debug, clap::Parser)]
#[command(name = "serval-controller", version)]
struct ControllerSettings {
    #[command(flatten)]
    site: Site,

    /// The address to listen on [default: all interfaces]
    #[arg(long, env = "SERVAL_HOST")]
    host: Option<IpAddr>,

    /// The port of /liveness, /readiness and /metrics.
    #[arg(long, env = "SERVAL_HEALTH_PORT", default_value_t = names::HEALTH_PORT)]
    health_port: u16,

    #[command(flatten)]
    logging: serval_cli::Logging,
}

fn main() -> ExitCode {
    serval_cli::run(|mut settings: ControllerSettings| {
        settings.logging.init();
        settings.site.detect_domain(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
        serval_cli::block_on(serve(settings))
    })
}

async fn serve(settings: ControllerSettings) -> Result<()> {
    let stop = serval_cli::stop_signal()?;
    let metrics = Arc::new(Metrics::default());
    let counted = metrics.clone();
    let api = Api::connect(names::CONTROLLER).await?.reporting_to(move |write| counted.wrote(write));
    let listener = health::bind(settings.host, settings.health_port).await?;
    let mut lease = LeaderElection::new(api.clone());
    tokio::spawn(health::serve(listener, metrics.clone(), lease.is_reachable.subscribe()));

    let lead = async {
        loop {
            lease.acquire().await;
            info!("holding the lease");
            metrics.leader.set(1);
            let interruptions = lease.interruptions();
            // Biased, and with every write inside the leader's future, so that a process that was frozen past
            // its lease writes nothing when it wakes.
            tokio::select! {
                biased;
                () = lease.hold() => warn!("lost the lease; standing by"),
                () = leader::run(&api, &metrics, &settings.site, interruptions) => {}
            }
            metrics.stand_by();
        }
    };
    tokio::select! {
        () = stop => {}
        () = lead => {}
    }
    lease.release().await;
    Ok(())
}
