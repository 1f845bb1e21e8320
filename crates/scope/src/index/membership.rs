//! The bookkeeping of groups' members and holders.

use std::hash::BuildHasher;

use hashbrown::HashMap;
use roaring::RoaringBitmap;
use smallvec::SmallVec;

use super::{
    Index,
    catalog::{GroupId, GroupIds, ItemId},
    group_ids::{insert_sorted, remove_sorted},
    groups::{Before, GroupKind, KeyGroup},
    holders::Holders,
    route::LastAudience,
    run::KeyValue,
};
use crate::meaning::ProfileId;

/// An item with more groups than this gets those that are made or removed in one change all at once.
const FEW_GROUPS: usize = 64;

impl<R: KeyValue> Index<R> {
    pub(super) fn group(&self, id: GroupId) -> &KeyGroup {
        &self.groups[id as usize]
    }

    pub(super) fn group_mut(&mut self, id: GroupId) -> &mut KeyGroup {
        &mut self.groups[id as usize]
    }

    /// The new group is removed again at the end of the change, unless a host holds it by then.
    pub(super) fn add_group(&mut self, kind: GroupKind, members: RoaringBitmap) -> GroupId {
        self.groups_made += 1;
        let [high, low] = [0, 1].map(|half| u128::from(self.random.hash_one((self.groups_made, half))));
        let [needs, users, none] = Default::default();
        let group =
            KeyGroup { kind, members: none, holders: Holders::default(), needs, users, token: high << 64 | low };
        let id = self.groups.insert(group) as GroupId;
        self.note_holders(id);

        // Nobody held the group before, so its members need no entry in the journal.
        let mut labels = RoaringBitmap::new();
        for member in &members {
            for profile in self.profiles_of(member) {
                if self.catalog.count_naming(profile, id) {
                    labels.extend(self.catalog.profile(profile).item);
                }
            }
        }
        let members = members | labels;
        for member in &members {
            let groups = &mut self.catalog.item_mut(member).groups;
            if groups.len() <= FEW_GROUPS || groups.last() < Some(&id) {
                insert_sorted(groups, &[id]);
            } else {
                self.unlisted.entry(member).or_default().push(id);
            }
        }
        self.footprint.matches += members.len() as usize;
        self.group_mut(id).members = members;
        id
    }

    /// Brings the lists of groups up to date. No item joins or leaves a group between [`Self::add_group`] and this.
    pub(super) fn list_new_groups(&mut self) {
        for (item, mut groups) in std::mem::take(&mut self.unlisted) {
            groups.sort_unstable();
            insert_sorted(&mut self.catalog.item_mut(item).groups, &groups);
        }
    }

    /// Removes groups that nobody holds.
    pub(super) fn remove_groups(&mut self, ids: &RoaringBitmap) {
        let mut listed: HashMap<ItemId, Vec<GroupId>> = HashMap::new();
        for id in ids {
            self.stop_searches(id);
            self.replace_needs(id, RoaringBitmap::new());
        }
        for id in ids {
            let group = self.groups.remove(id as usize);
            if let GroupKind::Rules { item, .. } = group.kind
                && let Some(ruleset) = self.rulesets.get_mut(&item)
            {
                ruleset.group.take_if(|group| *group == id);
            }
            self.footprint.matches -= group.members.len() as usize;
            for member in group.members {
                match &mut self.catalog.item_mut(member).groups {
                    groups if groups.len() <= FEW_GROUPS => remove_sorted(groups, &[id]),
                    _ => listed.entry(member).or_default().push(id),
                }
                for profile in self.profiles_of(member) {
                    self.catalog.uncount_naming(profile, id);
                }
            }
        }
        for (item, groups) in listed {
            remove_sorted(&mut self.catalog.item_mut(item).groups, &groups);
        }
        for groups in [&mut self.lingering, &mut self.widened, &mut self.doubted_rules] {
            *groups -= ids;
        }
    }

    /// Makes an item a member of these sorted groups, together with the labels of its profiles.
    pub(super) fn join(&mut self, item: ItemId, mut groups: GroupIds) {
        groups.retain(|group| self.group_mut(*group).members.insert(item));
        if groups.is_empty() {
            return;
        }
        self.note_item(item);
        self.footprint.matches += groups.len();
        insert_sorted(&mut self.catalog.item_mut(item).groups, &groups);
        for profile in self.profiles_of(item) {
            let first = groups.iter().copied().filter(|&group| self.catalog.count_naming(profile, group)).collect();
            if let Some(labels) = self.catalog.profile(profile).item {
                self.join(labels, first);
            }
        }
    }

