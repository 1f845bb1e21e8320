//! Keeps track of which policies and profiles apply to which of the attached hosts, and of which hosts need the Nodes.

use roaring::RoaringBitmap;
use serval_calico::{Key, value::MAX_VALUE_BYTES};

use super::{
    EVERY_HOST, Index,
    catalog::{GroupId, ItemId},
    footprint::ruleset_bytes,
    groups::{GroupKind, Ruleset},
    run::KeyValue,
    terms::Fact,
};
use crate::{
    FelixNeeds,
    limits::{RETRIES_PER_RELEASE, RETRY_BYTES_PER_RELEASE},
    meaning::Facts,
    needs::{KeyQuery, Needs},
    nodes::{self, NodeSwitch},
    recipients::Recipients,
};

impl<R: KeyValue> Index<R> {
    /// Takes the target of an item whose value has changed. The catalog must be up to date.
    pub(super) fn replace_rules(&mut self, item: ItemId, target: Option<Recipients>) {
        if let Some(old) = self.rulesets.get(&item).filter(|old| Some(&old.target) == target.as_ref()) {
            if let Some(group) = old.group {
                self.read_rules(item, group);
            }
            return;
        }
        let group = self.remove_ruleset(item);
        let hosts = target.map(|target| self.add_ruleset(item, target, group)).unwrap_or_default();
        if let Some(group) = group {
            // To these hosts the edit is a deletion, so they must not get what the new rules refer to.
            self.take_away(group, &(self.group(group).holders.all() - &hosts));
            if !hosts.is_empty() {
                self.read_rules(item, group);
            }
        }
        if !hosts.is_empty() {
            let group = self.rules_group(item);
            self.hold(group, &self.group(group).holders.without_reason(&hosts));
        }
    }

    /// Returns the hosts that it applies to.
    fn add_ruleset(&mut self, item: ItemId, target: Recipients, group: Option<GroupId>) -> RoaringBitmap {
        self.catalog.keep_names(&target.names());
        let anchors = self.catalog.target_anchors(&target, &self.host_endpoints);
        let endpoints = self.catalog.candidates(&anchors) & &self.host_endpoints;
        let mut hosts = RoaringBitmap::from_iter((target == Recipients::EveryHost).then_some(EVERY_HOST));
        self.rulesets_by_anchor.insert(&anchors, item);
        let ruleset = Ruleset { target, anchors, group };
        self.footprint.rulesets += ruleset_bytes(&ruleset);
        self.rulesets.insert(item, ruleset);
        for endpoint in endpoints {
            hosts.extend(self.owners.get(&endpoint).copied().filter(|_| self.applies(item, endpoint)));
        }
        hosts
    }

    /// Returns its group.
    fn remove_ruleset(&mut self, item: ItemId) -> Option<GroupId> {
        let ruleset = self.rulesets.remove(&item)?;
        self.rulesets_by_anchor.remove(&ruleset.anchors, item);
        self.catalog.release_names(&ruleset.target.names());
        self.footprint.rulesets -= ruleset_bytes(&ruleset);
        ruleset.group
    }

    /// Whether a ruleset applies to a HostEndpoint.
    fn applies(&mut self, item: ItemId, endpoint: ItemId) -> bool {
        let Some(Ruleset { target, .. }) = self.rulesets.get_mut(&item) else { return false };
        self.tries += 1;
        let is_targeted = self.catalog.is_targeted(target, endpoint);
        match target {
            Recipients::Namespace(_, unread @ None) if is_targeted => {
                let selector = unread.insert(Recipients::selector_of(self.catalog.item(item).record.value()));
                self.footprint.rulesets += selector.bytes();
                self.catalog.is_targeted(target, endpoint)
            }
            _ => is_targeted,
        }
    }

