//! Notes the policy that Felix is given, whenever the host's rules change.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serval_explain::HostFacts;
use serval_report::Fault;
use tokio::{sync::Notify, time::timeout};

use super::{
    export::LogExporter,
    judging::{GivenPolicy, MAX_REVISIONS},
};
use crate::daemon::health::HostHealth;

/// For the writer of the stored copy to say whether a change concerns the host.
const LOOK_PATIENCE: Duration = Duration::from_millis(500);
/// With one of these, the kernel may have older rules than Felix was given.
const LAGGING: [Fault; 5] =
    [Fault::RulesOutdated, Fault::SecondBackend, Fault::FelixDown, Fault::FelixBehind, Fault::FelixRestarting];

pub struct PolicyWatch {
    pub(super) health: Arc<HostHealth>,
    /// Only a host that has a policy to watch has a gateway to send to.
    pub logs: Arc<LogExporter>,
    /// The latest since they were last taken.
    noted: Mutex<VecDeque<GivenPolicy>>,
    pub(super) changed: Notify,
}

impl PolicyWatch {
    pub fn new(health: Arc<HostHealth>) -> Arc<Self> {
        let logs = LogExporter::new(health.agent.clone());
        Arc::new(Self { health, logs, noted: Mutex::default(), changed: Notify::new() })
    }

    /// A view of the store takes no copying, so this may share a thread with policy.
    pub async fn run(self: Arc<Self>) -> Infallible {
        let mut changes = self.health.agent.policy.rule_changes();
        while changes.changed().await.is_ok() {
            let given = self.given();
            let mut noted = self.noted.lock();
            noted.push_back(given);
            if noted.len() > MAX_REVISIONS {
                noted.pop_front();
            }
            self.changed.notify_one();
        }
        std::future::pending().await
    }

    pub fn given(&self) -> GivenPolicy {
        let policy = &self.health.agent.policy;
        let (view, rules, rule_changes) = policy.snapshot();
        let mut network = self.health.report().network;
        // A flow says itself where it was sent.
        network.iter_mut().for_each(|network| network.translations.clear());
        let facts = HostFacts { network, adds_rules: true, ..rules.facts.clone() };
        GivenPolicy { view, host: policy.wanted().host, rules, facts, rule_changes, at: Instant::now() }
    }

    /// The changes of rules since the last call, and then what Felix has now.
    pub(super) fn take(&self) -> (VecDeque<GivenPolicy>, GivenPolicy) {
        let noted = std::mem::take(&mut *self.noted.lock());
        (noted, self.given())
    }

    /// A number that rises with each change that concerns the host, such as a pod that a rule selects. `None` if it cannot
    /// be had in time. If the store `has_changed`, the number takes in all changes up to this call.
    pub(super) async fn version(&self, has_changed: bool) -> Option<u64> {
        let policy = &self.health.agent.policy;
        match has_changed {
            true => timeout(LOOK_PATIENCE, policy.store_now()).await.ok().map(|found| found.version),
            false => Some(policy.findings().borrow().version),
        }
    }

    /// Whether the kernel may have rules of Felix's that are older than its policy.
    pub(super) fn is_lagging(&self) -> bool {
        let report = self.health.report();
        let faults = report.faults.unwrap_or_default();
        report.diverges.is_some()
            && !faults.contains(Fault::RulesMissing)
            && LAGGING.into_iter().any(|fault| faults.contains(fault))
    }
}
