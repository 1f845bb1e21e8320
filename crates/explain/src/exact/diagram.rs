//! The decision diagram that holds every set of connections.
//!
//! A set tests one field after another. For each field it is a step function, from the field's value to a set over the
//! later fields. That function is a binary tree of *cuts*, whose root is the number with the most trailing zeros between
//! its first and its last step. So a function has one tree, and equal sets are one node. An address takes two or three
//! nodes in either IP version, and a set that differs from another by a few addresses shares nearly all of its nodes.

use std::collections::HashSet;

use foldhash::fast::RandomState;

/// A collection of unused nodes is not worth its time below this many.
const FIRST_COLLECTION: usize = 1 << 20;
const MAX_REMEMBERED: usize = 1 << 20;
const FIRST_SLOTS: usize = 1 << 12;
const FIELD_SHIFT: u32 = 29;

/// How much the sets of one [space](super::ConnectionSpace) may cost. It is counted, so an answer is the same on every
/// machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AnalysisBudget {
    /// Of work, in all.
    pub steps: u64,
    /// At one time. Each takes about 48 bytes.
    pub nodes: usize,
}

impl Default for AnalysisBudget {
    fn default() -> Self {
        Self { steps: 150_000_000, nodes: 8_000_000 }
    }
}

/// The [`AnalysisBudget`] does not cover an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the policies are too complex to judge")]
pub struct TooComplex;

/// The greatest is tested first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Field {
    Source = 1,
    Destination,
    SourcePort,
    /// The destination's port, or the type of ICMP and then its code.
    Port,
    /// Whether it is IPv6, and then the protocol.
    Kind,
}

/// A node's field, then its place, and then whether it is negated. It is negated if it has the connection whose fields are
/// all 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct NodeId(u32);

impl NodeId {
    pub(super) const NONE: Self = Self(0);
    pub(super) const ALL: Self = Self(1);

    /// 0 for the two constants, and otherwise the number of its [`Field`].
    fn level(self) -> u32 {
        self.0 >> FIELD_SHIFT
    }

    fn place(self) -> usize {
        (self.0 % (1 << FIELD_SHIFT) / 2) as usize
    }

    pub(super) fn is_constant(self) -> bool {
        self.level() == 0
    }

    /// Whether it tests a field before this one.
    pub(super) fn is_above(self, field: Field) -> bool {
        self.level() > field as u32
    }

    pub(super) fn negated(self) -> Self {
        Self(self.0 ^ 1)
    }

    fn negated_with(self, other: Self) -> Self {
        Self(self.0 ^ (other.0 & 1))
    }
}

#[derive(Clone, Copy)]
struct Node {
    cut: u128,
    /// For the values under the cut, and for the others.
    low: NodeId,
    high: NodeId,
    /// What the least and the greatest value lead to.
    first: NodeId,
    last: NodeId,
}

pub(super) struct Diagram {
    /// The first stands for the constants.
    nodes: Vec<Node>,
    /// How many sets hold each node.
    holders: Vec<u32>,
    vacant: Vec<u32>,
    /// Finds a node by its content. It is an open-addressed table, at most half full.
    slots: Vec<NodeId>,
    /// Two nodes and their intersection. A new entry replaces whichever has its place.
    remembered: Vec<[NodeId; 3]>,
    collect_at: usize,
    pub(super) budget: AnalysisBudget,
    pub(super) steps: u64,
    /// No operation starts or goes on past this many steps.
    pub(super) step_limit: u64,
    pub(super) has_failed: bool,
}

/// The number with the most trailing zeros from `first` to `last`. `first` is not 0.
fn roundest(first: u128, last: u128) -> u128 {
    let zeros = ((first - 1) ^ last).ilog2();
    last >> zeros << zeros
}

fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ 0x243f_6a88_85a3_08d3) * u128::from(b ^ 0x9e37_79b9_7f4a_7c15);
    (product >> 64) as u64 ^ product as u64
}

fn hash(cut: u128, low: NodeId, high: NodeId) -> usize {
    mix(mix((cut >> 64) as u64, cut as u64), u64::from(low.0) << 32 | u64::from(high.0)) as usize
}

impl Diagram {
    pub(super) fn new(mut budget: AnalysisBudget) -> Self {
        budget.nodes = budget.nodes.min((1 << (FIELD_SHIFT - 1)) - 1);
        let none = NodeId::NONE;
        Self {
            nodes: vec![Node { cut: 0, low: none, high: none, first: none, last: none }],
            holders: vec![0],
            vacant: Vec::new(),
            slots: vec![none; FIRST_SLOTS],
            remembered: vec![[none; 3]; FIRST_SLOTS],
            collect_at: FIRST_COLLECTION.min(budget.nodes / 2),
            budget,
            steps: 0,
            step_limit: budget.steps,
            has_failed: false,
        }
    }

    pub(super) fn hold(&mut self, id: NodeId) {
        self.holders[id.place()] += 1;
    }

    pub(super) fn release(&mut self, id: NodeId) {
        self.holders[id.place()] -= 1;
    }

