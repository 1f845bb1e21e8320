//! Files the catalog's items and profiles under their terms.
//!
//! Whoever may create a pod may give it a hundred thousand labels. So a *bulky* item is filed only under the names that
//! some query or target tests, and the bulky items are looked through when a name comes into use.

use roaring::RoaringBitmap;
use serval_calico::Labels;
use smallvec::SmallVec;

use super::{
    catalog::{ItemCatalog, ItemId, NameCounts},
    run::KeyValue,
    terms::{Fact, Term},
};
use crate::{
    limits::MAX_FILED_NAMES,
    meaning::{Facts, ProfileId},
};

type Terms = SmallVec<[Term; 32]>;

/// The items that a question might answer differently for than before a change.
#[derive(Debug, Default)]
pub(super) struct AffectedItems {
    /// For any question.
    pub(super) changed: RoaringBitmap,
    /// Only for a question that tests one of the `labels`.
    pub(super) relabelled: RoaringBitmap,
    /// Each as [`Fact::HasLabel`].
    pub(super) labels: Vec<Term>,
    /// Whether one of them is or was an unreadable endpoint.
    pub(super) has_unreadable: bool,
}

impl<R: KeyValue> ItemCatalog<R> {
    pub(super) fn replace_facts(&mut self, id: ItemId, facts: Facts, common: bool, affected: &mut AffectedItems) {
        let item = self.item(id);
        if item.facts == facts && item.common == common {
            return self.release_profiles(&facts);
        }
        self.note_affected(id, &facts, affected);
        self.items_by_term.remove(&self.own_terms(id), id);
        if is_bulky(&facts) {
            self.bulky.insert(id);
        } else {
            self.bulky.remove(id);
        }
        self.item_mut(id).common = common;
        self.heap_bytes += facts.heap_bytes();
        let old = std::mem::replace(&mut self.item_mut(id).facts, facts);
        self.heap_bytes -= old.heap_bytes();
        self.items_by_term.insert(&self.own_terms(id), id);

        match (&old, &self.item(id).facts) {
            (_, &Facts::ProfileLabels(profile, _)) => self.hand_down(profile, Some(id)),
            (&Facts::ProfileLabels(profile, _), _) => self.hand_down(profile, None),
            _ => {}
        }
        self.release_profiles(&old);
    }

    fn note_affected(&self, id: ItemId, new: &Facts, affected: &mut AffectedItems) {
        let old = &self.item(id).facts;
        affected.has_unreadable |= [old, new].iter().any(|facts| matches!(facts, Facts::UnreadableEndpoint(_)));
        let [[old_labels, old_ports], [new_labels, new_ports]] = [old, new].map(Facts::named);
        match (old, new) {
            (Facts::Endpoint { .. }, Facts::Endpoint { .. })
                if old.profiles() == new.profiles() && old_ports == new_ports =>
            {
                affected.relabelled.insert(id);
            }
            (Facts::ProfileLabels(profile, _), _) | (_, Facts::ProfileLabels(profile, _)) => {
                affected.changed.insert(id);
                let is_unreadable = [old, new].iter().any(|facts| matches!(facts, Facts::ProfileLabels(_, None)));
                let heirs = if is_unreadable { &mut affected.changed } else { &mut affected.relabelled };
                *heirs |= self.items_by_term.any([self.profile(*profile).named]);
            }
            _ => {
                affected.changed.insert(id);
                return;
            }
        }
        let none = Labels::default();
        let names = old_labels.unwrap_or(&none).differences(new_labels.unwrap_or(&none));
        let in_use = names.into_iter().filter(|&name| self.names.contains_key(name));
        affected.labels.extend(in_use.map(|name| self.terms.of(Fact::HasLabel(name))));
    }

    /// Files a profile under the labels in `item`.
    fn hand_down(&mut self, id: ProfileId, item: Option<ItemId>) {
        let mut terms = Terms::new();
        match item.map(|item| &self.item(item).facts) {
            Some(Facts::ProfileLabels(_, None)) => terms.push(self.terms.of(Fact::IsUnreadable)),
            Some(facts) => self.add_named_terms(facts, is_bulky(facts).then_some(&self.names), &mut terms),
            None => {}
        }
        self.profile_mut(id).item = item;
        let old = std::mem::replace(&mut self.profile_mut(id).label_terms, terms.to_vec());
        self.heap_bytes = self.heap_bytes + size_of_val(&*terms) - size_of_val(&*old);
        self.profiles_by_term.remove(&old, id);
        self.profiles_by_term.insert(&terms, id);
    }

