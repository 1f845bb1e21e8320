//! What one endpoint enforces, read once for any number of packets.

use std::sync::Arc;

use serde_json::Value;
use serval_calico::{
    Direction,
    failsafe::Failsafe,
    policy::ProfileRules,
    rule::{Action, PolicyRule},
    value::object,
};

use crate::{
    Additions, ClusterPolicy, PolicyStage,
    address_test::ServiceAddresses,
    policy::{ApplyingPolicy, TieBreak},
    rule,
};

pub(crate) const DIRECTIONS: [Direction; 2] = [Direction::Ingress, Direction::Egress];

/// Each pair in here is inbound, then outbound.
pub(crate) struct Firewall {
    /// By the order of today's Felix, and then by that of an older one if it may differ.
    pub(crate) orders: Vec<PolicyChains>,
    pub(crate) profiles: Vec<(String, FirewallProfile)>,
    /// A pod has none, and neither has a host whose agent adds rules.
    pub(crate) failsafes: [Vec<Failsafe>; 2],
    pub(crate) spared: Arc<SparedRules>,
    pub(crate) services: ServiceAddresses,
    /// Whether a packet that belongs to no tracked connection is dropped.
    pub(crate) drops_invalid: bool,
    /// Whether an ordinary policy for forwarded traffic selects the endpoint, even a staged one.
    pub(crate) has_forward_tiers: bool,
}

/// The agent's rules that pass a packet on, past the doNotTrack and preDNAT policies.
#[derive(Default)]
pub(crate) struct SparedRules {
    pub(crate) untracked: [Vec<PolicyRule>; 2],
    pub(crate) pre_dnat: Vec<PolicyRule>,
}

/// The policies of each chain, in order.
pub(crate) struct PolicyChains {
    untracked: [Vec<Arc<FirewallPolicy>>; 2],
    pre_dnat: [Vec<Arc<FirewallPolicy>>; 2],
    normal: [Vec<Arc<FirewallPolicy>>; 2],
    forward: [Vec<Arc<FirewallPolicy>>; 2],
}

pub(crate) struct FirewallPolicy {
    pub(crate) applying: ApplyingPolicy,
    /// Whether it is taken to be enforced.
    pub(crate) is_in_force: bool,
    /// It has none for a direction that it leaves alone.
    pub(crate) rules: [Vec<FirewallRule>; 2],
}

pub(crate) enum FirewallProfile {
    Missing,
    NotUnderstood,
    Rules([Vec<FirewallRule>; 2]),
}

pub(crate) struct FirewallRule {
    /// The error says what is not understood.
    pub(crate) parsed: Result<PolicyRule, String>,
    pub(crate) description: String,
    /// Only a rule that is not understood has it, since nothing else shows whether such a rule has changed.
    pub(crate) whole_text: Option<String>,
}

impl FirewallRule {
    fn list(rules: &[Value]) -> Vec<Self> {
        let read = |json| {
            let parsed = rule::parse(json);
            let whole_text = parsed.is_err().then(|| rule::whole_text(json));
            Self { parsed, description: rule::describe(json), whole_text }
        };
        rules.iter().map(read).collect()
    }

    pub(crate) fn action(&self) -> Option<Action> {
        self.parsed.as_ref().ok().map(|rule| rule.action)
    }
}

impl FirewallPolicy {
    pub(crate) fn new(applying: ApplyingPolicy, is_in_force: bool) -> Self {
        let value = &applying.value;
        let rules = DIRECTIONS.map(|way| FirewallRule::list(if value.governs(way) { value.rules(way) } else { &[] }));
        Self { applying, is_in_force, rules }
    }

    /// Into the order in which a packet meets them.
    pub(crate) fn sort(policies: &mut [Arc<Self>], tie_break: TieBreak) {
        policies.sort_by(|a, b| a.applying.compare(&b.applying, tie_break));
    }
}

