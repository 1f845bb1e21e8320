//! What is to become of a host's HostEndpoint. Its labels and profiles are the host's firewall, so only what is given
//! is compared or changed.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use serval_fleet::endpoints::{self, ALLOW_PROFILE, Endpoint, Node};
use serval_k8s::{
    api::{Api, Failure, Verb},
    calico::{HostEndpoint, METADATA_ANNOTATION},
    kinds::{self, Kind},
};
use serval_plan::names;

use crate::fleet::{
    list::{Host, NEEDS_ENDPOINT},
    output::{Difference, list},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Nothing was said of an endpoint.
    None,
    Create(Endpoint),
    Keep(Endpoint),
    Update {
        stored: Endpoint,
        wanted: Endpoint,
    },
}

/// The cluster's endpoints and Nodes, as far as the hosts to be enrolled need them.
#[derive(Default)]
pub struct Neighbours {
    by_host: HashMap<String, Vec<Endpoint>>,
    /// The host of each endpoint, by the endpoint's name.
    hosts: HashMap<String, String>,
    /// Who has each address: a host's or a Node's name, and the object that says so.
    holders: HashMap<IpAddr, Vec<(String, String)>>,
}

impl Neighbours {
    pub async fn find(api: &Api, hosts: &[Host]) -> Result<Self> {
        if !hosts.iter().any(Host::describes_endpoint) {
            return Ok(Self::default());
        }
        let mut neighbours = Self::of(endpoints::all(api).await?);
        if hosts.iter().any(|host| !host.addresses.is_empty()) {
            let note = |node: Node| {
                let name = node.metadata.name.clone().unwrap_or_default();
                neighbours.note(&node.addresses(), &name, format!("the Node {name}"));
            };
            match api.list(kinds::NODE, None, "", note).await {
                Err(Failure { code: Some(403), .. }) => {
                    eprintln!("Warning: you may not list Nodes, so their addresses are not checked.")
                }
                listed => listed?,
            }
        }
        Ok(neighbours)
    }

    fn of(endpoints: Vec<Endpoint>) -> Self {
        let mut neighbours = Self::default();
        for endpoint in endpoints {
            neighbours.note(&endpoint.addresses, &endpoint.node, format!("the HostEndpoint {}", endpoint.name));
            neighbours.hosts.insert(endpoint.name.clone(), endpoint.node.clone());
            neighbours.by_host.entry(endpoint.node.clone()).or_default().push(endpoint);
        }
        neighbours
    }

    fn note(&mut self, addresses: &[IpAddr], host: &str, object: String) {
        for address in addresses {
            self.holders.entry(*address).or_default().push((host.to_owned(), object.clone()));
        }
    }

    /// A line for each address of `hosts` that another has too. Policy on other endpoints takes the two for each other.
    pub fn taken_addresses(mut self, hosts: &[Host]) -> Vec<String> {
        let mut warnings = Vec::new();
        for host in hosts {
            for address in &host.addresses {
                let other = self.holders.get(address).into_iter().flatten().find(|(other, _)| *other != host.name);
                warnings.extend(
                    other.map(|(_, other)| format!("{}: the address {address} is also that of {other}", host.place())),
                );
            }
            self.note(&host.addresses, &host.name, host.place());
        }
        warnings
    }

    pub fn step(&self, host: &Host) -> Result<Step> {
        if !host.describes_endpoint() {
            return Ok(Step::None);
        }
        let name = &host.name;
        let its_own = self.by_host.get(name).map_or(&[][..], Vec::as_slice);
        // A second endpoint for an interface would shadow the first, or open what the first closes.
        let overlapping = Vec::from_iter(its_own.iter().filter(|stored| may_overlap(host, stored)));
        let is_exact = |stored: &&Endpoint| host.interface.is_some() && stored.interface == host.interface;
        let named = its_own.iter().find(|stored| stored.name == *name);
        let stored = match (its_own.iter().find(is_exact).or(named), &overlapping[..]) {
            (Some(stored), _) | (None, &[stored]) => stored,
            (None, []) => {
                if let Some(other) = self.hosts.get(name) {
                    bail!("the HostEndpoint {name} exists and is for the node {other:?}");
                }
                ensure!(host.has_endpoint(), NEEDS_ENDPOINT);
                let blank = Endpoint {
                    name: name.clone(),
                    node: name.clone(),
                    profiles: vec![ALLOW_PROFILE.into()],
                    ..Endpoint::default()
                };
                return Ok(Step::Create(changed(&blank, host)));
            }
            (None, several) => {
                bail!("it has the HostEndpoints {}: give the interface of one", list(several.iter().map(|it| &it.name)))
            }
        };
        let wanted = changed(stored, host);
        Ok(if wanted == *stored { Step::Keep(wanted) } else { Step::Update { stored: stored.clone(), wanted } })
    }
}

/// Only two interfaces that both have a name are known to differ.
fn may_overlap(host: &Host, stored: &Endpoint) -> bool {
    let names = host.interface.as_deref().zip(stored.interface.as_deref());
    names.is_none_or(|(one, other)| one == other || one == "*" || other == "*")
}

/// Labels that Calico or Serval sets, and a command therefore need not repeat.
fn is_automatic(label: &str) -> bool {
    label == names::HOST_SELECTOR.0 || label == names::GROUP_LABEL || label.starts_with("projectcalico.org/")
}

