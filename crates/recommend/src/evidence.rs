//! What speaks for a rule.

use std::{collections::BTreeMap, sync::Arc};

use ipnet::IpNet;
use serval_flows::FlowTally;

use crate::few::Few;

/// When and how much some flows were in use. Ages are in seconds, so no two clocks need agree.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FlowActivity {
    /// The greatest count of any one flow.
    pub(crate) busiest: u64,
    pub(crate) first_age: u64,
    pub(crate) last_age: u64,
    pub(crate) was_open: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct RuleEvidence {
    pub(crate) count: u64,
    /// In seconds since 1970.
    pub(crate) first: u64,
    pub(crate) activity: FlowActivity,
    pub(crate) is_answered: bool,
    pub(crate) has_nodes: bool,
    /// Whether a source has also made a scan.
    pub(crate) has_scanned: bool,
    /// Whether a flow has been denied since it last succeeded.
    pub(crate) is_cut: bool,
    /// Whether every peer is on the internet.
    pub(crate) is_public: bool,
    /// A bit for each label that the role's hosts have in common. It is set if every peer has that label too.
    pub(crate) shared_labels: u64,
    pub(crate) sources: Few<IpNet, 4>,
    /// Those that report it.
    pub(crate) hosts: Few<Arc<str>, 3>,
    pub(crate) peers: Few<Arc<str>, 3>,
    pub(crate) owners: Few<Box<str>, 2>,
    /// Other policies, whose rules allowed it.
    pub(crate) policies: Few<Box<str>, 2>,
}

impl FlowActivity {
    /// `now` is by the clock of the flow's host.
    pub(crate) fn of(tally: &FlowTally, now: u64) -> Self {
        Self {
            busiest: tally.count,
            first_age: now.saturating_sub(tally.first),
            last_age: now.saturating_sub(tally.last),
            was_open: tally.was_open,
        }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.busiest = self.busiest.max(other.busiest);
        self.first_age = self.first_age.max(other.first_age);
        self.last_age = self.last_age.min(other.last_age);
        self.was_open |= other.was_open;
    }

    pub(crate) fn seconds(self) -> u64 {
        self.first_age.saturating_sub(self.last_age)
    }
}

impl RuleEvidence {
    pub(crate) fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.first = self.first.min(other.first);
        self.activity.add(other.activity);
        self.is_answered |= other.is_answered;
        self.has_nodes |= other.has_nodes;
        self.is_public &= other.is_public;
        self.has_scanned |= other.has_scanned;
        self.is_cut |= other.is_cut;
        self.shared_labels &= other.shared_labels;
        self.sources.add(other.sources);
        self.hosts.add(other.hosts);
        self.peers.add(other.peers);
        self.owners.add(other.owners);
        self.policies.add(other.policies);
    }

    pub(crate) fn plus(mut self, other: Self) -> Self {
        self.add(other);
        self
    }

    pub(crate) fn add_to<K: Ord>(self, map: &mut BTreeMap<K, Self>, key: K) {
        match map.get_mut(&key) {
            Some(earlier) => earlier.add(self),
            None => _ = map.insert(key, self),
        }
    }
}
