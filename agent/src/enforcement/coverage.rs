//! Matches HostEndpoints to interfaces as Felix does. Felix itself only logs one that matches none.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serval_calico::value::EndpointValue;
use serval_enrollment::floating_label;
use serval_netfilter::{FirewallReading, NetworkLink};
use serval_report::{Fault, Network, Translation};

use super::finding::Finding;
use crate::{
    machine::network::{self, Interfaces, LOOPBACK},
    store::StoreView,
};

/// A HostEndpoint's name for every interface.
const EVERY_INTERFACE: &str = "*";
/// Of the host's interfaces, in a message.
const MAX_NAMED: usize = 8;

#[derive(Debug, Default)]
pub struct Coverage {
    /// Every interface of the machine, with its addresses.
    pub addresses: Interfaces,
    /// Each interface that policy applies to, with the name of its HostEndpoint.
    pub interfaces: BTreeMap<String, String>,
    /// Those on which packets can arrive unfiltered, with their addresses.
    pub uncovered: Interfaces,
    pub findings: Vec<Finding>,
}

impl Coverage {
    /// Which of this machine's interfaces have a HostEndpoint.
    pub fn of_machine(view: &StoreView, host: &str) -> Self {
        match network::interfaces().and_then(|interfaces| Ok((interfaces, serval_netfilter::links()?))) {
            Ok((interfaces, links)) => Self::of(host, &view.endpoints(host), &interfaces, &links),
            Err(error) => {
                let findings = vec![Finding { fault: Fault::InterfaceMissing, detail: format!("{error:#}") }];
                Self { findings, ..Self::default() }
            }
        }
    }

    fn of(
        host: &str,
        endpoints: &BTreeMap<String, EndpointValue>,
        interfaces: &Interfaces,
        links: &[NetworkLink],
    ) -> Self {
        let mut coverage = Self { addresses: interfaces.clone(), ..Self::default() };
        if endpoints.is_empty() {
            coverage.find(
                Fault::NoHostEndpoint,
                format!("no valid HostEndpoint has the node {host}, so no policy applies here"),
            );
        }
        let addresses: BTreeSet<_> = interfaces.values().flatten().collect();
        // In the order of their names, because the first one wins an interface.
        for (name, endpoint) in endpoints {
            coverage.place(name, endpoint, interfaces, links);
            // An address with that label is declared to move between hosts.
            let missing: Vec<_> = endpoint
                .addresses()
                .filter(|ip| !addresses.contains(ip) && !endpoint.labels.contains_key(&floating_label(**ip)))
                .map(|ip| ip.to_string())
                .collect();
            if !missing.is_empty() {
                let detail =
                    format!("the HostEndpoint {name} expects {}, which this host does not have", missing.join(", "));
                coverage.find(Fault::AddressMissing, detail);
            }
        }
        if !coverage.interfaces.contains_key(EVERY_INTERFACE) {
            coverage.find_uncovered(endpoints, interfaces, links);
        }
        coverage.findings.sort_by_key(|finding| finding.fault);
        coverage
    }

    /// The ways into this host. NAT rules that may exist and are not in `reading` stand as one that can do anything.
    pub fn network(&self, reading: Option<&FirewallReading>, may_have_nat: bool) -> Network {
        let mut translations = reading.map(|reading| reading.translations.clone()).unwrap_or_default();
        if reading.map_or(may_have_nat, |reading| reading.has_more_translations) {
            let any = |ipv6| Translation { ipv6, to_ports: Some((0, u16::MAX)), ..Translation::default() };
            translations.extend([false, true].map(any));
        }
        let endpoint = |interface: &String| self.interfaces.get(interface).cloned();
        let addresses = self.addresses.iter().flat_map(|(name, all)| all.iter().map(|ip| (*ip, endpoint(name))));
        let routes =
            || network::routes().map(|all| BTreeSet::from_iter(all.iter().map(|(to, name)| (*to, endpoint(name)))));
        // With no endpoint for a single interface, the way makes no difference.
        let is_uniform = self.interfaces.keys().all(|interface| interface == EVERY_INTERFACE || interface == LOOPBACK);
        // A container's end of a cable has only such an address, and comes and goes.
        let outer = self.addresses.values().filter(|all| !all.iter().all(network::is_local)).flatten();
        let is_link_local =
            |address: &IpAddr| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
        Network {
            link_local: outer.copied().filter(is_link_local).collect(),
            addresses: addresses.filter(|(address, _)| !network::is_local(address)).collect(),
            routes: if is_uniform { Some(Vec::new()) } else { routes().map(Vec::from_iter) },
            translations,
            ..Network::default()
        }
    }

    fn find_uncovered(
        &mut self,
        endpoints: &BTreeMap<String, EndpointValue>,
        interfaces: &Interfaces,
        links: &[NetworkLink],
    ) {
        let takes_packets = |link: &&NetworkLink| link.is_up && link.master.is_none() && link.name != LOOPBACK;
        let open = links.iter().filter(takes_packets).filter(|link| !self.interfaces.contains_key(&link.name));
        self.uncovered =
            open.map(|link| (link.name.clone(), interfaces.get(&link.name).cloned().unwrap_or_default())).collect();
        for (name, endpoint) in endpoints {
            let place = |address| Some((address, self.uncovered.iter().find(|(_, all)| all.contains(address))?.0));
            if let Some((address, interface)) = endpoint.addresses().find_map(place) {
                let detail = format!(
                    "the HostEndpoint {name} lists {address}, which is on {interface}, and nothing covers {interface}"
                );
                self.find(Fault::AddressUncovered, detail);
            }
        }
    }

