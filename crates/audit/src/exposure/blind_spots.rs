//! The ways into a host that an answer cannot list.

use std::collections::{BTreeMap, HashMap};

use serval_calico::{
    Key, Labels,
    value::{EndpointValue, object},
};
use serval_explain::HostFacts;

use super::report::FleetExposure;
use crate::HostWarning;

const OTHER_INTERFACES: &str =
    "has no HostEndpoint on * and has not reported its interfaces, so any interface that is not listed is open";
const OTHER_ADDRESSES: &str = "has too many addresses to report, so some are not listed";
const NAT_RULES: &str = "has not reported its NAT rules, so its forwarded ports are not listed";

impl FleetExposure {
    /// `entries` and `facts` are those that were analysed.
    pub fn warn_of_blind_spots<'e>(
        &mut self,
        entries: impl IntoIterator<Item = (&'e [u8], &'e [u8])>,
        facts: &BTreeMap<String, HostFacts>,
    ) {
        let spots = blind_spots(self.hosts(), entries, facts);
        self.warnings.extend(spots);
    }
}

pub(crate) fn blind_spots<'e, 'h>(
    hosts: impl IntoIterator<Item = &'h str>,
    entries: impl IntoIterator<Item = (&'e [u8], &'e [u8])>,
    facts: &BTreeMap<String, HostFacts>,
) -> Vec<HostWarning> {
    let mut is_covered = HashMap::<_, bool>::new();
    for (key, value) in entries {
        if let Key::HostEndpoint { host, .. } = Key::parse(key) {
            let is_everywhere = object::<EndpointValue<Labels>>(value).is_some_and(|it| it.interface == "*");
            *is_covered.entry(host.unescaped()).or_default() |= is_everywhere;
        }
    }
    let mut affected = BTreeMap::<&str, Vec<String>>::new();
    for host in hosts {
        let spot = match facts.get(host).map(|facts| &facts.network) {
            Some(Some(network)) => (!network.other_addresses.is_empty()).then_some(OTHER_ADDRESSES),
            _ if is_covered.get(host) == Some(&false) => Some(OTHER_INTERFACES),
            Some(None) => Some(NAT_RULES),
            // That it has reported nothing is said elsewhere.
            None => None,
        };
        if let Some(spot) = spot {
            affected.entry(spot).or_default().push(host.to_owned());
        }
    }
    affected.into_iter().map(|(text, hosts)| HostWarning { text: text.to_owned(), hosts }).collect()
}
