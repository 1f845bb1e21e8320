//! Gives each host its role, and keeps environments and tenants apart within one.

use std::{collections::BTreeSet, fmt, sync::Arc};

use serval_traffic::RoleLabels;

use crate::selectors::{LabelMap, SelectorTerm, is_usable};

/// Hosts that differ in such a label are not each other's stand-ins. A prefix such as `example.com/` is ignored.
const BOUNDARIES: [&str; 10] =
    ["account", "customer", "env", "environment", "org", "owner", "project", "stage", "team", "tenant"];

/// The hosts that have one label, or a part of them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HostRole {
    key: String,
    value: String,
    /// What sets this part apart, if the label's hosts are of several environments, tenants or roles.
    bounds: Vec<SelectorTerm>,
    /// The number of those parts.
    pub(crate) parts: usize,
}

fn is_boundary(key: &str) -> bool {
    BOUNDARIES.iter().any(|word| key.rsplit('/').next().is_some_and(|last| last.eq_ignore_ascii_case(word)))
}

impl HostRole {
    /// All hosts with that label.
    pub(crate) fn new(key: &str, value: &str) -> Self {
        Self { key: key.to_owned(), value: value.to_owned(), bounds: Vec::new(), parts: 1 }
    }

    /// A host has none unless a selector can tell it from a node. Only with `is_dividing` do boundaries count.
    pub(crate) fn of_each(hosts: &[&LabelMap], naming: &RoleLabels, is_dividing: bool) -> Vec<Option<Arc<Self>>> {
        let is_host = SelectorTerm::is_host();
        let named =
            |labels| naming.of_host(labels).filter(|(key, value)| is_usable(key, value) && is_host.passes(labels));
        let named = Vec::from_iter(hosts.iter().copied().map(named));
        let mut roles = vec![None; hosts.len()];
        for (key, value) in BTreeSet::from_iter(named.iter().flatten().copied()) {
            let has_label = |at: &usize| named[*at].is_some() && hosts[*at].get(key).is_some_and(|own| own == value);
            let bearers = Vec::from_iter((0..hosts.len()).filter(has_label));
            let all_keys = bearers.iter().flat_map(|at| hosts[*at].keys()).map(String::as_str);
            let role_keys = bearers.iter().filter_map(|at| Some(named[*at]?.0));
            let mut keys = BTreeSet::from_iter(all_keys.filter(|key| is_dividing && is_boundary(key)).chain(role_keys));
            keys.retain(|key| {
                let values = BTreeSet::from_iter(bearers.iter().map(|at| hosts[*at].get(*key)));
                values.len() > 1 && values.iter().flatten().all(|value| is_usable(key, value))
            });
            let bounds = |at: &usize| Vec::from_iter(keys.iter().map(|key| SelectorTerm::as_in(hosts[*at], key)));
            let parts = BTreeSet::from_iter(bearers.iter().map(bounds)).len();
            for at in bearers.iter().filter(|at| named[**at] == Some((key, value))) {
                roles[*at] = Some(Arc::new(Self { bounds: bounds(at), parts, ..Self::new(key, value) }));
            }
        }
        roles
    }

    /// This part with all the others.
    pub(crate) fn whole(&self) -> Self {
        Self::new(&self.key, &self.value)
    }

    /// The test of the label comes first.
    pub(crate) fn terms(&self) -> Vec<SelectorTerm> {
        [&[SelectorTerm::equal(&self.key, &self.value)], &self.bounds[..]].concat()
    }
}

/// As `-l` takes it.
impl fmt::Display for HostRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)?;
        self.bounds.iter().try_for_each(|SelectorTerm { key, values, .. }| match values.first() {
            Some(value) => write!(f, ",{key}={value}"),
            None => write!(f, ",!{key}"),
        })
    }
}
