//! The store at one moment, and the few of Calico's keys that the agent reads itself.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde::Deserialize;
use serde_json::Value;
use serval_enrollment::{Directions, clone_label};
use serval_protocol::{
    Entry,
    content::Digest,
    feed::{Frozen, Publisher},
    freshness::{Beacon, Evidence},
    keys,
};

const CONFIGURATION: &str = "/calico/v1/config/";
const POOLS: [&str; 2] = ["/calico/v1/ipam/v4/pool/", "/calico/v1/ipam/v6/pool/"];
/// Policies, tiers, profiles and network sets.
const RULES: [&str; 2] = ["/calico/v1/policy/", "/calico/v1/netset/"];
/// Calico makes one of these profiles for each namespace and each ServiceAccount.
const GENERATED_PROFILES: [&str; 2] = ["/calico/v1/policy/profile/kns.", "/calico/v1/policy/profile/ksa."];

#[derive(Debug, Clone)]
pub struct View {
    entries: Frozen,
    /// It leaves out the beacon, so that a cluster at rest causes no write.
    pub digest: Digest,
    pub evidence: Evidence,
}

/// A HostEndpoint as Typha sends it.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    /// Empty where the addresses say which interface is meant.
    #[serde(rename = "name")]
    pub interface: String,
    pub expected_ipv4_addrs: Vec<IpAddr>,
    pub expected_ipv6_addrs: Vec<IpAddr>,
}

/// An IPPool as Typha sends it. A mode is empty, `always` or `cross-subnet`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub cidr: String,
    pub ipip_mode: String,
    pub vxlan_mode: String,
}

impl Endpoint {
    /// A host's endpoints among keys and values. It leaves out one that does not parse, as Felix does.
    pub fn all_of<'e>(host: &str, entries: impl Iterator<Item = (&'e [u8], &'e [u8])>) -> BTreeMap<String, Self> {
        let prefix = Self::prefix(host);
        let read = |(key, value): (&[u8], &[u8])| {
            Some((
                String::from_utf8_lossy(key.strip_prefix(prefix.as_bytes())?).into_owned(),
                serde_json::from_slice(value).ok()?,
            ))
        };
        entries.filter_map(read).collect()
    }

    fn prefix(host: &str) -> String {
        format!("/calico/v1/host/{host}/endpoint/")
    }

    pub fn addresses(&self) -> impl Iterator<Item = &IpAddr> {
        self.expected_ipv4_addrs.iter().chain(&self.expected_ipv6_addrs)
    }
}

