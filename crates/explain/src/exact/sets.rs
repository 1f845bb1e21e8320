//! Sets of connections, and the space that holds them and counts their cost.

use std::{
    cell::RefCell,
    collections::HashMap,
    hash::{Hash, Hasher},
    ops::RangeInclusive,
    rc::Rc,
};

use foldhash::fast::RandomState;

use super::diagram::{AnalysisBudget, Diagram, Field, NodeId, TooComplex};
use crate::matching::PacketSet;

/// For [`ConnectionSet::placed`]: the nodes from which a set is large, and how many such sets others are compared with.
const LARGE_NODES: usize = 2048;
const MAX_MODELS: usize = 16;

/// Where sets of connections live. Only sets of one space can be combined or compared, so the two analyses of a comparison
/// share one. A clone is the same space.
#[derive(Clone)]
pub struct ConnectionSpace(Rc<RefCell<Diagram>>);

/// Some new connections. However two sets were made, they are equal if they have the same connections. To compare, hash or
/// clone one takes no time.
///
/// An operation that the budget does not cover gives a set that [is too complex](Self::is_too_complex), and so does each
/// whose result depends on such a set.
pub struct ConnectionSet {
    /// `None` if it is too complex.
    node: Option<NodeId>,
    /// `None` unless it holds a node there.
    space: Option<ConnectionSpace>,
}

impl Default for ConnectionSpace {
    fn default() -> Self {
        Self::new(AnalysisBudget::default())
    }
}

impl ConnectionSpace {
    pub fn new(budget: AnalysisBudget) -> Self {
        Self(Rc::new(RefCell::new(Diagram::new(budget))))
    }

    /// How much of the budget's work has been done.
    pub fn steps_taken(&self) -> u64 {
        self.0.borrow().steps
    }

    pub(super) fn spend(&self, steps: u64) -> Result<(), TooComplex> {
        self.0.borrow_mut().spend(steps)
    }

    /// Whether an operation has passed the budget, since the innermost [`Self::watch`] began.
    pub(super) fn has_failed(&self) -> bool {
        self.0.borrow().has_failed
    }

    /// It fails if any operation in `work` does.
    pub(super) fn watch<T>(&self, work: impl FnOnce() -> T) -> Result<T, TooComplex> {
        let had_failed = std::mem::take(&mut self.0.borrow_mut().has_failed);
        let result = self.spend(1).map(|()| work());
        let has_failed = std::mem::replace(&mut self.0.borrow_mut().has_failed, had_failed);
        if has_failed { Err(TooComplex) } else { result }
    }

    /// The same for one walk or one question about both ends, which gets a quarter of the steps and none of the last
    /// quarter. So a hard one spoils no other, and what has been found can still be compared and listed.
    pub(super) fn watch_share<T>(&self, work: impl FnOnce() -> T) -> Result<T, TooComplex> {
        let Diagram { steps, budget, step_limit, .. } = *self.0.borrow();
        let quarter = budget.steps / 4;
        self.0.borrow_mut().step_limit = (steps + quarter).min(3 * quarter);
        let result = self.watch(work);
        self.0.borrow_mut().step_limit = step_limit;
        result
    }

    fn holding(&self, node: Result<NodeId, TooComplex>) -> ConnectionSet {
        let held = node.ok().filter(|node| !node.is_constant());
        let space = held.map(|node| {
            self.0.borrow_mut().hold(node);
            self.clone()
        });
        ConnectionSet { node: node.ok(), space }
    }

    /// Each step has its first value of `field`, and a set over later fields. They are in order, and the first starts at 0.
    pub(super) fn build(&self, field: Field, steps: &[(u128, ConnectionSet)]) -> ConnectionSet {
        let nodes = steps.iter().map(|(start, set)| Some((*start, set.node?))).collect::<Option<Vec<_>>>();
        let built = nodes.ok_or(TooComplex).and_then(|nodes| self.0.borrow_mut().build(field, &nodes));
        self.holding(built)
    }

    /// Those whose `field` is in any of `ranges`. `greatest` is its last value.
    pub(super) fn within(
        &self,
        field: Field,
        greatest: u128,
        ranges: impl IntoIterator<Item = RangeInclusive<u128>>,
    ) -> ConnectionSet {
        let mut ranges = Vec::from_iter(ranges.into_iter().filter(|it| !it.is_empty()).map(RangeInclusive::into_inner));
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            kept.1 = if touches { kept.1.max(next.1) } else { kept.1 };
            touches
        });
        let mut steps = Vec::from_iter(ranges.first().is_none_or(|first| first.0 > 0).then_some((0, NodeId::NONE)));
        for (first, last) in ranges {
            steps.push((first, NodeId::ALL));
            steps.extend((last < greatest).then(|| (last + 1, NodeId::NONE)));
        }
        let built = self.0.borrow_mut().build(field, &steps);
        self.holding(built)
    }
}

