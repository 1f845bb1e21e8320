//! What the history keeps of one flow.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serval_calico::Protocol;
use serval_flows::{Decider, Decision, FlowBreadth, FlowDirection, FlowKey, FlowOwner, FlowTally, PolicyOutcome};

pub type Rows = BTreeMap<FlowKey, Row>;

/// Its times are running time.
#[derive(Debug, Clone)]
pub struct Row {
    pub tally: FlowTally,
    pub owner: Option<Arc<FlowOwner>>,
    pub decision: Option<Arc<Decision>>,
    /// One of its connections has stayed open from one reading to another.
    pub has_lasted: bool,
    /// Only a denied flow whose connections used to succeed has one.
    pub interruption: Option<Box<Interruption>>,
}

/// A time in which connections that used to succeed are denied.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Interruption {
    pub since: u64,
    /// The last reading with a denial.
    pub denied: u64,
    /// A connection has succeeded since then.
    pub is_mended: bool,
    /// Whether they were a regular's, and not those of a scanner or a passer-by.
    pub is_signal: bool,
}

/// What a host sends needs no answer to be of use, unless it is TCP.
pub fn is_one_way(key: &FlowKey) -> bool {
    key.allowed && key.direction == FlowDirection::Out && key.protocol != Protocol::TCP
}

impl Row {
    /// Whether somebody took up one of its connections.
    pub fn is_answered(&self, key: &FlowKey) -> bool {
        let is_taken_up = self.tally.answered > 0 || self.tally.was_open || self.has_lasted;
        key.allowed && is_taken_up && matches!(key.breadth, FlowBreadth::Single | FlowBreadth::Merged)
    }

    pub fn has_succeeded(&self, key: &FlowKey) -> bool {
        self.is_answered(key) || is_one_way(key) && key.breadth != FlowBreadth::Scan
    }

    /// The later of the two has the say on the decision and the owner.
    pub fn absorb(&mut self, mut other: Self) {
        if other.tally.last >= self.tally.last {
            std::mem::swap(self, &mut other);
        }
        self.tally.add(&other.tally);
        self.owner = self.owner.take().or(other.owner);
        // A connection that outlives its break-glass has no known decision, and must not pass for an ordinary one.
        let had_break_glass = other.decision.as_ref().is_some_and(|it| it.decider == Decider::BreakGlass);
        let later = self.decision.take().filter(|it| !had_break_glass || it.outcome == PolicyOutcome::Allowed);
        self.decision = later.or(other.decision);
        self.has_lasted |= other.has_lasted;
        let both = [self.interruption.take(), other.interruption].into_iter().flatten();
        self.interruption = both.max_by_key(|it| (it.is_signal, it.denied));
    }

    pub fn add_to(self, rows: &mut Rows, key: FlowKey) {
        match rows.entry(key) {
            Entry::Occupied(mut known) => known.get_mut().absorb(self),
            Entry::Vacant(place) => _ = place.insert(self),
        }
    }
}

#[test]
fn only_an_allow_takes_the_place_of_a_break_glass() {
    let row = |last, outcome, decider| Row {
        tally: FlowTally { last, ..FlowTally::default() },
        owner: None,
        decision: Some(Decision { outcome, decider }.into()),
        has_lasted: false,
        interruption: None,
    };
    let mut known = row(1, PolicyOutcome::Allowed, Decider::BreakGlass);
    for (last, outcome, kept) in
        [(2, PolicyOutcome::Unknown, Decider::BreakGlass), (3, PolicyOutcome::Allowed, Decider::Failsafe)]
    {
        known.absorb(row(last, outcome, Decider::Failsafe));
        assert_eq!(known.decision.as_ref().unwrap().decider, kept);
    }
}
