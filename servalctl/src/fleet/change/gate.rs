//! Holds a step of a change back until the hosts are ready for it.

use std::time::Duration;

use anyhow::{Result, anyhow};
use serval_cli::printable;
use serval_k8s::api::Api;
use tokio::time::{Instant, sleep};

use super::readiness::{NotReady, Requirement, describe};

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// What stands before a step that hosts must be ready for.
#[derive(Debug, clap::Args)]
pub struct ReadinessGate {
    /// How long to wait for hosts that are not ready.
    #[arg(long, env = "SERVAL_READY_TIMEOUT", value_name = "DURATION", default_value = "1m")]
    #[arg(value_parser = serval_cli::duration)]
    timeout: Duration,

    /// Go on although some hosts or join strings are not ready. They may have to be enrolled again.
    #[arg(long, env = "SERVAL_FORCE")]
    pub force: bool,
}

impl ReadinessGate {
    /// Waits until `obstacle` finds none.
    pub async fn pass(&self, obstacle: impl AsyncFn() -> Result<Option<String>>) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        while let Some(found) = obstacle().await? {
            if Instant::now() + LOOK_EVERY > deadline {
                return Err(anyhow!(found).context("nothing was changed"));
            }
            sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    pub async fn await_hosts(&self, api: &Api, namespace: &str, need: &Requirement) -> Result<NotReady> {
        let not_ready = async || need.ask(api, namespace).await;
        if self.force {
            let left = not_ready().await.inspect_err(|error| eprintln!("Warning: {error:#}.")).unwrap_or_default();
            describe(&left).iter().for_each(|line| eprintln!("Warning: left behind: {}.", printable(line)));
            return Ok(left);
        }
        let obstacle = async || {
            let lines = Vec::from_iter(describe(&not_ready().await?).iter().map(|line| printable(line)));
            let advice = "bring them up to date, revoke them, or give --force";
            Ok((!lines.is_empty()).then(|| format!("these are not ready ({}): {advice}", lines.join(" | "))))
        };
        self.pass(obstacle).await.map(|()| NotReady::new())
    }
}
