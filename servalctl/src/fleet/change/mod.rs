//! Changing the endpoint or the CA under a running fleet. No step that would strand a host is taken unless forced.

mod ca;
mod endpoint;
mod readiness;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serval_cli::printable;
use serval_enrollment::Directions;
use serval_k8s::{
    api::Api,
    kinds,
    object::{Object, config_text},
};
use serval_plan::{
    names,
    resource::{Status, ValidSpec},
    rotation::Rotation,
};
use tokio::time::{Instant, sleep};

pub use self::{
    ca::Ca,
    endpoint::Endpoint,
    readiness::{Laggards, Need, describe},
};

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// What stands before a step that hosts must be ready for.
#[derive(Debug, clap::Args)]
pub struct Gate {
    /// How long to wait for hosts that are not ready.
    #[arg(long, env = "SERVAL_READY_TIMEOUT", value_name = "DURATION", default_value = "1m")]
    #[arg(value_parser = serval_cli::duration)]
    timeout: Duration,

    /// Go on although some hosts or join strings are not ready. They may have to be enrolled again.
    #[arg(long, env = "SERVAL_FORCE")]
    force: bool,
}

impl Gate {
    /// Waits until `obstacle` finds none.
    async fn pass(&self, obstacle: impl AsyncFn() -> Result<Option<String>>) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        while let Some(found) = obstacle().await? {
            if Instant::now() + LOOK_EVERY > deadline {
                return Err(anyhow!(found).context("nothing was changed"));
            }
            sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    async fn await_hosts(&self, api: &Api, namespace: &str, need: &Need) -> Result<Laggards> {
        let laggards = async || need.ask(api, namespace).await;
        if self.force {
            let left = laggards().await.inspect_err(|error| eprintln!("Warning: {error:#}.")).unwrap_or_default();
            describe(&left).iter().for_each(|line| eprintln!("Warning: left behind: {}.", printable(line)));
            return Ok(left);
        }
        let obstacle = async || {
            let lines = Vec::from_iter(describe(&laggards().await?).iter().map(|line| printable(line)));
            let advice = "bring them up to date, revoke them, or give --force";
            Ok((!lines.is_empty()).then(|| format!("these are not ready ({}): {advice}", lines.join(" | "))))
        };
        self.pass(obstacle).await.map(|()| Laggards::new())
    }
}

async fn resource(api: &Api) -> Result<(ValidSpec, Status)> {
    let stored = api.get::<Object>(&kinds::NON_CLUSTER_HOST.named(names::RESOURCE)).await?;
    let stored = stored.context("there is no NonClusterHost")?;
    let spec = ValidSpec::new(&stored).map_err(|error| anyhow!("the NonClusterHost is invalid: {error}"))?;
    Ok((spec, Status::of(&stored)))
}

/// With the ConfigMap that holds them. `None` until the controller has written it.
pub async fn directions(api: &Api) -> Result<Option<(Directions, ConfigMap)>> {
    let Some(map) = api.get::<ConfigMap>(&serval_plan::directions_key()).await? else { return Ok(None) };
    Ok(Some((Directions::parse(config_text(&map, Directions::KEY).unwrap_or_default())?, map)))
}

/// With the Secret that holds it. Both are empty if the CA has never been changed.
async fn rotation(api: &Api) -> Result<(Rotation, Secret)> {
    let Some(secret) = api.get::<Secret>(&Rotation::key()).await? else { return Ok(Default::default()) };
    Ok((Rotation::of(&secret).with_context(|| format!("cannot use {}", Rotation::key()))?, secret))
}
