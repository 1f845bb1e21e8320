//! Every key with what was read from its value. It knows nothing of hosts.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use roaring::RoaringBitmap;
use serval_calico::Rank;
use slab::Slab;
use smallvec::SmallVec;

use super::{
    run::KeyValue,
    terms::{Fact, Postings, Term, TermHasher},
};
use crate::{
    Fallback,
    meaning::{Facts, ProfileId},
};

pub(super) type ItemId = u32;
pub(super) type GroupId = u32;
/// Sorted.
pub(super) type GroupIds = SmallVec<[GroupId; 4]>;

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

    /// Adds to `affected` each item that a question might now answer differently for.
    pub(super) fn replace_facts(&mut self, id: ItemId, facts: Facts, common: bool, affected: &mut RoaringBitmap) {
        let item = self.item(id);
        if item.facts == facts && item.common == common {
            return self.release_profiles(&facts);
        }
        affected.insert(id);
        self.items_by_term.remove(&self.own_terms(id), id);
        self.item_mut(id).common = common;
        let old = std::mem::replace(&mut self.item_mut(id).facts, facts);
        self.items_by_term.insert(&self.own_terms(id), id);

        if let Facts::ProfileLabels(profile, _) = old {
            self.hand_down(profile, None, Vec::new(), affected);
        }
        if let Facts::ProfileLabels(profile, labels) = &self.item(id).facts {
            self.hand_down(*profile, Some(id), self.terms.of_labels(labels).collect(), affected);
        }
        self.release_profiles(&old);
    }

    fn hand_down(&mut self, id: ProfileId, item: Option<ItemId>, terms: Vec<Term>, affected: &mut RoaringBitmap) {
        let profile = &mut self.profiles[id as usize];
        self.profiles_by_term.remove(&profile.label_terms, id);
        self.profiles_by_term.insert(&terms, id);
        profile.item = item;
        profile.label_terms = terms;
        if let Some(endpoints) = self.items_by_term.get(profile.named) {
            *affected |= endpoints;
        }
    }

    /// An item's terms, without those that it inherits.
    pub(super) fn own_terms(&self, id: ItemId) -> SmallVec<[Term; 32]> {
        let item = self.item(id);
        let term = |fact| self.terms.of(fact);
        let mut terms = SmallVec::new();
        match &item.facts {
            Facts::Deleted => return terms,
            Facts::Opaque => {}
            Facts::Slice(service) => terms.extend([Fact::IsSlice, Fact::BelongsToService(service)].map(term)),
            Facts::ProfileLabels(..) => terms.push(term(Fact::IsProfileLabels)),
            Facts::Endpoint { labels, profiles, port_names } => {
                terms.push(term(Fact::IsEndpoint));
                terms.extend(self.terms.of_labels(labels));
                terms.extend(profiles.iter().map(|&profile| self.profile(profile).named));
                terms.extend(port_names.iter().map(|name| term(Fact::HasPort(name))));
            }
        }
        terms.push(term(Fact::Exists));
        terms.extend(item.common.then(|| term(Fact::IsCommon)));
        terms
    }

    /// The number holds on to the profile, and must go to [`Self::replace_facts`].
    pub(super) fn refer_to_profile(&mut self, name: String) -> ProfileId {
        let id = *self.profiles_by_name.entry(name).or_insert_with_key(|name| {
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

    fn release_profiles(&mut self, facts: &Facts) {
        let profiles = match facts {
            Facts::ProfileLabels(profile, _) => std::slice::from_ref(profile),
            _ => facts.profiles(),
        };
        for &id in profiles {
            self.profile_mut(id).references -= 1;
            if self.profile(id).references == 0 {
                self.profiles_by_name.remove(&self.profiles.remove(id as usize).name);
            }
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        let tables = [self.items.len(), self.by_key.len(), self.profiles.len(), self.profiles_by_name.len()];
        tables == [0; 4] && self.items_by_term.is_empty() && self.profiles_by_term.is_empty()
    }
}
