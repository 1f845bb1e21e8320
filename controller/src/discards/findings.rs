//! Decides which objects are named as discarded, from one look after another. Nothing here does I/O.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use serval_explain::{HeldVersion, KindRevisions, StoreRevisions};
use serval_fleet::discarded::{DiscardedList, DiscardedObject, MAX_NAMED, TyphaNaming};

use crate::summaries::WrittenObject;

/// How long an object must be missing before it is named, unless Typha has said that it discards it. Typha's watches,
/// and the controller's, overtake each other.
const MISSING_FOR: Duration = Duration::from_secs(3);
/// How long an object must be mended before its label goes, so that the mended version reaches every host first.
const MENDED_FOR: Duration = Duration::from_secs(2);
/// How long a write to an object that the replica holds is looked for. After that, only the looks at rest would see it.
const UNCHANGED_AFTER: Duration = Duration::from_secs(10);

/// Those of one kind, by `name` or `namespace/name`.
pub type Objects = BTreeMap<String, WrittenObject>;

/// Why another look is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    None,
    /// A write has not reached the replica.
    Lagging,
    /// A write has not reached the replica in two looks, and only a later one of any kind can show whether it will.
    NeedsLaterWrite,
    /// Something will be named, or no longer be, if it stays as it is.
    Confirming,
}

/// What one look shows of one object.
#[derive(Debug, Clone, Copy, PartialEq)]
enum ObjectSign {
    Discarded,
    Missing,
    Held,
    Unknown,
}

#[derive(Default)]
struct KindFindings {
    named: BTreeMap<String, DiscardedObject>,
    /// The objects that are in doubt, each with its version, its sign, and since when it has had both.
    open: BTreeMap<String, (u64, ObjectSign, Instant)>,
}

/// It holds less than the watches do.
#[derive(Default)]
pub struct DiscardFindings(BTreeMap<String, KindFindings>);

impl DiscardFindings {
    pub fn new(inherited: DiscardedList) -> Self {
        let mut findings = Self::default();
        for named in inherited.objects {
            findings.0.entry(named.kind.clone()).or_default().named.insert(named.name.clone(), named);
        }
        findings
    }

    /// Takes all objects of one kind, and the answer of a replica if one gave any.
    pub fn weigh(&mut self, kind: &str, objects: &Objects, progress: Option<&StoreRevisions>, now: Instant) -> Doubt {
        let KindFindings { named, open } = self.0.entry(kind.to_owned()).or_default();
        named.retain(|name, _| objects.get(name).is_some_and(|written| !written.is_withheld));
        let earlier = std::mem::take(open);
        let Some(progress) = progress else { return Doubt::None };
        let empty = KindRevisions::default();
        let watch = progress.watches.get(kind).unwrap_or(&empty);
        let mut doubt = Doubt::None;
        for (name, written) in objects.iter().filter(|(_, written)| !written.is_withheld) {
            let holding = watch.holding(name, written.naming.alias(), |other| objects.contains_key(other));
            let sign = sign(written, holding, named.get(name), watch, progress);
            let same = earlier.get(name).filter(|(version, old, _)| (*version, *old) == (written.version, sign));
            let since = same.map_or(now, |(.., since)| *since);
            let found = || DiscardedObject {
                kind: kind.to_owned(),
                name: name.clone(),
                alias: written.naming.alias().map(str::to_owned),
                version: written.version,
            };
            let cannot_tell = progress.latest < written.version || progress.attentive_since.is_none();
            let left = match (sign, named.contains_key(name)) {
                (ObjectSign::Discarded | ObjectSign::Missing, true) | (ObjectSign::Held, false) => Doubt::None,
                (ObjectSign::Missing, false) if now < since + MISSING_FOR => Doubt::Confirming,
                (ObjectSign::Discarded | ObjectSign::Missing, false) => {
                    named.insert(name.clone(), found());
                    Doubt::None
                }
                (ObjectSign::Held, true) if now < since + MENDED_FOR => Doubt::Confirming,
                (ObjectSign::Held, true) => {
                    named.remove(name);
                    Doubt::None
                }
                // Typha passes no write on that changes nothing, so this is how most objects may stay.
                (ObjectSign::Unknown, false) if holding == HeldVersion::Value => {
                    if now < since + UNCHANGED_AFTER {
                        Doubt::Lagging
                    } else {
                        Doubt::None
                    }
                }
                (ObjectSign::Unknown, _) if same.is_some() && cannot_tell => Doubt::NeedsLaterWrite,
                (ObjectSign::Unknown, _) => Doubt::Lagging,
            };
            if left != Doubt::None || sign == ObjectSign::Unknown {
                open.insert(name.clone(), (written.version, sign, since));
            }
            doubt = doubt.max(left);
        }
        doubt
    }

    /// Those that can open a host come first, so that no tenant crowds them out. Then the oldest do, to keep their labels.
    pub fn list(&self) -> DiscardedList {
        let mut all = Vec::from_iter(self.0.values().flat_map(|of_kind| of_kind.named.values()));
        all.sort_by_key(|named| (named.kind.starts_with("Staged"), named.name.contains('/'), named.version));
        DiscardedList {
            more: all.len().saturating_sub(MAX_NAMED),
            objects: all.into_iter().take(MAX_NAMED).cloned().collect(),
        }
    }
}

fn sign(
    written: &WrittenObject,
    holding: HeldVersion,
    named: Option<&DiscardedObject>,
    watch: &KindRevisions,
    progress: &StoreRevisions,
) -> ObjectSign {
    // A watch keeps its order.
    let has_passed = watch.highest >= written.version;
    match holding {
        HeldVersion::Discarded(revision) if revision >= written.version => ObjectSign::Discarded,
        HeldVersion::Discarded(_) => ObjectSign::Unknown,
        HeldVersion::Nothing if has_passed || written.naming == TyphaNaming::Broken => ObjectSign::Missing,
        // Typha would have said so if it had discarded a write that came later than this.
        HeldVersion::Nothing if progress.attentive_since.is_some_and(|since| written.version < since) => {
            ObjectSign::Missing
        }
        HeldVersion::Nothing => ObjectSign::Unknown,
        HeldVersion::Value if has_passed => ObjectSign::Held,
        // An edit that is taken back during a reconnect leaves the replica with its old revision.
        HeldVersion::Value
            if named.is_some_and(|it| it.version != written.version && progress.latest > written.version) =>
        {
            ObjectSign::Held
        }
        HeldVersion::Value => ObjectSign::Unknown,
    }
}

#[cfg(test)]
mod tests;
