//! Compares one firewall, in one direction and at one address, before and after.

use std::collections::BTreeMap;

use serval_explain::{
    Verdict,
    exact::{ConnectionSet, ConnectionSpace, SideVerdicts},
};
use serval_flows::{Decider, PolicyOutcome};
use serval_objects::{ObjectChange, Origin, Overlay, Place};

use super::changes::{ChangeDirection, Ruling, Transition};
use crate::wording::{decider_text, place_in_files};

const ORPHANED: &str = "the host gets this change only if it comes before the deletion of its last HostEndpoint";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum SideState {
    Judged(SideVerdicts),
    /// Of a host that has no HostEndpoint, and is not known otherwise.
    Unfiltered,
    /// Of a pod that does not exist.
    Absent,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct SidePair {
    pub direction: ChangeDirection,
    pub forwarded_to: Option<String>,
    pub is_ipv6: bool,
    pub before: SideState,
    pub after: SideState,
    /// Whether the host may never get `after`, because its last HostEndpoint goes.
    pub is_orphaned: bool,
}

pub(super) struct SideComparer<'a> {
    pub space: &'a ConnectionSpace,
    /// Before and after.
    pub files: [Option<&'a Overlay<'a>>; 2],
}

impl SideState {
    fn judged(&self) -> Option<&SideVerdicts> {
        if let Self::Judged(side) = self { Some(side) } else { None }
    }

    fn is_too_complex(&self) -> bool {
        self.judged().is_some_and(SideVerdicts::is_too_complex)
    }

    /// What it allows, and what it denies. `all` are the connections of its IP version.
    fn decided(&self, all: &ConnectionSet) -> [ConnectionSet; 2] {
        match self {
            Self::Judged(side) => [side.allowed().clone(), side.denied().clone()],
            Self::Unfiltered => [all.clone(), ConnectionSet::default()],
            Self::Absent => [ConnectionSet::default(), all.clone()],
        }
    }
}

impl SidePair {
    /// Even equal verdicts may, where nothing is known of what lies beneath them.
    pub fn may_differ(&self) -> bool {
        self.before != self.after || self.after.judged().is_some_and(|side| !side.may_differ_from(side).is_empty())
    }
}

impl SideComparer<'_> {
    /// The sets are disjoint, and none is empty.
    pub fn compare(&self, pair: &SidePair) -> BTreeMap<Transition, ConnectionSet> {
        let SidePair { direction, forwarded_to, before, after, .. } = pair;
        let (all, changed) = (self.space.version(pair.is_ipv6), self.changed(pair));
        let mut found = BTreeMap::<_, ConnectionSet>::new();
        for (old, part) in self.parts(before, &changed, false) {
            for (new, connections) in self.parts(after, &part, true) {
                let new = if pair.is_orphaned { Ruling::new(PolicyOutcome::Unknown, ORPHANED) } else { new };
                let transition = Transition::new(*direction, old.clone(), new);
                let known = found.entry(Transition { forwarded_to: forwarded_to.clone(), ..transition }).or_default();
                *known = known.union(&connections);
            }
        }
        let count = found.len();
        found.retain(|_, connections| !connections.is_too_complex());
        let is_too_complex = before.is_too_complex() || after.is_too_complex() || changed.is_too_complex();
        if is_too_complex || found.len() < count {
            found.entry(Transition::too_complex(*direction)).or_insert(all);
        }
        found
    }

    fn changed(&self, SidePair { is_ipv6, before, after, .. }: &SidePair) -> ConnectionSet {
        let all = self.space.version(*is_ipv6);
        let ([was_allowed, was_denied], [allowed, denied]) = (before.decided(&all), after.decided(&all));
        let doubtful = match (before.judged(), after.judged()) {
            (Some(before), Some(after)) => after.may_differ_from(before),
            (before, after) => before.or(after).map(|side| side.unknown().clone()).unwrap_or_default(),
        };
        let doubtful = doubtful.intersection(&self.space.openers());
        ConnectionSet::union_of([was_allowed.intersection(&denied), was_denied.intersection(&allowed), doubtful])
    }

    /// Splits `connections` by the step that decides them.
    fn parts(&self, side: &SideState, connections: &ConnectionSet, is_after: bool) -> Vec<(Ruling, ConnectionSet)> {
        let whole = |verdict, by: &str| vec![(Ruling::new(verdict, by), connections.clone())];
        let side = match side {
            _ if connections.is_empty() || connections.is_too_complex() => return Vec::new(),
            SideState::Unfiltered => return whole(PolicyOutcome::Allowed, "the host has no HostEndpoint"),
            SideState::Absent => return whole(PolicyOutcome::Denied, "there is no such pod"),
            SideState::Judged(side) => side,
        };
        let parts = side.regions().iter().map(|region| (region, region.connections.intersection(connections)));
        let parts = parts.filter(|(_, part)| !part.is_empty());
        parts.map(|(region, part)| (self.ruling(region.verdict, &region.decider, is_after), part)).collect()
    }

    fn ruling(&self, verdict: Verdict, decider: &Decider, is_after: bool) -> Ruling {
        let verdict = match verdict {
            Verdict::Allowed => PolicyOutcome::Allowed,
            Verdict::Denied => PolicyOutcome::Denied,
            Verdict::Unknown => PolicyOutcome::Unknown,
        };
        let place = match self.files[usize::from(is_after)] {
            Some(files) => place_of(decider, files, |_| true),
            // What the cluster has is written in the files too, unless they change it.
            None => self.files[1].and_then(|files| place_of(decider, files, |it| it.change == ObjectChange::Same)),
        };
        Ruling { verdict, by: decider_text(decider), place }
    }
}

fn place_of(decider: &Decider, files: &Overlay<'_>, fits: impl Fn(&&Origin) -> bool) -> Option<Place> {
    match decider {
        Decider::Rule(rule) => Some(place_in_files(files, rule).filter(|(policy, _)| fits(policy))?.1.clone()),
        Decider::EndOfTier { tier, .. } => Some(files.tier(tier).filter(fits)?.place.clone()),
        _ => None,
    }
}
