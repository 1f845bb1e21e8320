//! Leader election on a Lease. Clocks are never compared: a lease expires when we have seen it unchanged for too long.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{self as coordination, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use serval_k8s::{
    Editable,
    api::{Api, ApiFailure, Verb},
    kinds::{self, ObjectKey},
};
use serval_plan::names;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{info, warn};

use crate::retry;

/// How long a standby waits for a silent leader.
const DURATION: Duration = Duration::from_secs(15);
/// How long a leader goes on without a renewal. The rest of [`DURATION`] is for its last writes to land.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
/// Between renewals, and between a standby's looks.
const PERIOD: Duration = Duration::from_secs(2);

/// [`PERIOD`] less up to a quarter, so that two processes do not stay in step.
fn period() -> Duration {
    PERIOD.mul_f64(rand::random_range(0.75..=1.0))
}

pub struct LeaderElection {
    api: Api,
    /// Whether the last look at the Lease worked.
    pub is_reachable: watch::Sender<bool>,
    key: ObjectKey,
    identity: String,
    /// The lease's spec as last read.
    seen: Option<LeaseSpec>,
    /// Since when it has been that.
    seen_since: Instant,
    /// When the last successful claim was sent.
    renewed: Option<Instant>,
    /// The version of the Lease that this process wrote last.
    written: Option<String>,
    interrupted: watch::Sender<()>,
}

impl LeaderElection {
    pub fn new(api: Api) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let identity = format!("{}_{:016x}", host.trim(), rand::random::<u64>());
        info!("campaigning as {identity}");
        let key = kinds::LEASE.within(names::SYSTEM_NAMESPACE, names::CONTROLLER);
        Self {
            api,
            is_reachable: watch::Sender::default(),
            key,
            identity,
            seen: None,
            seen_since: Instant::now(),
            renewed: None,
            written: None,
            interrupted: watch::Sender::default(),
        }
    }

    /// Tells of each renewal that follows a failed one, or that found another Lease than this process had left. No
    /// restore of the datastore is quick enough to avoid both.
    pub fn interruptions(&self) -> watch::Receiver<()> {
        self.interrupted.subscribe()
    }

    pub async fn acquire(&mut self) {
        let mut backoff = retry::backoff();
        loop {
            let pause = match self.claim().await {
                Ok(true) => return,
                Ok(false) => {
                    backoff.reset();
                    period()
                }
                Err(_) => backoff.pause(None).clamp(period(), RENEW_DEADLINE),
            };
            sleep(pause).await;
        }
    }

    /// Renews, and returns once this process must stop writing.
    pub async fn hold(&mut self) {
        while let Some(deadline) = self.renewed.map(|renewed| renewed + RENEW_DEADLINE) {
            let renewal = async {
                sleep(period()).await;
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
            let mut lease = self.read().await.ok()??;
            let holder = lease.spec.as_mut()?.holder_identity.as_mut().filter(|holder| **holder == self.identity)?;
            holder.clear();
            self.api.write(Verb::Replace, &self.key, &lease).await.ok()
        };
        if self.renewed.is_some() {
            let _ = timeout(PERIOD, release).await;
        }
    }

    /// Takes or renews the lease. False when another process has it.
    async fn claim(&mut self) -> Result<bool, ApiFailure> {
        let claimed = self.try_claim().await;
        let is_reachable = matches!(claimed, Ok(_) | Err(ApiFailure { code: Some(409), .. }));
        self.is_reachable.send_replace(is_reachable);
        if let (Err(failure), false) = (&claimed, is_reachable) {
            warn!("cannot claim {}: {}", self.key, failure.message);
        }
        claimed
    }

    async fn read(&self) -> Result<Option<Editable<coordination::Lease>>, ApiFailure> {
        self.api.get(&self.key).await
    }

    async fn try_claim(&mut self) -> Result<bool, ApiFailure> {
        let written = self.written.take();
        let stored = self.read().await?;
        let verb = if stored.is_some() { Verb::Replace } else { Verb::Create };
        let mut lease = stored.unwrap_or_default();
        // A deleted lease is not a released one: its holder may not know yet, so it keeps its time.
        if verb == Verb::Replace && self.seen != lease.spec {
            self.seen.clone_from(&lease.spec);
            self.seen_since = Instant::now();
        }
        let holder = self.seen.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default();
        if !holder.is_empty() && holder != self.identity && self.seen_since.elapsed() < DURATION {
            return Ok(false);
        }

        let sent = Instant::now();
        let now = MicroTime(Timestamp::now());
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            spec.acquire_time = Some(now.clone());
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        spec.renew_time = Some(now);
        self.written = self.api.write(verb, &self.key, &self.key.object(&lease)).await?.metadata.resource_version;
        if written != lease.metadata.resource_version {
            self.interrupted.send_replace(());
        }
        self.renewed = Some(sent);
        Ok(true)
    }
}
