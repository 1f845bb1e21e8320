//! The ways into this host, as `explain` needs them.

use std::collections::BTreeSet;

use serval_listing::{Network, Translation};
use serval_netfilter::Reading;

use super::coverage::Coverage;
use crate::machine::network::{self, Interfaces};

pub fn describe(interfaces: &Interfaces, coverage: &Coverage, translations: Vec<Translation>) -> Network {
    let endpoint = |interface: &String| coverage.interfaces.get(interface).cloned();
    let addresses = interfaces.iter().flat_map(|(name, all)| all.iter().map(|address| (*address, endpoint(name))));
    let routes =
        || network::routes().map(|all| BTreeSet::from_iter(all.iter().map(|(to, name)| (*to, endpoint(name)))));
    Network {
        addresses: addresses.filter(|(address, _)| !network::is_local(address)).collect(),
        // With no endpoint for a single interface, the way makes no difference.
        routes: if coverage.is_uniform() { Some(Vec::new()) } else { routes().map(Vec::from_iter) },
        translations,
        ..Network::default()
    }
}

/// The NAT rules of `reading`. Those that may exist and were not read stand as one that can do anything.
pub fn translations(reading: Option<&Reading>, may_have_unread: bool) -> Vec<Translation> {
    let mut translations = reading.map(|reading| reading.translations.clone()).unwrap_or_default();
    if reading.map_or(may_have_unread, |reading| reading.has_more_translations) {
        let any = |ipv6| Translation { ipv6, to_ports: Some((0, u16::MAX)), ..Translation::default() };
        translations.extend([false, true].map(any));
    }
    translations
}
