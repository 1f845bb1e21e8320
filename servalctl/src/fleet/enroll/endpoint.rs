//! What is to become of a host's HostEndpoint. Its labels and profiles are the host's firewall, so only what is given
//! is compared or changed.

use std::{collections::HashMap, net::IpAddr};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use serval_fleet::{
    endpoint_edits::{self, ALL_INTERFACES, is_automatic, is_setting},
    endpoints::{self, ALLOW_PROFILE, EndpointConfig},
};
use serval_k8s::{
    api::{Api, ApiFailure, Verb},
    kinds::{self, Kind},
};

use crate::{
    fleet::list::GivenHost,
    output::{FieldChange, list},
};

#[derive(Debug, PartialEq)]
pub enum EndpointChange {
    /// Nothing was said of an endpoint, and the host has one or is to get none.
    None,
    Create(EndpointConfig),
    Keep(EndpointConfig),
    Update {
        stored: EndpointConfig,
        wanted: EndpointConfig,
    },
}

/// What a host gets that has no endpoint, and for which nothing is given that needs one.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum IfBare {
    CoverAll,
    MakeNone,
}

/// The cluster's endpoints and Nodes, as far as the hosts to be enrolled need them.
#[derive(Default)]
pub struct Neighbours {
    by_host: HashMap<String, Vec<EndpointConfig>>,
    /// The host of each endpoint, by the endpoint's name.
    hosts: HashMap<String, String>,
    holders: HashMap<IpAddr, Vec<AddressHolder>>,
}

/// Who has an address.
struct AddressHolder {
    /// A host's or a Node's name.
    name: String,
    /// The object or the row that says so.
    source: String,
    is_floating: bool,
}

impl Neighbours {
    pub async fn find(api: &Api, hosts: &[GivenHost], if_bare: IfBare) -> Result<Self> {
        if if_bare == IfBare::MakeNone && !hosts.iter().any(GivenHost::describes_endpoint) {
            return Ok(Self::default());
        }
        let mut neighbours = Self::of(endpoints::all(api).await?);
        if hosts.iter().any(|host| host.all_addresses().next().is_some()) {
            let note = |node: Node| {
                let name = node.metadata.name.clone().unwrap_or_default();
                neighbours.note(endpoints::addresses_of(&node), &[], &name, &format!("the Node {name}"));
            };
            match api.list(kinds::NODE, None, "", note).await {
                Err(ApiFailure { code: Some(403), .. }) => {
                    eprintln!("Warning: you may not list Nodes, so their addresses are not checked.")
                }
                listed => listed?,
            }
        }
        Ok(neighbours)
    }

    fn of(endpoints: Vec<EndpointConfig>) -> Self {
        let mut neighbours = Self::default();
        for endpoint in endpoints {
            let source = format!("the HostEndpoint {}", endpoint.name);
            neighbours.note(
                endpoint.addresses.iter().copied(),
                &endpoint.floating_addresses(),
                &endpoint.node,
                &source,
            );
            neighbours.hosts.insert(endpoint.name.clone(), endpoint.node.clone());
            neighbours.by_host.entry(endpoint.node.clone()).or_default().push(endpoint);
        }
        neighbours
    }

    fn note(&mut self, all: impl IntoIterator<Item = IpAddr>, floating: &[IpAddr], name: &str, source: &str) {
        for address in all {
            let holder =
                AddressHolder { name: name.into(), source: source.into(), is_floating: floating.contains(&address) };
            self.holders.entry(address).or_default().push(holder);
        }
    }

    /// A line for each address of `hosts` that another has too, unless it floats on both. Policy on other endpoints
    /// takes the two for each other.
    pub fn taken_addresses(mut self, hosts: &[GivenHost], steps: &[EndpointChange]) -> Vec<String> {
        let changing =
            Vec::from_iter(hosts.iter().zip(steps).filter_map(|(host, step)| Some((host, step.endpoint()?))));
        // A list may make an address float on all its holders at once.
        for (host, endpoint) in &changing {
            for address in endpoint.floating_addresses() {
                let own = self.holders.get_mut(&address).into_iter().flatten().filter(|it| it.name == host.name);
                own.for_each(|holder| holder.is_floating = true);
            }
        }
        let mut warnings = Vec::new();
        for (host, endpoint) in changing {
            let floating = endpoint.floating_addresses();
            for address in host.all_addresses() {
                let clashes = |other: &&AddressHolder| {
                    other.name != host.name && !(other.is_floating && floating.contains(&address))
                };
                if let Some(other) = self.holders.get(&address).into_iter().flatten().find(clashes) {
                    warnings.push(format!("{}: the address {address} is also that of {}", host.place(), other.source));
                }
            }
            self.note(host.all_addresses(), &floating, &host.name, &host.place());
        }
        warnings
    }

