//! What a host's policy says of the flows that the host has counted, and of the connections that it has now.

mod changes;
pub(crate) mod decider;
mod hits;
mod live;
#[cfg(test)]
mod live_tests;
#[cfg(test)]
mod tests;
mod ways;

pub use changes::NewDenials;
pub use live::ConnectionFate;
use serval_calico::PolicyName;
use serval_flows::{Decider, Decision, Flow, FlowKey, PolicyOutcome, RuleHits};
use ways::{FlowEnds, HostFirewalls};

use crate::{ClusterPolicy, HostFacts};

/// Of the steps that may have decided, so many are named.
const MAX_DECIDERS: usize = 3;

/// One host's firewall at one moment, ready for any number of flows. It borrows nothing.
///
/// To make one reads each policy's selector, and the rules that apply to the host. If those have selectors, it also reads
/// each endpoint of the store.
pub struct FlowJudge {
    /// The error says why nothing can be known.
    firewalls: Result<HostFirewalls, String>,
    /// The same without any break-glass, if one stands.
    unbroken: Option<HostFirewalls>,
    divergence: Option<String>,
}

impl FlowJudge {
    /// With `staged`, the staged policies are taken to be enforced, and the policies in it to be deleted.
    pub fn new(cluster: &ClusterPolicy<'_>, host: &str, facts: &HostFacts, staged: Option<&[PolicyName]>) -> Self {
        let read = |facts: &HostFacts| HostFirewalls::new(cluster, host, facts, staged);
        let unbroken = (!facts.openings.is_empty()).then(|| read(&HostFacts { openings: Vec::new(), ..facts.clone() }));
        Self { firewalls: read(facts), unbroken: unbroken.and_then(Result::ok), divergence: facts.divergence() }
    }

    /// Why every decision is unknown, and no rule is listed.
    pub fn problem(&self) -> Option<&str> {
        self.firewalls.as_ref().err().map(String::as_str)
    }

    /// The outcome holds for every connection that the flow may stand for, or else it is unknown. What the kernel did
    /// has no part in it. A break-glass is named only for what policy may not allow.
    pub fn decide(&self, key: &FlowKey) -> Decision {
        self.decide_with(key, |_| {})
    }

    /// `refine` adds what is known beside the key.
    fn decide_with(&self, key: &FlowKey, refine: impl Fn(&mut FlowEnds)) -> Decision {
        let firewalls = match (&self.firewalls, &self.divergence) {
            (Ok(firewalls), None) => firewalls,
            (Err(cause), _) | (_, Some(cause)) => return decider::unknown(cause),
        };
        let decide_by = |firewalls| Self::decide_by(firewalls, key, &refine);
        let decision = decide_by(firewalls);
        match self.unbroken.as_ref().filter(|_| decision.outcome == PolicyOutcome::Allowed).map(decide_by) {
            Some(by_policy) if by_policy.outcome == PolicyOutcome::Allowed => by_policy,
            Some(_) => Decision { decider: Decider::BreakGlass, ..decision },
            None => decision,
        }
    }

    fn decide_by(firewalls: &HostFirewalls, key: &FlowKey, refine: impl Fn(&mut FlowEnds)) -> Decision {
        let mut ends = firewalls.ends(key);
        refine(&mut ends);
        let (mut outcome, mut deciders) = (PolicyOutcome::Unknown, Vec::new());
        for (parting, way) in firewalls.ways(key, &ends) {
            let decision = decider::of(&way);
            match parting {
                _ if decision.outcome == PolicyOutcome::Unknown => return decision,
                Some(doubt) if decision.outcome != outcome => return decider::unknown(doubt),
                _ => outcome = decision.outcome,
            }
            if deciders.len() <= MAX_DECIDERS && !deciders.contains(&decision.decider) {
                deciders.push(decision.decider);
            }
        }
        let decider = match deciders.len() {
            1 => deciders.remove(0),
            2..=MAX_DECIDERS => Decider::Other(Vec::from_iter(deciders.iter().map(Decider::to_string)).join(", or ")),
            _ => Decider::Other("one of several rules".to_owned()),
        };
        Decision { outcome, decider }
    }

    /// Every rule of the operator's policies that apply to the host, in the order in which a packet meets them, with
    /// the connections of `flows` that would match it now.
    pub fn rule_hits<'f>(&self, flows: impl IntoIterator<Item = &'f Flow>) -> Vec<RuleHits> {
        self.firewalls.as_ref().map_or(Vec::new(), |firewalls| hits::count(firewalls, flows))
    }
}
