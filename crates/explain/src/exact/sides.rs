//! The verdicts of one end on all connections, and the ways in which several such are combined.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    rc::Rc,
};

use foldhash::fast::FixedState;
use serval_flows::Decider;

use super::{
    diagram::TooComplex,
    memo::{Memo, grouped},
    sets::{ConnectionSet, ConnectionSpace},
};
use crate::{Verdict, matching::Match};

/// What a region counts as, so that the budget also bounds the memory of regions.
const STEPS_FOR_A_REGION: u64 = 32;

/// The connections that one step of a firewall has the last word on.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct VerdictRegion {
    pub verdict: Verdict,
    /// For an unknown verdict, it is [`Decider::Other`] with the cause.
    pub decider: Rc<Decider>,
    pub connections: ConnectionSet,
}

/// What one end does with each connection. It is cheap to clone and to hash.
///
/// Two are equal if their regions are, and so is all that [`Self::may_differ_from`] looks at.
#[derive(Debug, Clone)]
pub struct SideVerdicts(Rc<SideParts>);

#[derive(Debug, PartialEq)]
struct SideParts {
    hash: u64,
    is_too_complex: bool,
    allowed: ConnectionSet,
    denied: ConnectionSet,
    unknown: ConnectionSet,
    regions: Vec<VerdictRegion>,
    grounds: Vec<Ground>,
}

/// One thing that verdicts rest on: a walk through a firewall, or else a doubt that does not come from policy.
#[derive(Debug, Clone, Default, PartialEq)]
struct Ground {
    /// The connections that it bears on.
    scope: ConnectionSet,
    allowed: ConnectionSet,
    denied: ConnectionSet,
    /// Of a walk that gives up on some.
    rules: Rc<RulePrint>,
}

/// All that a walk may have met, had it not given up: a hash for each policy or profile, and one for each rule with what
/// that rule matches.
pub(super) type RulePrint = Vec<(u64, Match<ConnectionSet>)>;

impl VerdictRegion {
    pub(super) fn unknown(connections: ConnectionSet, cause: impl ToString) -> Self {
        Self { verdict: Verdict::Unknown, decider: Rc::new(Decider::Other(cause.to_string())), connections }
    }
}

impl SideVerdicts {
    pub fn allowed(&self) -> &ConnectionSet {
        &self.0.allowed
    }

    pub fn denied(&self) -> &ConnectionSet {
        &self.0.denied
    }

    pub fn unknown(&self) -> &ConnectionSet {
        &self.0.unknown
    }

    /// No two overlap, or have both the same verdict and the same decider.
    pub fn regions(&self) -> &[VerdictRegion] {
        &self.0.regions
    }

    /// Whether the budget did not cover it. Every connection is then unknown.
    pub fn is_too_complex(&self) -> bool {
        self.0.is_too_complex
    }

    /// The connections that are unknown in either, and that the two real firewalls may treat differently. Both must be for
    /// the same address of the same host or pod.
    ///
    /// A connection is left out if each way that it may take, by any interface or NAT rule, ends alike in both. Where such
    /// a way is itself unknown, the endpoint's rules must be the same.
    pub fn may_differ_from(&self, other: &Self) -> ConnectionSet {
        let unknown = self.unknown().union(other.unknown());
        // One that is too complex or unreadable has no grounds.
        if self.0.grounds.is_empty() || self.0.grounds.len() != other.0.grounds.len() {
            return unknown;
        }
        let differing = self.0.grounds.iter().zip(&other.0.grounds).map(|(a, b)| {
            let mut differing =
                a.allowed.symmetric_difference(&b.allowed).union(&a.denied.symmetric_difference(&b.denied));
            if a.rules != b.rules {
                differing = differing.union(&a.allowed.union(&a.denied).complement());
            }
            differing.intersection(&a.scope).union(&a.scope.symmetric_difference(&b.scope)).intersection(&unknown)
        });
        // A doubt that spares denials has the same ground as one that does not.
        ConnectionSet::union_of(differing).union(&self.unknown().symmetric_difference(other.unknown()))
    }