    pub(super) fn spend(&mut self, steps: u64) -> Result<(), TooComplex> {
        if self.steps >= self.step_limit {
            return self.fail();
        }
        self.steps += steps;
        Ok(())
    }

    fn fail<T>(&mut self) -> Result<T, TooComplex> {
        self.has_failed = true;
        Err(TooComplex)
    }

    pub(super) fn intersect(&mut self, a: NodeId, b: NodeId) -> Result<NodeId, TooComplex> {
        self.with_room(|diagram| diagram.and(a, b))
    }

    /// Each step has its first value, and a set over later fields. They are in order, and the first starts at 0.
    pub(super) fn build(&mut self, field: Field, steps: &[(u128, NodeId)]) -> Result<NodeId, TooComplex> {
        self.with_room(|diagram| diagram.tree(field as u32, steps[0].1, &steps[1..]))
    }

    /// The sets under a node's cut and from there on.
    pub(super) fn halves(&self, id: NodeId) -> [NodeId; 2] {
        let Node { low, high, .. } = self.node(id);
        [low, high]
    }

    /// A node like this one, of halves that have no other cuts in its field than its own have.
    pub(super) fn rejoin(&mut self, id: NodeId, [low, high]: [NodeId; 2]) -> Result<NodeId, TooComplex> {
        self.spend(1)?;
        self.with_room(|diagram| diagram.join(id.level(), diagram.node(id).cut, low, high))
    }

    /// Whether a set has more nodes than this.
    pub(super) fn is_larger(&self, id: NodeId, nodes: usize) -> bool {
        let (mut seen, mut waiting) = (HashSet::<_, RandomState>::default(), vec![id]);
        while let Some(id) = waiting.pop().filter(|_| seen.len() <= nodes) {
            if !id.is_constant() && seen.insert(id.place()) {
                waiting.extend(self.halves(id));
            }
        }
        seen.len() > nodes
    }

    /// The steps that would [build](Self::build) it, of which no two neighbours are alike. It tests no earlier field.
    pub(super) fn steps_of(&self, id: NodeId, field: Field) -> Vec<(u128, NodeId)> {
        let (mut steps, mut waiting) = (Vec::<(u128, NodeId)>::new(), vec![(0, id)]);
        while let Some((start, id)) = waiting.pop() {
            if id.level() == field as u32 {
                let Node { cut, low, high, .. } = self.node(id);
                waiting.extend([(cut, high), (start, low)]);
            } else if steps.last().is_none_or(|(_, before)| *before != id) {
                steps.push((start, id));
            }
        }
        steps
    }

    /// What one value of a field leads to. It tests no earlier field.
    pub(super) fn follow(&self, mut id: NodeId, field: Field, value: u128) -> NodeId {
        while id.level() == field as u32 {
            let Node { cut, low, high, .. } = self.node(id);
            id = if value < cut { low } else { high };
        }
        id
    }

    fn node(&self, id: NodeId) -> Node {
        let Node { cut, low, high, first, last } = self.nodes[id.place()];
        Node {
            cut,
            low: low.negated_with(id),
            high: high.negated_with(id),
            first: first.negated_with(id),
            last: last.negated_with(id),
        }
    }

    /// A set that does not test the field of `level` looks like a node with no cut.
    fn node_at(&self, id: NodeId, level: u32) -> Node {
        if id.level() == level { self.node(id) } else { Node { cut: 0, low: id, high: id, first: id, last: id } }
    }

    /// Its depth is at most the number of bits in a connection.
    fn and(&mut self, a: NodeId, b: NodeId) -> Result<NodeId, TooComplex> {
        let (lesser, greater) = if a.0 < b.0 { (a, b) } else { (b, a) };
        if lesser == NodeId::ALL || lesser == greater {
            return Ok(greater);
        }
        if lesser == NodeId::NONE || lesser == greater.negated() {
            return Ok(NodeId::NONE);
        }
        self.spend(1)?;
        let hash = mix(lesser.0.into(), greater.0.into()) as usize;
        let known = self.remembered[hash & (self.remembered.len() - 1)];
        if known[0] == lesser && known[1] == greater {
            return Ok(known[2]);
        }
        let level = greater.level();
        let (one, other) = (self.node_at(lesser, level), self.node(greater));
        let cut = if one.cut == 0 { other.cut } else { roundest(one.cut.min(other.cut), one.cut.max(other.cut)) };
        // A tree whose root is another cut lies wholly on one side.
        let halves = |id, node: Node| match node.cut {
            own if own == cut => (node.low, node.high),
            own if own < cut => (id, node.last),
            _ => (node.first, id),
        };
        let (one, other) = (halves(lesser, one), halves(greater, other));
        let low = self.and(one.0, other.0)?;
        let high = self.and(one.1, other.1)?;
        let both = self.join(level, cut, low, high)?;
        let place = hash & (self.remembered.len() - 1);
        self.remembered[place] = [lesser, greater, both];
        Ok(both)
    }

