//! Leader election on a Lease. Clocks are never compared: a lease expires when we have seen it unchanged for too long.

use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use serde_json::{Value, json};
use serval_k8s::{
    api::{Api, Failure, Verb},
    kinds::{self, Key, text},
};
use serval_plan::names;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use super::{backoff, micro_time};

/// How long a standby waits for a silent leader.
const DURATION: Duration = Duration::from_secs(15);
/// How long a leader goes on without a renewal. The rest of [`DURATION`] is for its last writes to land.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
/// Between renewals, and between a standby's looks.
const PERIOD: Duration = Duration::from_secs(2);

pub struct Lease {
    api: Api,
    /// Whether the last look at the Lease worked.
    reachable: Gauge,
    key: Key,
    identity: String,
    /// The lease's spec as last read, and since when it has been that.
    seen: (Value, Instant),
    /// When the last successful claim was sent.
    renewed: Option<Instant>,
}

impl Lease {
    pub fn new(api: Api, reachable: Gauge) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let identity = format!("{}_{:016x}", host.trim(), rand::random::<u64>());
        info!("campaigning as {identity}");
        let key = kinds::LEASE.within(names::SYSTEM_NAMESPACE, names::CONTROLLER);
        Self { api, reachable, key, identity, seen: (Value::Null, Instant::now()), renewed: None }
    }

    pub async fn acquire(&mut self) {
        let mut failures = 0;
        loop {
            failures = match self.claim().await {
                Ok(true) => return,
                Ok(false) => 0,
                Err(_) => failures + 1,
            };
            sleep(backoff(failures).clamp(PERIOD.mul_f64(rand::random_range(0.75..=1.0)), RENEW_DEADLINE)).await;
        }
    }

    /// Renews, and returns once this process must stop writing.
    pub async fn hold(&mut self) {
        while let Some(deadline) = self.renewed.map(|renewed| renewed + RENEW_DEADLINE) {
            let renewal = async {
                sleep(PERIOD.mul_f64(rand::random_range(0.75..=1.0))).await;
                self.claim().await
            };
            let is_lost = tokio::select! {
                biased;
                () = sleep_until(deadline) => true,
                claimed = renewal => matches!(claimed, Ok(false)),
            };
            if is_lost {
                self.renewed = None;
            }
        }
    }

    /// Spares the next leader the wait.
    pub async fn release(&mut self) {
        let release = async {
            let mut lease = self.api.get(&self.key).await.ok()??;
            (lease["spec"]["holderIdentity"] == self.identity).then_some(())?;
            lease["spec"]["holderIdentity"] = json!("");
            self.api.write(Verb::Replace, &self.key, &lease).await.ok()
        };
        if self.renewed.is_some() {
            let _ = timeout(PERIOD, release).await;
        }
    }

    /// Takes or renews the lease. False when another process has it.
    async fn claim(&mut self) -> Result<bool, Failure> {
        let claimed = self.try_claim().await;
        let is_reachable = matches!(claimed, Ok(_) | Err(Failure { code: Some(409), .. }));
        self.reachable.set(is_reachable.into());
        if let (Err(failure), false) = (&claimed, is_reachable) {
            warn!("cannot claim {}: {}", self.key, failure.message);
        }
        claimed
    }

    async fn try_claim(&mut self) -> Result<bool, Failure> {
        let stored = self.api.get(&self.key).await?;
        let verb = if stored.is_some() { Verb::Replace } else { Verb::Create };
        let mut lease = stored.unwrap_or_else(|| self.key.object(json!({})));
        // A deleted lease is not a released one: its holder may not know yet, so it keeps its time.
        if verb == Verb::Replace && self.seen.0 != lease["spec"] {
            self.seen = (lease["spec"].clone(), Instant::now());
        }
        let holder = text(&self.seen.0["holderIdentity"]);
        if !holder.is_empty() && holder != self.identity && self.seen.1.elapsed() < DURATION {
            return Ok(false);
        }

        let (sent, now, spec) = (Instant::now(), micro_time(), &mut lease["spec"]);
        if spec["holderIdentity"] != self.identity {
            spec["leaseTransitions"] = json!(spec["leaseTransitions"].as_i64().map_or(0, |count| count + 1));
            spec["acquireTime"] = json!(now);
        }
        spec["holderIdentity"] = json!(self.identity);
        spec["leaseDurationSeconds"] = json!(DURATION.as_secs());
        spec["renewTime"] = json!(now);
        self.api.write(verb, &self.key, &lease).await?;
        self.renewed = Some(sent);
        Ok(true)
    }
}
