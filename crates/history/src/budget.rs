//! How many flows of each kind the history keeps, and which it merges when there are more.
//!
//! Each kind has a budget of its own, so no amount of one kind takes room from another.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use ipnet::IpNet;
use serval_flows::{FlowBreadth, FlowDirection, FlowKey, address::is_public};

use crate::{
    row::{Row, Rows},
    summary::{Grouping, summarize},
    timeline::DAY,
};

/// Groups of at least this many flows are merged before any smaller one.
const CROWD: usize = 64;
/// Attempts at one port that were repeated, or are of known peers, are merged only if they have this many sources.
const THRONG: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Budget {
    Answered,
    /// Denied, although they used to succeed.
    Interrupted,
    /// The host opened them, and they were denied or got no answer.
    Own,
    /// Others' attempts that were denied or got no answer.
    PrivateNoise,
    PublicNoise,
}

/// One way to make room.
#[derive(Clone, Copy)]
enum Step {
    /// Merges the groups that have at least so many flows, the largest first.
    Merge(Grouping, usize),
    /// Merges crowds, but leaves out the flows that came more than once or from a known peer. A flood is made of others.
    MergeStrangers(Grouping),
    /// Merges the flows that matter least, whatever they have in common.
    Sweep,
}

/// Of all budgets together.
pub const MAX_ROWS: usize = {
    let [a, b, c, d, e] = Budget::ALL;
    a.rows() + b.rows() + c.rows() + d.rows() + e.rows()
};

impl Budget {
    const ALL: [Self; 5] = [Self::Answered, Self::Interrupted, Self::Own, Self::PrivateNoise, Self::PublicNoise];

    fn of(key: &FlowKey, row: &Row) -> Self {
        match key.direction {
            _ if row.is_answered(key) => Self::Answered,
            _ if row.interruption.is_some() => Self::Interrupted,
            FlowDirection::Out => Self::Own,
            _ if is_public(key.from, key.to) => Self::PublicNoise,
            _ => Self::PrivateNoise,
        }
    }

    /// A fleet of 10,000 clients fits, whether it is let in or not.
    const fn rows(self) -> usize {
        match self {
            Self::Answered => 16_384,
            Self::Interrupted | Self::PrivateNoise => 12_288,
            Self::Own | Self::PublicNoise => 4096,
        }
    }

    /// What loses the least comes first.
    fn steps(self) -> Vec<Step> {
        use Grouping::*;
        let merging =
            |groupings: &[Grouping], least| Vec::from_iter(groupings.iter().map(|it| Step::Merge(*it, least)));
        match self {
            Self::Answered => [
                vec![Step::MergeStrangers(PublicClients)],
                merging(&[PublicClients, PublicServers, EphemeralPorts], CROWD),
                vec![Step::MergeStrangers(PrivateClients)],
                merging(&[PrivateClients, PrivateServers, Ports], CROWD),
                merging(&[EphemeralPorts, PublicClients, PublicServers, PrivateClients, PrivateServers], 2),
            ]
            .concat(),
            Self::Own => [
                merging(&[Ports, PublicServers, PrivateServers], CROWD),
                merging(&[EphemeralPorts, PublicServers, PrivateServers, Ports], 2),
            ]
            .concat(),
            Self::Interrupted | Self::PrivateNoise | Self::PublicNoise => [
                merging(&[Targets], CROWD),
                vec![Step::MergeStrangers(PublicClients), Step::MergeStrangers(PrivateClients)],
                merging(&[PublicClients, PrivateClients], THRONG),
                vec![Step::Sweep],
            ]
            .concat(),
        }
    }
}

