//! Starts and stops the searches for the queries in use, within the limits on work and memory.

use std::sync::Arc;

use hashbrown::HashSet;
use roaring::RoaringBitmap;
use serval_calico::Selector;

use super::{
    Index,
    catalog::GroupId,
    footprint::{answer_bytes, search_bytes},
    groups::{ActiveQuery, GroupKind, QuerySearch, SearchId},
    run::KeyValue,
    terms::{Fact, Term, union},
};
use crate::{
    limits::{MAX_WORK_PER_POLICY, MIN_ENDPOINTS_CHARGED},
    needs::KeyQuery,
};

/// Recording a match takes about as long as this many tests.
const WORK_PER_MATCH: u64 = 3;

/// Searches that start together are planned again over this many changes, and not all in one.
const REPLANNING_SPREAD: u64 = 32;

/// What stands in for any queries that would pass a limit.
const WIDEST: [KeyQuery; 2] = [KeyQuery::Selected(Selector::All), KeyQuery::AllSlices];

/// A search that has yet to start, and the items that it must be tried on.
type SearchPlan = (QuerySearch, RoaringBitmap);

impl<R: KeyValue> Index<R> {
    /// The group that answers a query to which no limit applies. It is made if need be.
    pub(super) fn answer(&mut self, query: &KeyQuery) -> GroupId {
        self.answers.get(query).copied().unwrap_or_else(|| {
            let query = Arc::new(query.clone());
            self.start_searches(&query, vec![self.plan(&query)])
        })
    }

    /// Makes a group of rules need the answers to these queries, or with `None` the widest answers, and no others.
    pub(super) fn set_needs(&mut self, id: GroupId, queries: Option<&[Arc<KeyQuery>]>) {
        let answers = queries.and_then(|queries| self.answer_within_limits(queries));
        if answers.is_some() {
            self.widened.remove(id);
        } else {
            self.widened.insert(id);
        }
        let needs = answers.unwrap_or_else(|| WIDEST.iter().map(|query| self.answer(query)).collect());
        self.replace_needs(id, needs);
    }

    fn answer_within_limits(&mut self, queries: &[Arc<KeyQuery>]) -> Option<RoaringBitmap> {
        let mut groups = RoaringBitmap::new();
        let mut missing = Vec::new();
        let mut seen = HashSet::new();
        for query in queries {
            match self.answers.get(query) {
                Some(&group) => _ = groups.insert(group),
                None => missing.extend(seen.insert(query).then_some(query)),
            }
        }
        self.catalog.learn_names(missing.iter().flat_map(|query| query.names()));

        let mut work_left = self.work_allowed(0);
        let mut bytes_left = self.max_selector_bytes.saturating_sub(self.selector_bytes());
        let mut planned = Vec::new();
        for query in missing {
            let mut plans = Vec::new();
            for plan in query.parts().iter().map(|part| self.plan(part)) {
                work_left = work_left.checked_sub(plan.0.work)?;
                plans.push(plan);
            }
            if query.is_limited() {
                let candidates = union(plans.iter().map(|(_, candidates)| candidates)).len();
                bytes_left =
                    bytes_left.checked_sub(answer_bytes(plans.iter().map(|(search, _)| search), candidates))?;
            }
            planned.push((query, plans));
        }
        groups.extend(planned.into_iter().map(|(query, plans)| self.start_searches(query, plans)));
        Some(groups)
    }

    /// The most work for new searches, if searches with this much work make way for them.
    fn work_allowed(&self, freed: u64) -> u64 {
        MAX_WORK_PER_POLICY.min(self.max_work.saturating_sub(self.work - freed))
    }

    /// Chooses anchors for a part of a query.
    fn plan(&self, part: &Arc<KeyQuery>) -> SearchPlan {
        let anchors = self.catalog.query_anchors(part);
        let candidates = self.catalog.candidates(&anchors);
        // Finding the candidates visits profiles, even those that no endpoint names.
        let profiles = self.catalog.profiles_by_term.any(anchors.iter().copied());
        let charged = candidates.len().max(profiles.len()).max(MIN_ENDPOINTS_CHARGED);
        let tests = if let KeyQuery::Selected(selector) = &**part { selector.tests() } else { 1 };
        let work = if part.is_limited() { charged * (tests + WORK_PER_MATCH) } else { 0 };
        let tries_left = (charged / 2).max(anchors.len() as u64);
        (QuerySearch { part: part.clone(), group: 0, anchors, work, members: 0, tries_left }, candidates)
    }

