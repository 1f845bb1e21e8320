//! What a plan holds: the objects that should exist, and why any are left out.

use serde::Serialize;
use serval_calico::api::CalicoApi;
use serval_enrollment::{DeniedConnections, LoggedFlows};
use serval_k8s::{
    kinds::{Kind, ObjectKey},
    object::Object,
};

use crate::resource::StatusCondition;

/// The reasons of a Degraded condition. Where the operator has one with the same meaning, the name is its.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProblemReason {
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
    HostsNeedWholeStream,
    FlowLogsUndeliverable,
}

/// Something that a person must mend. They sort with causes before their likely effects.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub reason: ProblemReason,
    pub message: String,
}

/// Why a part of the plan is left out.
#[derive(Debug, Clone)]
pub enum Obstacle {
    /// An input is still being read.
    Reading,
    /// It builds on an object of this plan that is not stored yet.
    Storing,
    Problem(Problem),
}

impl ProblemReason {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { reason: self, message: message.into() }
    }

    pub(super) fn obstacle(self, message: impl Into<String>) -> Obstacle {
        Obstacle::Problem(self.because(message))
    }
}

#[derive(Debug, Clone)]
pub struct Child {
    pub key: ObjectKey,
    /// Differs from the key's kind for a policy, which is read from Calico's storage but written through its API.
    pub write_as: Kind,
    /// `None` when the object should not exist.
    pub object: Option<Object>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub children: Vec<Child>,
    pub problems: Vec<Problem>,
    /// The conditions beyond Available, Progressing and Degraded.
    pub conditions: Vec<StatusCondition>,
    pub hosts: Option<i64>,
    /// Where HostEndpoints are read and written.
    pub calico: Option<CalicoApi>,
    /// The hash of the directions for hosts, once those are stored.
    pub directions: Option<String>,
    /// What hosts should log. `None` without a valid resource.
    pub logged_flows: Option<LoggedFlows>,
    /// `None` without a valid resource.
    pub denied_connections: Option<DeniedConnections>,
    /// Whether hosts' certificate requests are ours to answer.
    pub signs: bool,
    /// Whether the replicas send the whole stream and the resource names no scope, so that the hosts must be looked at.
    pub moves_to_scopes: bool,
    /// Some input is still being read, so the plan is not the whole story.
    pub reading: bool,
    /// Another plan will follow once this one's keys are stored.
    pub storing: bool,
}

impl Plan {
    /// Notes why a step has no result.
    pub fn attempt<T>(&mut self, step: Result<T, Obstacle>) -> Option<T> {
        match step {
            Ok(value) => return Some(value),
            Err(Obstacle::Reading) => self.reading = true,
            Err(Obstacle::Storing) => self.storing = true,
            Err(Obstacle::Problem(problem)) if self.problems.contains(&problem) => {}
            Err(Obstacle::Problem(problem)) => self.problems.push(problem),
        }
        None
    }

    pub fn want(&mut self, key: ObjectKey, body: &impl Serialize) {
        self.children.push(Child { object: Some(key.object(body)), write_as: key.kind, key });
    }

    pub fn remove(&mut self, key: ObjectKey) {
        self.children.push(Child { object: None, write_as: key.kind, key });
    }
}
