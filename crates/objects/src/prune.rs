//! Which of a cluster's objects go when the files replace them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::Serialize;
use serval_calico::{
    CalicoVersion, Key,
    api::AUTOMATIC_ENDPOINT_LABEL,
    key::without_default_tier,
    policy::PolicyOutline,
    value::{EndpointOutline, outline},
};

use crate::documents::Documents;

/// The tiers in which Calico's operator keeps its policies.
const OPERATORS_TIERS: [&str; 2] = ["calico-system", "allow-tigera"];
/// The NetworkPolicies that Serval's controller keeps, without the tier in front.
pub const SERVALS_POLICIES: [&str; 3] = ["serval", "serval-fluent-bit", "typha-noncluster-host-access"];
/// The label of a HostEndpoint that the controller has made for a member of a group.
pub const GROUP_LABEL: &str = "serval/group";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PrunedObject {
    pub kind: String,
    /// `name` or `namespace/name`.
    pub name: String,
}

impl fmt::Display for PrunedObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, serval_cli::printable(&self.name))
    }
}

/// What the files speak for, besides the global policies, network sets and tiers.
#[derive(Debug, Clone)]
pub(crate) struct PruneScope {
    /// Most hosts get their endpoints from `servalctl enroll`.
    has_endpoints: bool,
    namespaces: BTreeSet<String>,
}

impl PruneScope {
    pub(crate) fn of(documents: &Documents) -> Self {
        let objects = documents.objects.iter();
        let namespaces = objects.map(|it| if it.kind == "Namespace" { it.name.clone() } else { it.namespace.clone() });
        Self { has_endpoints: documents.kinds.contains("HostEndpoint"), namespaces: namespaces.collect() }
    }

    /// The namespace of a global object is empty.
    pub(crate) fn has(&self, kind: &str, namespace: &str) -> bool {
        (kind != "HostEndpoint" || self.has_endpoints) && (namespace.is_empty() || self.namespaces.contains(namespace))
    }

    /// Of the entries that the files do not have: those that go, and how many objects of each kind stay only because
    /// the files do not speak for them. `needed_tiers` are those of the files' policies.
    pub(crate) fn choose<'a>(
        &self,
        others: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        mut needed_tiers: BTreeSet<String>,
        version: CalicoVersion,
    ) -> (BTreeMap<&'a [u8], PrunedObject>, BTreeMap<String, usize>) {
        let (mut pruned, mut spared) = (BTreeMap::new(), BTreeMap::new());
        needed_tiers.extend(version.tiers().map(|(name, ..)| name).into_iter().chain(OPERATORS_TIERS).map(Into::into));
        let mut tiers = Vec::new();
        let mut judge = |bytes: &'a [u8], key: Key<'_>| {
            let Some((kind, Some(name))) = key.object() else { return false };
            let goes = self.has(&kind, &key.namespace().unwrap_or_default());
            if goes {
                pruned.insert(bytes, PrunedObject { kind, name });
            } else {
                *spared.entry(kind).or_default() += 1;
            }
            goes
        };
        for (bytes, value) in others {
            let key = Key::parse(bytes);
            match key {
                Key::Tier(name) => tiers.push((bytes, key, name)),
                Key::Policy(_) => {
                    let tier = tier_of(bytes, value).unwrap_or_default();
                    if is_managed_policy(key, &tier) || !judge(bytes, key) {
                        needed_tiers.insert(tier);
                    }
                }
                Key::HostEndpoint { .. } if is_managed_endpoint(value) => {}
                Key::HostEndpoint { .. } | Key::NetworkSet(_) => _ = judge(bytes, key),
                _ => {}
            }
        }
        // Calico deletes no tier that still has a policy.
        for (bytes, key, _) in tiers.into_iter().filter(|(.., name)| !needed_tiers.contains(&*name.unescaped())) {
            judge(bytes, key);
        }
        (pruned, spared)
    }
}

/// `None` for what is no policy.
pub(crate) fn tier_of(key: &[u8], value: &[u8]) -> Option<String> {
    let Key::Policy(policy) = Key::parse(key) else { return None };
    let named = policy.tier().or_else(|| Some(outline::<PolicyOutline>(value)?.tier))?;
    Some(if named.is_empty() { "default".into() } else { named })
}

fn is_managed_policy(key: Key<'_>, tier: &str) -> bool {
    let Key::Policy(policy) = key else { return false };
    let name = policy.name();
    OPERATORS_TIERS.contains(&tier)
        || name.kind == "NetworkPolicy" && SERVALS_POLICIES.contains(&without_default_tier(&name.name))
}

fn is_managed_endpoint(value: &[u8]) -> bool {
    let labels = outline::<EndpointOutline>(value).unwrap_or_default().labels;
    labels.get(AUTOMATIC_ENDPOINT_LABEL.0) == Some(AUTOMATIC_ENDPOINT_LABEL.1) || labels.get(GROUP_LABEL).is_some()
}
