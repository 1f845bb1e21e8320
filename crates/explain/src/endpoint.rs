//! A HostEndpoint, a pod or a network set, with the labels that it inherits.

use std::{borrow::Cow, net::IpAddr};

use ipnet::IpNet;
use serval_calico::{
    Key, Labels, Protocol, Selector,
    value::{EndpointValue, NamedPort, object},
};

use crate::{
    ClusterPolicy,
    additions::ADDED_ENDPOINTS,
    cluster::{Pair, mentioning},
};

#[derive(Debug, Clone)]
pub(crate) struct LabelledEndpoint {
    /// `HostEndpoint`, `pod`, `NetworkSet` or `GlobalNetworkSet`.
    pub(crate) kind: &'static str,
    /// A HostEndpoint's name, or a pod's as `namespace/name`.
    pub(crate) name: String,
    /// The host, or a pod's node.
    pub(crate) host: String,
    /// Empty for a HostEndpoint whose addresses say which interface is meant.
    pub(crate) interface: String,
    pub(crate) networks: Vec<IpNet>,
    pub(crate) profiles: Vec<String>,
    ports: Vec<NamedPort>,
    pub(crate) labels: Labels,
    inherited: Vec<Labels>,
}

/// All by which selectors and named ports tell endpoints apart: the labels, the profiles and the ports.
pub(crate) type EndpointTraits = (Labels, Vec<String>, Vec<NamedPort>);

/// A key whose value cannot be read, and on which an answer depends.
#[derive(Debug, Clone, thiserror::Error)]
#[error("the value of {0} cannot be read")]
pub(crate) struct Unreadable(pub(crate) String);

/// The kind, the host and the name in a key, as a [`LabelledEndpoint`] has them.
pub(crate) fn identify(key: &str) -> (&'static str, Cow<'_, str>, Cow<'_, str>) {
    match Key::parse(key.as_bytes()) {
        Key::HostEndpoint { host, name } => ("HostEndpoint", host.unescaped(), name.unescaped()),
        Key::Workload { node, name } => ("pod", node.unescaped(), name.unescaped()),
        Key::NetworkSet(name) if name.unescaped().contains('/') => ("NetworkSet", "".into(), name.unescaped()),
        Key::NetworkSet(name) => ("GlobalNetworkSet", "".into(), name.unescaped()),
        _ => Default::default(),
    }
}

pub(crate) fn endpoint_value((key, value): Pair<'_>) -> Result<EndpointValue<Labels>, Unreadable> {
    object(value).ok_or_else(|| Unreadable(key.to_owned()))
}

impl LabelledEndpoint {
    pub(crate) fn is_on_every_interface(&self) -> bool {
        self.interface == "*"
    }

    /// Whether it is one of the agent's own.
    pub(crate) fn is_added(&self) -> bool {
        ADDED_ENDPOINTS.contains(&&*self.name)
    }

    pub(crate) fn has(&self, address: IpAddr) -> bool {
        self.networks.iter().any(|network| network.contains(&address))
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.networks.iter().map(IpNet::addr)
    }

    pub(crate) fn has_label(&self, (name, value): (&str, &str)) -> bool {
        self.labels.get(name) == Some(value)
    }

    /// Its own, or else an inherited one.
    pub(crate) fn label(&self, name: &str) -> Option<&str> {
        self.labels.get_inherited(name, &self.inherited)
    }

    pub(crate) fn is_selected_by(&self, selector: &Selector) -> bool {
        selector.matches(|name| self.label(name))
    }

    pub(crate) fn ports_named(&self, name: &str) -> impl Iterator<Item = (Protocol, u16)> {
        self.ports.iter().filter(move |port| port.name == name).map(|port| (port.protocol, port.port))
    }
}

impl ClusterPolicy<'_> {
    pub(crate) fn endpoint(&self, pair: Pair<'_>) -> Result<LabelledEndpoint, Unreadable> {
        self.labelled(pair.0, endpoint_value(pair)?)
    }

    pub(crate) fn labelled(&self, key: &str, value: EndpointValue<Labels>) -> Result<LabelledEndpoint, Unreadable> {
        let unreadable = || Unreadable(key.to_owned());
        let inherited = value.profiles.iter().map(|name| self.labels_of_profile(name).ok_or_else(unreadable));
        let (kind, host, name) = identify(key);
        Ok(LabelledEndpoint {
            kind,
            name: name.into(),
            host: host.into(),
            networks: value.networks().collect(),
            inherited: inherited.collect::<Result<_, _>>()?,
            labels: value.labels,
            interface: value.interface,
            profiles: value.profiles,
            ports: value.ports,
        })
    }

    /// One that stands for all whose labels, profiles and named ports are these. It has no address.
    pub(crate) fn with_traits(&self, key: &str, traits: &EndpointTraits) -> Result<LabelledEndpoint, Unreadable> {
        let mut value = EndpointValue::<Labels>::default();
        (value.labels, value.profiles, value.ports) = traits.clone();
        self.labelled(key, value)
    }

    /// A host's HostEndpoints in the order of their names, because the first one wins an interface.
    pub(crate) fn endpoints_of(&self, host: &str) -> Result<Vec<LabelledEndpoint>, Unreadable> {
        let mut endpoints = self.pairs_of(host).map(|pair| self.endpoint(pair)).collect::<Result<Vec<_>, _>>()?;
        endpoints.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(endpoints)
    }

    /// The HostEndpoints and then the pods that have this address.
    pub(crate) fn owners(&self, address: IpAddr) -> Result<Vec<LabelledEndpoint>, Unreadable> {
        let all = self.all_host_endpoints().chain(self.pods.iter().copied());
        let likely = mentioning(all, address.to_string()).map(|pair| self.endpoint(pair));
        likely.filter(|read| read.as_ref().map_or(true, |endpoint| endpoint.has(address))).collect()
    }
}