    /// An item's terms, without those that it inherits.
    pub(super) fn own_terms(&self, id: ItemId) -> Terms {
        let item = self.item(id);
        let term = |fact| self.terms.of(fact);
        let mut terms = Terms::new();
        match &item.facts {
            Facts::Deleted => return terms,
            Facts::Opaque => {}
            Facts::Node => terms.push(term(Fact::IsNode)),
            Facts::Switch(_) => terms.extend(item.common.then(|| term(Fact::IsClusterSwitch))),
            Facts::Slice(service) => terms.extend([Fact::IsSlice, Fact::BelongsToService(service)].map(term)),
            Facts::ProfileLabels(..) => terms.push(term(Fact::IsProfileLabels)),
            Facts::UnreadableEndpoint(_) => terms.push(term(Fact::IsUnreadable)),
            facts @ Facts::Endpoint { profiles, .. } => {
                terms.push(term(Fact::IsEndpoint));
                terms.extend(profiles.iter().map(|&profile| self.profile(profile).named));
                self.add_named_terms(facts, is_bulky(facts).then_some(&self.names), &mut terms);
            }
        }
        terms.push(term(Fact::Exists));
        terms.extend(item.common.then(|| term(Fact::IsCommon)));
        terms
    }

    /// Adds the terms of all labels and ports, or of those that have `only` certain names.
    fn add_named_terms(&self, facts: &Facts, only: Option<&NameCounts>, terms: &mut Terms) {
        let [labels, ports] = facts.named();
        visit(labels, only, |name, value| {
            terms.extend([Fact::HasLabel(name), Fact::LabelIs(name, value)].map(|fact| self.terms.of(fact)));
        });
        visit(ports, only, |name, _| terms.push(self.terms.of(Fact::HasPort(name))));
    }

    /// Makes every item that has a label or a port of one of these names findable by it, until the end of the change.
    pub(super) fn learn_names<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        let unknown = names.into_iter().filter(|&name| !self.names.contains_key(name));
        let new: NameCounts = unknown.map(|name| (name.into(), 0)).collect();
        self.names.extend(new.clone());
        self.refile(&new);
        self.idle_names.extend(new.into_keys());
    }

    /// As [`Self::learn_names`], but until they are released.
    pub(super) fn keep_names(&mut self, names: &[&str]) {
        self.learn_names(names.iter().copied());
        for &name in names {
            *self.names.entry_ref(name).or_default() += 1;
        }
    }

    pub(super) fn release_names(&mut self, names: &[&str]) {
        for &name in names {
            let users = self.names.entry_ref(name).or_default();
            *users -= 1;
            self.idle_names.extend((*users == 0).then(|| name.into()));
        }
    }

    pub(super) fn forget_idle_names(&mut self) {
        let mut gone = NameCounts::new();
        for name in std::mem::take(&mut self.idle_names) {
            if self.names.get(&name) == Some(&0) {
                gone.extend(self.names.remove_entry(&name));
            }
        }
        self.refile(&gone);
    }

    /// Files the bulky items under names that have all just come into use, or takes them from under names that have all
    /// just gone out of it.
    fn refile(&mut self, names: &NameCounts) {
        let Some(are_in_use) = names.keys().next().map(|name| self.names.contains_key(name)) else { return };
        for id in self.bulky.clone() {
            let mut terms = Terms::new();
            self.add_named_terms(&self.item(id).facts, Some(names), &mut terms);
            match self.item(id).facts {
                _ if terms.is_empty() => {}
                Facts::ProfileLabels(profile, _) => self.hand_down(profile, Some(id)),
                _ if are_in_use => self.items_by_term.insert(&terms, id),
                _ => self.items_by_term.remove(&terms, id),
            }
        }
    }
}

fn is_bulky(facts: &Facts) -> bool {
    facts.named().into_iter().flatten().map(Labels::len).sum::<usize>() > MAX_FILED_NAMES
}

/// Visits all labels, or those that have `only` certain names. It goes through whichever of the two takes less time.
fn visit(labels: Option<&Labels>, only: Option<&NameCounts>, mut visit: impl FnMut(&str, &str)) {
    let Some(labels) = labels else { return };
    if let Some(names) = only.filter(|names| names.len() < labels.len() / 8) {
        names.keys().filter_map(|name| Some((name, labels.get(name)?))).for_each(|(name, value)| visit(name, value));
    } else {
        let wanted = labels.iter().filter(|(name, _)| only.is_none_or(|names| names.contains_key(*name)));
        wanted.for_each(|(name, value)| visit(name, value));
    }
}
