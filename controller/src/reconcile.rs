//! The leader's main loop. A pass reads the cache, plans, and hands the difference to the writer; it never waits.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::apps::v1::Deployment;
use serval_enrollment::{Directions, FlowLogging};
use serval_k8s::{
    kinds::{self, ObjectKey},
    object::{self, MetadataOnly, Object},
};
use serval_plan::{
    Inputs, Plan, Problem, ProblemReason, ReadError, names,
    resource::ValidSpec,
    scaling::{ScalingRule, Settling},
};
use time::OffsetDateTime;
use tokio::time::{sleep, sleep_until};
use tracing::warn;

use crate::{
    cache::ClusterCache,
    context::LeaderContext,
    drivers::ReplicaDrivers,
    ownership, signer,
    status::{self, ObservedWorkload},
    writer::ObjectWriter,
};

/// Changes come in bursts, and one pass serves a whole burst.
const PACE: Duration = Duration::from_millis(50);
/// Certificates age without any event. Such a pass reads only the cache.
const LONGEST_REST: Duration = Duration::from_secs(3600);

pub struct Reconciler<'a> {
    context: &'a LeaderContext<'a>,
    cache: &'a ClusterCache,
    writer: ObjectWriter,
    drivers: ReplicaDrivers,
    settling: Settling,
    /// The problems that have had their event.
    announced: Vec<Problem>,
    lacks_crd: bool,
    /// The last count that succeeded.
    hosts: u64,
}

impl<'a> Reconciler<'a> {
    pub fn new(context: &'a LeaderContext<'a>) -> Self {
        Self {
            context,
            cache: &context.cache,
            writer: ObjectWriter::new(context.api.clone()),
            drivers: ReplicaDrivers::new(context.cache.changed.clone()),
            settling: Settling::default(),
            announced: Vec::new(),
            lacks_crd: false,
            hosts: 0,
        }
    }

    pub async fn run(mut self) {
        loop {
            let started = Instant::now();
            let result = self.pass(started);
            self.context.metrics.reconciled(result, started.elapsed());
            let wake_at = self.writer.outcome.wake_at.unwrap_or(started + LONGEST_REST).min(started + LONGEST_REST);
            tokio::select! {
                () = self.cache.changed.notified() => {}
                () = sleep_until(wake_at.into()) => {}
                finished = self.writer.next() => self.writer.record(finished),
            }
            let mut pause = std::pin::pin!(sleep(PACE));
            loop {
                tokio::select! {
                    () = &mut pause => break,
                    finished = self.writer.next() => self.writer.record(finished),
                }
            }
        }
    }

    /// Returns the result as the metrics name it.
    fn pass(&mut self, now: Instant) -> &'static str {
        let key = kinds::NON_CLUSTER_HOST.named(names::RESOURCE);
        let found = self.cache.get(&key);
        let lacked_crd = mem::replace(&mut self.lacks_crd, found == Err(ReadError::Unserved));
        if self.lacks_crd && !lacked_crd {
            warn!("the NonClusterHost CRD is missing: apply the output of `servalctl manifests`");
        }
        // While the resource is being deleted, its children are the garbage collector's to delete or to orphan.
        let is_leaving = |parent: &Arc<Object>| parent.metadata.deletion_timestamp.is_some();
        let Some(parent) = found.ok().filter(|parent| !parent.as_ref().is_some_and(is_leaving)) else {
            self.writer.outcome.wake_at = None;
            self.settling = Settling::default();
            return "waiting";
        };
        let parent = parent.as_deref();
        self.writer.begin(parent);

        let checked = parent.map(ValidSpec::new).transpose();
        let mut plan = match &checked {
            Ok(spec) => serval_plan::plan(spec.as_ref(), self.cache, self.context.site, OffsetDateTime::now_utc()),
            Err(error) => {
                Plan { problems: vec![ProblemReason::ResourceValidationError.because(error)], ..Plan::default() }
            }
        };
        let resource = checked.as_ref().ok().and_then(Option::as_ref);
        // A spec that is not valid leaves a running gateway as it is.
        let has_gateway = resource.map_or(parent.is_some(), |spec| spec.mode.has_gateway());
        self.context.outputs.has_gateway.send_replace(has_gateway);
        let tigera_status = self.plan_tigera_status(parent.is_some(), &mut plan);
        self.write_children(parent, &mut plan);
        self.hand_over(&mut plan);
        let observed = self.observe_and_scale(resource, &mut plan, now);
        plan.problems.extend(self.writer.outcome.problems.drain(..).chain(observed.problem()));
        plan.problems.sort();
        plan.problems.dedup();
        self.context.metrics.observe(plan.hosts, !plan.problems.is_empty());

