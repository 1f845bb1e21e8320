//! The status of the NonClusterHost, from the plan and from what runs.

use k8s_openapi::{
    api::apps::v1::{Deployment, DeploymentCondition, DeploymentStatus},
    jiff::Timestamp,
};
use serde_json::{Value, json};
use serval_k8s::object::Object;
use serval_plan::{
    Plan, Problem, ProblemReason,
    mode::Mode,
    resource::{IoDriver, NonClusterHostStatus, StatusCondition},
};

use crate::summaries::ReplicaSummary;

/// The rest are in the events and the log.
const MAX_PROBLEMS_SHOWN: usize = 8;
/// What is shown of the kubelet's or the Deployment's own message.
const MAX_DETAIL_CHARS: usize = 400;
/// The conditions that a TigeraStatus has too. They come first.
const TIGERA_CONDITIONS: usize = 3;

#[derive(Default)]
pub struct ObservedWorkload {
    /// `None` when the spec is invalid.
    pub mode: Option<Mode>,
    pub deployment: Option<Deployment>,
    pub replicas: Vec<ReplicaSummary>,
    /// `None` while a replica is being asked for the first time.
    pub drivers: Option<Vec<IoDriver>>,
}

impl ObservedWorkload {
    /// The replicas that the Deployment asks for. `None` without a Deployment.
    fn wanted(&self) -> Option<i64> {
        Some(self.deployment.as_ref()?.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(0).into())
    }

    /// One of the counts in the Deployment's status, which leaves out those that are zero.
    fn count(&self, field: fn(&DeploymentStatus) -> Option<i32>) -> Option<i64> {
        Some(self.deployment.as_ref()?.status.as_ref().and_then(field).unwrap_or(0).into())
    }

    /// Whether there are exactly the wanted replicas, all of them current and available.
    fn is_rolled_out(&self) -> bool {
        let Some(deployment) = &self.deployment else { return true };
        let counts = [
            self.count(|status| status.replicas),
            self.count(|status| status.updated_replicas),
            self.count(|status| status.available_replicas),
        ];
        deployment.status.as_ref().and_then(|status| status.observed_generation) >= deployment.metadata.generation
            && counts == [self.wanted(); 3]
    }

    /// A rollout that will not finish by itself.
    pub fn problem(&self) -> Option<Problem> {
        let deployment = self.deployment.as_ref()?;
        let waiting = self.replicas.iter().filter_map(|replica| replica.container.waiting.as_ref());
        // The kubelet's reasons for a container that is merely starting end in "ing".
        let stuck = waiting.filter(|waiting| waiting.reason.as_ref().is_some_and(|reason| !reason.ends_with("ing")));
        let is_failure = |condition: &&DeploymentCondition| {
            matches!(
                (condition.type_.as_str(), condition.status.as_str()),
                ("ReplicaFailure", "True") | ("Progressing", "False")
            )
        };
        let failures = deployment.status.iter().flat_map(|status| &status.conditions).flatten().filter(is_failure);
        let (reason, message) = stuck
            .map(|waiting| (&waiting.reason, &waiting.message))
            .chain(failures.map(|failure| (&failure.reason, &failure.message)))
            .next()?;
        let [name, reason, message] =
            [&deployment.metadata.name, reason, message].map(|text| text.as_deref().unwrap_or_default());
        let detail: String = message.chars().take(MAX_DETAIL_CHARS).collect();
        Some(ProblemReason::ResourceNotReady.because(format!("a replica of {name} cannot start ({reason}): {detail}")))
    }
}

pub fn of(parent: &Object, plan: &Plan, observed: &ObservedWorkload) -> NonClusterHostStatus {
    let before = NonClusterHostStatus::of(parent);
    let wanted = observed.wanted();
    let available = observed.count(|status| status.available_replicas);
    let replicas = match available.zip(wanted) {
        Some((available, wanted)) => format!("{available} of {wanted} replicas are available"),
        None => "there is no Deployment".to_owned(),
    };
    let undecided = plan.conditions.iter().find(|condition| condition.status == "Unknown");
    let progress = (!observed.is_rolled_out()).then(|| format!("rolling out: {replicas}"));
    let progress = progress.or(undecided.map(|condition| condition.message.clone()));
    let progress = progress.or(plan.storing.then(|| "storing new keys".to_owned()));
    let messages: Vec<_> =
        plan.problems.iter().take(MAX_PROBLEMS_SHOWN).map(|problem| problem.message.as_str()).collect();

    let reason = |is_well: bool| if is_well { "AllObjectsAvailable" } else { "ResourceNotReady" };
    let is_available = available > Some(0);
    let degraded = plan.problems.first().map_or("AsExpected".to_owned(), |problem| format!("{:?}", problem.reason));
    let mut conditions = vec![
        StatusCondition::new("Available", Some(is_available), reason(is_available), replicas),
        match progress {
            Some(message) => StatusCondition::new("Progressing", Some(true), "ResourceNotReady", message),
            None => StatusCondition::new("Progressing", Some(false), "AsExpected", ""),
        },
        StatusCondition::new("Degraded", Some(!messages.is_empty()), &degraded, messages.join("\n")),
    ];
    conditions.extend_from_slice(&plan.conditions);

    let generation = parent.metadata.generation;
    for condition in &mut conditions {
        let unchanged =
            before.conditions.iter().find(|old| old.r#type == condition.r#type && old.status == condition.status);
        condition.last_transition_time =
            unchanged.map_or_else(|| format!("{:.0}", Timestamp::now()), |old| old.last_transition_time.clone());
        condition.observed_generation = generation.unwrap_or_default();
    }
    NonClusterHostStatus {
        observed_generation: generation,
        mode: observed.mode,
        hosts: plan.hosts,
        replicas: wanted,
        ready_replicas: observed.count(|status| status.ready_replicas),
        io_drivers: observed.drivers.clone().unwrap_or(before.io_drivers),
        conditions,
    }
}

/// The status of a TigeraStatus.
pub fn for_tigera(status: &NonClusterHostStatus) -> Value {
    json!({"conditions": status.conditions[..TIGERA_CONDITIONS]})
}
