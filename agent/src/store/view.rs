//! The store at one moment, and the few of Calico's keys that the agent reads itself.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use serval_beacon::Beacon;
use serval_calico::{
    Key,
    api::ACCOUNT_LABEL_PREFIX,
    key,
    value::{self, EndpointValue, IpPool},
};
use serval_enrollment::{DeniedConnections, Directions, FlowLogging, clone_label, discarded_label};
use serval_explain::{ClusterPolicy, Explanation, HostFacts, Question};
use serval_protocol::{
    Entry,
    content::Digest,
    feed::{FrozenStore, Publisher},
    freshness::Evidence,
};
use serval_quarantine::{QUARANTINE_KEY, QuarantineList};

#[derive(Debug, Clone)]
pub struct StoreView {
    /// As the gateway has sent them.
    pub streamed: FrozenStore,
    /// The last good versions of invalid objects, which the gateway no longer sends.
    pub kept: Arc<[Entry]>,
    /// Both together.
    entries: FrozenStore,
    /// Of what was streamed. It leaves out the beacon, so that a cluster at rest causes no write.
    pub digest: Digest,
    pub evidence: Evidence,
}

/// Policies, tiers, profiles and the cluster's settings.
const RULE_PREFIXES: [&str; 3] = [key::POLICY_PREFIX, key::PROFILE_LABELS_PREFIX, key::GLOBAL_SETTINGS_PREFIX];

