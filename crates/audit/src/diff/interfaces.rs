//! Only a host knows which interface has an address. Until it reports, its HostEndpoints are believed, before and after alike.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use serval_calico::{
    Key, Labels,
    value::{EndpointValue, object},
};

use super::state::ComparedState;

/// The interfaces that the HostEndpoints of one host name.
#[derive(Default)]
struct NamedInterfaces<'a> {
    has_every_interface: bool,
    by_endpoint: HashMap<Cow<'a, str>, String>,
    by_address: HashMap<IpAddr, String>,
}

fn of_unreported<'a>(state: &ComparedState<'a>) -> BTreeMap<Cow<'a, str>, NamedInterfaces<'a>> {
    let mut hosts = BTreeMap::<_, NamedInterfaces<'_>>::new();
    for &(key, value) in &state.entries {
        if let Key::HostEndpoint { host, name } = Key::parse(key)
            && state.facts.get(&*host.unescaped()).is_none_or(|facts| facts.network.is_none())
            && let Some(endpoint) = object::<EndpointValue<Labels>>(value)
        {
            let named = hosts.entry(host.unescaped()).or_default();
            named.has_every_interface |= endpoint.interface == "*";
            named.by_address.extend(endpoint.addresses().map(|address| (*address, endpoint.interface.clone())));
            named.by_endpoint.insert(name.unescaped(), endpoint.interface);
        }
    }
    hosts
}

/// The hosts that have not reported, and whose HostEndpoints move to other interfaces. No verdict shows what that opens.
pub(super) fn moved(before: &ComparedState<'_>, after: &ComparedState<'_>) -> Vec<String> {
    let (before, after) = (of_unreported(before), of_unreported(after));
    let differ = |old: &NamedInterfaces<'_>, new: &NamedInterfaces<'_>| {
        let mut of_endpoints = old.by_endpoint.iter().filter_map(|(at, it)| Some((it, new.by_endpoint.get(&**at)?)));
        let mut of_addresses = old.by_address.iter().filter_map(|(at, it)| Some((it, new.by_address.get(at)?)));
        old.has_every_interface != new.has_every_interface
            || of_endpoints.any(|(old, new)| old != new)
            || of_addresses.any(|(old, new)| old != new)
    };
    let moved = before.iter().filter(|(host, old)| after.get(&***host).is_some_and(|new| differ(old, new)));
    moved.map(|(host, _)| host.to_string()).collect()
}
