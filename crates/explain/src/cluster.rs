//! Typha's keys, sorted by kind. Values are parsed only when a question needs them.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use serval_calico::{
    Key, Labels,
    key::PolicyKey,
    value::{self, EndpointSlice, IpPool, NodeValue, ServiceFronts, Tier},
};
use serval_quarantine::{QUARANTINE_KEY, QuarantineList};

/// A key with its value.
pub(crate) type Pair<'a> = (&'a str, &'a [u8]);

/// The keys of Felix's syncer at one moment.
#[derive(Default)]
pub struct ClusterPolicy<'a> {
    /// By host.
    pub(crate) host_endpoints: BTreeMap<Cow<'a, str>, Vec<Pair<'a>>>,
    pub(crate) pods: Vec<Pair<'a>>,
    pub(crate) network_sets: Vec<Pair<'a>>,
    pub(crate) policies: Vec<(PolicyKey<'a>, Pair<'a>)>,
    /// Keys among the policies that have no known shape.
    pub(crate) strange_policies: Vec<&'a str>,
    pub(crate) profile_rules: HashMap<Cow<'a, str>, &'a [u8]>,
    profile_labels: HashMap<Cow<'a, str>, &'a [u8]>,
    slices: Vec<&'a [u8]>,
    pub(crate) services: Vec<Pair<'a>>,
    pub(crate) nodes: HashMap<Cow<'a, str>, &'a [u8]>,
    tiers: HashMap<Cow<'a, str>, &'a [u8]>,
    pools: Vec<&'a [u8]>,
    /// By host and name. Those of the whole cluster have no host.
    settings: HashMap<(Option<Cow<'a, str>>, &'a str), &'a [u8]>,
    /// Whether Felix waits, with the rules that it has.
    pub(crate) is_locked: bool,
    pub(crate) quarantines: QuarantineList,
}

/// Those of `pairs` whose value has a JSON string that starts with `text`. That spares parsing 100,000 pods.
pub(crate) fn mentioning<'a>(pairs: impl Iterator<Item = Pair<'a>>, text: String) -> impl Iterator<Item = Pair<'a>> {
    let finder = memchr::memmem::Finder::new(&format!("\"{text}")).into_owned();
    pairs.filter(move |(_, value)| finder.find(value).is_some())
}

impl<'a> ClusterPolicy<'a> {
    pub fn read(entries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let mut cluster = Self::default();
        for (bytes, value) in entries {
            let Ok(key) = str::from_utf8(bytes) else { continue };
            match Key::parse(bytes) {
                Key::HostEndpoint { host, .. } => {
                    cluster.host_endpoints.entry(host.unescaped()).or_default().push((key, value))
                }
                Key::Workload { .. } => cluster.pods.push((key, value)),
                Key::NetworkSet(_) => cluster.network_sets.push((key, value)),
                Key::Policy(policy) => cluster.policies.push((policy, (key, value))),
                Key::UnknownPolicy => cluster.strange_policies.push(key),
                Key::ProfileRules(name) => _ = cluster.profile_rules.insert(name.unescaped(), value),
                Key::ProfileLabels(_) if bytes == QUARANTINE_KEY => {
                    cluster.quarantines = QuarantineList::in_profile(value)
                }
                Key::ProfileLabels(name) => _ = cluster.profile_labels.insert(name.unescaped(), value),
                Key::EndpointSlice(_) => cluster.slices.push(value),
                Key::Service(name) => cluster.services.push((name, value)),
                Key::Node(name) => _ = cluster.nodes.insert(name.unescaped(), value),
                Key::Tier(name) => _ = cluster.tiers.insert(name.unescaped(), value),
                Key::Pool => cluster.pools.push(value),
                Key::GlobalSetting(name) => _ = cluster.settings.insert((None, name), value),
                Key::HostSetting { host, name } => _ = cluster.settings.insert((Some(host.unescaped()), name), value),
                Key::Ready => cluster.is_locked = value != b"true",
                Key::Routing | Key::NodeAddress(_) | Key::OtherUnneeded | Key::Unknown => {}
            }
        }
        cluster
    }

