//! How far a store has come in each of Typha's watches. Typha watches each kind by itself, so one says nothing of another.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serval_calico::{Key, key};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StoreRevisions {
    /// By kind. A staged policy's starts with `Staged`.
    pub watches: BTreeMap<String, KindRevisions>,
    /// The highest resource version that the store has seen, of any kind.
    pub latest: u64,
    /// The first resource version that came after Typha's snapshot. An earlier write may have been discarded unseen.
    pub attentive_since: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct KindRevisions {
    /// The highest resource version of any key, or of any write in `discarded`.
    pub highest: u64,
    pub keys: usize,
    /// The resource version of each object, by `name` or `namespace/name`. It is empty for the kinds that Kubernetes
    /// itself writes, which can have hundreds of thousands.
    pub objects: BTreeMap<String, u64>,
    /// The resource versions that Typha has said it discards. `objects` may have the last good version of each.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub discarded: BTreeMap<String, u64>,
}

/// What a store has of one object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HeldVersion {
    Value,
    /// The last that Typha said of it was that it discards this resource version.
    Discarded(u64),
    Nothing,
}

impl KindRevisions {
    /// Looks for an object of the API under its `alias`, its `name`, and that name with the default tier in front or
    /// without, as Calico can have it. `is_taken` says whether a name is another object's.
    pub fn holding(&self, name: &str, alias: Option<&str>, is_taken: impl Fn(&str) -> bool) -> HeldVersion {
        let under = |name: &str| match self.discarded.get(name) {
            Some(revision) => Some(HeldVersion::Discarded(*revision)),
            None => self.objects.contains_key(name).then_some(HeldVersion::Value),
        };
        let respelled = || Some(key::respelled(name)).filter(|other| !is_taken(other)).and_then(|other| under(&other));
        alias.and_then(under).or_else(|| under(name)).or_else(respelled).unwrap_or(HeldVersion::Nothing)
    }
}

impl StoreRevisions {
    /// Takes each key that is held, and each that is discarded, with its revision.
    pub fn of<'a>(
        keys: impl IntoIterator<Item = (&'a [u8], u64)>,
        discarded: impl IntoIterator<Item = (&'a [u8], u64)>,
    ) -> Self {
        let mut progress = Self::default();
        for (key, revision) in keys {
            let Some((kind, name)) = Key::parse(key).object() else { continue };
            let watch = progress.watches.entry(kind).or_default();
            watch.highest = watch.highest.max(revision);
            watch.keys += 1;
            watch.objects.extend(name.map(|name| (name, revision)));
        }
        for (key, revision) in discarded {
            let Some((kind, Some(name))) = Key::parse(key).object() else { continue };
            let watch = progress.watches.entry(kind).or_default();
            watch.highest = watch.highest.max(revision);
            watch.discarded.insert(name, revision);
        }
        progress
    }
}
