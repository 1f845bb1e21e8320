//! Compares, then writes.
//!
//! Writes run side by side and no pass waits for one, so an API that is down or hangs delays only its own objects.
//! Each names the version that it was decided on, so none lands on an object that has changed hands since.

use std::{collections::HashMap, time::Instant};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        autoscaling::v1::{Scale, ScaleSpec},
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Preconditions},
};
use serde::Serialize;
use serval_k8s::{
    api::{Api, ApiFailure, Verb},
    event::EventText,
    kinds::{self, Kind, ObjectKey},
    object::{self, Object},
};
use serval_plan::{Child, Problem, ProblemReason, names};
use tracing::{info, warn};

use crate::{
    ownership,
    write_history::{Damage, Version, WriteHistory},
};

/// Beyond this many writes in flight, events are only logged.
const MAX_IN_FLIGHT: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Subresource {
    Object,
    Scale,
    Status,
}

/// One write that may be needed.
struct PlannedWrite {
    slot: (ObjectKey, Subresource),
    verb: Verb,
    write_as: Kind,
    /// `None` for a deletion.
    wanted: Option<Object>,
    version: Version,
}

pub struct FinishedWrite(Option<(PlannedWrite, Result<Object, ApiFailure>)>);

/// What one pass found out.
#[derive(Default)]
pub struct PassOutcome {
    pub problems: Vec<Problem>,
    /// Some write's result is not known yet, and is due at once.
    pub unsettled: bool,
    pub wake_at: Option<Instant>,
}

impl PassOutcome {
    pub fn wake(&mut self, at: Option<Instant>) {
        self.wake_at = self.wake_at.into_iter().chain(at).min();
    }
}

pub struct ObjectWriter {
    api: Api,
    histories: HashMap<(ObjectKey, Subresource), WriteHistory>,
    in_flight: FuturesUnordered<BoxFuture<'static, FinishedWrite>>,
    /// The NonClusterHost's uid.
    parent: Option<String>,
    generation: Option<i64>,
    pub outcome: PassOutcome,
}

impl ObjectWriter {
    pub fn new(api: Api) -> Self {
        Self {
            api,
            histories: HashMap::new(),
            in_flight: FuturesUnordered::new(),
            parent: None,
            generation: None,
            outcome: PassOutcome::default(),
        }
    }

    /// Starts a pass. A new NonClusterHost starts with a clean record.
    pub fn begin(&mut self, parent: Option<&Object>) {
        let uid = parent.and_then(|parent| parent.metadata.uid.clone());
        if self.parent != uid {
            self.histories.retain(|_, entry| entry.in_flight);
        }
        // An edit may be the cure for a failing write, and its author is waiting.
        let generation = parent.and_then(|parent| parent.metadata.generation);
        if self.generation != generation {
            self.histories.values_mut().for_each(WriteHistory::resume);
        }
        self.parent = uid;
        self.generation = generation;
        self.outcome = PassOutcome::default();
    }

    /// Brings `stored`, which is ours, to what the plan wants.
    pub fn converge(&mut self, Child { key, write_as, object }: Child, stored: Option<&Object>) {
        let is_policy = kinds::POLICIES.contains(&key.kind);
        let slot = (key, Subresource::Object);
        let entry = self.histories.entry(slot.clone()).or_default();
        let (verb, is_done) = match (&object, stored) {
            // A finalizer is at work, and the watch will tell when it is done.
            (_, Some(stored)) if stored.metadata.deletion_timestamp.is_some() => return,
            (None, stored) => (Verb::Delete, stored.is_none()),
            // Calico's API server cannot create by apply, and a policy must not keep what others add to it.
            (Some(_), None) if is_policy => (Verb::Create, false),
            (Some(wanted), Some(stored)) if is_policy => (Verb::Replace, ownership::same_policy(stored, wanted)),
            (Some(_), stored) => {
                let is_untouched =
                    stored.is_some_and(|stored| ownership::applied_fields(stored) == entry.fields.as_ref());
                (Verb::Apply, is_untouched && entry.wanted == object)
            }
        };
        let version = stored.and_then(|stored| stored.metadata.resource_version.clone());
        self.submit(PlannedWrite { slot, verb, write_as, wanted: object, version }, is_done);
    }