impl ConnectionSet {
    pub(super) const TOO_COMPLEX: Self = Self { node: None, space: None };

    pub fn all() -> Self {
        Self { node: Some(NodeId::ALL), space: None }
    }

    /// False for a set that is too complex.
    pub fn is_empty(&self) -> bool {
        self.node == Some(NodeId::NONE)
    }

    /// Whether nothing is known of it. All such sets are equal to each other.
    pub fn is_too_complex(&self) -> bool {
        self.node.is_none()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        match (self.node, other.node, &self.space, &other.space) {
            (Some(NodeId::NONE), ..) | (_, Some(NodeId::ALL), ..) => self.clone(),
            (_, Some(NodeId::NONE), ..) | (Some(NodeId::ALL), ..) => other.clone(),
            (Some(a), Some(b), Some(space), Some(others)) => {
                assert!(Rc::ptr_eq(&space.0, &others.0), "only sets of one space can be combined");
                let both = space.0.borrow_mut().intersect(a, b);
                space.holding(both)
            }
            _ => Self::TOO_COMPLEX,
        }
    }

    pub fn complement(&self) -> Self {
        let mut set = self.clone();
        set.node = set.node.map(NodeId::negated);
        set
    }

    pub fn union(&self, other: &Self) -> Self {
        PacketSet::union(self, other)
    }

    pub fn difference(&self, other: &Self) -> Self {
        PacketSet::difference(self, other)
    }

    /// Those that only one of the two has.
    pub fn symmetric_difference(&self, other: &Self) -> Self {
        self.difference(other).union(&other.difference(self))
    }

    /// For many sets, it is much faster than one union after another.
    pub fn union_of(sets: impl IntoIterator<Item = Self>) -> Self {
        let mut sets = Vec::from_iter(sets);
        while sets.len() > 1 {
            sets = sets.chunks(2).map(|pair| pair[0].union(&pair[pair.len() - 1])).collect();
        }
        sets.pop().unwrap_or_default()
    }

    /// Those that differ from one of its connections in at most the source's address.
    pub fn with_any_source(&self) -> Self {
        self.rewrite(Field::Source, |sources| Self::whole(!sources.is_empty()))
    }

    /// The same for the destination's address.
    pub fn with_any_destination(&self) -> Self {
        self.rewrite(Field::Destination, |part| {
            let Ok(steps) = part.steps(Field::Destination) else { return Self::TOO_COMPLEX };
            let mut sources = Vec::from_iter(steps.into_iter().map(|(_, set)| set));
            sources.sort_unstable_by_key(|set| set.node);
            sources.dedup();
            Self::union_of(sources)
        })
    }

    /// The union of what each set has of its own `place`. No two places overlap.
    ///
    /// Plain unions would build a large part that many of the sets have in common once for each of them. So such sets are
    /// placed as one of them, and then their differences from that one are.
    pub(super) fn placed(sets: impl IntoIterator<Item = (Self, Self)>) -> Self {
        let (mut models, mut differences) = (vec![(Self::default(), Vec::new())], Vec::new());
        for (set, place) in sets {
            let mut each = models.iter().map(|(model, _)| set.symmetric_difference(model)).enumerate();
            let (model, difference) =
                each.find(|(_, difference)| !difference.is_large()).unwrap_or_else(|| (models.len(), Self::default()));
            match models.get_mut(model) {
                Some((_, places)) => places.push(place.clone()),
                None if model < MAX_MODELS => models.push((set, vec![place.clone()])),
                None => differences.push(set.intersection(&place)),
            }
            differences.push(difference.intersection(&place));
        }
        let models = models.into_iter().skip(1).map(|(model, places)| model.intersection(&Self::union_of(places)));
        Self::union_of(models).symmetric_difference(&Self::union_of(differences))
    }

    fn is_large(&self) -> bool {
        let (Some(node), Some(space)) = (self.node, &self.space) else { return false };
        space.spend(LARGE_NODES as u64 / 8).is_ok() && space.0.borrow().is_larger(node, LARGE_NODES)
    }