impl SparedRules {
    pub(crate) fn of(additions: &Additions) -> Self {
        let spared = |direction, is_untracked| {
            additions.spared(direction, is_untracked).iter().filter_map(|rule| rule::parse(rule).ok()).collect()
        };
        Self {
            untracked: DIRECTIONS.map(|direction| spared(direction, true)),
            pre_dnat: spared(Direction::Ingress, false),
        }
    }
}

impl PolicyChains {
    /// By the order of today's Felix, which `policies` have, and then by that of an older one if it may differ.
    pub(crate) fn in_each_order(mut policies: Vec<Arc<FirewallPolicy>>) -> Vec<Self> {
        let mut orders = vec![Self::of(&policies)];
        if policies.iter().any(|it| it.applying.has_legacy_key())
            && !policies.is_sorted_by(|a, b| a.applying.compare(&b.applying, TieBreak::LegacyName).is_le())
        {
            FirewallPolicy::sort(&mut policies, TieBreak::LegacyName);
            orders.push(Self::of(&policies));
        }
        orders
    }

    fn of(policies: &[Arc<FirewallPolicy>]) -> Self {
        let chains = |stage, is_forward: bool| {
            DIRECTIONS.map(|direction| {
                let applies = |policy: &ApplyingPolicy| {
                    policy.stage() == stage
                        && policy.value.governs(direction)
                        && (policy.value.apply_on_forward || !is_forward)
                };
                policies.iter().filter(|policy| applies(&policy.applying)).cloned().collect()
            })
        };
        Self {
            untracked: chains(PolicyStage::Untracked, false),
            pre_dnat: chains(PolicyStage::PreDnat, false),
            normal: chains(PolicyStage::Normal, false),
            forward: chains(PolicyStage::Normal, true),
        }
    }

    pub(crate) fn chain(&self, stage: PolicyStage, direction: Direction, is_forwarded: bool) -> &[Arc<FirewallPolicy>] {
        let chains = match stage {
            PolicyStage::Untracked => &self.untracked,
            PolicyStage::PreDnat => &self.pre_dnat,
            PolicyStage::Normal if is_forwarded => &self.forward,
            PolicyStage::Normal => &self.normal,
        };
        &chains[direction as usize]
    }

    /// The policies that govern a direction, in the order in which a packet meets them.
    pub(crate) fn governing(&self, direction: Direction) -> impl Iterator<Item = &FirewallPolicy> {
        let stages = [&self.untracked, &self.pre_dnat, &self.normal];
        stages.into_iter().flat_map(move |chains| &chains[direction as usize]).map(|policy| &**policy)
    }
}

impl Firewall {
    /// Those of its policies and profiles that are understood.
    pub(crate) fn rules(&self) -> impl Iterator<Item = &PolicyRule> {
        DIRECTIONS.into_iter().flat_map(|direction| self.rules_for(direction))
    }

    pub(crate) fn rules_for(&self, direction: Direction) -> impl Iterator<Item = &PolicyRule> {
        let of_policies = self.orders[0].governing(direction).flat_map(move |policy| &policy.rules[direction as usize]);
        let of_profiles = self.profiles.iter().flat_map(move |(_, profile)| profile.rules(direction));
        of_policies.chain(of_profiles).filter_map(|rule| rule.parsed.as_ref().ok())
    }
}

impl FirewallProfile {
    pub(crate) fn rules(&self, direction: Direction) -> &[FirewallRule] {
        match self {
            Self::Rules(rules) => &rules[direction as usize],
            Self::Missing | Self::NotUnderstood => &[],
        }
    }
}

impl ClusterPolicy<'_> {
    pub(crate) fn profile(&self, name: &str) -> FirewallProfile {
        let Some(value) = self.profile_rules.get(name) else { return FirewallProfile::Missing };
        match object::<ProfileRules>(value).filter(|profile| !profile.has_unknown_field()) {
            Some(profile) => FirewallProfile::Rules(DIRECTIONS.map(|way| FirewallRule::list(profile.rules(way)))),
            None => FirewallProfile::NotUnderstood,
        }
    }
}
