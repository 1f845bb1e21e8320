//! A store's entries with the files' objects laid over them.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
};

use serde::Serialize;
use serval_calico::{
    CalicoVersion, Direction, Key, KeyFormat, PolicyName,
    key::{self, without_default_tier},
    spec::{self, LabelMap, StreamEntry},
    value::{IpPool, object},
};

use crate::{
    documents::Documents,
    findings::{Findings, quoted, suggestion},
    object::ConvertedObject,
    place::{FileError, FileErrors, Place},
    prune::{PruneScope, PrunedObject, tier_of},
};

type Bytes<'a> = Cow<'a, [u8]>;

/// What applying an object would do to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ObjectChange {
    Added,
    Changed,
    Same,
}

/// An object of the files.
#[derive(Debug, Clone)]
pub struct Origin {
    /// As [`Key::object`] spells it.
    pub kind: &'static str,
    /// `name` or `namespace/name`.
    pub name: String,
    pub place: Place,
    pub change: ObjectChange,
    /// Those that it sets, and those that it leaves without a value.
    pub keys: Vec<String>,
    rules: [Vec<Place>; 2],
}

impl Origin {
    /// `number` counts the rules as Typha streams them, from 1.
    pub fn rule(&self, direction: Direction, number: usize) -> &Place {
        self.rules[direction as usize].get(number.wrapping_sub(1)).unwrap_or(&self.place)
    }
}

#[derive(Debug)]
pub struct Overlay<'a> {
    entries: BTreeMap<Bytes<'a>, Bytes<'a>>,
    version: CalicoVersion,
    changed: BTreeSet<Vec<u8>>,
    origins: Vec<Origin>,
    /// It has places in `origins`.
    by_key: HashMap<Vec<u8>, usize>,
    /// The keys of policies, by the title that an explanation gives them.
    by_title: HashMap<String, Vec<Vec<u8>>>,
    deletions: Vec<PolicyName>,
    scope: Option<PruneScope>,
    pruned: Vec<PrunedObject>,
    spared: BTreeMap<String, usize>,
    notes: Vec<FileError>,
}

impl<'a> Overlay<'a> {
    pub(crate) fn new(
        entries: BTreeMap<Bytes<'a>, Bytes<'a>>,
        documents: &Documents,
        prunes: bool,
    ) -> Result<Self, FileErrors> {
        let format = entries.keys().find_map(|key| KeyFormat::of(key));
        let version = CalicoVersion::of_store(format, |key| entries.get(key.as_bytes()).map(|value| &**value));
        let mut overlay = Self {
            entries,
            version,
            changed: BTreeSet::new(),
            origins: Vec::new(),
            by_key: HashMap::new(),
            by_title: HashMap::new(),
            deletions: documents.objects.iter().filter_map(|object| object.conversion.deletion.clone()).collect(),
            scope: prunes.then(|| PruneScope::of(documents)),
            pruned: Vec::new(),
            spared: BTreeMap::new(),
            notes: Vec::new(),
        };
        let findings = Findings::default();
        let moved = overlay.remove_moved(&documents.objects);
        for object in &documents.objects {
            overlay.lay(object, &moved, &findings);
        }
        overlay.prune();
        overlay.supply_profiles(&documents.objects);
        overlay.check_tiers(&documents.objects, &findings);
        overlay.note_twins(&findings);
        overlay.check_pools(&documents.objects, &findings);
        findings.check()?;
        overlay.notes = findings.notes();
        for bytes in overlay.entries.keys() {
            if let Key::Policy(policy) = Key::parse(bytes) {
                let title = format!("{}{}", policy.name(), if policy.is_staged() { " (staged)" } else { "" });
                overlay.by_title.entry(title).or_default().push(bytes.to_vec());
            }
        }
        Ok(overlay)
    }

