//! How a plan reads the cluster.

use std::sync::Arc;

use serde::de::{DeserializeOwned, IgnoredAny};
use serval_k8s::{
    api::Failure,
    kinds::{Key, Kind},
    object::{self, Object},
};
use time::OffsetDateTime;

use super::outcome::{Hold, Reason};
use crate::site::Site;

/// The cluster, as far as it is known.
pub trait Inputs {
    fn get(&self, key: &Key) -> Result<Option<Arc<Object>>, Gap>;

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

/// For the failure of a list.
impl From<Failure> for Gap {
    fn from(failure: Failure) -> Self {
        if failure.code == Some(404) { Self::Unserved } else { Self::Failed(failure.message) }
    }
}

/// For an object that does not have the shape of its kind.
impl From<serde_json::Error> for Gap {
    fn from(error: serde_json::Error) -> Self {
        Self::Failed(error.to_string())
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

/// Reads from the first of `versions` that the cluster has.
pub fn first_served<T>(versions: &[Kind], read: impl Fn(Kind) -> Result<T, Gap>) -> Result<(Kind, T), Gap> {
    let mut answers = versions.iter().map(|kind| read(*kind).map(|answer| (*kind, answer)));
    answers.find(|answer| !matches!(answer, Err(Gap::Unserved))).unwrap_or(Err(Gap::Unserved))
}

/// What every part of the plan reads from.
pub struct ClusterView<'a> {
    pub inputs: &'a dyn Inputs,
    pub site: &'a Site,
    pub now: OffsetDateTime,
}

impl ClusterView<'_> {
    /// An address in Typha's namespace.
    pub fn key(&self, kind: Kind, name: &str) -> Key {
        kind.within(&self.site.typha_namespace, name)
    }

    /// An object that may be absent, as may its whole kind.
    pub fn find<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, Hold> {
        let found = match self.inputs.get(key) {
            Ok(Some(found)) => object::parse(&found).map(Some).map_err(Gap::from),
            Ok(None) | Err(Gap::Unserved) => Ok(None),
            Err(gap) => Err(gap),
        };
        found.map_err(|gap| gap.hold(key))
    }

    pub fn has(&self, key: &Key) -> Result<bool, Hold> {
        Ok(self.find::<IgnoredAny>(key)?.is_some())
    }

    pub fn require<T: DeserializeOwned>(&self, key: &Key, remedy: &str) -> Result<T, Hold> {
        self.find(key)?.ok_or_else(|| Reason::ResourceNotFound.hold(format!("{key} does not exist: {remedy}")))
    }
}
