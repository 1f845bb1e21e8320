//! The objects that people write for Typha, as watches show them.

use std::time::Instant;

use kube::core::NotUsed;
use serde::Deserialize;
use serval_calico::api::CalicoApi;
use serval_explain::Progress;
use serval_k8s::kinds::{self, Kind};
use serval_plan::ReadError;

use super::findings::{DiscardFindings, Doubt, Objects};
use crate::{
    cache::ClusterCache,
    summaries::WrittenObject,
    watch::{WatchQuery, Watchable},
    watches::Watches,
};

/// Objects in one page of a list. A tenant can make each as large as etcd allows.
const PAGE: u32 = 20;

/// All that is read of a spec.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StagedSpec {
    staged_action: String,
}

type RuleObject = kube::core::Object<Option<StagedSpec>, NotUsed>;

impl Watchable for RuleObject {}

pub struct CalicoWatches<'a> {
    cache: &'a ClusterCache,
    rules: Watches<RuleObject, WrittenObject>,
}

impl<'a> CalicoWatches<'a> {
    pub fn new(cache: &'a ClusterCache) -> Self {
        let keep = |RuleObject { metadata, spec, .. }| {
            WrittenObject::of(&metadata, spec.is_some_and(|spec| spec.staged_action == "Delete"))
        };
        Self { cache, rules: Watches::new(&cache.source, &[&cache.discards_changed], keep) }
    }

    fn read<V>(&self, kind: Kind, view: impl FnOnce(&Objects) -> V) -> Result<V, ReadError> {
        if !kinds::HOST_ENDPOINTS.contains(&kind) {
            return self.rules.read(WatchQuery::all(kind, None, PAGE), view);
        }
        self.cache
            .endpoints(kind, |all| view(&all.iter().map(|(name, it)| (name.clone(), it.written.clone())).collect()))
    }

    pub fn has_endpoints(&self, calico: Option<CalicoApi>) -> bool {
        calico.is_some_and(|it| {
            self.cache.endpoints(kinds::stored(it, kinds::HOST_ENDPOINTS), |all| !all.is_empty()) == Ok(true)
        })
    }

    /// Compares every kind that can be read with what a replica has. What is known of another kind stays as it is.
    pub fn weigh(
        &self,
        calico: Option<CalicoApi>,
        findings: &mut DiscardFindings,
        progress: Option<&Progress>,
    ) -> Doubt {
        let Some(calico) = calico else { return Doubt::None };
        let mut doubt = Doubt::None;
        for versions in kinds::RULES.into_iter().chain(kinds::STAGED_POLICIES).chain([kinds::HOST_ENDPOINTS]) {
            let kind = kinds::stored(calico, versions);
            let mut weigh = |objects: &Objects| findings.weigh(kind.name, objects, progress, Instant::now());
            doubt = doubt.max(match self.read(kind, &mut weigh) {
                Err(ReadError::Unserved) => weigh(&Objects::new()),
                weighed => weighed.unwrap_or(Doubt::None),
            });
        }
        // After a migration, this ends the watches of the other API group.
        self.rules.sweep();
        doubt
    }
}