    fn start_searches(&mut self, query: &Arc<KeyQuery>, plans: Vec<SearchPlan>) -> GroupId {
        let mut members = RoaringBitmap::new();
        for (search, candidates) in &plans {
            let untried = candidates - &members;
            self.tries += untried.len();
            members |= RoaringBitmap::from_iter(untried.iter().filter(|&id| self.catalog.answers(&search.part, id)));
        }
        let active = |searches| GroupKind::Answer(ActiveQuery { query: query.clone(), searches });
        let group = self.add_group(active(Default::default()), members);
        let members = self.group(group).members.len();
        let searches =
            plans.into_iter().map(|(search, _)| self.file_search(QuerySearch { group, members, ..search })).collect();
        self.group_mut(group).kind = active(searches);
        self.answers.insert(query.clone(), group);
        let names = query.names();
        self.catalog.keep_names(&names);
        self.answers_by_name.insert(&self.terms_of(&names), group);
        self.follow_unreadable(group);
        group
    }

    /// The group gets no more members. This does nothing to a group that is stopped already.
    pub(super) fn stop_searches(&mut self, group: GroupId) {
        let GroupKind::Answer(active) = &mut self.group_mut(group).kind else { return };
        let (query, searches) = (active.query.clone(), std::mem::take(&mut active.searches));
        if searches.is_empty() {
            return;
        }
        for id in searches {
            let search = self.searches.remove(id as usize);
            self.searches_by_anchor.remove(&search.anchors, id);
            self.footprint.searches -= search_bytes(&search);
            self.work -= search.work;
        }
        self.answers.remove(&query);
        let names = query.names();
        self.catalog.release_names(&names);
        self.answers_by_name.remove(&self.terms_of(&names), group);
    }

    fn file_search(&mut self, mut search: QuerySearch) -> SearchId {
        let id = self.searches.vacant_key() as SearchId;
        search.tries_left += u64::from(id) % REPLANNING_SPREAD;
        self.searches_by_anchor.insert(&search.anchors, id);
        self.footprint.searches += search_bytes(&search);
        self.work += search.work;
        self.searches.insert(search) as SearchId
    }

    fn terms_of(&self, names: &[&str]) -> Vec<Term> {
        names.iter().map(|name| self.catalog.terms.of(Fact::HasLabel(name))).collect()
    }

    /// Plans a search again, because the endpoints that it must be tried on can multiply. Returns false, and changes
    /// nothing, if it has outgrown a limit.
    pub(super) fn replan(&mut self, id: SearchId) -> bool {
        let old = &self.searches[id as usize];
        let members = self.group(old.group).members.len();
        let new = QuerySearch { group: old.group, members, ..self.plan(&old.part).0 };
        let works_more = new.work > old.work;
        let takes_more = works_more || new.members > old.members && old.part.is_limited();
        if works_more && new.work > self.work_allowed(old.work)
            || takes_more && self.selector_bytes() > self.max_selector_bytes
        {
            return false;
        }
        if new.anchors != old.anchors {
            self.searches_by_anchor.remove(&old.anchors, id);
            self.searches_by_anchor.insert(&new.anchors, id);
        }
        self.footprint.searches = self.footprint.searches + search_bytes(&new) - search_bytes(old);
        self.work = self.work + new.work - old.work;
        self.searches[id as usize] = new;
        true
    }

    /// An unreadable endpoint may name any profile, so a group that has one needs the labels of all.
    pub(super) fn follow_unreadable(&mut self, id: GroupId) {
        let unreadable = self.catalog.terms.of(Fact::IsUnreadable);
        let has_one = self.catalog.items_by_term.count(unreadable, Some(&self.group(id).members)) > 0;
        let needs = has_one.then(|| self.answer(&KeyQuery::AllProfileLabels)).into_iter().collect();
        self.replace_needs(id, needs);
    }
}
