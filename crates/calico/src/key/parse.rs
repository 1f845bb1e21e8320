//! What a key names, and where it belongs in a safe order.

use super::{
    policy::PolicyKey,
    spell::{EscapedName, V1_PREFIX, V3_PREFIX},
};

/// What a key names. It borrows every name, so parsing allocates nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Key<'a> {
    /// The flag without which Felix programs nothing.
    Ready,
    /// The setting with this name, for the whole cluster.
    GlobalSetting(&'a str),
    Pool,
    Tier(EscapedName<'a>),
    /// The default BGP configuration.
    Routing,
    /// A Node. A Felix that takes part in tunnels lets in those from its addresses.
    Node(EscapedName<'a>),
    /// An address from which the node with this name tunnels.
    NodeAddress(EscapedName<'a>),
    HostSetting {
        host: EscapedName<'a>,
        name: &'a str,
    },
    HostEndpoint {
        host: EscapedName<'a>,
        name: EscapedName<'a>,
    },
    /// A pod, named `namespace/name`. Whoever creates a pod chooses the name of its node, so that name earns it nothing.
    Workload {
        node: EscapedName<'a>,
        name: EscapedName<'a>,
    },
    /// It is named `namespace/name`, unless it is global.
    NetworkSet(EscapedName<'a>),
    /// An endpoint slice in this namespace.
    EndpointSlice(&'a str),
    /// A Service, as `namespace/name`. Rules refer to its endpoint slices instead.
    Service(&'a str),
    /// A policy of any kind, staged or not.
    Policy(PolicyKey<'a>),
    /// The rules of the profile with this name.
    ProfileRules(EscapedName<'a>),
    /// The resource that holds the labels of the profile with this name.
    ProfileLabels(EscapedName<'a>),
    /// Address blocks, WireGuard keys, BGP peers, the BGP and Felix configurations of nodes, live migrations, and the
    /// older copy of a profile's labels.
    OtherUnneeded,
    /// An unknown shape among the policies, which may be a policy in a later format.
    UnknownPolicy,
    Unknown,
}

impl<'a> Key<'a> {
    pub fn parse(key: &'a [u8]) -> Self {
        let Ok(key) = str::from_utf8(key) else { return Self::Unknown };
        if let Some(path) = key.strip_prefix(V1_PREFIX) {
            Self::parse_v1(path)
        } else if let Some(path) = key.strip_prefix(V3_PREFIX) {
            Self::parse_v3(path)
        } else if let Some(path) = key.strip_prefix("/calico/ipam/v2/assignment/")
            && let ["ipv4" | "ipv6", "block", _] = split(path)[..]
        {
            Self::OtherUnneeded
        } else {
            Self::Unknown
        }
    }

    fn parse_v1(path: &'a str) -> Self {
        match split(path)[..] {
            ["Ready"] => Self::Ready,
            ["config", _, ..] => Self::GlobalSetting(after(path, 1)),
            ["ipam", "v4" | "v6", "pool", _] => Self::Pool,
            ["host", node, "bird_ip"] | ["host", node, "config", "IPv4VXLANTunnelAddr" | "IPv6VXLANTunnelAddr"] => {
                Self::NodeAddress(EscapedName(node))
            }
            ["host", host, "config", _, ..] => Self::HostSetting { host: EscapedName(host), name: after(path, 3) },
            ["host", host, "endpoint", name] => Self::HostEndpoint { host: EscapedName(host), name: EscapedName(name) },
            ["host", node, "workload", _, name, "endpoint", _] => {
                Self::Workload { node: EscapedName(node), name: EscapedName(name) }
            }
            ["host", _, "wireguard"] => Self::OtherUnneeded,
            ["netset", name] => Self::NetworkSet(EscapedName(name)),
            ["policy", "tier", name, "metadata"] => Self::Tier(EscapedName(name)),
            ["policy", "tier", tier, "policy", name] => {
                Self::Policy(PolicyKey::Legacy { tier: EscapedName(tier), name: EscapedName(name) })
            }
            ["policy", "profile", name, "rules"] => Self::ProfileRules(EscapedName(name)),
            ["policy", "profile", _, "labels"] => Self::OtherUnneeded,
            ["policy", kind, namespace, name] if kind != "tier" && kind != "profile" => {
                Self::Policy(PolicyKey::Modern { kind, namespace: EscapedName(namespace), name: EscapedName(name) })
            }
            ["policy", ..] => Self::UnknownPolicy,
            _ => Self::Unknown,
        }
    }

    fn parse_v3(path: &'a str) -> Self {
        match split(path)[..] {
            ["bgpconfigurations", "default"] => Self::Routing,
            ["nodes", name] => Self::Node(EscapedName(name)),
            ["profiles", name] => Self::ProfileLabels(EscapedName(name)),
            ["kubernetesendpointslices", namespace, _] => Self::EndpointSlice(namespace),
            [kind @ "kubernetesservice", _, _] => Self::Service(&path[kind.len() + 1..]),
            ["bgpconfigurations" | "bgppeers" | "felixconfigurations", _] => Self::OtherUnneeded,
            ["livemigrations", _, _] => Self::OtherUnneeded,
            _ => Self::Unknown,
        }
    }

    /// Whether it is of a kind that cannot change the firewall of a host that is no node.
    pub fn is_unneeded(&self) -> bool {
        matches!(self, Self::Service(_) | Self::OtherUnneeded)
    }

    /// The namespace of a pod, a network set, an endpoint slice or a policy, unless that is global.
    pub fn namespace(&self) -> Option<String> {
        let namespace = match *self {
            Self::Policy(key) => key.name().namespace,
            Self::Workload { name, .. } | Self::NetworkSet(name) => name.unescaped().split_once('/')?.0.into(),
            Self::EndpointSlice(namespace) => namespace.into(),
            _ => return None,
        };
        (!namespace.is_empty()).then_some(namespace)
    }

    /// The kind of object that it comes from, and `name` or `namespace/name` if people write that kind. A staged
    /// policy's kind starts with `Staged`.
    pub fn object(&self) -> Option<(String, Option<String>)> {
        let (kind, name) = match *self {
            Self::Policy(key) => {
                let name = key.name();
                let staged = if key.is_staged() { "Staged" } else { "" };
                return Some((format!("{staged}{}", name.kind), Some(name.to_string())));
            }
            Self::HostEndpoint { name, .. } => ("HostEndpoint", Some(name)),
            Self::NetworkSet(name) if name.has_namespace() => ("NetworkSet", Some(name)),
            Self::NetworkSet(name) => ("GlobalNetworkSet", Some(name)),
            Self::Tier(name) => ("Tier", Some(name)),
            Self::Workload { .. } => ("Pod", None),
            Self::EndpointSlice(_) => ("EndpointSlice", None),
            Self::ProfileLabels(name) if name.0.starts_with("kns.") => ("Namespace", None),
            Self::Node(_) => ("Node", None),
            _ => return None,
        };
        Some((kind.to_owned(), name.map(|name| name.unescaped().into())))
    }

    /// The rank in the stream of the host with this name, or with `None` in a stream that hosts share.
    pub fn rank(&self, host: Option<&str>) -> Rank {
        match self {
            Self::HostEndpoint { host: owner, .. } if host.is_some_and(|host| owner.is(host)) => Rank::OwnEndpoint,
            Self::HostEndpoint { .. } | Self::Workload { .. } | Self::NetworkSet(_) | Self::EndpointSlice(_) => {
                Rank::Member
            }
            Self::Policy(_) | Self::ProfileRules(_) | Self::UnknownPolicy => Rank::Rules,
            _ => Rank::Context,
        }
    }
}

/// No known shape has eight parts.
fn split(path: &str) -> smallvec::SmallVec<[&str; 8]> {
    path.splitn(8, '/').collect()
}

/// What follows the first `parts` parts.
fn after(path: &str, parts: usize) -> &str {
    path.splitn(parts + 1, '/').last().unwrap_or_default()
}

/// A key depends only on keys of a lower rank. So a snapshot, a difference or a merged backlog sends its new and changed
/// keys by rising rank, and then its deletions by falling rank. [`Rank::position`] gives that order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rank {
    /// Settings, tiers, the labels of profiles, and all that no other rank covers.
    Context,
    /// What a rule can select: endpoints, network sets and endpoint slices.
    Member,
    /// Policies and the rules of profiles.
    Rules,
    /// The receiving host's own HostEndpoints.
    OwnEndpoint,
}

impl Rank {
    /// The number by which to sort an update, or a deletion, of a key of this rank.
    pub fn position(self, deletion: bool) -> u8 {
        if deletion { 2 * Self::OwnEndpoint as u8 + 1 - self as u8 } else { self as u8 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_names_its_object_in_either_format() {
        for (path, kind, name) in [
            ("policy/StagedNetworkPolicy/team/db", "StagedNetworkPolicy", Some("team/db")),
            ("policy/tier/t/policy/team%2fstaged:t.db", "StagedNetworkPolicy", Some("team/t.db")),
            ("policy/tier/default/policy/team%2fknp.default.db", "KubernetesNetworkPolicy", Some("team/db")),
            ("policy/tier/t/policy/t.db", "GlobalNetworkPolicy", Some("t.db")),
            ("policy/tier/t/policy/t.staged:db", "GlobalNetworkPolicy", Some("t.staged:db")),
            ("policy/tier/t/metadata", "Tier", Some("t")),
            ("netset/team%2foffice", "NetworkSet", Some("team/office")),
            ("netset/office", "GlobalNetworkSet", Some("office")),
            ("host/h/endpoint/e", "HostEndpoint", Some("e")),
            ("host/n/workload/k8s/team%2fweb/endpoint/eth0", "Pod", None),
        ] {
            let key = format!("{V1_PREFIX}{path}");
            assert_eq!(Key::parse(key.as_bytes()).object(), Some((kind.into(), name.map(Into::into))), "{path}");
        }
    }

    #[test]
    fn a_near_miss_is_unknown() {
        for key in [
            &b""[..],
            b"/calico/v1/",
            b"/calico/v1/Ready/more",
            b"/calico/v1/host/h/endpoint/e/more",
            b"/calico/v1/host/h/workload/k8s/p/endpoint/e/more/and/more",
            b"/calico/v1/host/\xff/wireguard",
            b"/calico/v1/netset/a/b",
            b"/calico/ipam/v2/assignment/ipv5/block/x",
            b"/calico/resources/v3/projectcalico.org/kubernetesservices/ns/n",
        ] {
            assert_eq!(Key::parse(key), Key::Unknown, "{}", key.escape_ascii());
        }
        for path in ["tier/t/other", "profile/p/other", "Kind/ns/name/more", "Kind/name"] {
            assert_eq!(Key::parse(format!("{V1_PREFIX}policy/{path}").as_bytes()), Key::UnknownPolicy, "{path}");
        }
    }

    #[test]
    fn a_difference_adds_by_rising_rank_and_deletes_by_falling_rank() {
        let keys =
            ["policy/tier/t/metadata", "host/other/endpoint/e", "policy/GlobalNetworkPolicy//p", "host/me/endpoint/e"];
        let ranks = keys.map(|path| Key::parse(format!("{V1_PREFIX}{path}").as_bytes()).rank(Some("me")));
        assert_eq!(ranks.map(|rank| rank.position(false)), [0, 1, 2, 3]);
        assert_eq!(ranks.map(|rank| rank.position(true)), [7, 6, 5, 4]);
    }
}