impl View {
    /// `None` until the publisher has a complete store.
    pub fn of(publisher: &Publisher) -> Option<Self> {
        Some(Self {
            entries: publisher.store()?.freeze(),
            digest: publisher.undated_digest()?,
            evidence: publisher.evidence(),
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.under(b"")
    }

    /// ClusterInformation's `datastoreReady`. Felix programs nothing unless it is true.
    pub fn datastore_ready(&self) -> Option<bool> {
        self.entries.get(keys::READY).map(|entry| entry.value() == b"true")
    }

    /// Felix's settings for the whole cluster, by name.
    pub fn cluster_settings(&self) -> BTreeMap<String, String> {
        self.named(CONFIGURATION, |value| String::from_utf8(value.to_vec()).ok())
    }

    /// Felix's settings for one host, which beat the cluster's.
    pub fn host_settings(&self, host: &str) -> BTreeMap<String, String> {
        self.named(&format!("/calico/v1/host/{host}/config/"), |value| String::from_utf8(value.to_vec()).ok())
    }

    pub fn endpoints(&self, host: &str) -> BTreeMap<String, Endpoint> {
        let prefix = Endpoint::prefix(host);
        Endpoint::all_of(host, self.entries.under(prefix.as_bytes()).map(|entry| (entry.key(), entry.value())))
    }

    /// Whether the controller says that more than one machine uses this host's credential.
    pub fn is_cloned(&self, host: &str) -> bool {
        self.beacon_label(&clone_label(host)).is_some()
    }

    /// The hash of the cluster's directions, and the time over which the fleet spreads its requests for them.
    pub fn announced_directions(&self) -> Option<(String, Duration)> {
        Directions::read_announcement(&self.beacon_label(Directions::LABEL)?)
    }

    fn beacon_label(&self, name: &str) -> Option<String> {
        let labels: Value = serde_json::from_slice(self.entries.get(Beacon::KEY)?.value()).ok()?;
        labels[format!("pcsa.{name}")].as_str().map(str::to_owned)
    }

    pub fn pools(&self) -> impl Iterator<Item = Pool> {
        POOLS.iter().flat_map(|prefix| self.named(prefix, |value| serde_json::from_slice(value).ok()).into_values())
    }

    /// A hash of what operators write: rules, Felix's settings and this host's endpoints. Pods that come and go, and
    /// other hosts, leave it as it is.
    pub fn rules_hash(&self, host: &str) -> blake3::Hash {
        let own = format!("/calico/v1/host/{host}/");
        let prefixes = RULES.into_iter().chain(POOLS).chain([CONFIGURATION, &own]);
        let is_generated =
            |entry: &Entry| GENERATED_PROFILES.iter().any(|start| entry.key().starts_with(start.as_bytes()));
        let mut hasher = blake3::Hasher::new();
        for entry in
            prefixes.flat_map(|prefix| self.entries.under(prefix.as_bytes())).filter(|entry| !is_generated(entry))
        {
            hasher.update(entry.key()).update(b"\0").update(entry.value()).update(b"\0");
        }
        hasher.finalize()
    }

    fn named<T>(&self, prefix: &str, parse: impl Fn(&[u8]) -> Option<T>) -> BTreeMap<String, T> {
        let name = |entry: &Entry| String::from_utf8_lossy(&entry.key()[prefix.len()..]).into_owned();
        self.entries.under(prefix.as_bytes()).filter_map(|entry| Some((name(entry), parse(entry.value())?))).collect()
    }

    #[cfg(test)]
    pub fn holding(pairs: &[(&str, &str)]) -> Self {
        let entry = |(key, value): &(&str, &str)| {
            let (key, value) = (key.as_bytes(), value.as_bytes());
            Entry::new(&serval_protocol::message::Update { key, value, revision: b"r", ..Default::default() })
        };
        let mut publisher = Publisher::default();
        publisher.restore(pairs.iter().map(entry), std::time::Instant::now());
        Self::of(&publisher).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_beacon_is_no_change_that_needs_storing() {
        let dated = |label| {
            let labels = format!(r#"{{"pcsa.serval/beacon":"{label}"}}"#);
            View::holding(&[("/a", "1"), (str::from_utf8(Beacon::KEY).unwrap(), &labels)])
        };
        let [earlier, later] = ["100-100", "130-100"].map(dated);
        assert_eq!(earlier.digest, later.digest);
        assert_eq!(later.evidence.beacon.unwrap().time, 130);
    }

    #[test]
    fn only_what_operators_write_changes_the_hash_of_the_rules() {
        let changes = |key| View::holding(&[(key, "{}")]).rules_hash("db-1") != View::holding(&[]).rules_hash("db-1");
        for key in [
            "/calico/v1/policy/GlobalNetworkPolicy//p",
            "/calico/v1/policy/tier/default/policy/p",
            "/calico/v1/policy/profile/mine/rules",
            "/calico/v1/netset/office",
            "/calico/v1/config/LogSeverityScreen",
            "/calico/v1/host/db-1/endpoint/db-1",
        ] {
            assert!(changes(key), "{key}");
        }
        for key in [
            "/calico/v1/host/db-10/endpoint/db-10",
            "/calico/v1/host/node/workload/k8s/default%2fpod/endpoint/eth0",
            "/calico/v1/policy/profile/ksa.serval-hosts.db-2/labels",
        ] {
            assert!(!changes(key), "{key}");
        }
    }
}
