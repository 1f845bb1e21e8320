//! The running controller: one thread that campaigns for the Lease and, while it holds it, reconciles.

mod beacon;
mod cache;
mod discards;
mod drivers;
mod fleet;
mod health;
mod joins;
mod lease;
mod ledger;
mod metrics;
mod ownership;
mod reconcile;
mod replica;
mod retry;
mod signer;
mod status;
mod watch;
mod watches;
mod writer;

use std::{net::IpAddr, sync::Arc};

use anyhow::Result;
use serval_k8s::{api::Api, runtime};
use serval_plan::{names, site::Site};
use tracing::{info, warn};

use self::{lease::Lease, metrics::Metrics, reconcile::Reconciler};

/// Turns the NonClusterHost tigera-secure into a running gateway, and scales it with the number of hosts.
///
/// It reaches the cluster through KUBECONFIG or ~/.kube/config, else as the pod that it runs in.
#[derive(Debug, clap::Parser)]
#[command(name = "serval-controller", version)]
pub struct Settings {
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

pub fn main(mut settings: Settings) -> Result<()> {
    settings.logging.init();
    settings.site.detect_domain(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
    runtime::block_on(serve(settings))
}

async fn serve(settings: Settings) -> Result<()> {
    let stop = runtime::stopped()?;
    let metrics = Arc::new(Metrics::default());
    let counted = metrics.clone();
    let api = Api::connect(names::CONTROLLER).await?.reporting_to(move |write| counted.wrote(write));
    tokio::spawn(health::serve(health::bind(settings.host, settings.health_port).await?, metrics.clone()));

    let mut lease = Lease::new(api.clone(), metrics.reaches_lease.clone());
    let lead = async {
        loop {
            lease.acquire().await;
            info!("holding the lease");
            metrics.leader.set(1);
            let interruptions = lease.interruptions();
            // Biased, and with every write inside the reconciler's future, so that a process that was frozen past
            // its lease writes nothing when it wakes.
            tokio::select! {
                biased;
                () = lease.hold() => warn!("lost the lease; standing by"),
                () = Reconciler::new(api.clone(), &metrics, &settings.site).run(interruptions) => {}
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