    /// `before` is for the values under the first of `steps`.
    fn tree(&mut self, level: u32, before: NodeId, steps: &[(u128, NodeId)]) -> Result<NodeId, TooComplex> {
        let (Some(first), Some(last)) = (steps.first(), steps.last()) else { return Ok(before) };
        self.spend(1)?;
        let cut = roundest(first.0, last.0);
        let under = steps.partition_point(|(start, _)| *start < cut);
        let up_to = under + usize::from(steps[under].0 == cut);
        let low = self.tree(level, before, &steps[..under])?;
        let high = self.tree(level, steps[up_to - 1].1, &steps[up_to..])?;
        self.join(level, cut, low, high)
    }

    fn join(&mut self, level: u32, cut: u128, low: NodeId, high: NodeId) -> Result<NodeId, TooComplex> {
        let (under, over) = (self.node_at(low, level), self.node_at(high, level));
        if under.last == over.first && (under.cut == 0 || over.cut == 0) {
            return Ok(if under.cut == 0 { high } else { low });
        }
        let node = Node {
            cut,
            low: low.negated_with(low),
            high: high.negated_with(low),
            first: under.first.negated_with(low),
            last: over.last.negated_with(low),
        };
        Ok(self.intern(level, node)?.negated_with(low))
    }

    fn len(&self) -> usize {
        self.nodes.len() - self.vacant.len()
    }

    /// The slot that has this node, or else the empty one where it belongs.
    fn slot_of(&self, level: u32, node: &Node) -> usize {
        let mask = self.slots.len() - 1;
        let mut slot = hash(node.cut, node.low, node.high) & mask;
        loop {
            let id = self.slots[slot];
            let is_it = |other: &Node| other.low == node.low && other.high == node.high && other.cut == node.cut;
            if id == NodeId::NONE || id.level() == level && is_it(&self.nodes[id.place()]) {
                return slot;
            }
            slot = (slot + 1) & mask;
        }
    }

    fn intern(&mut self, level: u32, node: Node) -> Result<NodeId, TooComplex> {
        let slot = self.slot_of(level, &node);
        if self.slots[slot] != NodeId::NONE {
            return Ok(self.slots[slot]);
        }
        if self.len() >= self.budget.nodes {
            return self.fail();
        }
        let place = self.vacant.pop().unwrap_or(self.nodes.len() as u32);
        match self.nodes.get_mut(place as usize) {
            Some(vacant) => *vacant = node,
            None => {
                self.nodes.push(node);
                self.holders.push(0);
            }
        }
        let id = NodeId(level << FIELD_SHIFT | place << 1);
        self.slots[slot] = id;
        if self.len() * 2 > self.slots.len() {
            self.refill(self.slots.len() * 2, |_| true);
        }
        Ok(id)
    }

    /// Makes the table anew, and vacates the nodes that are not to be kept.
    fn refill(&mut self, slots: usize, keeps: impl Fn(NodeId) -> bool) {
        let before = std::mem::replace(&mut self.slots, vec![NodeId::NONE; slots]);
        for id in before.into_iter().filter(|id| *id != NodeId::NONE) {
            if keeps(id) {
                // No node is there twice, so none has to be compared.
                let Node { cut, low, high, .. } = self.nodes[id.place()];
                let mut slot = hash(cut, low, high) & (slots - 1);
                while self.slots[slot] != NodeId::NONE {
                    slot = (slot + 1) & (slots - 1);
                }
                self.slots[slot] = id;
            } else {
                self.vacant.push(id.place() as u32);
            }
        }
        self.remembered = vec![[NodeId::NONE; 3]; slots.min(MAX_REMEMBERED)];
    }

    /// An operation that runs out of nodes is tried once more, without the unused ones.
    fn with_room(&mut self, operation: impl Fn(&mut Self) -> Result<NodeId, TooComplex>) -> Result<NodeId, TooComplex> {
        if self.len() >= self.collect_at {
            self.collect()?;
        }
        let had_failed = self.has_failed;
        operation(self).or_else(|TooComplex| {
            self.collect()?;
            self.has_failed = had_failed;
            operation(self)
        })
    }

    /// It runs only between operations, when each node that is needed is under one that a set holds.
    fn collect(&mut self) -> Result<(), TooComplex> {
        self.spend(self.nodes.len() as u64 / 2)?;
        let mut is_used = vec![false; self.nodes.len()];
        let mut waiting = Vec::from_iter((0..self.nodes.len()).filter(|place| self.holders[*place] > 0));
        while let Some(place) = waiting.pop() {
            if !std::mem::replace(&mut is_used[place], true) {
                waiting.extend([self.nodes[place].low.place(), self.nodes[place].high.place()]);
            }
        }
        self.refill(self.slots.len(), |id| is_used[id.place()]);
        // Nodes that are made together then lie together.
        self.vacant.sort_unstable_by(|a, b| b.cmp(a));
        let halfway = self.len().midpoint(self.budget.nodes);
        self.collect_at = (self.len() * 3).max(FIRST_COLLECTION).min(halfway);
        Ok(())
    }
}
