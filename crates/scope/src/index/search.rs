//! Asks the catalog which items answer a query, and which endpoints a policy or a profile applies to.
//!
//! A question has *anchors*: terms of which every item that answers it has at least one. The question is tried only on
//! those items, and an item is tried only against the questions that are filed under its terms.

use roaring::RoaringBitmap;
use serval_calico::selector::{LabelTest, Selector};

use super::{
    catalog::{ItemCatalog, ItemId},
    run::KeyValue,
    terms::{Fact, Postings, Term},
};
use crate::{
    meaning::Facts,
    needs::{KeyQuery, Recipients},
};

/// How many of the profiles that hand down a label are looked at, to estimate how many endpoints inherit it.
const SAMPLED_PROFILES: u64 = 16;

impl<R: KeyValue> ItemCatalog<R> {
    pub(super) fn answers(&self, query: &KeyQuery, id: ItemId) -> bool {
        let item = self.item(id);
        match (query, &item.facts) {
            (_, Facts::Deleted) => false,
            (KeyQuery::Selected(selector), _) => self.selects(selector, id),
            (KeyQuery::Port(name), Facts::Endpoint { port_names, .. }) => port_names.contains(name),
            (KeyQuery::Service(wanted), Facts::Slice(service)) => wanted == service,
            (KeyQuery::Common, _) => item.common,
            (KeyQuery::AllSlices, Facts::Slice(_)) | (KeyQuery::AllProfileLabels, Facts::ProfileLabels(..)) => true,
            (KeyQuery::Everything, _) => true,
            _ => false,
        }
    }

    /// Whether a HostEndpoint makes its host one of the target's.
    pub(super) fn is_targeted(&self, target: &Recipients, id: ItemId) -> bool {
        match target {
            Recipients::EveryHost => false,
            Recipients::Selected(selector) => self.selects(selector, id),
            Recipients::Profile(name) => {
                self.item(id).facts.profiles().iter().any(|&id| self.profile(id).name == *name)
            }
        }
    }

    fn selects(&self, selector: &Selector, id: ItemId) -> bool {
        let Facts::Endpoint { labels, profiles, .. } = &self.item(id).facts else { return false };
        let inherited = profiles.iter().filter_map(|&profile| match &self.item(self.profile(profile).item?).facts {
            Facts::ProfileLabels(_, labels) => Some(labels),
            _ => None,
        });
        selector.matches(|name| labels.get_inherited(name, inherited.clone()))
    }

    /// The items that have one of the anchors, or inherit one.
    pub(super) fn candidates(&self, anchors: &[Term]) -> RoaringBitmap {
        let profiles = self.profiles_by_term.any(anchors.iter().copied());
        self.items_by_term.any(anchors.iter().copied().chain(profiles.iter().map(|id| self.profile(id).named)))
    }

    /// The questions that are filed under a term that the item has or inherits.
    pub(super) fn questions_about(&self, id: ItemId, questions: &Postings) -> RoaringBitmap {
        let inherited = self.item(id).facts.profiles().iter().flat_map(|&id| &self.profile(id).label_terms);
        questions.any(self.own_terms(id).iter().chain(inherited).copied())
    }

    pub(super) fn query_anchors(&self, query: &KeyQuery) -> Vec<Term> {
        let fact = match query {
            KeyQuery::Selected(selector) => return self.selector_anchors(selector, None),
            KeyQuery::Port(name) => Fact::HasPort(name),
            KeyQuery::Service(service) => Fact::BelongsToService(service),
            KeyQuery::Common => Fact::IsCommon,
            KeyQuery::AllSlices => Fact::IsSlice,
            KeyQuery::AllProfileLabels => Fact::IsProfileLabels,
            KeyQuery::Everything => Fact::Exists,
        };
        vec![self.terms.of(fact)]
    }

    pub(super) fn target_anchors(&self, target: &Recipients, host_endpoints: &RoaringBitmap) -> Vec<Term> {
        match target {
            Recipients::EveryHost => Vec::new(),
            Recipients::Selected(selector) => self.selector_anchors(selector, Some(host_endpoints)),
            Recipients::Profile(name) => vec![self.terms.of(Fact::NamesProfile(name))],
        }
    }

    /// Where there is a choice, it takes the anchors that the fewest items have, of all items or of those `among`.
    fn selector_anchors(&self, selector: &Selector, among: Option<&RoaringBitmap>) -> Vec<Term> {
        let anchors = self.node_anchors(selector, among);
        let mut anchors = anchors.unwrap_or_else(|| vec![self.terms.of(Fact::IsEndpoint)]);
        anchors.sort_unstable();
        anchors.dedup();
        anchors
    }

    /// `None` if an endpoint might match without having any particular label.
    fn node_anchors(&self, node: &Selector, among: Option<&RoaringBitmap>) -> Option<Vec<Term>> {
        match node {
            Selector::All | Selector::Not(_) => None,
            Selector::Label(name, LabelTest::In(values)) => {
                Some(values.iter().map(|value| self.terms.of(Fact::LabelIs(name, value))).collect())
            }
            Selector::Label(name, _) => Some(vec![self.terms.of(Fact::HasLabel(name))]),
            Selector::Or(nodes) => nodes.iter().try_fold(Vec::new(), |mut anchors, node| {
                anchors.append(&mut self.node_anchors(node, among)?);
                Some(anchors)
            }),
            // The last wins a tie. Typha puts the test for a policy's namespace last, and no host is in a namespace.
            Selector::And(nodes) => (nodes.iter().rev().filter_map(|node| self.node_anchors(node, among)))
                .min_by_key(|anchors| anchors.iter().map(|&term| self.estimate(term, among)).sum::<u64>()),
        }
    }

    /// About how many items have or inherit a term.
    fn estimate(&self, term: Term, among: Option<&RoaringBitmap>) -> u64 {
        let count = |term| match (self.items_by_term.get(term), among) {
            (None, _) => 0,
            (Some(items), None) => items.len(),
            (Some(items), Some(among)) => items.intersection_len(among),
        };
        let inherited = self.profiles_by_term.get(term).map_or(0, |profiles| {
            let sample = profiles.len().min(SAMPLED_PROFILES);
            let found: u64 = profiles.iter().take(sample as usize).map(|id| count(self.profile(id).named)).sum();
            found * profiles.len() / sample
        });
        count(term) + inherited
    }
}