    /// Takes an item out of these sorted groups, together with the labels of profiles that were there for its sake alone.
    pub(super) fn leave(&mut self, item: ItemId, mut groups: GroupIds) {
        groups.retain(|group| self.group_mut(*group).members.remove(item));
        if groups.is_empty() {
            return;
        }
        self.note_item(item);
        self.footprint.matches -= groups.len();
        remove_sorted(&mut self.catalog.item_mut(item).groups, &groups);
        for profile in self.profiles_of(item) {
            let mut last = groups.clone();
            last.retain(|group| self.catalog.uncount_naming(profile, *group));
            if let Some(labels) = self.catalog.profile(profile).item {
                last.retain(|group| !self.belongs(labels, *group));
                self.leave(labels, last);
            }
        }
    }

    fn profiles_of(&self, item: ItemId) -> SmallVec<[ProfileId; 2]> {
        self.catalog.item(item).facts.profiles().into()
    }

    /// Whether an item is to be a member for its own sake.
    fn belongs(&self, item: ItemId, group: GroupId) -> bool {
        match &self.group(group).kind {
            GroupKind::Rules { item: own, .. } => item == *own,
            GroupKind::Answer(active) => self.catalog.answers(&active.query, item),
        }
    }

    /// Makes a group need these groups, and no others.
    pub(super) fn replace_needs(&mut self, id: GroupId, new: RoaringBitmap) {
        if self.group(id).needs == new {
            return;
        }
        let hosts = self.group(id).holders.all().clone();
        for group in &new - &self.group(id).needs {
            self.group_mut(group).users.insert(id);
            self.hold(group, &hosts);
        }
        for group in &self.group(id).needs - &new {
            self.group_mut(group).users.remove(id);
            self.let_go(group, &hosts);
        }
        self.group_mut(id).needs = new;
    }

    /// Gives hosts one more reason to hold a group.
    pub(super) fn hold(&mut self, id: GroupId, hosts: &RoaringBitmap) {
        let gained = hosts - self.group(id).holders.all();
        if !gained.is_empty() {
            self.note_holders(id);
            self.toggle(id, &gained);
            for needed in self.group(id).needs.clone() {
                self.hold(needed, &gained);
            }
        }
        self.group_mut(id).holders.add_reason(hosts);
    }

    /// Takes one reason away. A host that has none left keeps the group for a while.
    pub(super) fn let_go(&mut self, id: GroupId, hosts: &RoaringBitmap) {
        let holders = &mut self.group_mut(id).holders;
        holders.remove_reason(hosts);
        if holders.is_lingering() {
            self.lingering.insert(id);
        }
    }

    /// Takes a group from hosts that hold it, at once.
    pub(super) fn take_away(&mut self, id: GroupId, hosts: &RoaringBitmap) {
        if !hosts.is_empty() {
            self.remove_holders(id, hosts);
            for needed in self.group(id).needs.clone() {
                self.let_go(needed, hosts);
            }
        }
    }

    /// As [`Self::take_away`], but leaves the groups that this one needs alone.
    pub(super) fn remove_holders(&mut self, id: GroupId, hosts: &RoaringBitmap) {
        self.note_holders(id);
        self.toggle(id, hosts);
        self.group_mut(id).holders.remove(hosts);
    }

    /// Adds the group to the lists of hosts that lack it, and removes it from those that have it.
    fn toggle(&mut self, id: GroupId, hosts: &RoaringBitmap) {
        let token = self.group(id).token;
        for host in hosts {
            let host = &mut self.hosts[host as usize];
            host.class ^= token;
            if host.groups.insert(id) {
                self.footprint.holdings += 1;
            } else {
                host.groups.remove(id);
                self.footprint.holdings -= 1;
            }
        }
    }

    /// Call this before an item's value or groups change.
    pub(super) fn note_item(&mut self, id: ItemId) {
        self.journal.items.entry(id).or_insert_with(|| {
            let item = self.catalog.item(id);
            Before { record: item.exists().then(|| item.record.clone()), groups: item.groups.clone() }
        });
    }

    fn note_holders(&mut self, id: GroupId) {
        self.last_audience = LastAudience::default();
        self.journal.holders.entry(id).or_insert_with(|| self.groups[id as usize].holders.all().clone());
    }
}
