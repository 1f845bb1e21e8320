//! Keeps the answers to the queries in use up to date, within the limits on work.

use std::sync::Arc;

use hashbrown::HashSet;
use roaring::RoaringBitmap;
use serval_calico::Selector;

use super::{
    Index,
    catalog::{GroupId, ItemId},
    groups::{ActiveQuery, GroupKind},
    run::KeyValue,
};
use crate::{
    limits::{MAX_WORK_PER_POLICY, MIN_ENDPOINTS_CHARGED},
    meaning::Facts,
    needs::KeyQuery,
};

/// Recording a match takes about as long as this many tests.
const WORK_PER_MATCH: u64 = 3;

/// What stands in for any queries that would take too much work.
const WIDEST: [KeyQuery; 2] = [KeyQuery::Selected(Selector::All), KeyQuery::AllSlices];

impl<R: KeyValue> Index<R> {
    /// The group that answers a query. It is made if need be, whatever work that takes.
    pub(super) fn answer(&mut self, query: &KeyQuery) -> GroupId {
        self.answers.get(query).copied().unwrap_or_else(|| {
            let (search, candidates) = self.plan(Arc::new(query.clone()));
            self.start_search(search, &candidates)
        })
    }

    /// Makes a group of rules need the answers to these queries, or with `None` the widest answers, and no others.
    pub(super) fn set_needs(&mut self, id: GroupId, queries: Option<&[KeyQuery]>) {
        let answers = queries.and_then(|queries| self.answer_within_limits(queries));
        let too_much_work = answers.is_none();
        let new = answers.unwrap_or_else(|| WIDEST.iter().map(|query| self.answer(query)).collect());
        let old = self.needs(id);
        let hosts = self.group(id).holders.all().clone();
        for group in &new - &old {
            self.hold(group, &hosts);
        }
        for group in &old - &new {
            self.let_go(group, &hosts);
        }
        if let GroupKind::Rules { item, .. } = self.group(id).kind {
            self.group_mut(id).kind = GroupKind::Rules { item, needs: new, too_much_work };
        }
    }

    fn answer_within_limits(&mut self, queries: &[KeyQuery]) -> Option<RoaringBitmap> {
        let mut allowed = MAX_WORK_PER_POLICY.min(self.max_work.saturating_sub(self.work));
        let mut groups = RoaringBitmap::new();
        let mut plans = Vec::new();
        let mut seen = HashSet::new();
        for query in queries.iter().filter(|&query| seen.insert(query)) {
            if let Some(&group) = self.answers.get(query) {
                groups.insert(group);
            } else {
                let (search, candidates) = self.plan(Arc::new(query.clone()));
                allowed = allowed.checked_sub(search.work)?;
                plans.push((search, candidates));
            }
        }
        groups.extend(plans.into_iter().map(|(search, candidates)| self.start_search(search, &candidates)));
        Some(groups)
    }

    /// Chooses anchors for a query, and returns the items that it must be tried on.
    fn plan(&self, query: Arc<KeyQuery>) -> (ActiveQuery, RoaringBitmap) {
        let anchors = self.catalog.query_anchors(&query);
        let candidates = self.catalog.candidates(&anchors);
        // Finding the candidates visits profiles, even those that no endpoint names.
        let profiles = self.catalog.profiles_by_term.any(anchors.iter().copied());
        let charged = candidates.len().max(profiles.len()).max(MIN_ENDPOINTS_CHARGED);
        let work = match &*query {
            KeyQuery::Selected(selector) if *selector != Selector::All => charged * (selector.tests() + WORK_PER_MATCH),
            KeyQuery::Port(_) | KeyQuery::Service(_) => charged * (1 + WORK_PER_MATCH),
            // There is one of each of the others, and the fallbacks rely on them.
            _ => 0,
        };
        (ActiveQuery { query, anchors, work, tries_left: charged / 2 }, candidates)
    }

    fn start_search(&mut self, search: ActiveQuery, candidates: &RoaringBitmap) -> GroupId {
        let members = candidates.iter().filter(|&item| self.catalog.answers(&search.query, item)).collect();
        let id = self.add_group(GroupKind::Answer(search), members);
        self.file_search(id);
        id
    }

    fn file_search(&mut self, id: GroupId) {
        if let GroupKind::Answer(search) = &self.groups[id as usize].kind {
            self.answers.insert(search.query.clone(), id);
            self.answers_by_anchor.insert(&search.anchors, id);
            self.work += search.work;
        }
    }

    /// The group gets no more members. This does nothing to a group that is stopped already.
    pub(super) fn stop_search(&mut self, id: GroupId) {
        if let GroupKind::Answer(search) = &self.groups[id as usize].kind
            && self.answers.get(&search.query) == Some(&id)
        {
            self.answers.remove(&search.query);
            self.answers_by_anchor.remove(&search.anchors, id);
            self.work -= search.work;
        }
    }

    /// Puts items that changed, or whose profiles did, in the groups that they now belong to.
    pub(super) fn regroup(&mut self, items: &RoaringBitmap) {
        let mut stopped = RoaringBitmap::new();
        for id in items {
            let tried = self.catalog.questions_about(id, &self.answers_by_anchor);
            let item = self.catalog.item(id);
            let mut groups: Vec<GroupId> = tried.iter().filter(|&group| self.belongs(id, group)).collect();
            groups.extend(self.rulesets.get(&id).and_then(|ruleset| ruleset.group));
            if let Facts::ProfileLabels(profile, _) = item.facts {
                groups.extend(self.catalog.profile(profile).named_in.keys());
            }
            groups.sort_unstable();
            for group in item.groups.clone().into_iter().filter(|group| groups.binary_search(group).is_err()) {
                self.leave(id, group);
            }
            for group in groups {
                self.join(id, group);
            }
            stopped.extend(tried.iter().filter(|&group| !self.count_try(group)));
        }
        if !stopped.is_empty() {
            self.replace_with_widest(&stopped);
        }
    }

    /// Plans a search again from time to time, because the endpoints that it must be tried on can multiply. Returns
    /// false if it has outgrown the limits and was stopped.
    fn count_try(&mut self, id: GroupId) -> bool {
        let GroupKind::Answer(search) = &mut self.group_mut(id).kind else { return true };
        search.tries_left -= 1;
        if search.tries_left > 0 {
            return true;
        }
        let (query, old_work) = (search.query.clone(), search.work);
        self.stop_search(id);
        let (search, _) = self.plan(query);
        let allowed = MAX_WORK_PER_POLICY.min(self.max_work.saturating_sub(self.work));
        let fits = search.work <= allowed.max(old_work);
        if fits {
            self.group_mut(id).kind = GroupKind::Answer(search);
            self.file_search(id);
        }
        fits
    }

    /// A stopped group is out of date, so it cannot linger.
    fn replace_with_widest(&mut self, stopped: &RoaringBitmap) {
        let users = self.groups.iter().filter_map(|(id, group)| match &group.kind {
            GroupKind::Rules { needs, .. } if !needs.is_disjoint(stopped) => Some(id as GroupId),
            _ => None,
        });
        for id in users.collect::<Vec<_>>() {
            self.set_needs(id, None);
        }
        for id in stopped {
            self.take_away(id, &self.group(id).holders.all().clone());
        }
    }

    /// Takes an item out of every group that it is in for a query's sake.
    pub(super) fn leave_answers(&mut self, item: ItemId) {
        for group in self.catalog.item(item).groups.clone() {
            if matches!(self.group(group).kind, GroupKind::Answer(_)) {
                self.leave(item, group);
            }
        }
    }
}