    pub fn step(&self, host: &GivenHost, if_bare: IfBare) -> Result<EndpointChange> {
        let name = &host.name;
        let its_own = self.by_host.get(name).map_or(&[][..], Vec::as_slice);
        let is_left_alone = match its_own {
            [] => if_bare == IfBare::MakeNone && !host.needs_endpoint(),
            _ => !host.describes_endpoint(),
        };
        if is_left_alone {
            return Ok(EndpointChange::None);
        }
        // A second endpoint for an interface would shadow the first, or open what the first closes.
        let overlapping = Vec::from_iter(its_own.iter().filter(|stored| may_overlap(host, stored)));
        let is_exact = |stored: &&EndpointConfig| host.interface.is_some() && stored.interface == host.interface;
        let named = its_own.iter().find(|stored| stored.name == *name);
        let stored = match (its_own.iter().find(is_exact).or(named), &overlapping[..]) {
            (Some(stored), _) | (None, &[stored]) => stored,
            (None, []) => {
                if let Some(other) = self.hosts.get(name) {
                    bail!("the HostEndpoint {name} exists and is for the node {other:?}");
                }
                let blank = EndpointConfig {
                    name: name.clone(),
                    node: name.clone(),
                    interface: Some(ALL_INTERFACES.into()),
                    profiles: vec![ALLOW_PROFILE.into()],
                    ..EndpointConfig::default()
                };
                return Ok(EndpointChange::Create(changed(&blank, host)));
            }
            (None, several) => {
                bail!("it has the HostEndpoints {}: give the interface of one", list(several.iter().map(|it| &it.name)))
            }
        };
        let wanted = changed(stored, host);
        ensure!(
            wanted.interface.is_some() || !wanted.addresses.is_empty() || stored.addresses.is_empty(),
            "the HostEndpoint {} would have neither an interface nor an address: give one",
            stored.name
        );
        Ok(if wanted == *stored {
            EndpointChange::Keep(wanted)
        } else {
            EndpointChange::Update { stored: stored.clone(), wanted }
        })
    }
}

/// Only two interfaces that both have a name are known to differ.
fn may_overlap(host: &GivenHost, stored: &EndpointConfig) -> bool {
    let names = host.interface.as_deref().zip(stored.interface.as_deref());
    names.is_none_or(|(one, other)| one == other || [one, other].contains(&ALL_INTERFACES))
}

/// `stored` with whatever `host` gives.
fn changed(stored: &EndpointConfig, host: &GivenHost) -> EndpointConfig {
    let mut wanted = stored.clone();
    wanted.interface = host.interface.clone().or(wanted.interface);
    let fixed = Some(&host.addresses[..]).filter(|given| !given.is_empty());
    wanted.set_addresses(fixed, host.floating.as_deref());
    if !host.labels.is_empty() {
        wanted.labels.retain(|name, _| is_automatic(name) || is_setting(name));
        wanted.labels.extend(host.labels.clone());
    }
    match host.deny {
        // Playbooks repeat --deny. On a host that is closed already, that must not cut the traffic to its containers.
        Some(true) if stored.has_allow_profile() => wanted.close(),
        Some(false) => wanted.open(),
        _ => {}
    }
    if let Some(is_router) = host.router {
        wanted.set_router(is_router);
    }
    wanted
}

