//! Reads the values that selectors and rules refer to. Nothing is validated, because Felix decides what is valid.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::{Labels, limits::MAX_VALUE_BYTES};

/// Go writes `null` for an empty map or list.
type LabelMap = Option<BTreeMap<String, String>>;

/// What a rule can ask about a HostEndpoint, a pod or a network set.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    pub labels: Labels,
    /// In the order in which their labels are inherited.
    pub profiles: Vec<String>,
    pub port_names: Vec<String>,
}

impl Endpoint {
    /// `None` if the value is unreadable.
    pub fn parse(value: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Json {
            labels: LabelMap,
            profile_ids: Option<Vec<String>>,
            ports: Option<Vec<Port>>,
        }
        #[derive(Deserialize)]
        struct Port {
            name: Option<String>,
        }
        let json: Json = object(value)?;
        Some(Self {
            labels: Labels::new(&json.labels.unwrap_or_default()),
            profiles: json.profile_ids.unwrap_or_default(),
            port_names: json.ports.into_iter().flatten().filter_map(|port| port.name).collect(),
        })
    }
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
    #[serde(default)]
    pub ipip_mode: String,
    #[serde(default)]
    pub vxlan_mode: String,
}

/// The labels that a profile hands down, from its resource. `None` if the value is unreadable.
pub fn profile_labels(value: &[u8]) -> Option<Labels> {
    #[derive(Deserialize)]
    struct Json {
        spec: Option<Spec>,
    }
    #[derive(Deserialize)]
    struct Spec {
        #[serde(rename = "labelsToApply")]
        labels: LabelMap,
    }
    Some(Labels::new(&object::<Json>(value)?.spec.and_then(|spec| spec.labels).unwrap_or_default()))
}

/// The Service of an endpoint slice, as `namespace/name`. `None` if the value is unreadable.
pub fn slice_service(value: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Json {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        namespace: Option<String>,
        labels: LabelMap,
    }
    let Metadata { namespace, labels } = object::<Json>(value)?.metadata;
    let name = labels.and_then(|mut labels| labels.remove("kubernetes.io/service-name"));
    Some(format!("{}/{}", namespace.unwrap_or_default(), name.unwrap_or_default()))
}

/// Whether a HostEndpoint has only fields that refer to no other key, besides those in [`Endpoint`].
pub fn is_plain_host_endpoint(value: &[u8]) -> bool {
    const KNOWN: [&str; 7] =
        ["name", "expected_ipv4_addrs", "expected_ipv6_addrs", "labels", "profile_ids", "ports", "qosControls"];
    object::<BTreeMap<String, IgnoredAny>>(value)
        .is_some_and(|fields| fields.keys().all(|name| KNOWN.contains(&&**name)))
}

/// serde_json refuses to build more than 128 levels, and skips what it does not build without recursion.
pub fn object<T: DeserializeOwned>(value: &[u8]) -> Option<T> {
    // serde would also fill a struct from a list.
    if value.len() > MAX_VALUE_BYTES || !value.trim_ascii_start().starts_with(b"{") {
        return None;
    }
    serde_json::from_slice(value).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_is_empty_and_escapes_are_read() {
        let empty = Endpoint::parse(br#"{"labels":null,"profile_ids":null,"mac":null}"#).unwrap();
        assert_eq!(empty, Endpoint { labels: Labels::default(), profiles: vec![], port_names: vec![] });
        let labels = profile_labels(br#"{"spec":{"labelsToApply":{"a\u002fb":"\u0026"}}}"#).unwrap();
        assert_eq!(labels.get("a/b"), Some("&"));
    }

    #[test]
    fn what_is_no_such_object_is_unreadable() {
        for value in ["null", "[null,null,null]", "{", "{} {}", r#"{"labels":{"a":1}}"#, r#"{"ports":7}"#] {
            assert_eq!(Endpoint::parse(value.as_bytes()), None, "{value}");
        }
    }

    #[test]
    fn the_limit_on_length_is_exact_and_depth_takes_no_stack() {
        let padded = |length: usize| "{}".to_owned() + &" ".repeat(length - 2);
        assert!(Endpoint::parse(padded(MAX_VALUE_BYTES).as_bytes()).is_some());
        assert!(Endpoint::parse(padded(MAX_VALUE_BYTES + 1).as_bytes()).is_none());
        let deep = format!(r#"{{"x":{}{}}}"#, "[".repeat(500_000), "]".repeat(500_000));
        assert!(Endpoint::parse(deep.as_bytes()).is_some());
        assert!(object::<serde_json::Value>(deep.as_bytes()).is_none());
    }
}
