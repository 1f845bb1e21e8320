//! What a key of Felix's syncer names, and where it belongs in a safe order.

use std::borrow::Cow;

const V1: &str = "/calico/v1/";
const V3: &str = "/calico/resources/v3/projectcalico.org/";

/// Felix exits, with its rules in place, when this key's value becomes `false`.
pub const READY: &[u8] = b"/calico/v1/Ready";

/// Endpoints and each host's own settings live under this prefix.
pub const HOST_PREFIX: &[u8] = b"/calico/v1/host/";

/// The first and the last tier, which an agent adds for its own host. No object of Kubernetes can have these names, and
/// the second sorts after those of other tiers that have no order.
pub const ADDED_TIERS: [&str; 2] = ["Serval", "zz_Serval"];

/// The shape of a key. Names are unescaped, as Felix compares them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Key<'a> {
    /// What every Felix needs: the ready flag, global settings, pools, tiers, the default BGP configuration, and the
    /// addresses from which a node tunnels. A host's own settings can turn tunnels on, which no gateway can see.
    Common,
    /// A Node. Every Felix needs its addresses.
    Node(Cow<'a, str>),
    /// A setting for the host with this name.
    HostSetting(Cow<'a, str>),
    /// A HostEndpoint of the host with this name.
    HostEndpoint(Cow<'a, str>),
    /// A pod. Whoever creates a pod chooses the name of its node, so that name means nothing here.
    Workload,
    NetworkSet,
    EndpointSlice,
    /// A policy of any kind, staged or not, in either key format.
    Policy,
    /// The rules of the profile with this name.
    ProfileRules(Cow<'a, str>),
    /// The resource that holds the labels of the profile with this name.
    ProfileLabels(Cow<'a, str>),
    /// What cannot change the firewall of a host that is no node: address blocks, Services, WireGuard keys, BGP peers,
    /// the BGP and Felix configurations of nodes, live migrations, and the older copy of a profile's labels.
    Unneeded,
    /// An unknown shape among the policies, which may be a policy in a later format.
    UnknownPolicy,
    Unknown,
}

impl<'a> Key<'a> {
    pub fn parse(key: &'a [u8]) -> Self {
        let Ok(key) = str::from_utf8(key) else { return Self::Unknown };
        // No known shape has this many parts.
        let split = |path: &'a str| path.splitn(8, '/').collect::<smallvec::SmallVec<[&str; 8]>>();
        if let Some(path) = key.strip_prefix(V1) {
            Self::parse_v1(&split(path))
        } else if let Some(path) = key.strip_prefix(V3) {
            Self::parse_v3(&split(path))
        } else if let Some(path) = key.strip_prefix("/calico/ipam/v2/assignment/")
            && let ["ipv4" | "ipv6", "block", _] = split(path)[..]
        {
            Self::Unneeded
        } else {
            Self::Unknown
        }
    }

    fn parse_v1(parts: &[&'a str]) -> Self {
        match *parts {
            ["Ready"] | ["config", _, ..] | ["ipam", "v4" | "v6", "pool", _] => Self::Common,
            ["host", _, "bird_ip"] | ["host", _, "config", "IPv4VXLANTunnelAddr" | "IPv6VXLANTunnelAddr"] => {
                Self::Common
            }
            ["host", host, "config", _, ..] => Self::HostSetting(unescape(host)),
            ["host", host, "endpoint", _] => Self::HostEndpoint(unescape(host)),
            ["host", _, "workload", _, _, "endpoint", _] => Self::Workload,
            ["host", _, "wireguard"] => Self::Unneeded,
            ["netset", _] => Self::NetworkSet,
            ["policy", "tier", _, "metadata"] => Self::Common,
            ["policy", "tier", _, "policy", _] => Self::Policy,
            ["policy", "profile", name, "rules"] => Self::ProfileRules(unescape(name)),
            ["policy", "profile", _, "labels"] => Self::Unneeded,
            ["policy", kind, _, _] if kind != "tier" && kind != "profile" => Self::Policy,
            ["policy", ..] => Self::UnknownPolicy,
            _ => Self::Unknown,
        }
    }

    fn parse_v3(parts: &[&'a str]) -> Self {
        match *parts {
            ["bgpconfigurations", "default"] => Self::Common,
            ["nodes", name] => Self::Node(unescape(name)),
            ["profiles", name] => Self::ProfileLabels(unescape(name)),
            ["kubernetesendpointslices", _, _] => Self::EndpointSlice,
            ["bgpconfigurations" | "bgppeers" | "felixconfigurations", _] => Self::Unneeded,
            ["kubernetesservice" | "livemigrations", _, _] => Self::Unneeded,
            _ => Self::Unknown,
        }
    }

    /// The rank in the stream of the host with this name, or with `None` in a stream that hosts share.
    pub fn rank(&self, host: Option<&str>) -> Rank {
        match self {
            Self::HostEndpoint(owner) if Some(&**owner) == host => Rank::OwnEndpoint,
            Self::HostEndpoint(_) | Self::Workload | Self::NetworkSet | Self::EndpointSlice => Rank::Member,
            Self::Policy | Self::ProfileRules(_) | Self::UnknownPolicy => Rank::Rules,
            _ => Rank::Context,
        }
    }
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

fn unescape(name: &str) -> Cow<'_, str> {
    if name.contains('%') { name.replace("%2f", "/").replace("%25", "%").into() } else { name.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_unescaped_once() {
        let key = Key::parse(b"/calico/v1/policy/profile/a%2fb%252f/rules");
        assert_eq!(key, Key::ProfileRules("a/b%2f".into()));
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
            assert_eq!(Key::parse(format!("{V1}policy/{path}").as_bytes()), Key::UnknownPolicy, "{path}");
        }
    }

    #[test]
    fn a_difference_adds_by_rising_rank_and_deletes_by_falling_rank() {
        let keys =
            ["policy/tier/t/metadata", "host/other/endpoint/e", "policy/GlobalNetworkPolicy//p", "host/me/endpoint/e"];
        let ranks = keys.map(|path| Key::parse(format!("{V1}{path}").as_bytes()).rank(Some("me")));
        assert_eq!(ranks.map(|rank| rank.position(false)), [0, 1, 2, 3]);
        assert_eq!(ranks.map(|rank| rank.position(true)), [7, 6, 5, 4]);
    }
}
