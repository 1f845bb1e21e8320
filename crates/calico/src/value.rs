//! The values that selectors and rules refer to. Nothing is validated, because Felix decides what is valid.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;

use crate::{Labels, Protocol};

/// The longest value that is parsed whole. Kubernetes stores objects of up to 1.5 MiB. A longer value counts as
/// unreadable, but for its [`outline`].
pub const MAX_VALUE_BYTES: usize = 4 << 20;

/// As much of an [`EndpointValue`] as says which rules refer to it.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct EndpointOutline {
    pub labels: Labels,
    /// In the order in which their labels are inherited.
    #[serde(rename = "profile_ids", deserialize_with = "or_empty")]
    pub profiles: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    pub ports: Vec<PortOutline>,
}

#[derive(Debug, PartialEq, Eq, Deserialize)]
pub struct PortOutline {
    pub name: Option<String>,
}

/// A HostEndpoint, a pod or a network set. It is read faster with [`Labels`] for a `Map`.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, bound = "Map: Deserialize<'de> + Default")]
pub struct EndpointValue<Map = BTreeMap<String, String>> {
    /// Empty for a HostEndpoint whose addresses say which interface is meant.
    #[serde(rename = "name", deserialize_with = "or_empty")]
    pub interface: String,
    #[serde(deserialize_with = "or_empty")]
    pub labels: Map,
    /// In the order in which their labels are inherited.
    #[serde(rename = "profile_ids", deserialize_with = "or_empty")]
    pub profiles: Vec<String>,
    #[serde(deserialize_with = "or_empty")]
    pub ports: Vec<NamedPort>,
    expected_ipv4_addrs: Option<Vec<IpAddr>>,
    expected_ipv6_addrs: Option<Vec<IpAddr>>,
    ipv4_nets: Option<Vec<IpNet>>,
    ipv6_nets: Option<Vec<IpNet>>,
    nets: Option<Vec<IpNet>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
pub struct NamedPort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
}

/// Go writes `null` for an empty map or list, and reads it as the empty value of any type.
pub(crate) fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(field: D) -> Result<T, D::Error> {
    Option::deserialize(field).map(Option::unwrap_or_default)
}

impl<Map> EndpointValue<Map> {
    /// A HostEndpoint's expectedIPs.
    pub fn addresses(&self) -> impl Iterator<Item = &IpAddr> {
        [&self.expected_ipv4_addrs, &self.expected_ipv6_addrs].into_iter().flatten().flatten()
    }

    /// What a selector that selects it stands for. Felix takes a pod's network for its first address.
    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        let of_pod = [&self.ipv4_nets, &self.ipv6_nets].into_iter().flatten().flatten().map(IpNet::addr);
        self.addresses().copied().chain(of_pod).map(IpNet::from).chain(self.nets.iter().flatten().copied())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EndpointSlice {
    pub endpoints: Option<Vec<SliceEndpoint>>,
    pub ports: Option<Vec<SlicePort>>,
}

#[derive(Debug, Deserialize)]
pub struct SliceEndpoint {
    pub addresses: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct SlicePort {
    pub port: Option<u16>,
    pub protocol: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Tier {
    pub order: Option<f64>,
    default_action: String,
}

impl Tier {
    /// Whether its end passes on what no rule has decided, and does not drop it.
    pub fn passes(&self) -> bool {
        self.default_action == "Pass"
    }
}

/// An IPPool. A mode is empty, `always` or `cross-subnet`.
#[derive(Debug, Deserialize)]
pub struct IpPool {
    pub cidr: IpNet,
    #[serde(default)]
    pub masquerade: bool,
    #[serde(default)]
    pub disabled: bool,
    #[serde(default, deserialize_with = "or_empty")]
    pub ipip_mode: String,
    #[serde(default, deserialize_with = "or_empty")]
    pub vxlan_mode: String,
}

/// The labels that a profile hands down, from its resource. `None` if the value is unreadable.
pub fn profile_labels(value: &[u8]) -> Option<Labels> {
    #[derive(Deserialize)]
    struct ProfileJson {
        spec: Option<ProfileSpec>,
    }
    #[derive(Deserialize)]
    struct ProfileSpec {
        #[serde(default, rename = "labelsToApply")]
        labels: Labels,
    }
    Some(outline::<ProfileJson>(value)?.spec.map(|spec| spec.labels).unwrap_or_default())
}

/// The Service of an endpoint slice, as `namespace/name`. `None` if the value is unreadable.
pub fn slice_service(value: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct SliceJson {
        metadata: SliceMetadata,
    }
    #[derive(Deserialize)]
    struct SliceMetadata {
        namespace: Option<String>,
        labels: Option<SliceLabels>,
    }
    #[derive(Deserialize)]
    struct SliceLabels {
        #[serde(rename = "kubernetes.io/service-name")]
        service: Option<String>,
    }
    let SliceMetadata { namespace, labels } = outline::<SliceJson>(value)?.metadata;
    let name = labels.and_then(|labels| labels.service);
    Some(format!("{}/{}", namespace.unwrap_or_default(), name.unwrap_or_default()))
}

/// A Node.
#[derive(Debug, Default)]
pub struct NodeValue {
    pub labels: Labels,
    /// Its own, the one that Calico uses first.
    pub addresses: Vec<IpAddr>,
    /// Those of its IPIP, VXLAN and WireGuard devices, which come from a pool.
    pub tunnel_addresses: Vec<IpAddr>,
}

impl NodeValue {
    /// What is unreadable is left out.
    pub fn read(value: &[u8]) -> Self {
        let node = object::<Value>(value).unwrap_or_default();
        let spec = &node["spec"];
        let (bgp, wireguard) = (&spec["bgp"], &spec["wireguard"]);
        let listed = spec["addresses"].as_array().into_iter().flatten().map(|entry| &entry["address"]);
        Self {
            labels: Labels::deserialize(&node["metadata"]["labels"]).unwrap_or_default(),
            addresses: distinct_addresses([&bgp["ipv4Address"], &bgp["ipv6Address"]].into_iter().chain(listed)),
            tunnel_addresses: distinct_addresses([
                &bgp["ipv4IPIPTunnelAddr"],
                &spec["ipv4VXLANTunnelAddr"],
                &spec["ipv6VXLANTunnelAddr"],
                &wireguard["interfaceIPv4Address"],
                &wireguard["interfaceIPv6Address"],
            ]),
        }
    }
}

fn distinct_addresses<'v>(texts: impl IntoIterator<Item = &'v Value>) -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for text in texts {
        let address = text.as_str().and_then(|text| text.split('/').next()?.parse().ok());
        addresses.extend(address.filter(|address| !addresses.contains(address)));
    }
    addresses
}

/// Where a Service takes traffic.
#[derive(Debug)]
pub struct ServiceFronts {
    /// It takes everything that goes to these.
    pub cluster_addresses: Vec<IpAddr>,
    /// Its external addresses and those of its load balancers, at which it takes `ports`.
    pub outer_addresses: Vec<IpAddr>,
    pub ports: Vec<u16>,
    /// It takes these at each Node.
    pub node_ports: Vec<u16>,
}

impl ServiceFronts {
    /// What is unreadable is left out.
    pub fn read(value: &[u8]) -> Self {
        let service = object::<Value>(value).unwrap_or_default();
        let each = |path| service.pointer(path).and_then(Value::as_array).into_iter().flatten();
        let ports = |field| each("/spec/ports").filter_map(|port| u16::deserialize(&port[field]).ok()).collect();
        let balanced = each("/status/loadBalancer/ingress").map(|it| &it["ip"]);
        let address = |text: &Value| text.as_str()?.parse().ok();
        Self {
            cluster_addresses: each("/spec/clusterIPs").filter_map(address).collect(),
            outer_addresses: each("/spec/externalIPs").chain(balanced).filter_map(address).collect(),
            ports: ports("port"),
            node_ports: ports("nodePort"),
        }
    }

