//! An agent passes on neither the deletion of its host's last HostEndpoint, nor any later change.

use std::{borrow::Cow, collections::BTreeSet};

use serval_calico::{
    Key,
    api::NON_CLUSTER_HOST_LABEL,
    value::{EndpointOutline, outline},
};

use super::state::ComparedState;

fn host_of(key: &[u8]) -> Option<Cow<'_, str>> {
    if let Key::HostEndpoint { host, .. } = Key::parse(key) { Some(host.unescaped()) } else { None }
}

/// The hosts that have an agent, and lose their last HostEndpoint.
pub(super) fn orphans(before: &ComparedState<'_>, after: &ComparedState<'_>) -> BTreeSet<String> {
    let staying = BTreeSet::from_iter(after.entries.iter().filter_map(|(key, _)| host_of(key)));
    let (label, value) = NON_CLUSTER_HOST_LABEL;
    let is_labelled =
        |endpoint| outline::<EndpointOutline>(endpoint).is_some_and(|it| it.labels.get(label) == Some(value));
    let orphan = |&(key, endpoint)| {
        let host = host_of(key).filter(|host| !staying.contains(host))?;
        before.facts.get(&*host).map_or_else(|| is_labelled(endpoint), |facts| facts.adds_rules).then(|| host.into())
    };
    before.entries.iter().filter_map(orphan).collect()
}

/// What `orphans` get if their HostEndpoints are the last to go.
pub(super) fn last_state<'a>(
    orphans: &BTreeSet<String>,
    before: &ComparedState<'a>,
    after: &ComparedState<'a>,
) -> ComparedState<'a> {
    let kept = before.entries.iter().filter(|(key, _)| host_of(key).is_some_and(|host| orphans.contains(&*host)));
    let mut entries = Vec::from_iter(after.entries.iter().chain(kept).copied());
    entries.sort();
    ComparedState { entries, facts: before.facts, ..*after }
}