    /// The distinct sets, but for the empty one, that the fields before `field` lead to.
    pub(super) fn parts_from(&self, field: Field) -> Vec<Self> {
        let mut parts = Vec::new();
        let failure = self.rewrite(field, |part| {
            parts.push(part.clone());
            Self::default()
        });
        parts.into_iter().chain([failure]).filter(|part| !part.is_empty()).collect()
    }

    /// Replaces each distinct set that the fields before `field` lead to.
    pub(super) fn rewrite(&self, field: Field, mut replace: impl FnMut(&Self) -> Self) -> Self {
        self.rewritten(field, &mut replace, &mut HashMap::default())
    }

    fn rewritten(
        &self,
        field: Field,
        replace: &mut impl FnMut(&Self) -> Self,
        done: &mut HashMap<NodeId, Self, RandomState>,
    ) -> Self {
        let Some(node) = self.node else { return Self::TOO_COMPLEX };
        if let Some(known) = done.get(&node) {
            return known.clone();
        }
        let result = match self.space.as_ref().filter(|_| node.is_above(field)) {
            Some(space) if space.spend(1).is_err() => Self::TOO_COMPLEX,
            Some(space) => {
                let halves = space.0.borrow().halves(node);
                let [low, high] = halves.map(|half| space.holding(Ok(half)).rewritten(field, replace, done));
                let halves = low.node.zip(high.node).ok_or(TooComplex);
                space.holding(halves.and_then(|halves| space.0.borrow_mut().rejoin(node, halves.into())))
            }
            None => replace(self),
        };
        done.insert(node, result.clone());
        result
    }

    /// A set over `to` that has the steps which this one has over `from`, each with the set that `map` makes of its own.
    pub(super) fn map_steps(&self, from: Field, to: Field, mut map: impl FnMut(&Self) -> Self) -> Self {
        match (self.steps(from), &self.space) {
            (Err(TooComplex), _) => Self::TOO_COMPLEX,
            (Ok(_), None) => map(self),
            (Ok(steps), Some(space)) => space.build(to, &Vec::from_iter(steps.iter().map(|(at, set)| (*at, map(set))))),
        }
    }

    /// Those that would [build](ConnectionSpace::build) it. It must test no earlier field.
    pub(super) fn steps(&self, field: Field) -> Result<Vec<(u128, Self)>, TooComplex> {
        self.spend(1)?;
        let steps = self.uncounted_steps(field);
        self.spend(steps.len() as u64)?;
        if self.is_too_complex() { Err(TooComplex) } else { Ok(steps) }
    }

    pub(super) fn uncounted_steps(&self, field: Field) -> Vec<(u128, Self)> {
        let (Some(node), Some(space)) = (self.node, &self.space) else { return vec![(0, self.clone())] };
        let steps = space.0.borrow().steps_of(node, field);
        steps.into_iter().map(|(start, node)| (start, space.holding(Ok(node)))).collect()
    }

    /// What one value of a field leads to. It must test no earlier field.
    pub(super) fn follow(&self, field: Field, value: u128) -> Self {
        let (Some(node), Some(space)) = (self.node, &self.space) else { return self.clone() };
        let next = space.0.borrow().follow(node, field, value);
        space.holding(Ok(next))
    }

    /// `None` for a constant.
    pub(super) fn space(&self) -> Option<&ConnectionSpace> {
        self.space.as_ref()
    }

    pub(super) fn spend(&self, steps: u64) -> Result<(), TooComplex> {
        self.space.as_ref().map_or(Ok(()), |space| space.spend(steps))
    }
}

impl PacketSet for ConnectionSet {
    fn whole(is_all: bool) -> Self {
        if is_all { Self::all() } else { Self::default() }
    }

    fn is_empty(&self) -> bool {
        self.is_empty()
    }

    fn intersection(&self, other: &Self) -> Self {
        self.intersection(other)
    }

    fn complement(&self) -> Self {
        self.complement()
    }
}

impl Default for ConnectionSet {
    fn default() -> Self {
        Self { node: Some(NodeId::NONE), space: None }
    }
}

impl Clone for ConnectionSet {
    fn clone(&self) -> Self {
        match &self.space {
            Some(space) => space.holding(self.node.ok_or(TooComplex)),
            None => Self { node: self.node, space: None },
        }
    }
}

impl Drop for ConnectionSet {
    fn drop(&mut self) {
        if let (Some(node), Some(space)) = (self.node, &self.space) {
            space.0.borrow_mut().release(node);
        }
    }
}

impl PartialEq for ConnectionSet {
    fn eq(&self, other: &Self) -> bool {
        self.node == other.node
    }
}

impl Eq for ConnectionSet {}

impl Hash for ConnectionSet {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.node.hash(state);
    }
}
