//! Groups, which are the sets of keys that hosts hold, and the bookkeeping of their members and holders.

use std::{hash::BuildHasher, sync::Arc};

use hashbrown::{HashMap, hash_map::Entry};
use roaring::RoaringBitmap;
use smallvec::SmallVec;

use super::{GroupId, Index, ItemId, Record, catalog::GroupIds, holders::Holders, terms::Term};
use crate::rules::Query;

#[derive(Debug)]
pub(super) struct Group {
    pub(super) kind: Kind,
    pub(super) members: RoaringBitmap,
    pub(super) holders: Holders,
    /// Random. A class is the exclusive-or of the tokens of its groups.
    token: u128,
}

#[derive(Debug)]
pub(super) enum Kind {
    /// One policy, or one key of a profile. Whoever holds it has a reason to hold each of the groups that it `needs`.
    Rules { item: ItemId, needs: RoaringBitmap, too_much_work: bool },
    /// The keys that answer a query, and the labels of the profiles that those name.
    Answer(Search),
}

/// A query that is in use.
#[derive(Debug)]
pub(super) struct Search {
    pub(super) query: Arc<Query>,
    pub(super) anchors: Vec<Term>,
    /// Its share of the index's work.
    pub(super) work: u64,
    /// How many more changed items it may be tried on before its work is measured again.
    pub(super) tries_left: u64,
}

/// How things stood before the change that is being made.
#[derive(Debug)]
pub(super) struct Journal<R> {
    /// Items whose value or groups changed.
    pub(super) items: HashMap<ItemId, Before<R>>,
    /// Groups whose holders changed.
    pub(super) holders: HashMap<GroupId, RoaringBitmap>,
}

#[derive(Debug)]
pub(super) struct Before<R> {
    /// `None` if the key did not exist.
    pub(super) record: Option<R>,
    pub(super) groups: GroupIds,
}

impl<R> Default for Journal<R> {
    fn default() -> Self {
        Self { items: HashMap::new(), holders: HashMap::new() }
    }
}

impl<R: Record> Index<R> {
    pub(super) fn group(&self, id: GroupId) -> &Group {
        &self.groups[id as usize]
    }

    pub(super) fn group_mut(&mut self, id: GroupId) -> &mut Group {
        &mut self.groups[id as usize]
    }

    /// The new group is removed again at the end of the change, unless a host holds it by then.
    pub(super) fn add_group(&mut self, kind: Kind, members: RoaringBitmap) -> GroupId {
        self.groups_made += 1;
        let [high, low] = [0, 1].map(|half| u128::from(self.random.hash_one((self.groups_made, half))));
        let group = Group { kind, members: RoaringBitmap::new(), holders: Holders::default(), token: high << 64 | low };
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
        if let Kind::Rules { item, .. } = group.kind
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
            Kind::Rules { item: own, .. } => item == *own,
            Kind::Answer(search) => self.catalog.answers(&search.query, item),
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
            Kind::Rules { needs, .. } => needs.clone(),
            Kind::Answer(_) => RoaringBitmap::new(),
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
