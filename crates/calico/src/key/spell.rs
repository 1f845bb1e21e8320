//! The keys and prefixes that Serval looks up or writes. The name of a host or of an object needs no escaping.

use std::borrow::Cow;

use ipnet::IpNet;

/// Every key of a policy, a tier, an endpoint, a network set or a setting starts so.
pub const V1_PREFIX: &str = "/calico/v1/";
pub(super) const V3_PREFIX: &str = "/calico/resources/v3/projectcalico.org/";

/// Felix exits, with its rules in place, when this key's value becomes `false`.
pub const READY: &[u8] = b"/calico/v1/Ready";
/// Endpoints and each host's own settings live under this prefix.
pub const HOST_PREFIX: &[u8] = b"/calico/v1/host/";
/// A setting's name follows.
pub const GLOBAL_SETTINGS_PREFIX: &str = "/calico/v1/config/";
pub const POOL_PREFIXES: [&str; 2] = ["/calico/v1/ipam/v4/pool/", "/calico/v1/ipam/v6/pool/"];
/// Policies, tiers, the rules of profiles, and the older copy of their labels.
pub const POLICY_PREFIX: &str = "/calico/v1/policy/";
pub const PROFILE_LABELS_PREFIX: &str = "/calico/resources/v3/projectcalico.org/profiles/";
/// Calico makes a profile for each ServiceAccount, whose keys start in one of these ways.
pub const ACCOUNT_PREFIXES: [&str; 2] =
    ["/calico/v1/policy/profile/ksa.", "/calico/resources/v3/projectcalico.org/profiles/ksa."];

/// The two keys with a ServiceAccount's labels: the older copy, which is a bare map, and the profile's resource.
pub fn account_labels(namespace: &str, name: &str) -> [String; 2] {
    let [older, resource] = ACCOUNT_PREFIXES;
    [format!("{older}{namespace}.{name}/labels"), format!("{resource}{namespace}.{name}")]
}

pub fn host_prefix(host: &str) -> String {
    format!("{V1_PREFIX}host/{host}/")
}

/// A setting's name follows.
pub fn host_settings_prefix(host: &str) -> String {
    host_prefix(host) + "config/"
}

/// A HostEndpoint's name follows.
pub fn host_endpoints_prefix(host: &str) -> String {
    host_prefix(host) + "endpoint/"
}

/// A setting of one host, or with `None` of the whole cluster.
pub fn setting(host: Option<&str>, name: &str) -> String {
    host.map_or(GLOBAL_SETTINGS_PREFIX.into(), host_settings_prefix) + name
}

pub fn pod(node: &str, namespace: &str, name: &str) -> String {
    format!("{}workload/k8s/{}/endpoint/eth0", host_prefix(node), within(namespace, name))
}

/// The namespace of a global set is empty.
pub fn network_set(namespace: &str, name: &str) -> String {
    format!("{V1_PREFIX}netset/{}", within(namespace, name))
}

pub fn pool(cidr: IpNet) -> String {
    format!("{}{}-{}", POOL_PREFIXES[usize::from(cidr.addr().is_ipv6())], cidr.addr(), cidr.prefix_len())
}

/// A profile's rules, the older copy of its labels, and its resource.
pub fn profile(name: &str) -> [String; 3] {
    let older = |part| format!("{POLICY_PREFIX}profile/{name}/{part}");
    [older("rules"), older("labels"), format!("{PROFILE_LABELS_PREFIX}{name}")]
}

/// The escaped `namespace/name`, or the name alone if the namespace is empty.
pub(super) fn within(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.into() } else { format!("{namespace}%2f{name}") }
}

pub fn node(name: &str) -> String {
    format!("{V3_PREFIX}nodes/{name}")
}

pub fn tier(name: &str) -> String {
    format!("{POLICY_PREFIX}tier/{name}/metadata")
}

/// A global policy's key in the older format, which every Felix reads.
pub fn legacy_policy(tier: &str, name: &str) -> String {
    format!("{POLICY_PREFIX}tier/{tier}/policy/{name}")
}

/// A name as a key spells it, with `%2f` for a slash and `%25` for a percent sign. Felix compares the unescaped name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EscapedName<'a>(pub(super) &'a str);

impl<'a> EscapedName<'a> {
    pub fn unescaped(self) -> Cow<'a, str> {
        if self.0.contains('%') { self.0.replace("%2f", "/").replace("%25", "%").into() } else { self.0.into() }
    }

    pub fn is(self, name: &str) -> bool {
        self.unescaped() == name
    }

    /// Whether it is `namespace/name`.
    pub(super) fn has_namespace(self) -> bool {
        self.0.contains("%2f")
    }
}

#[test]
fn names_are_unescaped_once() {
    assert_eq!(EscapedName("a%2fb%252f").unescaped(), "a/b%2f");
}