impl EndpointChange {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Create(_) | Self::Update { .. })
    }

    /// The endpoint as it is to be.
    pub fn endpoint(&self) -> Option<&EndpointConfig> {
        match self {
            Self::None => None,
            Self::Create(endpoint) | Self::Keep(endpoint) | Self::Update { wanted: endpoint, .. } => Some(endpoint),
        }
    }

    pub fn differences(&self) -> Vec<FieldChange> {
        let Self::Update { stored, wanted } = self else { return Vec::new() };
        FieldChange::between_endpoints(stored, wanted)
    }

    pub async fn take(&self, api: &Api, kind: Kind) -> Result<()> {
        match self {
            Self::None | Self::Keep(_) => {}
            Self::Create(endpoint) => {
                let key = kind.named(&endpoint.name);
                api.write(Verb::Create, &key, &key.object(&endpoint.object()))
                    .await
                    .context("cannot make its HostEndpoint")?;
            }
            Self::Update { stored, wanted } => endpoint_edits::apply(api, kind, stored, wanted).await?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serval_plan::names;

    use super::*;

    fn stored(name: &str, interface: &str) -> EndpointConfig {
        EndpointConfig {
            name: name.into(),
            node: "web-1".into(),
            interface: Some(interface.to_owned()).filter(|name| !name.is_empty()),
            addresses: vec![[192, 0, 2, 1].into(), [192, 0, 2, 2].into()],
            labels: [("role", "web"), names::HOST_SELECTOR].map(|(name, value)| (name.into(), value.into())).into(),
            profiles: vec![],
        }
    }

    fn step(endpoints: Vec<EndpointConfig>, host: GivenHost) -> String {
        match Neighbours::of(endpoints).step(&GivenHost { name: "web-1".into(), ..host }, IfBare::CoverAll) {
            Ok(EndpointChange::Create(endpoint)) => format!("create {}", endpoint.name),
            Ok(step) => format!("{} {}", list(step.endpoint().map(|it| &it.name)), list(step.differences())),
            Err(error) => error.to_string(),
        }
    }

    fn on(interface: &str) -> GivenHost {
        GivenHost { interface: Some(interface.into()), ..GivenHost::default() }
    }

    #[test]
    fn only_what_is_given_is_compared() {
        let own = || vec![stored("web-1", "eth0")];
        let addresses = vec![[192, 0, 2, 2].into(), [192, 0, 2, 1].into()];
        assert_eq!(step(own(), GivenHost::default()), "none none");
        assert_eq!(step(own(), GivenHost { addresses, deny: Some(true), ..on("eth0") }), "web-1 none");
        assert_eq!(step(own(), on("eth1")), "web-1 interface: eth0 -> eth1");
        let labels = [("zone".into(), "a".into())].into();
        assert_eq!(
            step(own(), GivenHost { labels, deny: Some(false), ..GivenHost::default() }),
            "web-1 labels: role=web -> zone=a, profiles: none -> projectcalico-default-allow"
        );
    }

    #[test]
    fn an_endpoint_of_another_name_is_the_hosts_own_if_it_may_have_the_interface() {
        assert_eq!(step(vec![stored("old", "eth0")], on("eth0")), "old none");
        assert_eq!(step(vec![stored("old", "*")], on("eth0")), "old interface: * -> eth0");
        assert_eq!(step(vec![stored("old", "")], on("*")), "old interface: none -> *");
        assert_eq!(step(vec![stored("old", "eth1")], on("eth0")), "create web-1");
        assert_eq!(step(vec![stored("web-1", "eth1"), stored("old", "eth0")], on("eth0")), "old none");
        assert!(step(vec![stored("a", "eth0"), stored("b", "eth1")], on("*")).contains("HostEndpoints a, b: give"));
    }

    /// How the endpoint that `host` leads to differs from `before`, which it replaces.
    fn apply(before: &mut EndpointConfig, host: GivenHost) -> String {
        let after = changed(before, &host);
        list(FieldChange::between_endpoints(&std::mem::replace(before, after.clone()), &after))
    }

    #[test]
    fn a_new_endpoint_covers_every_interface_unless_none_is_wanted() {
        let made = |host: GivenHost, if_bare| {
            let step = Neighbours::default().step(&host, if_bare).unwrap();
            step.endpoint()
                .map(|it| format!("{} {} {}", list(&it.interface), list(&it.profiles), list(it.forwarding())))
        };
        let denied = || GivenHost { deny: Some(true), ..GivenHost::default() };
        assert_eq!(made(GivenHost::default(), IfBare::CoverAll).unwrap(), "* projectcalico-default-allow none");
        assert_eq!(
            made(GivenHost { deny: Some(false), router: Some(false), ..GivenHost::default() }, IfBare::MakeNone),
            None
        );
        assert_eq!(made(denied(), IfBare::MakeNone).unwrap(), "* none closed");
        assert_eq!(made(GivenHost { router: Some(true), ..denied() }, IfBare::CoverAll).unwrap(), "* none open");
        assert_eq!(made(GivenHost { deny: Some(true), ..on("eth0") }, IfBare::CoverAll).unwrap(), "eth0 none closed");
    }

    #[test]
    fn forwarding_closes_only_when_the_profile_goes_or_a_router_ends() {
        let endpoint = &mut stored("web-1", "eth0");
        let given = |deny, router| GivenHost { deny, router, ..GivenHost::default() };
        for (host, difference) in [
            (given(Some(true), None), "none"),
            (given(Some(true), Some(false)), "none"),
            (given(Some(false), None), "profiles: none -> projectcalico-default-allow"),
            (given(Some(true), None), "profiles: projectcalico-default-allow -> none, forwarding: none -> closed"),
            (
                GivenHost { labels: [("role".into(), "db".into())].into(), ..GivenHost::default() },
                "labels: role=web -> role=db",
            ),
            (given(Some(false), None), "profiles: none -> projectcalico-default-allow, forwarding: closed -> none"),
            (given(None, Some(true)), "forwarding: none -> open"),
            (given(Some(true), None), "profiles: projectcalico-default-allow -> none"),
            (given(None, Some(false)), "forwarding: open -> closed"),
            (given(Some(true), Some(true)), "forwarding: closed -> open"),
            (
                given(Some(false), Some(false)),
                "profiles: none -> projectcalico-default-allow, forwarding: open -> none",
            ),
        ] {
            assert_eq!(apply(endpoint, host), difference);
        }
    }

    fn with_addresses(fixed: &[u8], floating: Option<&[u8]>) -> GivenHost {
        let addresses = |lasts: &[u8]| lasts.iter().map(|last| IpAddr::from([192, 0, 2, *last])).collect();
        GivenHost { addresses: addresses(fixed), floating: floating.map(addresses), ..GivenHost::default() }
    }

    #[test]
    fn fixed_and_floating_addresses_are_replaced_apart() {
        let endpoint = &mut stored("web-1", "");
        for (host, difference) in [
            (
                with_addresses(&[], Some(&[9, 2, 9])),
                "addresses: 192.0.2.1, 192.0.2.2 -> 192.0.2.1, floating: none -> 192.0.2.2, 192.0.2.9",
            ),
            (with_addresses(&[1, 2], Some(&[2, 9])), "none"),
            (with_addresses(&[3], None), "addresses: 192.0.2.1 -> 192.0.2.3"),
            (
                GivenHost { labels: [("role".into(), "db".into())].into(), ..GivenHost::default() },
                "labels: role=web -> role=db",
            ),
            (with_addresses(&[], Some(&[9])), "floating: 192.0.2.2, 192.0.2.9 -> 192.0.2.9"),
            (with_addresses(&[9], None), "addresses: 192.0.2.3 -> none"),
        ] {
            assert_eq!(apply(endpoint, host), difference);
        }
        assert!(step(vec![endpoint.clone()], with_addresses(&[], Some(&[]))).contains("neither an interface nor"));
        apply(endpoint, with_addresses(&[9], Some(&[])));
        assert_eq!(Vec::from_iter(endpoint.labels.keys()), [names::HOST_SELECTOR.0, "role"]);
    }

    #[test]
    fn an_address_is_taken_unless_it_floats_on_both_hosts() {
        let warnings = |hosts: &[(&str, GivenHost)]| {
            let hosts =
                Vec::from_iter(hosts.iter().map(|(name, host)| GivenHost { name: (*name).into(), ..host.clone() }));
            let neighbours = Neighbours::of(vec![stored("web-1", "*")]);
            let steps = Vec::from_iter(hosts.iter().map(|host| neighbours.step(host, IfBare::CoverAll).unwrap()));
            list(neighbours.taken_addresses(&hosts, &steps))
        };
        let floating = |last| with_addresses(&[], Some(&[last]));
        assert_eq!(warnings(&[("a", floating(9)), ("b", floating(9))]), "none");
        assert_eq!(warnings(&[("a", floating(1)), ("web-1", floating(1))]), "none");
        assert_eq!(warnings(&[("a", floating(1))]), "a: the address 192.0.2.1 is also that of the HostEndpoint web-1");
        let fixed = with_addresses(&[9], None);
        assert_eq!(warnings(&[("a", floating(9)), ("b", fixed)]), "b: the address 192.0.2.9 is also that of a");
    }
}
