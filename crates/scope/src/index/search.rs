//! Asks the catalog which items answer a query, and which endpoints a policy or a profile applies to.
//!
//! A question has *anchors*: terms of which every item that answers it has at least one. The question is tried only on
//! those items, and an item is tried only against the questions that are filed under its terms.
//!
//! Where the answer depends on a value that is unreadable, it is yes.

use roaring::RoaringBitmap;
use serval_calico::{
    namespace::NAMESPACE_LABEL,
    selector::{LabelTest, Selector},
};

use super::{
    catalog::{ItemCatalog, ItemId},
    run::KeyValue,
    terms::{Fact, Postings, Term},
};
use crate::{meaning::Facts, needs::KeyQuery, recipients::Recipients};

/// How many of the profiles that hand down a label are looked at, to estimate how many endpoints inherit it.
const SAMPLED_PROFILES: u64 = 16;

impl<R: KeyValue> ItemCatalog<R> {
    pub(super) fn answers(&self, query: &KeyQuery, id: ItemId) -> bool {
        let item = self.item(id);
        match (query, &item.facts) {
            (_, Facts::Deleted) => false,
            (KeyQuery::Selected(selector), _) => self.selects(selector, id),
            (KeyQuery::Port(name), Facts::Endpoint { ports, .. }) => ports.get(name).is_some(),
            (KeyQuery::Port(_), Facts::UnreadableEndpoint(_)) | (KeyQuery::Nodes, Facts::Node) => true,
            (KeyQuery::Service(wanted), Facts::Slice(service)) => wanted == service || namespace_of(wanted) == service,
            (KeyQuery::AnyOf(parts), _) => parts.iter().any(|part| self.answers(part, id)),
            (KeyQuery::Common, _) => item.common,
            (KeyQuery::AllSlices, Facts::Slice(_)) | (KeyQuery::AllProfileLabels, Facts::ProfileLabels(..)) => true,
            (KeyQuery::Everything, _) => true,
            _ => false,
        }
    }

    /// Whether a HostEndpoint makes its host one of the target's.
    pub(super) fn is_targeted(&self, target: &Recipients, id: ItemId) -> bool {
        match target {
            // The owner of an unreadable endpoint gets everything anyway.
            _ if !matches!(self.item(id).facts, Facts::Endpoint { .. }) => false,
            Recipients::EveryHost => false,
            Recipients::Selected(selector) => self.selects(selector, id),
            Recipients::Namespace(name, selector) => {
                self.label(id, NAMESPACE_LABEL).is_none_or(|value| value == Some(name))
                    && selector.as_ref().is_none_or(|selector| self.selects(selector, id))
            }
            Recipients::Profile(name) => {
                self.item(id).facts.profiles().iter().any(|&id| self.profile(id).name == *name)
            }
        }
    }

    fn selects(&self, selector: &Selector, id: ItemId) -> bool {
        matches!(self.item(id).facts, Facts::Endpoint { .. } | Facts::UnreadableEndpoint(_))
            && selector.decide(|name| self.label(id, name)) != Some(false)
    }

    /// An endpoint's own label, or else that of the first of its profiles that has one. `None` if that is not known.
    fn label(&self, id: ItemId, name: &str) -> Option<Option<&str>> {
        let (labels, profiles) = match &self.item(id).facts {
            Facts::Endpoint { labels, profiles, .. } => (labels, profiles),
            Facts::UnreadableEndpoint(Some(namespace)) if name == NAMESPACE_LABEL => return Some(Some(namespace)),
            _ => return None,
        };
        let inherited = profiles.iter().filter_map(|&profile| self.profile(profile).item);
        for labels in [Some(labels)].into_iter().chain(inherited.map(|item| self.item(item).facts.named()[0])) {
            if let Some(value) = labels?.get(name) {
                return Some(Some(value));
            }
        }
        Some(None)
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
        let facts: &[Fact<'_>] = match query {
            KeyQuery::Selected(selector) => return self.selector_anchors(selector, None),
            KeyQuery::AnyOf(parts) => return parts.iter().flat_map(|part| self.query_anchors(part)).collect(),
            KeyQuery::Port(name) => &[Fact::HasPort(name), Fact::IsUnreadable],
            KeyQuery::Service(name) => &[Fact::BelongsToService(name), Fact::BelongsToService(namespace_of(name))],
            KeyQuery::Common => &[Fact::IsCommon],
            KeyQuery::Nodes => &[Fact::IsNode],
            KeyQuery::AllSlices => &[Fact::IsSlice],
            KeyQuery::AllProfileLabels => &[Fact::IsProfileLabels],
            KeyQuery::Everything => &[Fact::Exists],
        };
        facts.iter().map(|&fact| self.terms.of(fact)).collect()
    }

    pub(super) fn target_anchors(&self, target: &Recipients, host_endpoints: &RoaringBitmap) -> Vec<Term> {
        let facts: &[Fact<'_>] = match target {
            Recipients::Selected(selector) => return self.selector_anchors(selector, Some(host_endpoints)),
            Recipients::EveryHost => &[],
            Recipients::Namespace(name, _) => &[Fact::LabelIs(NAMESPACE_LABEL, name), Fact::IsUnreadable],
            Recipients::Profile(name) => &[Fact::NamesProfile(name)],
        };
        facts.iter().map(|&fact| self.terms.of(fact)).collect()
    }

    /// Where there is a choice, it takes the anchors that the fewest items have, of all items or of those `among`.
    fn selector_anchors(&self, selector: &Selector, among: Option<&RoaringBitmap>) -> Vec<Term> {
        let anchors = self.node_anchors(selector, among);
        let mut anchors = anchors.unwrap_or_else(|| vec![self.terms.of(Fact::IsEndpoint)]);
        anchors.push(self.terms.of(Fact::IsUnreadable));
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
            Selector::And(nodes) => (nodes.iter().rev().filter_map(|node| self.node_anchors(node, among)))
                .min_by_key(|anchors| anchors.iter().map(|&term| self.estimate(term, among)).sum::<u64>()),
        }
    }

    /// About how many items have or inherit a term.
    fn estimate(&self, term: Term, among: Option<&RoaringBitmap>) -> u64 {
        let count = |term| self.items_by_term.count(term, among);
        let profiles = self.profiles_by_term.count(term, None);
        let sample = self.profiles_by_term.ids(term).take(SAMPLED_PROFILES as usize);
        let found: u64 = sample.map(|id| count(self.profile(id).named)).sum();
        count(term) + found * profiles / profiles.clamp(1, SAMPLED_PROFILES)
    }
}

fn namespace_of(service: &str) -> &str {
    service.split_once('/').map_or(service, |(namespace, _)| namespace)
}