    /// Works out again what a host needs because of its own keys and its clients.
    pub(super) fn retarget_host(&mut self, host: u32) {
        let mut targeting = RoaringBitmap::new();
        let mut needs_everything = self.hosts[host as usize].clients.contains(&FelixNeeds::Everything);
        for own in self.own_keys(host).to_vec() {
            needs_everything |= self.catalog.item(own).owner_fallback.is_some();
            let candidates = self.catalog.questions_about(own, &self.rulesets_by_anchor);
            targeting.extend(candidates.iter().filter(|&item| self.applies(item, own)));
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
        self.follow_nodes(&hosts);
    }

    /// Call this when a pool or a global setting has changed that says whether Nodes are needed.
    pub(super) fn follow_cluster_switches(&mut self) {
        let switches = self.catalog.items_by_term.ids(self.catalog.terms.of(Fact::IsClusterSwitch));
        let uses = self.merge_switches(switches).over(0);
        if std::mem::replace(&mut self.node_uses, uses) != uses {
            self.follow_nodes(&self.attached.clone());
        }
    }

    fn merge_switches(&self, items: impl Iterator<Item = ItemId>) -> NodeSwitch {
        items.fold(NodeSwitch::default(), |all, item| match self.catalog.item(item).facts {
            Facts::Switch(switch) => all.merge(switch),
            _ => all,
        })
    }

    /// Gives the Nodes to those of the hosts that need them, and lets the others go of them.
    fn follow_nodes(&mut self, hosts: &RoaringBitmap) {
        let needs_nodes = |&host: &u32| {
            let uses = self.merge_switches(self.own_keys(host).iter().copied()).over(self.node_uses);
            self.hosts[host as usize].clients.iter().any(|&felix| nodes::are_needed(felix, uses))
        };
        let needing: RoaringBitmap = hosts.iter().filter(needs_nodes).collect();
        if !needing.is_empty() || self.answers.contains_key(&KeyQuery::Nodes) {
            let group = self.answer(&KeyQuery::Nodes);
            let without_reason = self.group(group).holders.without_reason(hosts);
            self.hold(group, &(&needing & &without_reason));
            self.let_go(group, &(hosts - needing - without_reason));
        }
    }

    /// Other rules may have left room for those that passed a limit. Such rules take turns, and long ones wait longer.
    pub(super) fn retry_widened(&mut self) {
        self.retry_bytes = MAX_VALUE_BYTES.min(self.retry_bytes + RETRY_BYTES_PER_RELEASE);
        let in_turn = self.widened.range(self.retry_from..).chain(self.widened.range(..self.retry_from));
        let held = in_turn.filter(|&id| !self.group(id).holders.all().is_empty());
        for id in Vec::from_iter(held.take(RETRIES_PER_RELEASE)) {
            let GroupKind::Rules { item, .. } = self.group(id).kind else { continue };
            let length = self.catalog.item(item).record.value().len();
            let Some(left) = self.retry_bytes.checked_sub(length) else { return };
            self.retry_bytes = left;
            self.retry_from = id + 1;
            self.read_rules(item, id);
        }
    }

    /// The group of a ruleset, which is made if need be.
    fn rules_group(&mut self, item: ItemId) -> GroupId {
        if let Some(group) = self.rulesets[&item].group {
            return group;
        }
        let group = self.add_group(GroupKind::Rules { item, fallback: None }, RoaringBitmap::from([item]));
        self.read_rules(item, group);
        self.rulesets.entry(item).and_modify(|ruleset| ruleset.group = Some(group));
        group
    }

    fn read_rules(&mut self, item: ItemId, group: GroupId) {
        let record = &self.catalog.item(item).record;
        self.rule_bytes_read += record.value().len() as u64;
        let Needs { queries, fallback } = Needs::of(&Key::parse(record.key()), record.value());
        self.group_mut(group).kind = GroupKind::Rules { item, fallback };
        if fallback.is_some() {
            self.doubted_rules.insert(group);
        } else {
            self.doubted_rules.remove(group);
        }
        self.set_needs(group, Some(&queries));
    }
}
