//! From a NonClusterHost and the objects around it to the objects that should exist.
//!
//! Nothing here does I/O or reads a clock, and but for fresh keys the same inputs give the same plan. An object whose
//! inputs are missing or broken is left out of the plan, and so stays as it is.

mod gateway;
mod keys;
mod legacy;
mod logs;
mod policy;
mod route;
mod typha;
pub mod workload;

use std::sync::Arc;

use serde_json::Value;
use serval_k8s::{
    api::Failure,
    kinds::{self, Key, Kind},
};
use time::OffsetDateTime;

pub use self::keys::ca_key;
use crate::{
    names,
    resource::{Checked, Condition, Mode},
    site::Site,
};

/// The cluster, as far as it is known.
pub trait Inputs {
    fn get(&self, key: &Key) -> Result<Option<Arc<Value>>, Gap>;

    /// How many objects of this kind carry the label of a non-cluster host.
    fn count_hosts(&self, kind: Kind) -> Result<i64, Gap>;
}

/// Why there is no answer. None of these means that the object is absent.
#[derive(Debug, Clone, PartialEq)]
pub enum Gap {
    Pending,
    /// The cluster does not have this kind in this version.
    Unserved,
    Failed(String),
}

/// The reasons of a Degraded condition. Where the operator has one with the same meaning, the name is its.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    ResourceValidationError,
    ResourceOwnedElsewhere,
    ResourceNotFound,
    CertificateError,
    ResourceKeepsChanging,
    ResourceReadError,
    ResourceUpdateError,
    ResourceScalingError,
    ResourceNotReady,
    RouteNotAccepted,
}

/// Something that a person must mend. They sort with causes before their likely effects.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

/// Why a part of the plan is left out.
#[derive(Debug, Clone)]
pub enum Hold {
    /// An input is still being read.
    Reading,
    /// It builds on an object of this plan that is not stored yet.
    Storing,
    Problem(Problem),
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { reason: self, message: message.into() }
    }

    fn hold(self, message: impl Into<String>) -> Hold {
        Hold::Problem(self.because(message))
    }
}

/// For the failure of a list.
impl From<Failure> for Gap {
    fn from(failure: Failure) -> Self {
        if failure.code == Some(404) { Self::Unserved } else { Self::Failed(failure.message) }
    }
}

impl Gap {
    pub fn hold(self, what: impl std::fmt::Display) -> Hold {
        match self {
            Self::Pending => Hold::Reading,
            Self::Unserved => Reason::ResourceNotFound.hold(format!("cannot read {what}: install its CRD")),
            Self::Failed(error) => Reason::ResourceReadError.hold(format!("cannot read {what}: {error}")),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Child {
    pub key: Key,
    /// Differs from the key's kind for a policy, which is read from Calico's storage but written through its API.
    pub write_as: Kind,
    /// `None` when the object should not exist.
    pub object: Option<Value>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub children: Vec<Child>,
    pub problems: Vec<Problem>,
    /// The conditions beyond Available, Progressing and Degraded.
    pub conditions: Vec<Condition>,
    pub hosts: Option<i64>,
    /// Whether hosts' certificate requests are ours to answer.
    pub signs: bool,
    /// Some input is still being read, so the plan is not the whole story.
    pub reading: bool,
    /// Another plan will follow once this one's keys are stored.
    pub storing: bool,
}

impl Plan {
    /// Notes why a step has no result.
    pub fn attempt<T>(&mut self, step: Result<T, Hold>) -> Option<T> {
        match step {
            Ok(value) => return Some(value),
            Err(Hold::Reading) => self.reading = true,
            Err(Hold::Storing) => self.storing = true,
            Err(Hold::Problem(problem)) if self.problems.contains(&problem) => {}
            Err(Hold::Problem(problem)) => self.problems.push(problem),
        }
        None
    }

    pub fn want(&mut self, key: Key, body: Value) {
        self.children.push(Child { object: Some(key.object(body)), write_as: key.kind, key });
    }

    pub fn remove(&mut self, key: Key) {
        self.children.push(Child { object: None, write_as: key.kind, key });
    }
}

/// What should exist for `resource`, or when there is none.
pub fn plan(resource: Option<&Checked>, inputs: &dyn Inputs, site: &Site, now: OffsetDateTime) -> Plan {
    let (cluster, mut plan) = (Cluster { inputs, site, now }, Plan::default());
    let mode = resource.map(Checked::mode);
    if mode != Some(Mode::Gateway) {
        gateway::remove(&cluster, &mut plan);
    }
    if mode != Some(Mode::Legacy) {
        legacy::remove(&cluster, &mut plan);
    }
    let Some(resource) = resource else {
        plan.remove(cluster.key(kinds::CONFIG_MAP, names::CA_BUNDLE));
        return plan;
    };
    match resource.mode() {
        Mode::Gateway => gateway::add(&cluster, resource, &mut plan),
        Mode::Legacy => legacy::add(&cluster, resource, &mut plan),
    }
    plan.hosts = plan.attempt(count_hosts(inputs));
    plan
}

fn count_hosts(inputs: &dyn Inputs) -> Result<i64, Hold> {
    let cause = match first_served(&kinds::HOST_ENDPOINTS, |kind| inputs.count_hosts(kind)) {
        Ok((_, hosts)) => return Ok(hosts),
        Err(Gap::Pending) => return Err(Hold::Reading),
        Err(Gap::Unserved) => "the HostEndpoint CRD is missing; install Calico's CRDs".to_owned(),
        Err(Gap::Failed(error)) => error,
    };
    Err(Reason::ResourceScalingError.hold(format!("cannot count hosts, so the replicas stay as they are: {cause}")))
}

/// Reads from the first of `versions` that the cluster has.
fn first_served<T>(versions: &[Kind], read: impl Fn(Kind) -> Result<T, Gap>) -> Result<(Kind, T), Gap> {
    let mut answers = versions.iter().map(|kind| read(*kind).map(|answer| (*kind, answer)));
    answers.find(|answer| !matches!(answer, Err(Gap::Unserved))).unwrap_or(Err(Gap::Unserved))
}

/// What every part of the plan reads from.
struct Cluster<'a> {
    inputs: &'a dyn Inputs,
    site: &'a Site,
    now: OffsetDateTime,
}

impl Cluster<'_> {
    /// An address in Typha's namespace.
    fn key(&self, kind: Kind, name: &str) -> Key {
        kind.within(&self.site.typha_namespace, name)
    }

    /// An object that may be absent, as may its whole kind.
    fn find(&self, key: &Key) -> Result<Option<Arc<Value>>, Hold> {
        match self.inputs.get(key) {
            Err(Gap::Unserved) => Ok(None),
            found => found.map_err(|gap| gap.hold(key)),
        }
    }

    fn require(&self, key: &Key, remedy: &str) -> Result<Arc<Value>, Hold> {
        self.find(key)?.ok_or_else(|| Reason::ResourceNotFound.hold(format!("{key} does not exist: {remedy}")))
    }
}
