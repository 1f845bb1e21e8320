//! Spreading hosts over replicas after a scale-up. Replicas ask each other's health port, and need no cluster.

mod load;
mod peers;
mod plan;

use std::{convert::Infallible, sync::Arc, time::Duration};

pub use load::LoadMeter;
use plan::SheddingPlan;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::{
    fanout::{Mail, Mailboxes},
    metrics::Metrics,
};

/// The hosts of a round are shed over its first half, so they have landed when the next one counts them.
const ROUND: Duration = Duration::from_secs(5);

pub async fn run(
    names: Vec<(String, u16)>,
    meter: LoadMeter,
    mailboxes: Mailboxes,
    metrics: Arc<Metrics>,
) -> Infallible {
    let mut plan = SheddingPlan::default();
    loop {
        sleep(ROUND.mul_f64(rand::random_range(0.8..1.2))).await;
        let peers = peers::ask_all(&names, meter.replica).await;
        let own = meter.read();
        metrics.peers.set(peers.iter().filter(|peer| peer.replica != own.replica).count() as i64);
        let had_given_up = plan.has_given_up();
        let count = plan.round(own, &peers);
        if plan.has_given_up() && !had_given_up {
            warn!("stopped rebalancing until the replicas change: the load balancer sends shed hosts back");
        }
        if count > 0 && !meter.health.draining.is_cancelled() {
            info!(count, streams = own.streams, "shedding hosts to replicas with more room");
            let share = count as f64 / own.streams as f64;
            mailboxes.send_to_all(|| Mail::Shed { share, within: ROUND / 2 }).await;
        }
    }
}