    pub fn scale(&mut self, key: &ObjectKey, stored: &Deployment, replicas: i64) {
        let replicas = i32::try_from(replicas).ok();
        let metadata = ObjectMeta { uid: stored.metadata.uid.clone(), ..Default::default() };
        let write = PlannedWrite {
            slot: (key.clone(), Subresource::Scale),
            verb: Verb::Scale,
            write_as: key.kind,
            wanted: Some(object::untyped(&Scale { metadata, spec: Some(ScaleSpec { replicas }), status: None })),
            version: stored.metadata.resource_version.clone(),
        };
        self.submit(write, stored.spec.as_ref().and_then(|spec| spec.replicas) == replicas);
    }

    pub fn publish(&mut self, key: &ObjectKey, stored: &Object, status: &impl Serialize) {
        let status = object::to_json(status);
        let is_done = stored.data.get("status") == Some(&status);
        let mut body = key.object(stored);
        body.data["status"] = status;
        let write = PlannedWrite {
            slot: (key.clone(), Subresource::Status),
            verb: Verb::Status,
            write_as: key.kind,
            wanted: Some(body),
            version: stored.metadata.resource_version.clone(),
        };
        self.submit(write, is_done);
    }

    fn submit(&mut self, write: PlannedWrite, is_done: bool) {
        let now = Instant::now();
        let (key, part) = &write.slot;
        let entry = self.histories.entry(write.slot.clone()).or_default();
        let outdated = entry.outdated_until(&write.version, now);
        let is_known = !entry.in_flight && outdated.is_none();
        if is_known && is_done {
            entry.settle();
            entry.wanted.clone_from(&write.wanted);
        }
        let paused = entry.paused_until(now).filter(|_| !is_done);
        let contest = entry.contest(now).filter(|_| write.wanted.is_some());
        for at in [outdated, paused, contest.map(|(_, lapses)| lapses)] {
            self.outcome.wake(at);
        }
        if let Some((damage, _)) = contest {
            let (what, remedy) = match (part, damage) {
                (Subresource::Scale, _) => ("scaling", "stop it, or set spec.scaling.enabled to false"),
                (_, Damage::Edited) => ("changing", "stop it, and make the change in the NonClusterHost"),
                (_, Damage::Deleted) => ("deleting", "find it in the audit log and stop it"),
            };
            let message = format!("something keeps {what} {key}: {remedy}");
            self.outcome.problems.push(ProblemReason::ResourceKeepsChanging.because(message));
        }
        let reason = if *part == Subresource::Scale {
            ProblemReason::ResourceScalingError
        } else {
            ProblemReason::ResourceUpdateError
        };
        self.outcome.problems.extend(entry.error.iter().map(|error| reason.because(error)));

        let is_due = is_known && !is_done && paused.is_none();
        let may_hang = entry.error.is_some() || write.write_as != key.kind;
        self.outcome.unsettled |= (is_due || !is_known) && !may_hang;
        if is_due {
            entry.in_flight = true;
            let api = self.api.clone();
            self.in_flight.push(Box::pin(async move {
                let answer = send(&api, &write).await;
                FinishedWrite(Some((write, answer)))
            }));
        }
    }

    /// Drives the writes in flight until one ends.
    pub async fn next(&mut self) -> FinishedWrite {
        match self.in_flight.next().await {
            Some(finished) => finished,
            None => std::future::pending().await,
        }
    }