    fn entries_of<'o>(&self, object: &'o ConvertedObject) -> &'o [StreamEntry] {
        object.conversion.entries_in(self.version.key_format())
    }

    /// Returns whether that changes anything. A value that is only spelled otherwise stays the store's.
    fn set(&mut self, key: &[u8], value: &[u8]) -> bool {
        if spec::is_same_value(key, self.entries.get(key).map_or(&[], |old| old), value) {
            return false;
        }
        if value.is_empty() {
            self.entries.remove(key);
        } else {
            self.entries.insert(key.to_vec().into(), value.to_vec().into());
        }
        // A copy of a store may lack the keys that bear on no firewall.
        let matters = !Key::parse(key).is_unneeded();
        self.changed.extend(matters.then(|| key.into()));
        matters
    }

    /// The key of an endpoint names its host, so one that moves leaves a key behind. Returns the keys that replace those.
    fn remove_moved<'o>(&mut self, objects: &'o [ConvertedObject]) -> HashSet<&'o str> {
        fn identity(key: &[u8]) -> Option<Cow<'_, str>> {
            // Only a pod's name has a slash.
            let (Key::HostEndpoint { name, .. } | Key::Workload { name, .. }) = Key::parse(key) else { return None };
            Some(name.unescaped())
        }
        let keys = objects.iter().flat_map(|object| self.entries_of(object)).map(|(key, _)| key.as_str());
        let written: HashMap<_, _> = keys.filter_map(|key| Some((identity(key.as_bytes())?, key))).collect();
        let left = self.entries.keys().filter(|_| !written.is_empty()).filter_map(|old| {
            let new = *written.get(&*identity(old)?)?;
            (new.as_bytes() != &**old).then(|| (old.to_vec(), new))
        });
        Vec::from_iter(left).into_iter().filter_map(|(old, new)| self.set(&old, b"").then_some(new)).collect()
    }

    fn lay(&mut self, object: &ConvertedObject, moved: &HashSet<&str>, findings: &Findings) {
        let entries = self.entries_of(object);
        let has_moved = entries.iter().any(|(key, _)| moved.contains(&**key));
        let existed = has_moved || entries.iter().any(|(key, _)| self.entries.contains_key(key.as_bytes()));
        let mut changes = has_moved;
        for (key, value) in entries {
            if let Some(first) = self.by_key.insert(key.clone().into(), self.origins.len()) {
                let Origin { name, place, .. } = &self.origins[first];
                findings.refuse(
                    object.place.clone(),
                    format_args!("{}: to Calico it is {name}, at {place}", object.title()),
                );
            }
            changes |= self.set(key.as_bytes(), value.as_bytes());
        }
        object.version_faults.report(self.version, existed && !changes, findings);
        self.origins.push(Origin {
            kind: object.kind,
            name: object.whole_name(),
            place: object.place.clone(),
            change: match (changes, existed) {
                (false, _) => ObjectChange::Same,
                (true, true) => ObjectChange::Changed,
                (true, false) => ObjectChange::Added,
            },
            keys: entries.iter().map(|(key, _)| key.clone()).collect(),
            rules: object
                .conversion
                .rule_lines
                .each_ref()
                .map(|lines| lines.iter().map(|it| object.place.at(*it)).collect()),
        });
    }

    fn prune(&mut self) {
        let Some(scope) = &self.scope else { return };
        let is_written = |(key, _): &(&[u8], &[u8])| self.by_key.contains_key(*key);
        let tiers = self.entries().filter(is_written).filter_map(|(key, value)| tier_of(key, value)).collect();
        let (pruned, spared) = scope.choose(self.entries().filter(|entry| !is_written(entry)), tiers, self.version);
        let (keys, mut pruned): (Vec<_>, Vec<_>) = pruned.into_iter().map(|(key, it)| (key.to_vec(), it)).unzip();
        pruned.sort();
        self.pruned = pruned;
        self.spared = spared;
        for key in keys {
            self.set(&key, b"");
        }
    }

    /// A Namespace or a ServiceAccount that an object needs is taken to exist, with no labels of its own.
    fn supply_profiles(&mut self, objects: &[ConvertedObject]) {
        let namespaced = objects.iter().filter(|object| !object.namespace.is_empty());
        for (namespace, account) in BTreeSet::from_iter(namespaced.map(|it| (&it.namespace, &it.conversion.account))) {
            let of_account = account.as_ref().map(|name| spec::account_profile(namespace, name, &LabelMap::new()));
            for profile in of_account.into_iter().chain([spec::namespace_profile(namespace, &LabelMap::new())]) {
                if profile.iter().all(|(key, _)| !self.entries.contains_key(key.as_bytes())) {
                    profile.iter().for_each(|(key, value)| _ = self.set(key.as_bytes(), value.as_bytes()));
                }
            }
        }
    }

    fn check_tiers(&self, objects: &[ConvertedObject], findings: &Findings) {
        let tier = |(key, _)| if let Key::Tier(name) = Key::parse(key) { Some(name.unescaped()) } else { None };
        let tiers = BTreeSet::from_iter(self.entries().filter_map(tier).chain(["default".into()]));
        for object in objects {
            let Some(named) = &object.conversion.tier else { continue };
            let streamed =
                self.entries_of(object).iter().find_map(|(key, value)| tier_of(key.as_bytes(), value.as_bytes()));
            let (place, title, tier) = (object.place.clone(), object.title(), streamed.as_ref().unwrap_or(named));
            if tier != named && named != "default" {
                let version = self.version;
                findings.note(
                    place.clone(),
                    format_args!("{title}: Calico {version} goes by its name, and puts it in the tier {tier}"),
                );
            }
            if tiers.contains(&**tier) || findings.is_full() {
                continue;
            }
            let lack = format!("{title}: there is no tier {}", quoted(tier));
            if object.is_api {
                findings.refuse(place, lack + &suggestion(tier, tiers.iter().take(100).map(|name| &**name)));
            } else {
                findings.note(place, lack + ", so it comes after all tiers");
            }
        }
    }

    /// From Calico 3.32 on, `db` and `default.db` are two policies, which surprises those who have upgraded.
    fn note_twins(&self, findings: &Findings) {
        for origin in self.origins.iter().filter(|origin| origin.change == ObjectChange::Added) {
            let Some(Key::Policy(key)) = origin.keys.first().map(|key| Key::parse(key.as_bytes())) else { continue };
            let twin = PolicyName { name: key::respelled(&key.name().name), ..key.name() };
            let twins_key = twin.key(self.version.key_format(), key.is_staged());
            if self.entries.contains_key(twins_key.as_bytes()) && self.origin(twins_key.as_bytes()).is_none() {
                let Origin { kind, name, place, .. } = origin;
                findings.note(
                    place.clone(),
                    format_args!("{kind} {name}: to Calico, {twin} is another policy, which stays"),
                );
            }
        }
    }

    /// Calico's API server refuses a new pool that overlaps another.
    fn check_pools(&self, objects: &[ConvertedObject], findings: &Findings) {
        let pools = self.entries().filter(|(key, _)| Key::parse(key) == Key::Pool);
        let mut pools = Vec::from_iter(pools.filter_map(|(key, value)| Some((object::<IpPool>(value)?.cidr, key))));
        pools.sort();
        pools.dedup_by(|inner, outer| {
            let overlaps = outer.0.contains(&inner.0);
            for at in [inner.1, outer.1].into_iter().filter(|_| overlaps).filter_map(|key| self.by_key.get(key)) {
                if objects[*at].is_api && self.origins[*at].change == ObjectChange::Added {
                    let message =
                        format_args!("{}: the pools {} and {} overlap", objects[*at].title(), outer.0, inner.0);
                    findings.refuse(objects[*at].place.clone(), message);
                }
            }
            overlaps
        });
    }

    /// In the order of the keys.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.entries.iter().map(|(key, value)| (&**key, &**value))
    }

    /// Those that are added or removed, or have another value than in the store.
    pub fn changed_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.changed.iter().map(|key| &**key)
    }

    /// In the order in which they were read.
    pub fn origins(&self) -> &[Origin] {
        &self.origins
    }

    pub fn pruned(&self) -> &[PrunedObject] {
        &self.pruned
    }

    /// How many objects of each kind pruning has left, because the files have no HostEndpoint or lack that namespace.
    pub fn spared(&self) -> &BTreeMap<String, usize> {
        &self.spared
    }

    /// What a person should know, beyond [`ObjectFiles::notes`](crate::ObjectFiles::notes).
    pub fn notes(&self) -> &[FileError] {
        &self.notes
    }

    /// The deletions that are staged once the files are applied. The stream has none, so the cluster's must be given.
    pub fn staged_deletions(&self, mut of_cluster: Vec<PolicyName>) -> Vec<PolicyName> {
        let written: HashSet<_> =
            self.origins.iter().map(|origin| (origin.kind, self.plain_name(&origin.name))).collect();
        of_cluster.retain(|name| {
            let kind = format!("Staged{}", name.kind);
            let is_pruned = self.scope.as_ref().is_some_and(|scope| scope.has(&kind, &name.namespace));
            !is_pruned && !written.contains(&(&*kind, self.plain_name(&name.to_string())))
        });
        [of_cluster, self.deletions.clone()].concat()
    }

    /// `name` or `namespace/name`, without the default tier where that makes no difference.
    fn plain_name(&self, whole: &str) -> (String, String) {
        let (namespace, name) = whole.split_once('/').unwrap_or(("", whole));
        let is_legacy = self.version.key_format() == KeyFormat::Legacy;
        (namespace.into(), if is_legacy { without_default_tier(name) } else { name }.into())
    }

    pub fn origin(&self, key: &[u8]) -> Option<&Origin> {
        self.by_key.get(key).map(|at| &self.origins[*at])
    }

    pub fn policy(&self, name: &PolicyName, is_staged: bool) -> Option<&Origin> {
        self.origin(name.key(self.version.key_format(), is_staged).as_bytes())
    }

    /// The policy that a step of an explanation names. `None` also if policies of two kinds have that title.
    pub fn titled(&self, title: &str) -> Option<&Origin> {
        if let [key] = &self.by_title.get(title)?[..] { self.origin(key) } else { None }
    }

    pub fn tier(&self, name: &str) -> Option<&Origin> {
        self.origin(key::tier(name).as_bytes())
    }
}
