//! Typha's keys, sorted by kind. Values are parsed only when a question needs them.

use std::{borrow::Cow, collections::HashMap, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use serval_calico::limits::MAX_VALUE_BYTES;
use serval_calico::{Key, Labels, value};

use crate::endpoint::host_in;

const V1: &str = "/calico/v1/";
const SERVICES: &str = "/calico/resources/v3/projectcalico.org/kubernetesservice/";

/// A key with its value.
pub(crate) type Pair<'a> = (&'a str, &'a [u8]);

/// The keys of Felix's syncer at one moment.
#[derive(Default)]
pub struct Cluster<'a> {
    pub(crate) host_endpoints: Vec<Pair<'a>>,
    pub(crate) pods: Vec<Pair<'a>>,
    pub(crate) network_sets: Vec<Pair<'a>>,
    pub(crate) policies: Vec<Pair<'a>>,
    /// Keys among the policies that have no known shape.
    pub(crate) strange_policies: Vec<&'a str>,
    pub(crate) profile_rules: HashMap<Cow<'a, str>, &'a [u8]>,
    profile_labels: HashMap<Cow<'a, str>, &'a [u8]>,
    slices: Vec<&'a [u8]>,
    services: Vec<Pair<'a>>,
    nodes: HashMap<Cow<'a, str>, &'a [u8]>,
    /// Settings, tiers and pools, by their keys without [`V1`].
    common: HashMap<&'a str, &'a [u8]>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Tier {
    pub(crate) order: Option<f64>,
    pub(crate) default_action: String,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Pool {
    pub(crate) cidr: IpNet,
    #[serde(default)]
    pub(crate) masquerade: bool,
    #[serde(default)]
    pub(crate) disabled: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Slice {
    pub(crate) endpoints: Option<Vec<SliceEndpoint>>,
    pub(crate) ports: Option<Vec<SlicePort>>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct SliceEndpoint {
    pub(crate) addresses: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct SlicePort {
    pub(crate) port: Option<u16>,
    pub(crate) protocol: Option<String>,
}

/// `None` if the value is too long, or has another shape.
pub(crate) fn parse<T: DeserializeOwned>(value: &[u8]) -> Option<T> {
    serde_json::from_slice(Some(value).filter(|value| value.len() <= MAX_VALUE_BYTES)?).ok()
}

/// Undoes what Calico does to a name in a key.
pub(crate) fn unescape(name: &str) -> String {
    name.replace("%2f", "/").replace("%25", "%")
}

/// Those of `pairs` whose value has a JSON string that starts with `text`. That spares parsing 100,000 pods.
pub(crate) fn mentioning<'p, 'a>(pairs: &'p [Pair<'a>], text: &str) -> impl Iterator<Item = Pair<'a>> + use<'p, 'a> {
    let finder = memchr::memmem::Finder::new(&format!("\"{text}")).into_owned();
    pairs.iter().copied().filter(move |(_, value)| finder.find(value).is_some())
}

impl<'a> Cluster<'a> {
    pub fn read(entries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let mut cluster = Self::default();
        for (bytes, value) in entries {
            let Ok(key) = str::from_utf8(bytes) else { continue };
            match Key::parse(bytes) {
                Key::HostEndpoint(_) => cluster.host_endpoints.push((key, value)),
                Key::Workload => cluster.pods.push((key, value)),
                Key::NetworkSet => cluster.network_sets.push((key, value)),
                Key::Policy => cluster.policies.push((key, value)),
                Key::UnknownPolicy => cluster.strange_policies.push(key),
                Key::ProfileRules(name) => _ = cluster.profile_rules.insert(name, value),
                Key::ProfileLabels(name) => _ = cluster.profile_labels.insert(name, value),
                Key::EndpointSlice => cluster.slices.push(value),
                Key::Node(name) => _ = cluster.nodes.insert(name, value),
                Key::Common | Key::HostSetting(_) => {
                    cluster.common.extend(key.strip_prefix(V1).map(|key| (key, value)))
                }
                _ => cluster.services.extend(key.strip_prefix(SERVICES).map(|name| (name, value))),
            }
        }
        cluster
    }

    /// One of Felix's settings, as the cluster has it for this host.
    pub(crate) fn setting(&self, host: &str, name: &str) -> Option<&'a str> {
        let keys = [format!("host/{host}/config/{name}"), format!("config/{name}")];
        str::from_utf8(keys.iter().find_map(|key| self.common.get(&**key))?).ok()
    }

    /// Whether Felix waits, with the rules that it has.
    pub(crate) fn is_locked(&self) -> bool {
        self.common.get("Ready").is_some_and(|value| *value != b"true")
    }

    pub(crate) fn tier(&self, name: &str) -> Option<Tier> {
        parse(self.common.get(&*format!("policy/tier/{name}/metadata"))?)
    }

    pub(crate) fn pools(&self) -> Vec<Pool> {
        let pools = self.common.iter().filter(|(key, _)| key.starts_with("ipam/"));
        pools.filter_map(|(_, value)| parse(value)).collect()
    }

    /// A profile that does not exist hands down none. `None` if it is unreadable.
    pub(crate) fn labels_of_profile(&self, name: &str) -> Option<Labels> {
        self.profile_labels.get(name).map_or(Some(Labels::default()), |value| value::profile_labels(value))
    }

    /// The slices of the Service `namespace/name` that list `address`, or with `None` all of them.
    pub(crate) fn slices_of(&self, service: &str, address: Option<IpAddr>) -> Vec<Slice> {
        let name = memchr::memmem::Finder::new(service.rsplit('/').next().unwrap_or_default());
        let is_its =
            |value: &&&[u8]| name.find(value).is_some() && value::slice_service(value).as_deref() == Some(service);
        let lists_it = |slice: &Slice| {
            let mut listed = slice.endpoints.iter().flatten().flat_map(|endpoint| &endpoint.addresses);
            listed.any(|listed| address.is_none() || listed.parse().ok() == address)
        };
        self.slices.iter().filter(is_its).filter_map(|value| parse(value)).filter(lists_it).collect()
    }

    /// The Service that takes traffic for this address and port, as `namespace/name`.
    pub(crate) fn service_at(&self, address: IpAddr, port: Option<u16>, is_a_node: bool) -> Option<&'a str> {
        let address = address.to_string();
        let takes_it = |(_, value): &Pair<'_>| {
            let service = parse::<Value>(value).unwrap_or_default();
            let each = |path| service.pointer(path).and_then(Value::as_array).into_iter().flatten();
            let has_port = |field| port.is_some_and(|port| each("/spec/ports").any(|it| it[field] == port));
            let mut outer = each("/spec/externalIPs").chain(each("/status/loadBalancer/ingress").map(|it| &it["ip"]));
            each("/spec/clusterIPs").any(|it| *it == address)
                || has_port("port") && outer.any(|it| *it == address)
                || is_a_node && has_port("nodePort")
        };
        let with_node_ports = mentioning(if is_a_node { &self.services } else { &[] }, "nodePort");
        mentioning(&self.services, &address).chain(with_node_ports).find(takes_it).map(|(name, _)| name)
    }

    /// Those with a HostEndpoint that lists no address. A Node's addresses are known all the same.
    pub(crate) fn hosts_without_addresses(&self) -> impl Iterator<Item = &'a str> {
        let lists_none = |value| memchr::memmem::find(value, b"_addrs\":[\"").is_none();
        let hosts = self.host_endpoints.iter().filter(move |(_, value)| lists_none(value)).map(|(key, _)| host_in(key));
        hosts.filter(|host| !self.nodes.contains_key(*host))
    }

    pub(crate) fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.keys().map(|name| &**name)
    }

    /// A Node's own addresses, the one that Calico uses first. `None` if there is no such Node.
    pub(crate) fn node_addresses(&self, name: &str) -> Option<Vec<IpAddr>> {
        let node = parse::<Value>(self.nodes.get(name)?).unwrap_or_default();
        let (bgp, listed) = (&node["spec"]["bgp"], node["spec"]["addresses"].as_array());
        let listed = listed.into_iter().flatten().map(|entry| &entry["address"]);
        let mut addresses = Vec::new();
        for text in [&bgp["ipv4Address"], &bgp["ipv6Address"]].into_iter().chain(listed) {
            let address = text.as_str().and_then(|text| text.split('/').next()?.parse().ok());
            addresses.extend(address.filter(|address| !addresses.contains(address)));
        }
        Some(addresses)
    }
}
