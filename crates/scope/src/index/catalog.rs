//! Every key with what was read from its value. It knows nothing of hosts.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable, hash_map::Entry};
use roaring::RoaringBitmap;
use serval_calico::Rank;
use slab::Slab;

pub(super) use super::group_ids::{GroupId, GroupIds};
use super::{
    run::KeyValue,
    terms::{Fact, Postings, Term, TermHasher},
};
use crate::{
    Fallback,
    meaning::{Facts, ProfileId},
};

pub(super) type ItemId = u32;
/// Names of labels and ports, each with the number of its users.
pub(super) type NameCounts = HashMap<String, u32>;

/// One key. A deleted key keeps its item, with [`Facts::Deleted`], until its deletion has been routed.
#[derive(Debug)]
pub(super) struct Item<R> {
    pub(super) record: R,
    pub(super) facts: Facts,
    pub(super) groups: GroupIds,
    /// In a stream that hosts share.
    pub(super) rank: Rank,
    pub(super) common: bool,
    pub(super) fallback: Option<Fallback>,
    pub(super) owner_fallback: Option<Fallback>,
}

impl<R> Item<R> {
    pub(super) fn exists(&self) -> bool {
        !matches!(self.facts, Facts::Deleted)
    }
}

/// A profile that exists, or that an endpoint names.
#[derive(Debug)]
pub(super) struct KnownProfile {
    pub(super) name: String,
    /// The term of the endpoints that name it.
    pub(super) named: Term,
    /// The key that holds its labels.
    pub(super) item: Option<ItemId>,
    pub(super) label_terms: Vec<Term>,
    /// How many members of each group name it.
    pub(super) named_in: HashMap<GroupId, u32>,
    references: u32,
}

#[derive(Debug)]
pub(super) struct ItemCatalog<R> {
    items: Slab<Item<R>>,
    by_key: HashTable<ItemId>,
    hasher: DefaultHashBuilder,
    profiles: Slab<KnownProfile>,
    profiles_by_name: HashMap<String, ProfileId>,
    pub(super) terms: TermHasher,
    /// Items, under their own terms. Inherited labels are not copied to each endpoint.
    pub(super) items_by_term: Postings,
    /// Profiles, under the terms of their labels.
    pub(super) profiles_by_term: Postings,
    /// The names that queries and targets test.
    pub(super) names: NameCounts,
    /// Those that may have no user.
    pub(super) idle_names: Vec<String>,
    /// The items that have so many labels and ports that they are filed only under the names in use.
    pub(super) bulky: RoaringBitmap,
    /// The entries of all profiles' `named_in`.
    pub(super) namings: usize,
    /// What facts and profiles have allocated.
    pub(super) heap_bytes: usize,
}

impl<R: KeyValue> ItemCatalog<R> {
    pub(super) fn new() -> Self {
        Self {
            items: Slab::new(),
            by_key: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            profiles: Slab::new(),
            profiles_by_name: HashMap::new(),
            terms: TermHasher::default(),
            items_by_term: Postings::default(),
            profiles_by_term: Postings::default(),
            names: NameCounts::new(),
            idle_names: Vec::new(),
            bulky: RoaringBitmap::new(),
            namings: 0,
            heap_bytes: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    pub(super) fn item(&self, id: ItemId) -> &Item<R> {
        &self.items[id as usize]
    }

    pub(super) fn item_mut(&mut self, id: ItemId) -> &mut Item<R> {
        &mut self.items[id as usize]
    }

    pub(super) fn profile(&self, id: ProfileId) -> &KnownProfile {
        &self.profiles[id as usize]
    }

    pub(super) fn profile_mut(&mut self, id: ProfileId) -> &mut KnownProfile {
        &mut self.profiles[id as usize]
    }

    pub(super) fn find(&self, key: &[u8]) -> Option<ItemId> {
        self.by_key.find(self.hasher.hash_one(key), |&id| self.item(id).record.key() == key).copied()
    }

    /// Adds an item that counts as deleted until it is given facts.
    pub(super) fn add(&mut self, record: R, rank: Rank) -> ItemId {
        let hash = self.hasher.hash_one(record.key());
        let groups = GroupIds::new();
        let item =
            Item { record, facts: Facts::Deleted, groups, rank, common: false, fallback: None, owner_fallback: None };
        let id = self.items.insert(item) as ItemId;
        self.by_key.insert_unique(hash, id, |&id| self.hasher.hash_one(self.items[id as usize].record.key()));
        id
    }

    /// Forgets an item that is deleted.
    pub(super) fn remove(&mut self, id: ItemId) -> R {
        let record = self.items.remove(id as usize).record;
        if let Ok(entry) = self.by_key.find_entry(self.hasher.hash_one(record.key()), |&other| other == id) {
            entry.remove();
        }
        record
    }

    /// About what it takes in memory, without the bytes of the records and without what groups have noted in it.
    pub(super) fn bytes(&self) -> usize {
        let slabs = self.items.capacity() * size_of::<Item<R>>() + self.profiles.capacity() * size_of::<KnownProfile>();
        let tables = self.by_key.allocation_size() + self.profiles_by_name.allocation_size();
        slabs + tables + self.items_by_term.bytes() + self.profiles_by_term.bytes() + self.heap_bytes
    }

    /// Notes one more member of a group that names a profile, and returns whether it is the first.
    pub(super) fn count_naming(&mut self, profile: ProfileId, group: GroupId) -> bool {
        let count = self.profiles[profile as usize].named_in.entry(group).or_default();
        *count += 1;
        self.namings += usize::from(*count == 1);
        *count == 1
    }

    /// Undoes [`Self::count_naming`], and returns whether it was the last.
    pub(super) fn uncount_naming(&mut self, profile: ProfileId, group: GroupId) -> bool {
        let named_in = &mut self.profiles[profile as usize].named_in;
        let Entry::Occupied(mut count) = named_in.entry(group) else { return false };
        *count.get_mut() -= 1;
        if *count.get() > 0 {
            return false;
        }
        count.remove();
        if named_in.len() * 8 < named_in.capacity() {
            named_in.shrink_to_fit();
        }
        self.namings -= 1;
        true
    }

    /// The number holds on to the profile until [`Self::release_profiles`].
    pub(super) fn refer_to_profile(&mut self, name: String) -> ProfileId {
        let id = *self.profiles_by_name.entry(name).or_insert_with_key(|name| {
            self.heap_bytes += 2 * name.len();
            self.profiles.insert(KnownProfile {
                name: name.clone(),
                named: self.terms.of(Fact::NamesProfile(name)),
                item: None,
                label_terms: Vec::new(),
                named_in: HashMap::new(),
                references: 0,
            }) as ProfileId
        });
        self.profile_mut(id).references += 1;
        id
    }

    pub(super) fn release_profiles(&mut self, facts: &Facts) {
        let profiles = match facts {
            Facts::ProfileLabels(profile, _) => std::slice::from_ref(profile),
            _ => facts.profiles(),
        };
        for &id in profiles {
            self.profile_mut(id).references -= 1;
            if self.profile(id).references == 0 {
                let name = self.profiles.remove(id as usize).name;
                self.heap_bytes -= 2 * name.len();
                self.profiles_by_name.remove(&name);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        let tables = [self.items.len(), self.by_key.len(), self.profiles.len(), self.profiles_by_name.len()];
        let counts = [self.names.len(), self.bulky.len() as usize, self.namings, self.heap_bytes];
        [tables, counts] == [[0; 4]; 2] && self.items_by_term.is_empty() && self.profiles_by_term.is_empty()
    }
}
