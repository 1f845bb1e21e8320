//! How a gateway keeps the last good version of an object that Typha has found invalid.
//!
//! Typha sends such a version as an empty value that is typed New or Updated. It sends that once: a snapshot just lacks
//! the key, as it lacks a deleted one. So all that is known here ends with a resync.

use std::borrow::Cow;

use serval_calico::{Key, KeyFormat};

use crate::{
    Entry,
    limits::MAX_DISCARDS_NOTED,
    message::{Update, UpdateType},
    store::Store,
};

/// What becomes of a key whose latest version is invalid.
#[derive(PartialEq)]
enum Fate {
    Kept,
    /// A staged policy shuts nothing.
    Dropped,
}

/// `None` for a key of no policy, tier, network set or HostEndpoint. An empty setting, for one, is not invalid.
fn fate(key: &[u8]) -> Option<Fate> {
    match Key::parse(key) {
        Key::Policy(policy) if policy.is_staged() => Some(Fate::Dropped),
        Key::Policy(_) | Key::Tier(_) | Key::NetworkSet(_) | Key::HostEndpoint { .. } => Some(Fate::Kept),
        _ => None,
    }
}

fn is_discard(update: &Update<'_>) -> bool {
    update.value.is_empty() && matches!(update.kind, UpdateType::New | UpdateType::Updated)
}

/// Notes what `updates` discard and mend, and returns them without those that would take a last good version away.
pub(super) fn sift<'u, 'b>(store: &mut Store, updates: &'u [Update<'b>]) -> Cow<'u, [Update<'b>]> {
    if store.discards.revisions.is_empty() && !updates.iter().any(is_discard) {
        return updates.into();
    }
    let mut passed = Vec::with_capacity(updates.len());
    for update in updates {
        let fate = is_discard(update).then(|| fate(update.key)).flatten();
        let is_noted = store.discards.revisions.contains_key(update.key);
        if fate.is_some() {
            // The store's own limit bounds the keys that it holds.
            let is_held =
                || store.get(update.key).is_some() || passed.iter().any(|it: &Update<'_>| it.key == update.key);
            if is_noted || store.discards.revisions.len() < MAX_DISCARDS_NOTED || fate == Some(Fate::Kept) && is_held()
            {
                store.discards.revisions.insert(update.key.into(), update.own_revision().unwrap_or(0));
            }
        } else if is_noted {
            store.discards.revisions.remove(update.key);
            // An edit that is taken back changes nothing, and only the revision shows that it has come.
            store.redate(update);
        }
        if fate != Some(Fate::Kept) {
            passed.push(*update);
        }
    }
    passed.into()
}

/// Runs `judge` on `offered` as if that had the versions which `held` keeps. Their absence is no sign of its age.
pub(super) fn with_kept<T>(held: &Store, offered: &mut Store, judge: impl FnOnce(&Store) -> T) -> T {
    let format = offered.key_format();
    let fits = |key: &[u8]| KeyFormat::of(key).zip(format).is_none_or(|(ours, theirs)| ours == theirs);
    let lacking = held.discards.iter().map(|(key, _)| key).filter(|key| offered.get(key).is_none() && fits(key));
    let lent: Vec<&Entry> = lacking.filter_map(|key| held.get(key)).collect();
    for entry in &lent {
        offered.apply((*entry).clone(), 0);
    }
    let ruling = judge(offered);
    for entry in lent {
        offered.apply(entry.deletion(), 0);
    }
    ruling
}

#[cfg(test)]
mod tests;