    pub fn takes(&self, address: IpAddr, port: Option<u16>, is_a_node: bool) -> bool {
        let has_port = |ports: &[u16]| port.is_some_and(|port| ports.contains(&port));
        self.cluster_addresses.contains(&address)
            || has_port(&self.ports) && self.outer_addresses.contains(&address)
            || is_a_node && has_port(&self.node_ports)
    }
}

/// Whether a HostEndpoint has only fields that refer to no other key, besides those in [`EndpointOutline`].
pub fn is_plain_host_endpoint(value: &[u8]) -> bool {
    const KNOWN: [&str; 7] =
        ["name", "expected_ipv4_addrs", "expected_ipv6_addrs", "labels", "profile_ids", "ports", "qosControls"];
    outline::<BTreeMap<String, IgnoredAny>>(value)
        .is_some_and(|fields| fields.keys().all(|name| KNOWN.contains(&&**name)))
}

/// `None` if the value is too long, or has another shape.
///
/// serde_json refuses to build more than 128 levels, and skips what it does not build without recursion.
pub fn object<T: DeserializeOwned>(value: &[u8]) -> Option<T> {
    if value.len() > MAX_VALUE_BYTES { None } else { outline(value) }
}

/// As [`object`], but of a value of any length that Typha can send. It is for a `T` that skips most of the value, or
/// that keeps it in about as many bytes.
pub fn outline<T: DeserializeOwned>(value: &[u8]) -> Option<T> {
    // serde would also fill a struct from a list.
    if u32::try_from(value.len()).is_err() || !value.trim_ascii_start().starts_with(b"{") {
        return None;
    }
    serde_json::from_slice(value).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_is_empty_and_escapes_are_read() {
        let empty = object::<EndpointOutline>(br#"{"labels":null,"profile_ids":null,"mac":null}"#).unwrap();
        assert_eq!(empty, EndpointOutline { labels: Labels::default(), profiles: vec![], ports: vec![] });
        let labels = profile_labels(br#"{"spec":{"labelsToApply":{"a\u002fb":"\u0026"}}}"#).unwrap();
        assert_eq!(labels.get("a/b"), Some("&"));
        assert!(object::<IpPool>(br#"{"cidr":"10.0.0.0/8","ipip_mode":null,"vxlan_mode":null}"#).is_some());
    }

    #[test]
    fn what_is_no_such_object_is_unreadable() {
        for value in ["null", "[null,null,null]", "{", "{} {}", r#"{"labels":{"a":1}}"#, r#"{"ports":7}"#] {
            assert_eq!(object::<EndpointOutline>(value.as_bytes()), None, "{value}");
        }
    }

    #[test]
    fn the_limit_on_length_is_exact_and_depth_takes_no_stack() {
        let padded = |length: usize| "{}".to_owned() + &" ".repeat(length - 2);
        assert!(object::<EndpointOutline>(padded(MAX_VALUE_BYTES).as_bytes()).is_some());
        assert!(object::<EndpointOutline>(padded(MAX_VALUE_BYTES + 1).as_bytes()).is_none());
        assert!(outline::<EndpointOutline>(padded(MAX_VALUE_BYTES + 1).as_bytes()).is_some());
        let deep = format!(r#"{{"x":{}{}}}"#, "[".repeat(500_000), "]".repeat(500_000));
        assert!(object::<EndpointOutline>(deep.as_bytes()).is_some());
        assert!(object::<Value>(deep.as_bytes()).is_none());
    }
}
