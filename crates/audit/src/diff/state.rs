//! One of the two states of policy that are compared.

use std::collections::BTreeMap;

use serval_calico::{PolicyName, key::POLICY_PREFIX};
use serval_explain::{ClusterPolicy, HostFacts};
use serval_objects::Overlay;

/// All that a verdict goes by, before or after a change.
pub struct ComparedState<'a> {
    /// Typha's keys and values, in the order of the keys.
    pub entries: Vec<(&'a [u8], &'a [u8])>,
    pub facts: &'a BTreeMap<String, HostFacts>,
    /// `Some` takes the staged policies to be enforced, and has the policies whose deletion is staged.
    pub staged: Option<&'a [PolicyName]>,
    /// Where the objects are written. `None` for a cluster as it is.
    pub files: Option<&'a Overlay<'a>>,
}

impl<'a> ComparedState<'a> {
    pub fn of_store(
        entries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>,
        facts: &'a BTreeMap<String, HostFacts>,
    ) -> Self {
        Self { entries: entries.into_iter().collect(), facts, staged: None, files: None }
    }

    pub fn of_files(files: &'a Overlay<'a>, facts: &'a BTreeMap<String, HostFacts>) -> Self {
        Self { files: Some(files), ..Self::of_store(files.entries(), facts) }
    }

    pub(super) fn cluster(&self) -> ClusterPolicy<'a> {
        ClusterPolicy::read(self.entries.iter().copied())
    }

    /// It is empty if there is no such key.
    pub(super) fn value(&self, key: &str) -> &'a [u8] {
        self.entries.binary_search_by_key(&key.as_bytes(), |(key, _)| key).map_or(&[], |at| self.entries[at].1)
    }

    /// Whether the two differ in nothing but policies, tiers and the rules of profiles.
    pub(super) fn has_the_peers_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other]
            .map(|state| state.entries.iter().filter(|(key, _)| !key.starts_with(POLICY_PREFIX.as_bytes())));
        own.eq(others) && self.facts == other.facts
    }

    /// Whether no verdict can differ, however complex the policy is.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.entries == other.entries && self.facts == other.facts && self.staged == other.staged
    }
}