/// `stored` with whatever `host` gives.
fn changed(stored: &Endpoint, host: &Host) -> Endpoint {
    let mut wanted = stored.clone();
    wanted.interface = host.interface.clone().or(wanted.interface);
    if !host.addresses.is_empty() && BTreeSet::from_iter(&host.addresses) != BTreeSet::from_iter(&stored.addresses) {
        wanted.addresses.clone_from(&host.addresses);
    }
    if !host.labels.is_empty() {
        wanted.labels.retain(|name, _| is_automatic(name));
        wanted.labels.extend(host.labels.clone());
    }
    match host.deny {
        Some(true) => wanted.profiles.retain(|profile| profile != ALLOW_PROFILE),
        Some(false) if !stored.profiles.iter().any(|profile| profile == ALLOW_PROFILE) => {
            wanted.profiles.push(ALLOW_PROFILE.into())
        }
        _ => {}
    }
    wanted
}

impl Step {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Create(_) | Self::Update { .. })
    }

    /// The endpoint as it is to be.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        match self {
            Self::None => None,
            Self::Create(endpoint) | Self::Keep(endpoint) | Self::Update { wanted: endpoint, .. } => Some(endpoint),
        }
    }

    pub fn differences(&self) -> Vec<Difference> {
        let Self::Update { stored, wanted } = self else { return Vec::new() };
        let fields = |endpoint: &Endpoint| {
            let labels = endpoint.labels.iter().filter(|(name, _)| !is_automatic(name));
            [
                ("interface", list(&endpoint.interface)),
                ("addresses", list(&endpoint.addresses)),
                ("labels", list(labels.map(|(name, value)| format!("{name}={value}")))),
                ("profiles", list(&endpoint.profiles)),
            ]
        };
        Difference::between(fields(stored), fields(wanted))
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
            Self::Update { stored, wanted } => {
                let key = kind.named(&stored.name);
                let current: HostEndpoint =
                    api.get(&key).await?.with_context(|| format!("{key} was deleted meanwhile"))?;
                let patch = patch(&current, stored, wanted);
                // Calico's API server adds labels of its own to what it has stored.
                let essence = |mut endpoint: Endpoint| {
                    endpoint.labels.retain(|name, _| !is_automatic(name));
                    endpoint
                };
                ensure!(
                    essence(Endpoint::of(current)) == essence(stored.clone()),
                    "{key} was changed meanwhile: run this again"
                );
                api.merge(&key, &patch).await.context("cannot change its HostEndpoint")?;
            }
        }
        Ok(())
    }
}

/// One write, so that the host's firewall never has half of the change.
fn patch(current: &HostEndpoint, stored: &Endpoint, wanted: &Endpoint) -> Value {
    let gone = stored.labels.keys().filter(|name| !wanted.labels.contains_key(*name));
    let mut labels = Map::from_iter(gone.map(|name| (name.clone(), Value::Null)));
    labels.extend(wanted.labels.iter().map(|(name, value)| (name.clone(), json!(value))));
    let hidden = current.hidden_metadata().map(|mut hidden| {
        hidden["labels"] = json!(wanted.labels);
        (METADATA_ANNOTATION, hidden.to_string())
    });
    let version = &current.metadata.resource_version;
    let metadata = json!({"resourceVersion": version, "labels": labels, "annotations": BTreeMap::from_iter(hidden)});
    json!({"metadata": metadata, "spec": wanted.object().spec})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(name: &str, interface: &str) -> Endpoint {
        Endpoint {
            name: name.into(),
            node: "web-1".into(),
            interface: Some(interface.to_owned()).filter(|name| !name.is_empty()),
            addresses: vec![[192, 0, 2, 1].into(), [192, 0, 2, 2].into()],
            labels: [("role", "web"), names::HOST_SELECTOR].map(|(name, value)| (name.into(), value.into())).into(),
            profiles: vec![],
        }
    }

    fn step(endpoints: Vec<Endpoint>, host: Host) -> String {
        match Neighbours::of(endpoints).step(&Host { name: "web-1".into(), ..host }) {
            Ok(Step::Create(endpoint)) => format!("create {}", endpoint.name),
            Ok(step) => format!("{} {}", list(step.endpoint().map(|it| &it.name)), list(step.differences())),
            Err(error) => error.to_string(),
        }
    }

    fn on(interface: &str) -> Host {
        Host { interface: Some(interface.into()), ..Host::default() }
    }

    #[test]
    fn only_what_is_given_is_compared() {
        let own = || vec![stored("web-1", "eth0")];
        let addresses = vec![[192, 0, 2, 2].into(), [192, 0, 2, 1].into()];
        assert_eq!(step(own(), Host::default()), "none none");
        assert_eq!(step(own(), Host { addresses, deny: Some(true), ..on("eth0") }), "web-1 none");
        assert_eq!(step(own(), on("eth1")), "web-1 interface: eth0 -> eth1");
        let labels = [("zone".into(), "a".into())].into();
        assert_eq!(
            step(own(), Host { labels, deny: Some(false), ..Host::default() }),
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
        assert_eq!(step(vec![], Host { deny: Some(true), ..Host::default() }), NEEDS_ENDPOINT);
    }
}
