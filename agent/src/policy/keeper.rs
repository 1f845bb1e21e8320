//! Writes the stored copy: soon after a change that matters, and seldom enough for flash storage.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use serval_protocol::content::Digest;
use tokio::{task::spawn_blocking, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::{Policy, View, file};
use crate::{allowance::Allowance, api, state};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// For any change, such as a pod's new address.
const ROUTINE: Duration = Duration::from_secs(600);
/// For a change of the rules.
const FOR_RULES: Allowance = Allowance::new(6, Duration::from_secs(300));
/// For the loss of the tunnel, after which nothing newer may come for a long time.
const FOR_OUTAGES: Allowance = Allowance::new(3, ROUTINE);
const RETRY: Duration = Duration::from_secs(10);

/// How the stored copy is doing.
#[derive(Debug, Clone, Default)]
pub struct Condition {
    /// When the copy on disk was written, in seconds since 1970. `None` if there is no sound one.
    pub written: Option<i64>,
    /// Why the last write failed.
    pub failure: Option<String>,
    /// By this process.
    pub bytes_written: u64,
}

/// Says when a copy that differs from the store is replaced.
struct Schedule {
    last: Instant,
    for_rules: Allowance,
    for_outages: Allowance,
}

impl Schedule {
    fn new(now: Instant) -> Self {
        Self { last: now, for_rules: FOR_RULES, for_outages: FOR_OUTAGES }
    }

    fn is_due(&mut self, rules_changed: bool, is_cut_off: bool, now: Instant) -> bool {
        let is_due = now >= self.last + ROUTINE
            || (rules_changed && self.for_rules.take(now))
            || (is_cut_off && self.for_outages.take(now));
        if is_due {
            self.last = now;
        }
        is_due
    }
}

pub struct Keeper {
    policy: Arc<Policy>,
    path: PathBuf,
    /// The digest and the hash of the rules of the copy on disk.
    on_disk: Option<(Digest, blake3::Hash)>,
    failed: Option<Instant>,
}

impl Keeper {
    pub(super) fn new(policy: Arc<Policy>, path: PathBuf, restored: Option<&View>) -> Self {
        let on_disk = restored.map(|view| (view.digest, view.rules_hash(&policy.host)));
        Self { policy, path, on_disk, failed: None }
    }

    /// Writes once more after `stop`, so that the next agent starts from what Felix has.
    pub async fn run(mut self, stop: CancellationToken) {
        let mut schedule = Schedule::new(Instant::now());
        while stop.run_until_cancelled(timeout(LOOK_EVERY, self.policy.tunnel_changed.notified())).await.is_some() {
            let Some(view) = self.unwritten() else { continue };
            let is_due = match self.failed {
                Some(failed) => failed.elapsed() >= RETRY,
                None => {
                    let rules_changed =
                        self.on_disk.is_none_or(|(_, rules)| rules != view.rules_hash(&self.policy.host));
                    schedule.is_due(rules_changed, !self.policy.has_tunnel(), Instant::now())
                }
            };
            if is_due {
                self.write(view).await;
            }
        }
        if let Some(view) = self.unwritten() {
            self.write(view).await;
        }
    }

    /// Felix would program nothing from a datastore that is not ready, so the copy from before that stays.
    fn unwritten(&self) -> Option<View> {
        let is_stored =
            |view: &View| self.failed.is_none() && self.on_disk.is_some_and(|(digest, _)| digest == view.digest);
        let is_usable = |view: &View| view.datastore_ready().unwrap_or(self.on_disk.is_none());
        self.policy.view().filter(|view| !is_stored(view) && is_usable(view))
    }

    async fn write(&mut self, view: View) {
        let content = (view.digest, view.rules_hash(&self.policy.host));
        let written = api::now();
        let host = self.policy.host.clone();
        let path = self.path.clone();
        let write = move || -> Result<usize> {
            let bytes = file::encode(&host, written, &view)?;
            state::replace_bytes(&path, &bytes).map(|()| bytes.len())
        };
        let outcome = spawn_blocking(write).await.unwrap_or_else(|panic| Err(panic.into()));
        let mut condition = self.policy.condition();
        match outcome {
            Ok(bytes) => {
                match self.failed.take() {
                    Some(_) => info!(bytes, "the stored copy can be written again"),
                    None => debug!(bytes, "wrote the stored copy"),
                }
                self.on_disk = Some(content);
                let bytes_written = condition.bytes_written + bytes as u64;
                *condition = Condition { written: Some(written), failure: None, bytes_written };
            }
            Err(error) => {
                if self.failed.replace(Instant::now()).is_none() {
                    warn!("the stored copy is old, so a boot without the gateway would apply old policy: {error:#}");
                }
                condition.failure = Some(format!("{error:#}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In the second hour of a store that changes all the time.
    fn writes_in_an_hour(rules_change: bool, tunnel_flaps: bool) -> usize {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let due = (1..=7200)
            .filter(|second| schedule.is_due(rules_change, tunnel_flaps, start + Duration::from_secs(*second)));
        due.filter(|second| *second > 3600).count()
    }

    #[test]
    fn steady_churn_causes_a_bounded_number_of_writes() {
        assert_eq!(writes_in_an_hour(false, false), 6);
        assert_eq!(writes_in_an_hour(true, false), 12);
        assert_eq!(writes_in_an_hour(true, true), 18);
    }

    #[test]
    fn an_outage_is_written_at_once_after_a_burst_of_rules() {
        let now = Instant::now();
        let mut schedule = Schedule::new(now);
        assert!(!schedule.is_due(false, false, now));
        assert_eq!((0..10).filter(|_| schedule.is_due(true, false, now)).count(), 6);
        assert!(schedule.is_due(true, true, now));
    }
}
