//! The rules that can never decide, and the policies that apply to nothing.

use std::{
    collections::{HashMap, HashSet},
    ptr,
    sync::Arc,
};

use serval_calico::Direction;
use serval_flows::{Decider, PeerKind, RulePlace};

use super::{
    addresses::VERSIONS,
    analysis::FleetAnalysis,
    sides::SideVerdicts,
    walks::{Passage, Route, RuleId},
};
use crate::{
    firewall::{DIRECTIONS, Firewall, FirewallPolicy},
    judge::decider::rule_place,
    policy::{ApplyingPolicy, TieBreak},
};

/// Of the steps that decide the connections of a shadowed rule, so many are named.
const MAX_SHADOWS: usize = 3;

/// Each list is in the order in which a packet meets the policies. Neither has anything that is in doubt.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct IdlePolicies {
    /// Of the policies that apply to something.
    pub rules: Vec<IdleRule>,
    /// Those that are in force and apply to no host or pod, as `explain` spells them.
    pub policies: Vec<String>,
    /// False if there may be more, because a value is unreadable or the budget did not cover everything.
    pub is_complete: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct IdleRule {
    pub place: RulePlace,
    pub cause: IdleCause,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum IdleCause {
    /// No connection that it matches gets to it. These are some of the steps that decide them.
    Shadowed(Vec<Decider>),
    /// It matches no connection of any endpoint that its policy applies to.
    MatchesNothing,
    /// Its direction is not among its policy's types.
    UnusedDirection,
}

/// One way through one firewall.
type Visit = (Arc<Firewall>, Passage<'static>, SideVerdicts);

impl FleetAnalysis<'_> {
    /// It tries every host at every address, since a host may get more, and every pod at its own.
    pub fn idle(&self) -> IdlePolicies {
        self.space().watch(|| self.find_idle()).ok().flatten().unwrap_or_default()
    }

    /// `None` if a value is unreadable.
    fn find_idle(&self) -> Option<IdlePolicies> {
        let visits = self.visits()?;
        let mut policies = self.reader.all_policies().ok()?;
        policies.retain(|policy| policy.is_in_force);
        FirewallPolicy::sort(&mut policies, TieBreak::NameNamespaceKind);
        let mut applied = HashSet::<*const ApplyingPolicy>::new();
        // `None` for a rule that may decide after all.
        let mut shadows = HashMap::<RuleId, Option<Vec<Decider>>>::new();
        for visit @ (firewall, passage, _) in &visits {
            for policy in firewall.orders[0].governing(passage.direction) {
                applied.insert(&policy.applying);
                self.find_shadows(policy, visit, &mut shadows);
            }
        }
        let (applied, unapplied): (Vec<_>, Vec<_>) = policies
            .iter()
            .map(|policy| &policy.applying)
            .partition(|policy| applied.contains(&ptr::from_ref(*policy)));
        let mut rules = Vec::new();
        for (policy, direction) in
            applied.into_iter().flat_map(|policy| DIRECTIONS.map(|direction| (policy, direction)))
        {
            let is_egress = direction == Direction::Egress;
            for number in 1..=policy.value.rules(direction).len() {
                let id = (ptr::from_ref(policy), is_egress, number);
                let cause = match shadows.remove(&id) {
                    _ if !policy.value.governs(direction) => IdleCause::UnusedDirection,
                    _ if self.walker.reached.borrow().contains(&id) => continue,
                    Some(None) => continue,
                    Some(Some(deciders)) => IdleCause::Shadowed(deciders),
                    None => IdleCause::MatchesNothing,
                };
                rules.push(IdleRule { place: rule_place(policy, is_egress, number), cause });
            }
        }
        let is_complete = visits.iter().all(|(.., side)| !side.is_too_complex());
        Some(IdlePolicies { rules, policies: unapplied.into_iter().map(ApplyingPolicy::title).collect(), is_complete })
    }

    /// Walks every firewall in every way, and returns the distinct walks.
    fn visits(&self) -> Option<Vec<Visit>> {
        let (mut visits, mut seen) = (Vec::new(), HashSet::new());
        let mut visit = |firewall: &Arc<Firewall>, passage: Passage<'static>| {
            let side = self.walker.walk(firewall, passage);
            // Two addresses with equal verdicts can still differ in the rules that they match.
            let way = (Arc::as_ptr(firewall), passage.direction as u8, passage.route, side.identity());
            visits.extend(seen.insert(way).then(|| (firewall.clone(), passage, side)));
        };
        for (id, peer) in self.peers().filter(|(_, peer)| peer.kind != PeerKind::NetworkSet) {
            if self.space().has_failed() || self.inventory().unreadable.is_some() {
                return None;
            }
            if peer.kind == PeerKind::Pod {
                let firewall = self.firewall_of_pod(id).ok()?;
                let passages = peer.addresses().flat_map(|own| DIRECTIONS.map(|way| Passage::direct(way, own.into())));
                passages.for_each(|passage| visit(&firewall, passage));
                continue;
            }
            for firewall in &self.host(id).as_ref().as_ref().ok()?.firewalls {
                for (is_ipv6, direction) in
                    VERSIONS.into_iter().flat_map(|is_ipv6| DIRECTIONS.map(|way| (is_ipv6, way)))
                {
                    visit(firewall, Passage::free(direction, is_ipv6, Route::Own));
                    let mut policies = firewall.orders[0].governing(direction).map(|policy| &policy.applying);
                    if policies.any(|policy| policy.value.apply_on_forward && !policy.is_added()) {
                        let route = if direction == Direction::Ingress { Route::Entering } else { Route::Leaving };
                        visit(firewall, Passage::free(direction, is_ipv6, route));
                    }
                }
            }
            // A translation can bring connections to a rule, past a preDNAT policy that decides all that it matches.
            if self.forwarded_ports(id).iter().any(|port| port.verdicts.is_too_complex()) {
                return None;
            }
        }
        Some(visits)
    }

    fn find_shadows(
        &self,
        policy: &FirewallPolicy,
        visit: &Visit,
        shadows: &mut HashMap<RuleId, Option<Vec<Decider>>>,
    ) {
        let (firewall, passage, side) = visit;
        if policy.applying.is_added() || passage.route != Route::Own && !policy.applying.value.apply_on_forward {
            return;
        }
        for (number, rule) in (1..).zip(&policy.rules[passage.direction as usize]) {
            let id = (ptr::from_ref(&policy.applying), passage.direction == Direction::Egress, number);
            if self.walker.reached.borrow().contains(&id) || shadows.get(&id) == Some(&None) {
                continue;
            }
            let is_understood = policy.applying.value.unknown_field().is_none() && !side.is_too_complex();
            let Some(rule) = rule.parsed.as_ref().ok().filter(|_| is_understood) else {
                shadows.insert(id, None);
                continue;
            };
            let matching = self.walker.matching(firewall, *passage, rule);
            let openers = matching.intersection(&self.walker.sets.openers);
            if matching.is_empty() {
                continue;
            } else if openers.is_empty() || !openers.intersection(side.unknown()).is_empty() {
                shadows.insert(id, None);
                continue;
            }
            shadows.entry(id).or_insert_with(|| {
                let deciding =
                    side.regions().iter().filter(|region| !region.connections.intersection(&openers).is_empty());
                Some(deciding.take(MAX_SHADOWS).map(|region| (*region.decider).clone()).collect())
            });
        }
    }
}
