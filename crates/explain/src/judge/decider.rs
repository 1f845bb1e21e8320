//! Names the step of a way that has the last word.

use serval_calico::ADDED_TIERS;
use serval_flows::{Decider, Decision, PolicyOutcome, RulePlace};

use super::ways::FlowWay;
use crate::{
    StepCause, Verdict,
    additions::{QUARANTINE_POLICY, UNCOVERED_POLICY},
    policy::ApplyingPolicy,
    walk::{WalkPlace, WalkStep, WalkTrace},
};

pub(super) fn unknown(cause: impl ToString) -> Decision {
    Decision { outcome: PolicyOutcome::Unknown, decider: Decider::Other(cause.to_string()) }
}

/// `rule` is counted from 1.
pub(crate) fn rule_place(policy: &ApplyingPolicy, is_egress: bool, rule: usize) -> RulePlace {
    RulePlace { tier: policy.tier_name.clone(), policy: policy.title(), is_egress, rule: rule as u32 }
}

/// A forwarded connection that rules allow at both interfaces is put down to the one that lets it in.
pub(super) fn of(way: &FlowWay<'_>) -> Decision {
    let traces = match way {
        Ok(traces) => traces,
        Err(cause) => return unknown(cause),
    };
    let (outcome, step) = match traces.last() {
        Some(WalkTrace { verdict: Verdict::Denied, steps, .. }) => (PolicyOutcome::Denied, steps.last()),
        Some(WalkTrace { verdict: Verdict::Unknown, steps, .. }) => (PolicyOutcome::Unknown, steps.last()),
        _ => {
            let mut steps = traces.iter().flat_map(|trace| &trace.steps);
            (PolicyOutcome::Allowed, steps.find(|step| step.action == Some("allow")))
        }
    };
    Decision { outcome, decider: step.map_or(Decider::Unfiltered, of_step) }
}

pub(crate) fn of_step(WalkStep { cause, place, action, detail }: &WalkStep<'_>) -> Decider {
    let &WalkPlace { is_egress, tier, policy, profile, rule, .. } = place;
    let [first_added, last_added] = ADDED_TIERS;
    let named = match (policy, profile, rule) {
        (Some(policy), _, Some(rule)) => Some(Decider::Rule(rule_place(policy, is_egress, rule))),
        (_, Some(name), Some(rule)) => Some(Decider::Profile { name: name.to_owned(), rule: rule as u32 }),
        (Some(policy), ..) => Some(Decider::Other(policy.title())),
        (_, Some(name), _) => Some(Decider::Other(format!("profile {name}"))),
        _ => None,
    };
    let is_of = |name: &str| policy.is_some_and(|policy| policy.name.name == name);
    match (cause, tier, named) {
        (StepCause::Rule, _, Some(named)) if is_of(QUARANTINE_POLICY) => named,
        (StepCause::Rule, ..) if is_of(UNCOVERED_POLICY) => Decider::Unfiltered,
        (StepCause::Rule, Some(last), _) if last.tier_name == first_added => Decider::Failsafe,
        (StepCause::Rule, Some(last), _) if last.tier_name == last_added => match action {
            Some("deny") => Decider::Other(Decider::CLOSED_FORWARDING.to_owned()),
            _ => Decider::Unfiltered,
        },
        (StepCause::Rule, _, Some(named)) => named,
        (StepCause::EndOfTier, Some(last), _) => {
            Decider::EndOfTier { tier: last.tier_name.clone(), policy: last.title() }
        }
        (StepCause::EndOfProfiles, ..) => Decider::EndOfProfiles,
        (StepCause::Failsafe, ..) => Decider::Failsafe,
        (_, _, Some(named)) => Decider::Other(format!("{named}: {detail}")),
        (_, _, None) => Decider::Other(detail.clone()),
    }
}