/// Whether a key says what this host's endpoints do, as against who their peers are.
pub fn is_rule(key: &[u8], host: &str) -> bool {
    let starts = |prefix: &&str| key.starts_with(prefix.as_bytes());
    let of_host = key.strip_prefix(key::HOST_PREFIX).and_then(|rest| rest.strip_prefix(host.as_bytes()));
    // The profiles of ServiceAccounts are many, and are for pods.
    of_host.is_some_and(|rest| rest.starts_with(b"/"))
        || key == QUARANTINE_KEY
        || RULE_PREFIXES.iter().any(starts) && !key::ACCOUNT_PREFIXES.iter().any(starts)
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

    /// The same view with one of its streamed keys set or deleted. It reads every key.
    pub fn changed(&self, change: &Entry) -> Option<Self> {
        let others = self.streamed.under("").filter(|entry| entry.key() != change.key());
        let changed = Self::of_entries(others.chain(Some(change).filter(|it| !it.value().is_empty())).cloned())?;
        Some(Self { evidence: self.evidence, ..changed }.keeping(self.kept.to_vec()))
    }

    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.entries.get(key)
    }

    /// What leads from this view's streamed entries to those of `other`, in no safe order.
    pub fn changes_to(&self, other: &Self) -> Vec<Entry> {
        let is_new = |entry: &&Entry| self.streamed.get(entry.key()).is_none_or(|old| old.value() != entry.value());
        let gone = self.streamed.under("").filter(|entry| other.streamed.get(entry.key()).is_none());
        other.streamed.under("").filter(is_new).cloned().chain(gone.map(Entry::deletion)).collect()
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
        self.named(key::GLOBAL_SETTINGS_PREFIX, |value| String::from_utf8(value.to_vec()).ok())
    }

    /// Felix's settings for one host, which beat the cluster's.
    pub fn host_settings(&self, host: &str) -> BTreeMap<String, String> {
        self.named(&key::host_settings_prefix(host), |value| String::from_utf8(value.to_vec()).ok())
    }

    /// It leaves out one that does not parse, as Felix does.
    pub fn endpoints(&self, host: &str) -> BTreeMap<String, EndpointValue> {
        self.named(&key::host_endpoints_prefix(host), value::object)
    }

    pub fn endpoint_values(&self, host: &str) -> impl Iterator<Item = &[u8]> {
        self.entries.under(key::host_endpoints_prefix(host)).map(Entry::value)
    }

    pub fn has_endpoint(&self, host: &str) -> bool {
        self.endpoint_values(host).next().is_some()
    }

    /// Whether a Node has the host's name, which gives it every key.
    pub fn is_node(&self, host: &str) -> bool {
        self.entries.get(key::node(host).as_bytes()).is_some()
    }

    /// Whether it has all of Typha's keys, and not only what the rules of `host` call for.
    pub fn has_everything(&self, host: &str) -> bool {
        !self.evidence.revisions.of_scope || self.is_node(host)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Entry> {
        self.entries.under(key::POLICY_PREFIX)
    }

    /// The keys for which [`is_rule`] holds.
    pub fn rules(&self, host: &str) -> impl Iterator<Item = &Entry> {
        let prefixes = RULE_PREFIXES.map(str::to_owned).into_iter();
        let all = prefixes.chain([key::host_prefix(host)]).flat_map(|prefix| self.entries.under(prefix));
        all.filter(move |entry| is_rule(entry.key(), host))
    }

    pub fn quarantines(&self) -> QuarantineList {
        self.get(QUARANTINE_KEY).map(|entry| QuarantineList::in_profile(entry.value())).unwrap_or_default()
    }

    /// Returns a test of whether the controller says that Typha has discarded a key's object.
    pub fn discarded(&self) -> impl Fn(&[u8]) -> bool + use<> {
        let labels = self.beacon_labels().unwrap_or_default();
        move |key| {
            let Some((kind, Some(name))) = Key::parse(key).object() else { return false };
            let label = format!("{ACCOUNT_LABEL_PREFIX}{}", discarded_label(&kind, &name));
            !kind.starts_with("Staged") && labels.get(label).is_some()
        }
    }

    /// Whether the controller says that more than one machine uses this host's credential.
    pub fn is_cloned(&self, host: &str) -> bool {
        self.beacon_label(&clone_label(host)).is_some()
    }

    /// The hash of the cluster's directions, and the time over which the fleet spreads its requests for them.
    pub fn announced_directions(&self) -> Option<(String, Duration)> {
        Directions::read_announcement(&self.beacon_label(Directions::LABEL)?)
    }

    /// `None` unless the cluster says which flows to log.
    pub fn flow_logging(&self) -> Option<FlowLogging> {
        FlowLogging::parse(&self.beacon_label(FlowLogging::LABEL)?)
    }

    /// `None` unless the cluster says what to do with them.
    pub fn denied_connections(&self) -> Option<DeniedConnections> {
        self.beacon_label(DeniedConnections::LABEL)?.parse().ok()
    }

    fn beacon_label(&self, name: &str) -> Option<String> {
        self.beacon_labels()?[format!("{ACCOUNT_LABEL_PREFIX}{name}")].as_str().map(str::to_owned)
    }

    fn beacon_labels(&self) -> Option<Value> {
        serde_json::from_slice(self.entries.get(Beacon::KEY)?.value()).ok()
    }

    /// What the firewall of `host`, whose view this is, does with a connection.
    pub fn explain(&self, host: &str, facts: HostFacts, question: Question) -> Result<Explanation, String> {
        let question =
            Question { hosts: [(host.to_owned(), facts)].into(), own_host: Some(host.to_owned()), ..question };
        self.cluster().explain(&question).map_err(|refusal| refusal.to_string())
    }

    /// It reads every key.
    pub fn cluster(&self) -> ClusterPolicy<'_> {
        ClusterPolicy::read(self.entries().map(|entry| (entry.key(), entry.value())))
    }

    pub fn has_staged_policies(&self) -> bool {
        self.policies().any(|entry| matches!(Key::parse(entry.key()), Key::Policy(policy) if policy.is_staged()))
    }

    pub fn pools(&self) -> impl Iterator<Item = IpPool> {
        key::POOL_PREFIXES.iter().flat_map(|prefix| self.named(prefix, value::object).into_values())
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
