//! How far a store has come in each of Typha's watches. Typha watches each kind by itself, so one says nothing of another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serval_scope::Key;

use crate::{cluster::unescape, endpoint::name_in, policy::PolicyKey};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// By kind. A staged policy's starts with `Staged`.
    pub watches: BTreeMap<String, Watch>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Watch {
    /// The highest resource version of any key.
    pub highest: u64,
    pub keys: usize,
    /// The resource version of each object, by `name` or `namespace/name`. It is empty for the kinds that Kubernetes
    /// itself writes, which can have hundreds of thousands.
    pub objects: BTreeMap<String, u64>,
}

impl Progress {
    /// Takes each key with its revision.
    pub fn of<'a>(keys: impl IntoIterator<Item = (&'a [u8], u64)>) -> Self {
        let mut progress = Self::default();
        for (key, revision) in keys {
            let Some((kind, name)) = object_of(key) else { continue };
            let watch = progress.watches.entry(kind).or_default();
            watch.highest = watch.highest.max(revision);
            watch.keys += 1;
            watch.objects.extend(name.map(|name| (name, revision)));
        }
        progress
    }
}

/// The kind that a key comes from, and the name if people write that kind.
pub fn object_of(key: &[u8]) -> Option<(String, Option<String>)> {
    let text = str::from_utf8(key).ok()?;
    let (kind, name) = match Key::parse(key) {
        Key::Policy => {
            let PolicyKey { name, is_staged, .. } = PolicyKey::parse(text);
            return Some((format!("{}{}", if is_staged { "Staged" } else { "" }, name.kind), Some(name.to_string())));
        }
        Key::HostEndpoint(_) => ("HostEndpoint", Some(unescape(name_in(text)))),
        Key::NetworkSet if text.contains("%2f") => ("NetworkSet", Some(unescape(name_in(text)))),
        Key::NetworkSet => ("GlobalNetworkSet", Some(unescape(name_in(text)))),
        Key::Common if text.ends_with("/metadata") => ("Tier", Some(text.split('/').nth(5)?.to_owned())),
        Key::Workload => ("Pod", None),
        Key::EndpointSlice => ("EndpointSlice", None),
        Key::ProfileLabels(name) if name.starts_with("kns.") => ("Namespace", None),
        Key::Node(_) => ("Node", None),
        _ => return None,
    };
    Some((kind.to_owned(), name))
}
