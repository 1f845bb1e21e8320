//! Keeps track of which policies and profiles apply to which of the attached hosts.

use roaring::RoaringBitmap;

use super::{
    EVERY_HOST, Index,
    catalog::{GroupId, ItemId},
    groups::{GroupKind, Ruleset},
    run::KeyValue,
    terms::Term,
};
use crate::{
    FelixNeeds,
    limits::RETRIES_PER_RELEASE,
    needs::{KeyQuery, Needs, Recipients},
};

impl<R: KeyValue> Index<R> {
    /// Takes an item's new rules. The catalog must be up to date.
    pub(super) fn replace_rules(&mut self, item: ItemId, rules: Option<Needs>) {
        if self.rulesets.get(&item).map(|ruleset| &ruleset.rules) == rules.as_ref() {
            return;
        }
        let old = self.rulesets.remove(&item);
        if let Some(old) = &old {
            self.rulesets_by_anchor.remove(&old.anchors, item);
        }
        let mut hosts = RoaringBitmap::new();
        if let Some(rules) = &rules {
            let anchors = self.catalog.target_anchors(&rules.target, &self.host_endpoints);
            hosts = self.targeted_hosts(&rules.target, &anchors);
            self.rulesets_by_anchor.insert(&anchors, item);
            let group = old.as_ref().and_then(|old| old.group);
            self.rulesets.insert(item, Ruleset { rules: rules.clone(), anchors, group });
        }
        if let Some(Ruleset { rules: old, group: Some(group), .. }) = old {
            // To these hosts the edit is a deletion, so they must not get what the new rules refer to.
            self.take_away(group, &(self.group(group).holders.all() - &hosts));
            if let Some(rules) = rules.filter(|rules| !hosts.is_empty() && rules.queries != old.queries) {
                self.set_needs(group, Some(&rules.queries));
            }
        }
        if !hosts.is_empty() {
            let group = self.rules_group(item);
            self.hold(group, &self.group(group).holders.without_reason(&hosts));
        }
    }

    fn targeted_hosts(&self, target: &Recipients, anchors: &[Term]) -> RoaringBitmap {
        if *target == Recipients::EveryHost {
            return RoaringBitmap::from([EVERY_HOST]);
        }
        let endpoints = self.catalog.candidates(anchors) & &self.host_endpoints;
        let host = |id| self.owners.get(&id).copied().filter(|_| self.catalog.is_targeted(target, id));
        endpoints.iter().filter_map(host).collect()
    }

    /// Works out again what a host needs because of its own keys.
    pub(super) fn retarget_host(&mut self, host: u32) {
        let mut targeting = RoaringBitmap::new();
        let mut needs_everything = self.hosts[host as usize].clients.contains(&FelixNeeds::Everything);
        for &own in self.own_keys(host) {
            needs_everything |= self.catalog.item(own).owner_fallback.is_some();
            let candidates = self.catalog.questions_about(own, &self.rulesets_by_anchor);
            let applies = |ruleset: &ItemId| self.catalog.is_targeted(&self.rulesets[ruleset].rules.target, own);
            targeting.extend(candidates.iter().filter(applies));
        }
        let new: RoaringBitmap = targeting.iter().map(|item| self.rules_group(item)).collect();
        let is_targeting = |&id: &GroupId| {
            matches!(self.group(id).kind, GroupKind::Rules { .. }) && self.group(id).holders.has_reason(host)
        };
        let old: RoaringBitmap = self.hosts[host as usize].groups.iter().filter(is_targeting).collect();
        let mut gained = &new - &old;
        let mut lost = &old - &new;
        if std::mem::replace(&mut self.hosts[host as usize].needs_everything, needs_everything) != needs_everything {
            let changed = if needs_everything { &mut gained } else { &mut lost };
            changed.insert(self.answer(&KeyQuery::Everything));
        }

        let hosts = RoaringBitmap::from([host]);
        for group in gained {
            self.hold(group, &hosts);
        }
        for group in lost {
            self.let_go(group, &hosts);
        }
    }

    /// Other rules may have left room for those that took too much work. Such rules take turns.
    pub(super) fn retry_widened(&mut self) {
        let widened = self.groups.iter().filter_map(|(id, group)| match group.kind {
            GroupKind::Rules { item, too_much_work: true, .. } if !group.holders.all().is_empty() => {
                Some((id as GroupId, item))
            }
            _ => None,
        });
        let mut widened = Vec::from_iter(widened);
        let done = widened.partition_point(|(id, _)| *id <= self.retried);
        widened.rotate_left(done);
        for (id, item) in widened.into_iter().take(RETRIES_PER_RELEASE) {
            let queries = self.rulesets[&item].rules.queries.clone();
            self.set_needs(id, Some(&queries));
            self.retried = id;
        }
    }

    /// The group of a ruleset, which is made if need be.
    fn rules_group(&mut self, item: ItemId) -> GroupId {
        let ruleset = &self.rulesets[&item];
        if let Some(group) = ruleset.group {
            return group;
        }
        let queries = ruleset.rules.queries.clone();
        let kind = GroupKind::Rules { item, needs: RoaringBitmap::new(), too_much_work: false };
        let group = self.add_group(kind, RoaringBitmap::from([item]));
        self.set_needs(group, Some(&queries));
        self.rulesets.entry(item).and_modify(|ruleset| ruleset.group = Some(group));
        group
    }
}
