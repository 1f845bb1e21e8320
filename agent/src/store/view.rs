//! The store at one moment, and the few of Calico's keys that the agent reads itself.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::Value;
use serval_beacon::Beacon;
use serval_calico::key;
use serval_enrollment::{Directions, clone_label, discarded_label, floating_label};
use serval_explain::{Answer, Cluster, HostFacts, Question};
use serval_protocol::{
    Entry,
    content::Digest,
    feed::{Frozen, Publisher},
    freshness::Evidence,
};

const CONFIGURATION: &str = "/calico/v1/config/";
const POOLS: [&str; 2] = ["/calico/v1/ipam/v4/pool/", "/calico/v1/ipam/v6/pool/"];
/// Policies, tiers and profiles.
const POLICIES: &str = "/calico/v1/policy/";
const PROFILES: &str = "/calico/resources/v3/projectcalico.org/profiles/";
/// Calico makes a profile for each ServiceAccount. Those are many, and are for pods.
const OF_ACCOUNTS: [&str; 2] =
    ["/calico/v1/policy/profile/ksa.", "/calico/resources/v3/projectcalico.org/profiles/ksa."];

#[derive(Debug, Clone)]
pub struct StoreView {
    /// As the gateway has sent them.
    streamed: Frozen,
    /// The last good versions of invalid objects, which the gateway no longer sends.
    pub kept: Arc<[Entry]>,
    /// Both together.
    entries: Frozen,
    /// Of what was streamed. It leaves out the beacon, so that a cluster at rest causes no write.
    pub digest: Digest,
    pub evidence: Evidence,
}

/// The objects that the controller says Typha has discarded.
pub struct DiscardedObjects(Value);

impl DiscardedObjects {
    pub fn names(&self, key: &[u8]) -> bool {
        let Some((kind, Some(name))) = serval_explain::object_of(key) else { return false };
        !kind.starts_with("Staged") && self.0.get(format!("pcsa.{}", discarded_label(&kind, &name))).is_some()
    }
}

/// Whether a key says what this host's endpoints do, as against who their peers are.
pub fn is_rule(key: &[u8], host: &str) -> bool {
    let starts = |prefix: &&str| key.starts_with(prefix.as_bytes());
    let of_host = key.strip_prefix(key::HOST_PREFIX).and_then(|rest| rest.strip_prefix(host.as_bytes()));
    of_host.is_some_and(|rest| rest.starts_with(b"/"))
        || [POLICIES, PROFILES, CONFIGURATION].iter().any(starts) && !OF_ACCOUNTS.iter().any(starts)
}

/// A HostEndpoint as Typha sends it.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct HostEndpoint {
    /// Empty where the addresses say which interface is meant.
    #[serde(rename = "name")]
    pub interface: String,
    pub expected_ipv4_addrs: Vec<IpAddr>,
    pub expected_ipv6_addrs: Vec<IpAddr>,
    pub labels: Option<BTreeMap<String, String>>,
}

/// An IPPool as Typha sends it. A mode is empty, `always` or `cross-subnet`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct IpPool {
    pub cidr: String,
    pub ipip_mode: String,
    pub vxlan_mode: String,
}

impl HostEndpoint {
    fn prefix(host: &str) -> String {
        format!("/calico/v1/host/{host}/endpoint/")
    }

    /// Whether the address is declared to move between hosts.
    pub fn floats(&self, address: IpAddr) -> bool {
        self.labels.as_ref().is_some_and(|labels| labels.contains_key(&floating_label(address)))
    }

    pub fn addresses(&self) -> impl Iterator<Item = &IpAddr> {
        self.expected_ipv4_addrs.iter().chain(&self.expected_ipv6_addrs)
    }
}

impl StoreView {
    /// `None` until the publisher has a complete store.
    pub fn of(publisher: &Publisher) -> Option<Self> {
        let entries = publisher.store()?.freeze();
        Some(Self {
            streamed: entries.clone(),
            kept: Arc::default(),
            entries,
            digest: publisher.undated_digest()?,
            evidence: publisher.evidence(),
        })
    }

    /// A view that no upstream has judged.
    pub fn of_entries(entries: impl IntoIterator<Item = Entry>) -> Option<Self> {
        let mut publisher = Publisher::default();
        publisher.restore(entries, std::time::Instant::now());
        Self::of(&publisher)
    }