    /// Whether [`Self::read`] has any use for this key. A copy of a store leaves the others out.
    pub fn reads(key: &[u8]) -> bool {
        !matches!(Key::parse(key), Key::Routing | Key::NodeAddress(_) | Key::OtherUnneeded | Key::Unknown)
    }

    /// One of Felix's settings, as the cluster has it for this host.
    pub(crate) fn setting(&self, host: &str, name: &str) -> Option<String> {
        let value = [Some(host.into()), None].into_iter().find_map(|host| self.settings.get(&(host, name)))?;
        String::from_utf8(value.to_vec()).ok()
    }

    pub(crate) fn tier(&self, name: &str) -> Option<Tier> {
        value::object(self.tiers.get(name)?)
    }

    pub(crate) fn pools(&self) -> Vec<IpPool> {
        self.pools.iter().filter_map(|value| value::object(value)).collect()
    }

    /// The keys and values of one host's HostEndpoints.
    pub(crate) fn pairs_of(&self, host: &str) -> impl Iterator<Item = Pair<'a>> {
        self.host_endpoints.get(host).into_iter().flatten().copied()
    }

    pub(crate) fn all_host_endpoints(&self) -> impl Iterator<Item = Pair<'a>> {
        self.host_endpoints.values().flatten().copied()
    }

    /// A profile that does not exist hands down none. `None` if it is unreadable.
    pub(crate) fn labels_of_profile(&self, name: &str) -> Option<Labels> {
        self.profile_labels.get(name).map_or(Some(Labels::default()), |value| value::profile_labels(value))
    }

    /// The slices of the Service `namespace/name`.
    pub(crate) fn slices_of(&self, service: &str) -> Vec<EndpointSlice> {
        let name = memchr::memmem::Finder::new(service.rsplit('/').next().unwrap_or_default());
        let is_its =
            |value: &&&[u8]| name.find(value).is_some() && value::slice_service(value).as_deref() == Some(service);
        self.slices.iter().filter(is_its).filter_map(|value| value::object(value)).collect()
    }

    /// The Service that takes traffic for this address and port, as `namespace/name`.
    pub(crate) fn service_at(&self, address: IpAddr, port: Option<u16>, is_a_node: bool) -> Option<&'a str> {
        let takes_it = |(_, value): &Pair<'_>| ServiceFronts::read(value).takes(address, port, is_a_node);
        let services = || self.services.iter().copied();
        let with_node_ports = mentioning(services().filter(|_| is_a_node), "nodePort".into());
        mentioning(services(), address.to_string()).chain(with_node_ports).find(takes_it).map(|(name, _)| name)
    }

    /// Those with a HostEndpoint that lists no address. A Node's addresses are known all the same.
    pub(crate) fn hosts_without_addresses(&self) -> impl Iterator<Item = &str> {
        let lists_none = |(_, value): &Pair<'_>| memchr::memmem::find(value, b"_addrs\":[\"").is_none();
        let hosts = self.host_endpoints.iter().filter(move |(_, pairs)| pairs.iter().any(lists_none));
        hosts.map(|(host, _)| &**host).filter(|host| !self.nodes.contains_key(*host))
    }

    pub(crate) fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.keys().map(|name| &**name)
    }

    /// Without those that are only for load balancers, of which Calico 3.30 gives no sign.
    pub(crate) fn pools_of_pods(&self) -> impl Iterator<Item = IpPool> {
        let uses = |pool| value::object::<serde_json::Value>(pool).unwrap_or_default()["allowed_uses"].take();
        let is_for_pods = move |pool| uses(pool) != serde_json::json!(["LoadBalancer"]);
        self.pools.iter().copied().filter(move |pool| is_for_pods(*pool)).filter_map(value::object)
    }

    /// A Node's own addresses, the one that Calico uses first. `None` if there is no such Node.
    pub(crate) fn node_addresses(&self, name: &str) -> Option<Vec<IpAddr>> {
        Some(NodeValue::read(self.nodes.get(name)?).addresses)
    }
}