    /// It is the same only for clones, as long as any lives.
    pub(super) fn identity(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    pub(super) fn too_complex() -> Self {
        let regions = vec![VerdictRegion::unknown(ConnectionSet::all(), TooComplex)];
        let [allowed, denied, unknown] = [ConnectionSet::default(), ConnectionSet::default(), ConnectionSet::all()];
        Self(Rc::new(SideParts {
            hash: 0,
            is_too_complex: true,
            allowed,
            denied,
            unknown,
            regions,
            grounds: Vec::new(),
        }))
    }

    /// Those of one walk over `all`. What no region of another verdict has is denied.
    pub(super) fn of_walk(
        all: &ConnectionSet,
        allowed: ConnectionSet,
        regions: Vec<VerdictRegion>,
        rules: impl FnOnce(&ConnectionSet) -> Rc<RulePrint>,
    ) -> Self {
        let unknown = regions.iter().filter(|region| region.verdict == Verdict::Unknown);
        let unknown = ConnectionSet::union_of(unknown.map(|region| region.connections.clone()));
        let denied = all.difference(&allowed).difference(&unknown);
        let ground =
            Ground { scope: all.clone(), allowed: allowed.clone(), denied: denied.clone(), rules: rules(&unknown) };
        Self::new([allowed, denied, unknown], regions, vec![ground])
    }

    /// Where not even the firewall is known. It may differ from any other.
    pub(super) fn unreadable(all: &ConnectionSet, cause: &str) -> Self {
        let regions = vec![VerdictRegion::unknown(all.clone(), cause)];
        Self::new([ConnectionSet::default(), ConnectionSet::default(), all.clone()], regions, Vec::new())
    }

    fn new([allowed, denied, unknown]: [ConnectionSet; 3], regions: Vec<VerdictRegion>, grounds: Vec<Ground>) -> Self {
        let parts = regions.into_iter().filter(|region| !region.connections.is_empty());
        let merged = grouped(parts.map(|region| ((region.verdict, region.decider), region.connections))).into_iter();
        let region =
            |((verdict, decider), sets)| VerdictRegion { verdict, decider, connections: ConnectionSet::union_of(sets) };
        let regions = Vec::from_iter(merged.map(region));
        let sets = || [&allowed, &denied, &unknown].into_iter().chain(regions.iter().map(|region| &region.connections));
        if sets().any(|set| set.spend(STEPS_FOR_A_REGION).is_err() || set.is_too_complex()) {
            return Self::too_complex();
        }
        let hash = FixedState::default().hash_one(&regions);
        Self(Rc::new(SideParts { hash, is_too_complex: false, allowed, denied, unknown, regions, grounds }))
    }

    /// `inside` for the connections of `scope`, and this one for the others.
    fn replacing(&self, scope: &ConnectionSet, inside: &Self, grounds: Vec<Ground>) -> Self {
        if self.is_too_complex() || inside.is_too_complex() {
            return Self::too_complex();
        }
        let sets = [Self::allowed, Self::denied, Self::unknown];
        let sets = sets.map(|of| of(self).difference(scope).union(&of(inside).intersection(scope)));
        let clipped = |side: &Self, kept: ConnectionSet| {
            let clip = |region: &VerdictRegion| VerdictRegion {
                connections: region.connections.intersection(&kept),
                ..region.clone()
            };
            Vec::from_iter(side.regions().iter().map(clip))
        };
        Self::new(sets, [clipped(self, scope.complement()), clipped(inside, scope.clone())].concat(), grounds)
    }

    fn grounds_within(&self, scope: &ConnectionSet) -> impl Iterator<Item = Ground> {
        self.0.grounds.iter().map(|ground| Ground { scope: ground.scope.intersection(scope), ..ground.clone() })
    }

    /// What is unknown already keeps its cause.
    fn doubting(&self, scope: &ConnectionSet, cause: &str, more_grounds: impl Iterator<Item = Ground>) -> Self {
        let known = self.allowed().union(self.denied()).intersection(scope);
        let grounds = self.0.grounds.iter().cloned().chain(more_grounds).collect();
        self.replacing(&known, &Self::unreadable(&known, cause), grounds)
    }
}

impl PartialEq for SideVerdicts {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Eq for SideVerdicts {}

impl Hash for SideVerdicts {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash.hash(state);
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Combination {
    Doubt(SideVerdicts, ConnectionSet, Box<str>, bool),
    Agree([SideVerdicts; 2], ConnectionSet, Box<str>),
    Choose([SideVerdicts; 2], ConnectionSet),
    Both([SideVerdicts; 2]),
}

/// Combines verdicts as `explain` does for one packet. Each combination is worked out once, however many hosts have it.
pub(super) struct SideCombiner {
    space: ConnectionSpace,
    known: Memo<Combination, SideVerdicts>,
}

impl SideCombiner {
    pub(super) fn new(space: &ConnectionSpace) -> Self {
        Self { space: space.clone(), known: Memo::default() }
    }

    /// Something could change any verdict in `scope`, or with `can_only_drop` any but a denial.
    pub(super) fn doubt(
        &self,
        side: SideVerdicts,
        scope: &ConnectionSet,
        cause: &str,
        can_only_drop: bool,
    ) -> SideVerdicts {
        if scope.is_empty() {
            return side;
        }
        self.known.get(
            &self.space,
            Combination::Doubt(side.clone(), scope.clone(), cause.into(), can_only_drop),
            || {
                let doubted = if can_only_drop { scope.difference(side.denied()) } else { scope.clone() };
                side.doubting(&doubted, cause, [Ground { scope: scope.clone(), ..Ground::default() }].into_iter())
            },
        )
    }

    /// A connection in `scope` may also take the way of `other`, so its verdict must hold for both.
    pub(super) fn agree(
        &self,
        side: SideVerdicts,
        other: SideVerdicts,
        scope: &ConnectionSet,
        cause: &str,
    ) -> SideVerdicts {
        if other.is_too_complex() {
            return other;
        }
        self.known.get(
            &self.space,
            Combination::Agree([side.clone(), other.clone()], scope.clone(), cause.into()),
            || {
                let differing =
                    |of: fn(&SideVerdicts) -> &ConnectionSet| of(&side).intersection(scope).difference(of(&other));
                let differing = differing(SideVerdicts::allowed).union(&differing(SideVerdicts::denied));
                side.doubting(&differing, cause, other.grounds_within(scope))
            },
        )
    }

    /// `inside` for the connections of `scope`, and `outside` for the others.
    pub(super) fn choose(&self, scope: &ConnectionSet, inside: SideVerdicts, outside: SideVerdicts) -> SideVerdicts {
        self.known.get(&self.space, Combination::Choose([inside.clone(), outside.clone()], scope.clone()), || {
            let grounds = outside.grounds_within(&scope.complement()).chain(inside.grounds_within(scope)).collect();
            outside.replacing(scope, &inside, grounds)
        })
    }

    /// For packets that must pass both. What both allow is put down to the first.
    pub(super) fn both(&self, first: SideVerdicts, second: SideVerdicts) -> SideVerdicts {
        self.known.get(&self.space, Combination::Both([first.clone(), second.clone()]), || {
            let stopped =
                second.denied().difference(first.denied()).union(&second.unknown().intersection(first.allowed()));
            first.replacing(&stopped, &second, [&first.0.grounds[..], &second.0.grounds].concat())
        })
    }
}
