//! The bookkeeping of groups' members and holders.

use std::hash::BuildHasher;

use hashbrown::hash_map::Entry;
use roaring::RoaringBitmap;
use smallvec::SmallVec;

use super::{
    Index,
    catalog::{GroupId, GroupIds, ItemId},
    groups::{Before, GroupKind, KeyGroup},
    holders::Holders,
    run::KeyValue,
};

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
        let group =
            KeyGroup { kind, members: RoaringBitmap::new(), holders: Holders::default(), token: high << 64 | low };
        let id = self.groups.insert(group) as GroupId;
        self.note_holders(id);

        // Nobody held the group before, so its members need no entry in the journal.
        let mut labels = RoaringBitmap::new();
        for member in &members {
            labels.extend(self.count_profiles(member, id));
        }
        let members = members | labels;
        for member in &members {
            insert_sorted(&mut self.catalog.item_mut(member).groups, id);
        }
        self.group_mut(id).members = members;
        id
    }

    /// Removes a group that nobody holds.
    pub(super) fn remove_group(&mut self, id: GroupId) {
        self.stop_search(id);
        let group = self.groups.remove(id as usize);
        self.lingering.remove(id);
        if let GroupKind::Rules { item, .. } = group.kind
            && let Some(ruleset) = self.rulesets.get_mut(&item)
        {
            ruleset.group.take_if(|group| *group == id);
        }
        for member in group.members {
            remove_sorted(&mut self.catalog.item_mut(member).groups, id);
            self.uncount_profiles(member, id);
        }
    }

    /// Makes an item a member, together with the labels of its profiles.
    pub(super) fn join(&mut self, item: ItemId, group: GroupId) {
        if self.group_mut(group).members.insert(item) {
            self.note_item(item);
            insert_sorted(&mut self.catalog.item_mut(item).groups, group);
            for labels in self.count_profiles(item, group) {
                self.join(labels, group);
            }
        }
    }

    /// Takes an item out, together with the labels of profiles that were there for its sake alone.
    pub(super) fn leave(&mut self, item: ItemId, group: GroupId) {
        if self.group_mut(group).members.remove(item) {
            self.note_item(item);
            remove_sorted(&mut self.catalog.item_mut(item).groups, group);
            for labels in self.uncount_profiles(item, group) {
                if !self.belongs(labels, group) {
                    self.leave(labels, group);
                }
            }
        }
    }

    /// Whether an item is to be a member for its own sake.
    pub(super) fn belongs(&self, item: ItemId, group: GroupId) -> bool {
        match &self.group(group).kind {
            GroupKind::Rules { item: own, .. } => item == *own,
            GroupKind::Answer(search) => self.catalog.answers(&search.query, item),
        }
    }

    /// Returns the labels of the item's profiles that no other member of the group names.
    fn count_profiles(&mut self, item: ItemId, group: GroupId) -> SmallVec<[ItemId; 2]> {
        let mut first = SmallVec::new();
        for at in 0..self.catalog.item(item).facts.profiles().len() {
            let profile = self.catalog.profile_mut(self.catalog.item(item).facts.profiles()[at]);
            let count = profile.named_in.entry(group).or_default();
            *count += 1;
            first.extend(profile.item.filter(|_| *count == 1));
        }
        first
    }

    /// Undoes [`Self::count_profiles`], and returns the same.
    fn uncount_profiles(&mut self, item: ItemId, group: GroupId) -> SmallVec<[ItemId; 2]> {
        let mut last = SmallVec::new();
        for at in 0..self.catalog.item(item).facts.profiles().len() {
            let profile = self.catalog.profile_mut(self.catalog.item(item).facts.profiles()[at]);
            if let Entry::Occupied(mut count) = profile.named_in.entry(group) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                    last.extend(profile.item);
                }
            }
        }
        last
    }

    /// Gives hosts one more reason to hold a group.
    pub(super) fn hold(&mut self, id: GroupId, hosts: &RoaringBitmap) {
        let gained = hosts - self.group(id).holders.all();
        if !gained.is_empty() {
            self.note_holders(id);
            self.toggle(id, &gained);
            for needed in self.needs(id) {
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
            for needed in self.needs(id) {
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

    pub(super) fn needs(&self, id: GroupId) -> RoaringBitmap {
        match &self.group(id).kind {
            GroupKind::Rules { needs, .. } => needs.clone(),
            GroupKind::Answer(_) => RoaringBitmap::new(),
        }
    }

    /// Adds the group to the lists of hosts that lack it, and removes it from those that have it.
    fn toggle(&mut self, id: GroupId, hosts: &RoaringBitmap) {
        let token = self.group(id).token;
        for host in hosts {
            let host = &mut self.hosts[host as usize];
            host.class ^= token;
            if !host.groups.insert(id) {
                host.groups.remove(id);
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
        self.journal.holders.entry(id).or_insert_with(|| self.groups[id as usize].holders.all().clone());
    }
}

fn insert_sorted(groups: &mut GroupIds, id: GroupId) {
    if let Err(at) = groups.binary_search(&id) {
        groups.insert(at, id);
    }
}

fn remove_sorted(groups: &mut GroupIds, id: GroupId) {
    if let Ok(at) = groups.binary_search(&id) {
        groups.remove(at);
    }
}
