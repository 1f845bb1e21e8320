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
    endpoint::LabelledEndpoint,
    policy::{ApplyingPolicy, Staging, TieBreak},
    rule::{self, ServiceAddresses},
};

pub(crate) const DIRECTIONS: [Direction; 2] = [Direction::Ingress, Direction::Egress];

/// Each pair in here is inbound, then outbound.
pub(crate) struct Firewall {
    /// By the order of today's Felix, and then by that of an older one if it may differ.
    pub(crate) orders: Vec<PolicyChains>,
    pub(crate) profiles: Vec<(String, FirewallProfile)>,
    /// A pod has none, and neither has a host whose agent adds rules.
    pub(crate) failsafes: [Vec<Failsafe>; 2],
    /// The agent's rules that pass a packet on, past the doNotTrack policies.
    pub(crate) spared_untracked: [Vec<PolicyRule>; 2],
    pub(crate) spared_pre_dnat: Vec<PolicyRule>,
    pub(crate) services: ServiceAddresses,
    /// Whether a packet that belongs to no tracked connection is dropped.
    pub(crate) drops_invalid: bool,
    /// Whether an ordinary policy for forwarded traffic selects the endpoint, even a staged one.
    pub(crate) has_forward_tiers: bool,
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
}

impl FirewallRule {
    fn list(rules: &[Value]) -> Vec<Self> {
        rules.iter().map(|json| Self { parsed: rule::parse(json), description: rule::describe(json) }).collect()
    }

    pub(crate) fn action(&self) -> Option<Action> {
        self.parsed.as_ref().ok().map(|rule| rule.action)
    }
}

impl PolicyChains {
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
    /// It has those of `policies` that are in force, and no failsafes.
    pub(crate) fn new(
        cluster: &ClusterPolicy<'_>,
        endpoint: &LabelledEndpoint,
        policies: Vec<ApplyingPolicy>,
        additions: Option<&Additions>,
        staging: Staging<'_>,
    ) -> Self {
        let has_forward_tiers =
            policies.iter().any(|it| it.stage() == PolicyStage::Normal && it.value.apply_on_forward);
        let read = |applying: ApplyingPolicy| {
            let value = &applying.value;
            let rules =
                DIRECTIONS.map(|way| FirewallRule::list(if value.governs(way) { value.rules(way) } else { &[] }));
            Arc::new(FirewallPolicy { applying, rules })
        };
        let mut policies = Vec::from_iter(policies.into_iter().filter(|it| cluster.is_in_force(it, staging)).map(read));
        let mut orders = vec![PolicyChains::of(&policies)];
        let as_older = |a: &Arc<FirewallPolicy>, b: &Arc<FirewallPolicy>| {
            let (a, b) = (&a.applying, &b.applying);
            a.stage().cmp(&b.stage()).then_with(|| a.compare(b, TieBreak::LegacyName))
        };
        if policies.iter().any(|it| it.applying.has_legacy_key())
            && !policies.is_sorted_by(|a, b| as_older(a, b).is_le())
        {
            policies.sort_by(as_older);
            orders.push(PolicyChains::of(&policies));
        }
        let spared = |direction, is_untracked| {
            let rules = additions.iter().flat_map(|additions| additions.spared(direction, is_untracked));
            rules.filter_map(|rule| rule::parse(&rule).ok()).collect()
        };
        let check_is_off = cluster.setting(&endpoint.host, "DisableConntrackInvalidCheck");
        let mut firewall = Self {
            orders,
            profiles: endpoint.profiles.iter().map(|name| (name.clone(), cluster.profile(name))).collect(),
            failsafes: Default::default(),
            spared_untracked: DIRECTIONS.map(|direction| spared(direction, true)),
            spared_pre_dnat: spared(Direction::Ingress, false),
            services: ServiceAddresses::default(),
            drops_invalid: additions.is_none() && check_is_off.is_none_or(|value| value.eq_ignore_ascii_case("false")),
            has_forward_tiers,
        };
        firewall.services = ServiceAddresses::named_by(cluster, firewall.rules());
        firewall
    }

    /// Those of its policies and profiles that are understood.
    pub(crate) fn rules(&self) -> impl Iterator<Item = &PolicyRule> {
        let of_policies = DIRECTIONS
            .into_iter()
            .flat_map(|way| self.orders[0].governing(way).flat_map(move |policy| &policy.rules[way as usize]));
        let of_profiles = self.profiles.iter().filter_map(|(_, profile)| match profile {
            FirewallProfile::Rules(rules) => Some(rules),
            FirewallProfile::Missing | FirewallProfile::NotUnderstood => None,
        });
        of_policies.chain(of_profiles.flatten().flatten()).filter_map(|rule| rule.parsed.as_ref().ok())
    }
}

impl ClusterPolicy<'_> {
    fn profile(&self, name: &str) -> FirewallProfile {
        let Some(value) = self.profile_rules.get(name) else { return FirewallProfile::Missing };
        match object::<ProfileRules>(value).filter(|profile| !profile.has_unknown_field()) {
            Some(profile) => FirewallProfile::Rules(DIRECTIONS.map(|way| FirewallRule::list(profile.rules(way)))),
            None => FirewallProfile::NotUnderstood,
        }
    }
}
