//! What an answer cannot see, and what it assumes instead.

use std::collections::{BTreeMap, HashMap};

use serval_calico::{
    Key, Labels,
    api::NON_CLUSTER_HOST_LABEL,
    value::{EndpointValue, object},
};
use serval_explain::HostFacts;

use crate::HostWarning;

const OTHER_INTERFACES: &str =
    "has no HostEndpoint on * and has not reported its interfaces, so any interface that is not listed is open";
const OTHER_ADDRESSES: &str = "has too many addresses to report, so some are not listed";
const NAT_RULES: &str = "has not reported its NAT rules, so its forwarded ports are not listed";
const NO_AGENT: &str = "lacks the label hostendpoint.projectcalico.org/type=nonclusterhost, so it is taken to have no \
                        agent, and the failsafe ports of Felix";
const FILES_ALONE: &str = "files alone show no forwarded port, no failsafe that a host sets itself, and no Service";
const NO_PODS: &str = "the files have no Pod, so a rule that would admit or stop pods counts for nothing";

/// What at least one of a host's HostEndpoints is.
#[derive(Default)]
struct EndpointMarks {
    is_everywhere: bool,
    is_labelled: bool,
}

/// Those of `hosts`. `entries` and `facts` are those that were analysed.
pub(crate) fn blind_spots<'e, 'h>(
    hosts: impl IntoIterator<Item = &'h str>,
    entries: impl IntoIterator<Item = (&'e [u8], &'e [u8])>,
    facts: &BTreeMap<String, HostFacts>,
) -> Vec<HostWarning> {
    let mut marks = HashMap::<_, EndpointMarks>::new();
    for (key, value) in entries {
        if let Key::HostEndpoint { host, .. } = Key::parse(key)
            && let Some(endpoint) = object::<EndpointValue<Labels>>(value)
        {
            let marks = marks.entry(host.unescaped()).or_default();
            marks.is_everywhere |= endpoint.interface == "*";
            marks.is_labelled |= endpoint.labels.get(NON_CLUSTER_HOST_LABEL.0) == Some(NON_CLUSTER_HOST_LABEL.1);
        }
    }
    let mut affected = BTreeMap::<&str, Vec<String>>::new();
    for host in hosts {
        let (marks, facts) = (marks.get(host), facts.get(host));
        let ways_in = match facts.map(|facts| &facts.network) {
            Some(Some(network)) => (!network.other_addresses.is_empty()).then_some(OTHER_ADDRESSES),
            _ if marks.is_some_and(|it| !it.is_everywhere) => Some(OTHER_INTERFACES),
            Some(None) => Some(NAT_RULES),
            // That it has reported nothing is said elsewhere.
            None => None,
        };
        let failsafes = (facts.is_none() && marks.is_some_and(|it| !it.is_labelled)).then_some(NO_AGENT);
        for spot in ways_in.into_iter().chain(failsafes) {
            affected.entry(spot).or_default().push(host.to_owned());
        }
    }
    affected.into_iter().map(|(text, hosts)| HostWarning { text: text.to_owned(), hosts }).collect()
}

/// Those of any answer that asks no cluster.
pub fn blind_spots_of_files<'e>(entries: impl IntoIterator<Item = (&'e [u8], &'e [u8])>) -> Vec<HostWarning> {
    let has_pods = entries.into_iter().any(|(key, _)| matches!(Key::parse(key), Key::Workload { .. }));
    [FILES_ALONE].into_iter().chain((!has_pods).then_some(NO_PODS)).map(HostWarning::of_answer).collect()
}
