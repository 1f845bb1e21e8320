//! Puts items that changed, or whose profiles did, in the groups that they now belong to.

use roaring::RoaringBitmap;

use super::{
    Index,
    catalog::{GroupId, GroupIds, ItemId},
    filing::AffectedItems,
    groups::GroupKind,
    run::KeyValue,
};
use crate::{meaning::Facts, needs::KeyQuery};

impl<R: KeyValue> Index<R> {
    pub(super) fn regroup(&mut self, affected: &AffectedItems) {
        let mut stopped = RoaringBitmap::new();
        for item in &affected.changed {
            self.regroup_item(item, None, &mut stopped);
        }
        let testing = self.answers_by_name.any(affected.labels.iter().copied());
        if !testing.is_empty() {
            for item in &affected.relabelled - &affected.changed {
                self.regroup_item(item, Some(&testing), &mut stopped);
            }
        }
        if affected.has_unreadable {
            for group in self.groups_with_unreadable(&affected.changed) {
                self.follow_unreadable(group);
            }
        }
        self.replace_with_widest(&stopped);
    }

    /// Decides on all groups, or on those `among`. Adds to `stopped` each group that turns out to have outgrown a limit.
    fn regroup_item(&mut self, id: ItemId, among: Option<&RoaringBitmap>, stopped: &mut RoaringBitmap) {
        let is_open = |group: GroupId| among.is_none_or(|among| among.contains(group));
        let mut groups = RoaringBitmap::new();
        let mut due = Vec::new();
        for search_id in self.catalog.questions_about(id, &self.searches_by_anchor) {
            let search = &mut self.searches[search_id as usize];
            if !is_open(search.group) {
                continue;
            }
            if !groups.contains(search.group) {
                self.tries += 1;
                if self.catalog.answers(&search.part, id) {
                    groups.insert(search.group);
                }
            }
            search.tries_left -= 1;
            if search.tries_left == 0 {
                due.push((search_id, search.group));
            }
        }
        let item = self.catalog.item(id);
        groups.extend(self.rulesets.get(&id).and_then(|ruleset| ruleset.group));
        if let Facts::ProfileLabels(profile, _) = item.facts {
            groups.extend(self.catalog.profile(profile).named_in.keys());
        }
        let mut left = GroupIds::new();
        let mut found = groups.into_iter().peekable();
        let mut joined = GroupIds::new();
        for &old in &item.groups {
            joined.extend(std::iter::from_fn(|| found.next_if(|&new| new < old)));
            left.extend((found.next_if_eq(&old).is_none() && is_open(old)).then_some(old));
        }
        joined.extend(found);
        self.leave(id, left);
        self.join(id, joined);

        for (search, group) in due {
            if !stopped.contains(group) && !self.replan(search) {
                self.stop_searches(group);
                stopped.insert(group);
            }
        }
    }

    /// Those that had an unreadable member before the change, and those that one of the `changed` items gives one.
    fn groups_with_unreadable(&self, changed: &RoaringBitmap) -> RoaringBitmap {
        let all_labels = self.answers.get(&KeyQuery::AllProfileLabels);
        let mut groups = all_labels.map(|&group| self.group(group).users.clone()).unwrap_or_default();
        let items = changed.iter().map(|id| self.catalog.item(id));
        groups
            .extend(items.filter(|item| matches!(item.facts, Facts::UnreadableEndpoint(_))).flat_map(|it| &it.groups));
        groups
    }

    /// A stopped group is out of date, so it cannot linger.
    fn replace_with_widest(&mut self, stopped: &RoaringBitmap) {
        for id in stopped {
            for user in self.group(id).users.clone() {
                self.set_needs(user, None);
            }
        }
        for id in stopped {
            self.take_away(id, &self.group(id).holders.all().clone());
        }
    }

    /// Takes an item out of every group that it is in for a query's sake.
    pub(super) fn leave_answers(&mut self, item: ItemId) {
        let mut groups = self.catalog.item(item).groups.clone();
        groups.retain(|group| matches!(self.group(*group).kind, GroupKind::Answer(_)));
        self.leave(item, groups);
    }
}
