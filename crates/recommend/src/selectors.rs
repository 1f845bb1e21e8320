//! The selectors that pick hosts and pods, and nothing else.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use serval_calico::api::{NON_CLUSTER_HOST_LABEL, OWN_PREFIX};
use serval_enrollment::{FLOATING_LABEL_PREFIX, FORWARDING_LABEL};
use serval_flows::FlowPeer;

pub(crate) type LabelMap = BTreeMap<String, String>;

/// The values that one test of a policy's selector lists.
const MAX_VALUES: usize = 8;
/// The labels that say what a pod is for, and that outlast a rollout.
const WORKLOAD_LABELS: [&str; 10] = [
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
    "app",
    "k8s-app",
    "component",
    "name",
    "role",
    "run",
    "tier",
];
const ACCOUNT_LABEL: &str = "projectcalico.org/serviceaccount";

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PodIdentity {
    pub(crate) workload: Arc<PodWorkload>,
    /// `namespace/name`.
    pub(crate) name: String,
}

/// A pod, and those that take its place.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PodWorkload {
    pub(crate) namespace: String,
    pub(crate) tests: Vec<SelectorTerm>,
}

/// One test of a label.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SelectorTerm {
    pub(crate) key: String,
    /// None, in a negated test, stands for any.
    pub(crate) values: BTreeSet<String>,
    pub(crate) is_negated: bool,
}

/// Whether Kubernetes would take it. Any other could end its quotes, and Calico's annotation can hold anything.
fn is_plain(key: &str, value: &str) -> bool {
    let has_only = |text: &str, others: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c));
    key.starts_with(|c: char| c.is_ascii_alphanumeric()) && has_only(key, "-_./") && has_only(value, "-_.")
}

/// Whether a selector may test it. Commands such as `close` change the others, or every host has them.
pub(crate) fn is_usable(key: &str, value: &str) -> bool {
    is_plain(key, value)
        && ![FORWARDING_LABEL, NON_CLUSTER_HOST_LABEL.0].contains(&key)
        && ![FLOATING_LABEL_PREFIX, OWN_PREFIX].iter().any(|prefix| key.starts_with(prefix))
}

pub(crate) fn all_of<'t>(terms: impl IntoIterator<Item = &'t SelectorTerm>) -> String {
    Vec::from_iter(terms.into_iter().map(ToString::to_string)).join(" && ")
}

impl SelectorTerm {
    pub(crate) fn equal(key: &str, value: &str) -> Self {
        Self { key: key.to_owned(), values: [value.to_owned()].into(), is_negated: false }
    }

    /// The test for the value that `labels` have, or for its absence.
    pub(crate) fn as_in(labels: &LabelMap, key: &str) -> Self {
        let values = BTreeSet::from_iter(labels.get(key).cloned());
        Self { key: key.to_owned(), is_negated: values.is_empty(), values }
    }

    /// Nodes and global network sets lack that label.
    pub(crate) fn is_host() -> Self {
        Self::equal(NON_CLUSTER_HOST_LABEL.0, NON_CLUSTER_HOST_LABEL.1)
    }

    pub(crate) fn passes(&self, labels: &LabelMap) -> bool {
        let is_listed = |value| self.values.is_empty() || self.values.contains(value);
        labels.get(&self.key).is_some_and(is_listed) != self.is_negated
    }

    /// The test of one label that all `members` pass, and that as few `others` pass as can be.
    fn between(key: &str, members: &[&LabelMap], others: &[(&str, &LabelMap)]) -> Option<Self> {
        let own = BTreeSet::from_iter(members.iter().filter_map(|labels| labels.get(key)));
        let is_negated = members.iter().any(|labels| !labels.contains_key(key));
        let values = match is_negated && !own.is_empty() {
            true => {
                let theirs = others.iter().filter_map(|(_, labels)| labels.get(key));
                Some(BTreeSet::from_iter(theirs.filter(|value| !own.contains(value)))).filter(|it| !it.is_empty())?
            }
            false => own,
        };
        let can_spell = is_usable(key, "") && values.iter().all(|value| is_usable(key, value));
        (can_spell && values.len() <= MAX_VALUES).then(|| Self {
            key: key.to_owned(),
            values: values.into_iter().cloned().collect(),
            is_negated,
        })
    }
}

/// Adds to `terms` until none of `others` passes. The error has the names of those that no label tells from `members`.
pub(crate) fn separate<'o>(
    mut terms: Vec<SelectorTerm>,
    members: &[&LabelMap],
    others: impl Iterator<Item = (&'o str, &'o LabelMap)>,
) -> Result<Vec<SelectorTerm>, BTreeSet<&'o str>> {
    let is_host = SelectorTerm::is_host();
    let mut others =
        Vec::from_iter(others.filter(|(_, labels)| terms.iter().chain([&is_host]).all(|term| term.passes(labels))));
    while !others.is_empty() {
        let all = members.iter().copied().chain(others.iter().map(|(_, labels)| *labels));
        let keys = BTreeSet::from_iter(all.flat_map(LabelMap::keys));
        let candidates = keys.into_iter().filter_map(|key| SelectorTerm::between(key, members, &others));
        let excluded = |term: &SelectorTerm| others.iter().filter(|(_, labels)| !term.passes(labels)).count();
        let best = candidates.min_by_key(|term| (Reverse(excluded(term)), term.is_negated, term.values.len()));
        let Some(term) = best.filter(|term| excluded(term) > 0) else {
            return Err(others.into_iter().map(|(name, _)| name).collect());
        };
        others.retain(|(_, labels)| term.passes(labels));
        terms.push(term);
    }
    Ok(terms)
}

impl PodIdentity {
    /// A pod with no label that lasts is known by its ServiceAccount. `None` if it has not even that.
    pub(crate) fn of(FlowPeer { name, labels, .. }: FlowPeer) -> Option<Self> {
        let (namespace, _) = name.split_once('/').filter(|(namespace, _)| is_plain("a", namespace))?;
        let test = |key| labels.get(key).filter(|value| is_plain(key, value)).map(|it| SelectorTerm::equal(key, it));
        let mut tests = Vec::from_iter(WORKLOAD_LABELS.into_iter().filter_map(test));
        if tests.is_empty() {
            tests.push(test(ACCOUNT_LABEL)?);
        }
        Some(Self { workload: Arc::new(PodWorkload { namespace: namespace.to_owned(), tests }), name })
    }
}

impl fmt::Display for SelectorTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let values = Vec::from_iter(self.values.iter().map(|value| format!("'{value}'"))).join(", ");
        match (self.values.len(), self.is_negated) {
            (0, _) => write!(f, "!has({key})"),
            (1, false) => write!(f, "{key} == {values}"),
            (1, true) => write!(f, "{key} != {values}"),
            (_, false) => write!(f, "{key} in {{{values}}}"),
            (_, true) => write!(f, "{key} not in {{{values}}}"),
        }
    }
}