    pub fn record(&mut self, finished: FinishedWrite) {
        let Some((PlannedWrite { slot, verb, wanted, version, .. }, answer)) = finished.0 else { return };
        let now = Instant::now();
        let entry = self.histories.entry(slot.clone()).or_default();
        entry.in_flight = false;
        let (key, part) = slot;
        let stored = match answer {
            Ok(stored) => stored,
            Err(ApiFailure { code, message }) => {
                let action = match verb {
                    Verb::Delete => "delete",
                    Verb::Scale => "scale",
                    Verb::Status => "write the status of",
                    _ => "write",
                };
                let error = format!("cannot {action} {key}: {message}");
                if code == Some(409) || (code == Some(404) && version.is_some()) {
                    entry.lost_race(version, error, now);
                } else {
                    entry.failed(error, now);
                }
                return entry.error.iter().for_each(|error| warn!("{error}"));
            }
        };

        entry.settle();
        let before = std::mem::replace(&mut entry.wanted, wanted);
        entry.fields = ownership::applied_fields(&stored).cloned();
        if verb != Verb::Delete && stored.metadata.resource_version == version {
            return;
        }
        let repaired = match &before {
            Some(_) if version.is_none() => Some(Damage::Deleted),
            Some(_) if part != Subresource::Status && before == entry.wanted => Some(Damage::Edited),
            _ => None,
        };
        let is_new = version.is_none();
        entry.changed(version, repaired, now);
        match verb {
            Verb::Status => {}
            Verb::Delete => self.event("Normal", "Deleted", format!("deleted {key}")),
            Verb::Scale => {
                let replicas = object::parse::<Scale>(&stored).ok().and_then(|scale| scale.spec?.replicas).unwrap_or(0);
                self.event("Normal", "Scaled", format!("scaled {key} to {replicas} replicas"));
            }
            _ if is_new && repaired.is_some() => self.event("Warning", "Restored", format!("created {key} again")),
            _ if repaired.is_some() => self.event("Warning", "Restored", format!("restored {key}")),
            _ if is_new => self.event("Normal", "Created", format!("created {key}")),
            _ => self.event("Normal", "Updated", format!("updated {key}")),
        }
    }

    /// Logs, and tells `kubectl describe`. An event that cannot be written is not tried again.
    pub fn event(&mut self, severity: &str, reason: &str, note: String) {
        if severity == "Warning" {
            warn!("{note}")
        } else {
            info!("{note}")
        }
        if self.parent.is_none() || self.in_flight.len() >= MAX_IN_FLIGHT {
            return;
        }
        // Kubernetes keeps the events of cluster-scoped objects in this namespace.
        let key = kinds::EVENT.within("default", &format!("{}.{:016x}", names::RESOURCE, rand::random::<u64>()));
        let regarding = kinds::NON_CLUSTER_HOST.named(names::RESOURCE);
        let text = EventText { severity, reason, action: "Reconcile", note: &note };
        let body = key.object(&text.about(&regarding, self.parent.clone(), names::CONTROLLER));
        let api = self.api.clone();
        let sent = async move { api.write(Verb::Create, &key, &body).await };
        self.in_flight.push(Box::pin(sent.map(|answer| {
            answer.err().inspect(|failure| warn!("cannot write an event: {}", failure.message));
            FinishedWrite(None)
        })));
    }
}

async fn send(api: &Api, write: &PlannedWrite) -> Result<Object, ApiFailure> {
    let key = ObjectKey { kind: write.write_as, ..write.slot.0.clone() };
    let Some(mut body) = write.wanted.clone() else {
        return api
            .write(Verb::Delete, &key, &Preconditions { resource_version: write.version.clone(), uid: None })
            .await;
    };
    match write.verb {
        Verb::Create => {}
        // Apply ignores the version when it creates. One that no object has thus makes it create or conflict.
        _ if write.version.is_none() => body.metadata.resource_version = Some("1".into()),
        _ => body.metadata.resource_version = write.version.clone(),
    }
    match api.write(write.verb, &key, &body).await {
        // Apply cannot undo an edit to a list's key, such as a port's number: it would add a second port of that name.
        // A merge patch replaces the list.
        Err(ApiFailure { code: Some(422), .. }) if write.verb == Verb::Apply && write.version.is_some() => {
            let merged = api.write(Verb::Merge, &key, &body).await?;
            body.metadata.resource_version = merged.metadata.resource_version;
            api.write(Verb::Apply, &key, &body).await
        }
        answer => answer,
    }
}
