//! Takes changed records into the index.

use std::collections::BTreeMap;

use roaring::RoaringBitmap;
use serval_calico::Key;

use super::{Index, catalog::ItemId, filing::AffectedItems, run::KeyValue, sharing::PlannedRun};
use crate::{
    meaning::{self, Facts, KeyMeaning},
    recipients::Recipients,
};

/// What is left to do once all records of a change are in the catalog.
#[derive(Default)]
struct Pending {
    items: AffectedItems,
    rules: BTreeMap<ItemId, Option<Recipients>>,
    hosts: RoaringBitmap,
    has_cluster_switch: bool,
}

impl<R: KeyValue> Index<R> {
    /// Makes one change of all the records. Of several records with one key, the last counts.
    pub(super) fn update(&mut self, records: impl IntoIterator<Item = R>) -> Vec<PlannedRun<R>> {
        let mut pending = Pending::default();
        for record in records {
            self.store(record, &mut pending);
        }
        self.regroup(&pending.items);
        for (item, target) in pending.rules {
            self.replace_rules(item, target);
        }
        if pending.has_cluster_switch {
            self.follow_cluster_switches();
        }
        // These include HostEndpoints that did not change themselves, but inherit other labels now.
        let endpoints = (pending.items.changed | pending.items.relabelled) & &self.host_endpoints;
        pending.hosts.extend(endpoints.iter().filter_map(|item| self.owners.get(&item)));
        for host in pending.hosts {
            self.retarget_host(host);
        }
        self.conclude()
    }

    /// Ends a change that hosts must be told of.
    pub(super) fn conclude(&mut self) -> Vec<PlannedRun<R>> {
        self.list_new_groups();
        let runs = self.route();
        self.finish();
        runs
    }

    fn store(&mut self, record: R, pending: &mut Pending) {
        let known = self.catalog.find(record.key());
        let old = known.map(|id| self.catalog.item(id)).filter(|item| item.exists());
        if old.map_or(&[][..], |item| item.record.value()) == record.value() {
            return;
        }
        let key = Key::parse(record.key());
        let id = known.unwrap_or_else(|| self.add_item(&key, record.clone()));
        self.note_item(id);

        let always = self.always.contains(record.key());
        let meaning = KeyMeaning::new(&key, record.value(), always, |name| self.catalog.refer_to_profile(name));
        // A group counts the profiles that its members name.
        if meaning.facts.profiles() != self.catalog.item(id).facts.profiles() {
            self.leave_answers(id);
        }
        if [&meaning.facts, &self.catalog.item(id).facts].iter().any(|facts| matches!(facts, Facts::Switch(_))) {
            pending.has_cluster_switch |= meaning::owner(&key).is_none();
            pending.hosts.extend(self.owners.get(&id));
        }
        self.catalog.replace_facts(id, meaning.facts, meaning.common, &mut pending.items);

        if meaning.target.is_some() || self.rulesets.contains_key(&id) {
            pending.rules.insert(id, meaning.target);
        } else {
            pending.rules.remove(&id);
        }
        if meaning.fallback.is_some() {
            self.doubted.insert(id);
        } else {
            self.doubted.remove(id);
        }
        let item = self.catalog.item_mut(id);
        if item.owner_fallback != meaning.owner_fallback {
            pending.hosts.extend(self.owners.get(&id));
        }
        item.fallback = meaning.fallback;
        item.owner_fallback = meaning.owner_fallback;
        item.record = record;
    }

    fn add_item(&mut self, key: &Key<'_>, record: R) -> ItemId {
        let id = self.catalog.add(record, key.rank(None));
        if let Key::HostEndpoint { .. } = key {
            self.host_endpoints.insert(id);
        }
        if let Some(name) = meaning::owner(key) {
            self.owned.entry_ref(&*name).or_default().push(id);
            self.owners.extend(self.hosts_by_name.get(&*name).map(|&host| (id, host)));
        }
        id
    }

    /// Ends a change. Groups that nobody holds and deleted items go only now, so that no number has two meanings in it.
    pub(super) fn finish(&mut self) {
        self.list_new_groups();
        let journal = std::mem::take(&mut self.journal);
        let unheld = journal.holders.into_keys().filter(|&id| self.group(id).holders.all().is_empty());
        self.remove_groups(&unheld.collect());
        self.catalog.forget_idle_names();
        for id in journal.items.into_keys() {
            if !self.catalog.item(id).exists() {
                self.remove_item(id);
            }
        }
    }

    fn remove_item(&mut self, id: ItemId) {
        let record = self.catalog.remove(id);
        if let Some(name) = meaning::owner(&Key::parse(record.key()))
            && let Some(owned) = self.owned.get_mut(&*name)
        {
            owned.retain(|other| *other != id);
            if owned.is_empty() {
                self.owned.remove(&*name);
            }
            self.owners.remove(&id);
            self.host_endpoints.remove(id);
        }
    }
}