        // A plan that did not get as far as the hosts has not read their watch, which the other loops go on with.
        if !plan.reading && (parent.is_none() || plan.calico.is_some()) {
            self.cache.sweep();
        }
        // Status tells of a generation only once it has been acted on.
        if plan.reading || self.writer.outcome.unsettled {
            return "waiting";
        }
        self.announce(&plan.problems);
        if let Some(parent) = parent {
            let status = status::of(parent, &plan, &observed);
            if let Some((key, stored)) = tigera_status {
                self.writer.publish(&key, &stored, &status::for_tigera(&status));
            }
            self.writer.publish(&key, parent, &status);
        }
        if plan.problems.is_empty() { "success" } else { "degraded" }
    }

    fn hand_over(&mut self, plan: &mut Plan) {
        let outputs = &self.context.outputs;
        // A plan that could not find these out leaves the last answer standing.
        outputs.calico.send_if_modified(|old| plan.calico.is_some_and(|new| old.replace(new) != Some(new)));
        outputs.moves_to_scopes.send_if_modified(|old| mem::replace(old, plan.moves_to_scopes) != *old);
        self.hosts = plan.hosts.map_or(self.hosts, i64::unsigned_abs);
        let announcement = plan.directions.as_ref().map(|hash| Directions::announcement(hash, self.hosts));
        outputs.directions.send_if_modified(|old| announcement.is_some_and(|new| old.replace(new) != *old));
        let is_counted = plan.hosts.is_some() || !plan.reading;
        let logging = plan.logged_flows.filter(|_| is_counted).map(|flows| FlowLogging::for_fleet(flows, self.hosts));
        outputs.flow_logging.send_if_modified(|old| logging.is_some_and(|new| old.replace(new) != Some(new)));
        let denied = plan.denied_connections;
        outputs.denied_connections.send_if_modified(|old| denied.is_some_and(|new| old.replace(new) != Some(new)));
        let joins = plan.read("join strings", self.cache.joins()).unwrap_or_default();
        outputs.joins.send_if_modified(|old| mem::replace(old, joins) != *old);
        let mut requests = None;
        if plan.signs {
            let waiting = plan.read("certificate requests", self.cache.waiting_requests());
            let ca = self.cache.get(&serval_plan::ca_key()).ok().flatten();
            requests = ca.zip(waiting).map(|(ca, names)| signer::SigningQueue { ca, names });
        }
        outputs.requests.send_if_modified(|old| mem::replace(old, requests) != *old);
    }

    /// Returns the TigeraStatus once it exists and is ours.
    fn plan_tigera_status(&self, is_wanted: bool, plan: &mut Plan) -> Option<(ObjectKey, Arc<Object>)> {
        let key = kinds::TIGERA_STATUS.named(names::TIGERA_STATUS);
        let found = self.cache.get(&key);
        match found {
            Err(ReadError::Unserved) => {}
            _ if is_wanted => plan.want(key.clone(), &MetadataOnly::default()),
            _ => plan.remove(key.clone()),
        }
        Some((key, found.ok()?.filter(|stored| ownership::other_owner(stored).is_none())?))
    }

    fn write_children(&mut self, parent: Option<&Object>, plan: &mut Plan) {
        for mut child in mem::take(&mut plan.children) {
            let Some(stored) = plan.read(&child.key, self.cache.get(&child.key)) else { continue };
            if let Some(stored) = &stored {
                if parent.is_none() && !ownership::has_parent(stored) {
                    continue;
                }
                if let Some(owner) = ownership::other_owner(stored) {
                    let problem = ProblemReason::ResourceOwnedElsewhere.because(format!("{} {owner}", child.key));
                    plan.problems.extend(parent.map(|_| problem));
                    continue;
                }
            }
            if let Some(object) = &mut child.object {
                // These outlive the resource, so that deleting and applying it again locks no host out.
                let is_kept = [serval_plan::ca_key(), serval_plan::directions_key()].contains(&child.key);
                ownership::stamp(object, parent.filter(|_| !is_kept));
            }
            self.writer.converge(child, stored.as_deref());
        }
    }

    fn observe_and_scale(&mut self, resource: Option<&ValidSpec>, plan: &mut Plan, now: Instant) -> ObservedWorkload {
        let mode = resource.map(|resource| resource.mode);
        let namespace = &self.context.site.typha_namespace;
        let mut observed = ObservedWorkload { mode, ..ObservedWorkload::default() };
        let mut settling = mem::take(&mut self.settling);
        if let Some(resource) = resource {
            let key = kinds::DEPLOYMENT.within(namespace, resource.mode.workload());
            let found = plan.read(&key, self.cache.get(&key)).flatten();
            let ours = found.filter(|stored| ownership::other_owner(stored).is_none());
            let read = ours.map(|stored| object::parse::<Deployment>(&stored)).transpose();
            observed.deployment = plan.read(&key, read.map_err(ReadError::from)).flatten();
            if let (Some(stored), Some(rule)) = (&observed.deployment, ScalingRule::of(resource)) {
                let current = stored.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1);
                let (replicas, due) = settling.decide(&rule, plan.hosts, current.into(), now);
                self.writer.scale(&key, stored, replicas);
                self.writer.outcome.wake(due);
                self.settling = settling;
            }
            if resource.mode.has_gateway() {
                observed.replicas = plan.read("the gateway's pods", self.cache.replicas(namespace)).unwrap_or_default();
            }
        }
        observed.drivers = self.drivers.of(&observed.replicas);
        observed
    }

    fn announce(&mut self, problems: &[Problem]) {
        for problem in problems.iter().filter(|problem| !self.announced.contains(problem)) {
            self.writer.event("Warning", &format!("{:?}", problem.reason), problem.message.clone());
        }
        self.announced = problems.to_vec();
    }
}