/// Brings every kind of flow within its budget. Returns the connections of flows that could not be merged, and are gone.
pub fn enforce(rows: &mut Rows) -> u64 {
    let mut held = [0; Budget::ALL.len()];
    rows.iter().for_each(|(key, row)| held[Budget::of(key, row) as usize] += 1);
    let mut lost = 0u64;
    // A summary of private noise may be public noise, which comes last.
    let mut has_merged = false;
    for budget in Budget::ALL {
        if has_merged || held[budget as usize] > budget.rows() {
            has_merged = true;
            lost = lost.saturating_add(Squeeze::new(rows, budget).run());
        }
    }
    lost
}

/// The work on one budget.
struct Squeeze<'r> {
    rows: &'r mut Rows,
    budget: Budget,
    /// Those whose connections have been answered. It is empty for the budget of those connections.
    known_peers: HashSet<IpNet>,
}

impl<'r> Squeeze<'r> {
    fn new(rows: &'r mut Rows, budget: Budget) -> Self {
        let answered = rows.iter().filter(|(key, row)| budget != Budget::Answered && row.is_answered(key));
        let peers = answered.map(|(key, _)| if key.direction == FlowDirection::Out { key.to } else { key.from });
        Self { known_peers: peers.collect(), rows, budget }
    }

    fn members(&self) -> impl Iterator<Item = (&FlowKey, &Row)> {
        self.rows.iter().filter(|(key, row)| Budget::of(key, row) == self.budget)
    }

    /// How many must go, if any must. It leaves an eighth free, so that the next reading need not do this again.
    fn excess(&self) -> Option<usize> {
        let (held, most) = (self.members().count(), self.budget.rows());
        (held > most).then(|| held - most / 8 * 7)
    }

    fn run(mut self) -> u64 {
        for step in self.budget.steps() {
            let Some(excess) = self.excess() else { return 0 };
            let (grouping, keys, least) = match step {
                Step::Merge(grouping, least) => (grouping, self.members().map(|(key, _)| *key).collect(), least),
                Step::MergeStrangers(grouping) => {
                    let strangers = self.members().filter(|(key, row)| self.merit(key, row) == 0);
                    (grouping, strangers.map(|(key, _)| *key).collect(), CROWD)
                }
                Step::Sweep => (Grouping::Everything, self.least(excess), 2),
            };
            self.merge(grouping, keys, least, excess);
        }
        let evicted = self.excess().map(|excess| self.least(excess)).unwrap_or_default();
        evicted.iter().filter_map(|key| self.rows.remove(key)).fold(0, |sum, row| sum.saturating_add(row.tally.count))
    }

    /// The time by which a flow counts as more recent than it is.
    fn merit(&self, key: &FlowKey, row: &Row) -> u64 {
        match key.breadth {
            FlowBreadth::Single if self.known_peers.contains(&key.from) => 7 * DAY,
            FlowBreadth::Single if row.tally.count > 1 || row.tally.was_open || row.has_lasted => DAY,
            _ => 0,
        }
    }

    /// The keys of the flows that matter least.
    fn least(&self, count: usize) -> Vec<FlowKey> {
        let rank = |(key, row): (&FlowKey, &Row)| (row.tally.last.saturating_add(self.merit(key, row)), *key);
        let mut ranked = Vec::from_iter(self.members().map(rank));
        ranked.sort_unstable();
        ranked.into_iter().take(count).map(|(_, key)| key).collect()
    }

    fn merge(&mut self, grouping: Grouping, keys: Vec<FlowKey>, least: usize, excess: usize) {
        let mut groups = HashMap::<FlowKey, Vec<FlowKey>>::new();
        for key in keys {
            if let Some(group) = grouping.group_of(&key) {
                groups.entry(group).or_default().push(key);
            }
        }
        let mut groups = Vec::from_iter(groups.into_values().filter(|group| group.len() >= least));
        groups.sort_unstable_by_key(|group| (Reverse(group.len()), group[0]));
        let enough = self.rows.len() - excess;
        for group in groups {
            if self.rows.len() > enough {
                grouping.parts(group).iter().for_each(|part| summarize(self.rows, part));
            }
        }
    }
}
