//! The status of the NonClusterHost, from the plan and from what runs.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use serval_k8s::kinds::{items, text, without_nulls};
use serval_plan::{
    Plan, Problem, Reason,
    resource::{Condition, IoDriver, Mode, Status},
};

/// The rest are in the events and the log.
const MAX_PROBLEMS_SHOWN: usize = 8;
/// The conditions that a TigeraStatus has too. They come first.
const TIGERA_CONDITIONS: usize = 3;

#[derive(Default)]
pub struct Observed {
    /// `None` when the spec is invalid.
    pub mode: Option<Mode>,
    pub deployment: Option<Arc<Value>>,
    pub pods: Vec<Arc<Value>>,
    /// `None` while a replica is being asked for the first time.
    pub drivers: Option<Vec<IoDriver>>,
}

impl Observed {
    fn count(&self, pointer: &str) -> Option<i64> {
        Some(self.deployment.as_ref()?.pointer(pointer).and_then(Value::as_i64).unwrap_or(0))
    }

    /// A rollout that will not finish by itself.
    pub fn problem(&self) -> Option<Problem> {
        let deployment = self.deployment.as_ref()?;
        let waiting = self.pods.iter().map(|pod| &pod["state"]["waiting"]);
        // The kubelet's reasons for a container that is merely starting end in "ing".
        let mut stuck =
            waiting.filter(|waiting| waiting["reason"].as_str().is_some_and(|reason| !reason.ends_with("ing")));
        let is_failure = |condition: &&Value| {
            matches!(
                (text(&condition["type"]), text(&condition["status"])),
                ("ReplicaFailure", "True") | ("Progressing", "False")
            )
        };
        let cause = stuck.next().or(items(&deployment["status"]["conditions"]).iter().find(is_failure))?;
        let (name, reason) = (text(&deployment["metadata"]["name"]), text(&cause["reason"]));
        let detail: String = text(&cause["message"]).chars().take(400).collect();
        Some(Reason::ResourceNotReady.because(format!("a replica of {name} cannot start ({reason}): {detail}")))
    }
}

pub fn of(parent: &Value, plan: &Plan, observed: &Observed) -> Value {
    let before = Status::deserialize(&parent["status"]).unwrap_or_default();
    let (wanted, available) = (observed.count("/spec/replicas"), observed.count("/status/availableReplicas"));
    let replicas = match available.zip(wanted) {
        Some((available, wanted)) => format!("{available} of {wanted} replicas are available"),
        None => "there is no Deployment".to_owned(),
    };
    let is_rolled_out = observed.count("/status/observedGeneration") >= observed.count("/metadata/generation")
        && ["/status/replicas", "/status/updatedReplicas"].iter().all(|field| observed.count(field) == wanted)
        && available == wanted;
    let undecided = plan.conditions.iter().find(|condition| condition.status == "Unknown");
    let progress = (!is_rolled_out).then(|| format!("rolling out: {replicas}"));
    let progress = progress.or(undecided.map(|condition| condition.message.clone()));
    let progress = progress.or(plan.storing.then(|| "storing new keys".to_owned()));
    let messages: Vec<_> =
        plan.problems.iter().take(MAX_PROBLEMS_SHOWN).map(|problem| problem.message.as_str()).collect();

    let reason = |is_well: bool| if is_well { "AllObjectsAvailable" } else { "ResourceNotReady" };
    let is_available = available > Some(0);
    let degraded = plan.problems.first().map_or("AsExpected".to_owned(), |problem| format!("{:?}", problem.reason));
    let mut conditions = vec![
        Condition::new("Available", Some(is_available), reason(is_available), replicas),
        match progress {
            Some(message) => Condition::new("Progressing", Some(true), "ResourceNotReady", message),
            None => Condition::new("Progressing", Some(false), "AsExpected", ""),
        },
        Condition::new("Degraded", Some(!messages.is_empty()), &degraded, messages.join("\n")),
    ];
    conditions.extend_from_slice(&plan.conditions);

    let generation = parent["metadata"]["generation"].as_i64();
    for condition in &mut conditions {
        let unchanged =
            before.conditions.iter().find(|old| old.r#type == condition.r#type && old.status == condition.status);
        condition.last_transition_time =
            unchanged.map_or_else(|| format!("{:.0}", Timestamp::now()), |old| old.last_transition_time.clone());
        condition.observed_generation = generation.unwrap_or_default();
    }
    let mut status = json!(Status {
        observed_generation: generation,
        mode: observed.mode,
        hosts: plan.hosts,
        replicas: wanted,
        ready_replicas: observed.count("/status/readyReplicas"),
        io_drivers: observed.drivers.clone().unwrap_or(before.io_drivers),
        conditions,
    });
    without_nulls(&mut status);
    status
}

pub fn for_tigera(status: &Value) -> Value {
    json!({"conditions": items(&status["conditions"])[..TIGERA_CONDITIONS]})
}
