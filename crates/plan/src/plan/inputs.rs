//! How a plan reads the cluster.

use std::{collections::BTreeMap, sync::Arc};

use serde::de::{DeserializeOwned, IgnoredAny};
use serval_k8s::{
    api::ApiFailure,
    kinds::{Kind, ObjectKey},
    object::{self, Object},
};
use time::OffsetDateTime;

use super::outcome::{Obstacle, Plan, ProblemReason};
use crate::site::Site;

/// Hosts by their printable names, each with words that follow the name.
pub type HostReasons = BTreeMap<String, &'static str>;

/// The cluster, as far as it is known.
pub trait Inputs {
    fn get(&self, key: &ObjectKey) -> Result<Option<Arc<Object>>, ReadError>;

    /// How many objects of this kind carry the label of a non-cluster host.
    fn count_hosts(&self, kind: Kind) -> Result<i64, ReadError>;

    /// The connected hosts that cannot work from a scope. Only the controller asks the replicas.
    fn hosts_needing_more(&self) -> Result<HostReasons, ReadError> {
        Ok(HostReasons::new())
    }
}

/// Why there is no answer. None of these means that the object is absent.
#[derive(Debug, Clone, PartialEq)]
pub enum ReadError {
    Pending,
    /// The cluster does not have this kind in this version.
    Unserved,
    Failed(String),
}

/// For the failure of a list.
impl From<ApiFailure> for ReadError {
    fn from(failure: ApiFailure) -> Self {
        if failure.code == Some(404) { Self::Unserved } else { Self::Failed(failure.message) }
    }
}

/// For an object that does not have the shape of its kind.
impl From<serde_json::Error> for ReadError {
    fn from(error: serde_json::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl ReadError {
    pub fn obstacle(self, what: impl std::fmt::Display) -> Obstacle {
        match self {
            Self::Pending => Obstacle::Reading,
            Self::Unserved => ProblemReason::ResourceNotFound.obstacle(format!("cannot read {what}: install its CRD")),
            Self::Failed(error) => ProblemReason::ResourceReadError.obstacle(format!("cannot read {what}: {error}")),
        }
    }
}

impl Plan {
    /// As [`Self::attempt`], for the answer to a read of `what`.
    pub fn read<T>(&mut self, what: impl std::fmt::Display, answer: Result<T, ReadError>) -> Option<T> {
        self.attempt(answer.map_err(|error| error.obstacle(what)))
    }
}

/// Reads from the first of `versions` that the cluster has.
pub fn first_served<T>(versions: &[Kind], read: impl Fn(Kind) -> Result<T, ReadError>) -> Result<(Kind, T), ReadError> {
    let mut answers = versions.iter().map(|kind| read(*kind).map(|answer| (*kind, answer)));
    answers.find(|answer| !matches!(answer, Err(ReadError::Unserved))).unwrap_or(Err(ReadError::Unserved))
}

/// What every part of the plan reads from.
pub struct ClusterView<'a> {
    pub inputs: &'a dyn Inputs,
    pub site: &'a Site,
    pub now: OffsetDateTime,
}

impl ClusterView<'_> {
    /// An address in Typha's namespace.
    pub fn key(&self, kind: Kind, name: &str) -> ObjectKey {
        kind.within(&self.site.typha_namespace, name)
    }

    /// An object that may be absent, as may its whole kind.
    pub fn find<T: DeserializeOwned>(&self, key: &ObjectKey) -> Result<Option<T>, Obstacle> {
        let found = match self.inputs.get(key) {
            Ok(Some(found)) => object::parse(&found).map(Some).map_err(ReadError::from),
            Ok(None) | Err(ReadError::Unserved) => Ok(None),
            Err(error) => Err(error),
        };
        found.map_err(|error| error.obstacle(key))
    }

    pub fn has(&self, key: &ObjectKey) -> Result<bool, Obstacle> {
        Ok(self.find::<IgnoredAny>(key)?.is_some())
    }

    pub fn require<T: DeserializeOwned>(&self, key: &ObjectKey, remedy: &str) -> Result<T, Obstacle> {
        self.find(key)?
            .ok_or_else(|| ProblemReason::ResourceNotFound.obstacle(format!("{key} does not exist: {remedy}")))
    }
}