    pub fn keeping(mut self, kept: Vec<Entry>) -> Self {
        kept.iter().for_each(|entry| self.entries.insert(entry.clone()));
        Self { kept: kept.into(), ..self }
    }

    pub fn streamed(&self) -> impl Iterator<Item = &Entry> {
        self.streamed.under("")
    }

    pub fn get_streamed(&self, key: &[u8]) -> Option<&Entry> {
        self.streamed.get(key)
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.entries.get(key)
    }

    /// What leads from this view's streamed entries to those of `other`, in no safe order.
    pub fn changes_to(&self, other: &Self) -> Vec<Entry> {
        let is_new = |entry: &&Entry| self.get_streamed(entry.key()).is_none_or(|old| old.value() != entry.value());
        let gone = self.streamed().filter(|entry| other.get_streamed(entry.key()).is_none());
        other.streamed().filter(is_new).cloned().chain(gone.map(Entry::deletion)).collect()
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.under("")
    }

    /// ClusterInformation's `datastoreReady`. Felix programs nothing unless it is true.
    pub fn datastore_ready(&self) -> Option<bool> {
        self.entries.get(key::READY).map(|entry| entry.value() == b"true")
    }

    /// Felix's settings for the whole cluster, by name.
    pub fn cluster_settings(&self) -> BTreeMap<String, String> {
        self.named(CONFIGURATION, |value| String::from_utf8(value.to_vec()).ok())
    }

    /// Felix's settings for one host, which beat the cluster's.
    pub fn host_settings(&self, host: &str) -> BTreeMap<String, String> {
        self.named(&format!("/calico/v1/host/{host}/config/"), |value| String::from_utf8(value.to_vec()).ok())
    }

    /// It leaves out one that does not parse, as Felix does.
    pub fn endpoints(&self, host: &str) -> BTreeMap<String, HostEndpoint> {
        self.named(&HostEndpoint::prefix(host), |value| serde_json::from_slice(value).ok())
    }

    pub fn endpoint_values(&self, host: &str) -> impl Iterator<Item = &[u8]> {
        self.entries.under(HostEndpoint::prefix(host)).map(Entry::value)
    }

    pub fn has_endpoint(&self, host: &str) -> bool {
        self.endpoint_values(host).next().is_some()
    }

    pub fn policies(&self) -> impl Iterator<Item = &Entry> {
        self.entries.under(POLICIES)
    }

    /// The keys for which [`is_rule`] holds.
    pub fn rules(&self, host: &str) -> impl Iterator<Item = &Entry> {
        let prefixes = [POLICIES, PROFILES, CONFIGURATION].map(str::to_owned).into_iter();
        let all = prefixes.chain([format!("/calico/v1/host/{host}/")]).flat_map(|prefix| self.entries.under(prefix));
        all.filter(move |entry| is_rule(entry.key(), host))
    }

    pub fn discarded(&self) -> DiscardedObjects {
        DiscardedObjects(self.beacon_labels().unwrap_or_default())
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
        self.beacon_labels()?[format!("pcsa.{name}")].as_str().map(str::to_owned)
    }

    fn beacon_labels(&self) -> Option<Value> {
        serde_json::from_slice(self.entries.get(Beacon::KEY)?.value()).ok()
    }

    /// What the firewall of `host`, whose view this is, does with a connection.
    pub fn explain(&self, host: &str, facts: HostFacts, question: Question) -> Result<Answer, String> {
        let question =
            Question { hosts: [(host.to_owned(), facts)].into(), own_host: Some(host.to_owned()), ..question };
        let cluster = Cluster::read(self.entries().map(|entry| (entry.key(), entry.value())));
        cluster.explain(&question).map_err(|refusal| refusal.to_string())
    }

    pub fn pools(&self) -> impl Iterator<Item = IpPool> {
        POOLS.iter().flat_map(|prefix| self.named(prefix, |value| serde_json::from_slice(value).ok()).into_values())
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
        Self::of_entries(pairs.iter().map(entry)).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_beacon_is_no_change_that_needs_storing() {
        let dated = |label| {
            let labels = format!(r#"{{"pcsa.serval/beacon":"{label}"}}"#);
            StoreView::holding(&[("/a", "1"), (str::from_utf8(Beacon::KEY).unwrap(), &labels)])
        };
        let [earlier, later] = ["100-100", "130-100"].map(dated);
        assert_eq!(earlier.digest, later.digest);
        assert_eq!(later.evidence.beacon.unwrap().time, 130);
    }
}