    fn place(&mut self, name: &str, endpoint: &EndpointValue, interfaces: &Interfaces, links: &[NetworkLink]) {
        if let Some(master) =
            links.iter().find(|link| link.name == endpoint.interface).and_then(|link| link.master.as_ref())
        {
            let port = &endpoint.interface;
            let detail =
                format!("the HostEndpoint {name} is for {port}, and protects nothing: its packets arrive on {master}");
            return self.find(Fault::InterfaceMissing, detail);
        }
        let matching = interfaces.iter().filter(|(interface, addresses)| match endpoint.interface.as_str() {
            "" => endpoint.addresses().any(|address| addresses.contains(address)),
            wanted => wanted == *interface,
        });
        let mut matching: Vec<&str> = matching.map(|(interface, _)| interface.as_str()).collect();
        if endpoint.interface == EVERY_INTERFACE {
            matching.push(EVERY_INTERFACE);
        }
        for interface in &matching {
            self.interfaces.entry((*interface).to_owned()).or_insert_with(|| name.to_owned());
        }
        let Some(first) = matching.first() else {
            let wanted = match endpoint.interface.as_str() {
                "" => "an interface with its addresses".to_owned(),
                interface => format!("the interface {interface}"),
            };
            let present = interfaces.keys().take(MAX_NAMED).cloned().collect::<Vec<_>>().join(", ");
            let detail =
                format!("the HostEndpoint {name} is for {wanted}, and protects nothing; this host has {present}");
            return self.find(Fault::InterfaceMissing, detail);
        };
        if matching.iter().all(|interface| self.interfaces[*interface] != name) {
            let detail =
                format!("the HostEndpoint {name} has no effect, because {} has {first}", self.interfaces[*first]);
            self.find(Fault::EndpointShadowed, detail);
        }
    }

    fn find(&mut self, fault: Fault, detail: String) {
        self.findings.push(Finding { fault, detail });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each endpoint is a name, an interface and addresses.
    fn coverage(endpoints: &[(&str, &str, &[&str])]) -> (Vec<String>, Vec<Fault>) {
        let parse = |addresses: &[&str]| addresses.iter().map(|address| address.parse().unwrap()).collect::<Vec<_>>();
        let host = [("eth0", &["192.0.2.7", "2001:db8::7"][..]), ("eth1", &[]), ("port", &[])];
        let host = host.map(|(name, addresses)| (name.to_owned(), parse(addresses).into_iter().collect())).into();
        let endpoints = endpoints.iter().map(|(name, interface, addresses)| {
            let endpoint = serde_json::json!({"name": interface, "expected_ipv4_addrs": addresses});
            let endpoint = serde_json::from_value(endpoint).unwrap();
            (name.to_string(), endpoint)
        });
        let link = |name: &str, master: Option<&str>| NetworkLink {
            name: name.into(),
            is_up: true,
            master: master.map(Into::into),
        };
        let links = [link("eth0", None), link("eth1", None), link("port", Some("eth1"))];
        let Coverage { interfaces, findings, .. } = Coverage::of("db-1", &endpoints.collect(), &host, &links);
        (interfaces.into_keys().collect(), findings.iter().map(|finding| finding.fault).collect())
    }

    #[test]
    fn an_endpoint_matches_by_name_or_else_by_address() {
        let all = coverage(&[("a", "eth1", &[]), ("b", "", &["2001:db8::7"]), ("c", "*", &["192.0.2.7"])]);
        assert_eq!(all, (vec!["*".to_owned(), "eth0".to_owned(), "eth1".to_owned()], vec![]));
    }

    #[test]
    fn each_mismatch_has_its_fault() {
        assert_eq!(coverage(&[]).1, [Fault::NoHostEndpoint]);
        assert_eq!(
            coverage(&[("a", "ens5", &["192.0.2.7"])]),
            (vec![], vec![Fault::InterfaceMissing, Fault::AddressUncovered])
        );
        assert_eq!(coverage(&[("a", "eth1", &["192.0.2.7"])]).1, [Fault::AddressUncovered]);
        assert_eq!(coverage(&[("a", "port", &[])]), (vec![], vec![Fault::InterfaceMissing]));
        assert_eq!(coverage(&[("a", "", &["192.0.2.8"])]).1, [Fault::InterfaceMissing, Fault::AddressMissing]);
        assert_eq!(coverage(&[("a", "eth0", &["192.0.2.7", "192.0.2.8"])]).1, [Fault::AddressMissing]);
        assert_eq!(coverage(&[("a", "", &["192.0.2.7"]), ("b", "eth0", &[])]).1, [Fault::EndpointShadowed]);
        assert_eq!(coverage(&[("a", "*", &[]), ("b", "*", &[])]).1, [Fault::EndpointShadowed]);
    }
}
