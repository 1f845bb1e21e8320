//! Policies: whom they select, and their order.

use std::cmp::Ordering;

use serval_calico::{
    ADDED_TIERS, PolicyName, Selector,
    key::{PolicyKey, without_default_tier},
    policy::PolicyValue,
    value::{Tier, object},
};

use crate::{ClusterPolicy, PolicyStage, cluster::Pair, endpoint::Unreadable};

#[derive(Debug)]
pub(crate) struct ApplyingPolicy {
    pub(crate) name: PolicyName,
    pub(crate) is_staged: bool,
    /// Only a key in the format of Calico 3.31 and earlier has one.
    legacy_name: Option<String>,
    pub(crate) tier_name: String,
    /// `None` if it does not exist.
    pub(crate) tier: Option<Tier>,
    pub(crate) value: PolicyValue,
}

/// `Some` takes the staged policies to be enforced, and has the policies whose deletion is staged.
pub(crate) type Staging<'s> = Option<&'s [PolicyName]>;

/// How policies of equal order are sorted.
#[derive(Debug, Clone, Copy)]
pub(crate) enum TieBreak {
    /// From Calico 3.32 on.
    NameNamespaceKind,
    /// Until then. Either Felix can be given keys in the older format.
    LegacyName,
}

impl ApplyingPolicy {
    pub(crate) fn stage(&self) -> PolicyStage {
        match self.value {
            PolicyValue { untracked: true, .. } => PolicyStage::Untracked,
            PolicyValue { pre_dnat: true, .. } => PolicyStage::PreDnat,
            _ => PolicyStage::Normal,
        }
    }

    /// Whether the end of its tier drops what no rule has decided.
    pub(crate) fn tier_drops(&self) -> bool {
        self.stage() == PolicyStage::Normal && !self.tier.as_ref().is_some_and(Tier::passes)
    }

    fn own_name<'n>(&self, name: &'n PolicyName) -> &'n str {
        if self.legacy_name.is_some() { without_default_tier(&name.name) } else { &name.name }
    }

    pub(crate) fn is_named(&self, other: &PolicyName) -> bool {
        (&self.name.kind, &self.name.namespace) == (&other.kind, &other.namespace)
            && self.own_name(&self.name) == self.own_name(other)
    }

    /// Its name in an answer.
    pub(crate) fn title(&self) -> String {
        format!("{}{}", self.name, if self.is_staged { " (staged)" } else { "" })
    }

    pub(crate) fn has_legacy_key(&self) -> bool {
        self.legacy_name.is_some() && !self.is_added()
    }

    /// Whether it is one of the agent's own.
    pub(crate) fn is_added(&self) -> bool {
        ADDED_TIERS.contains(&&*self.tier_name)
    }

    /// In the order in which a packet meets them. A tier that does not exist comes last, and so does whatever has no order.
    pub(crate) fn compare(&self, other: &Self, tie_break: TieBreak) -> Ordering {
        let number = |order: Option<f64>| order.unwrap_or(f64::INFINITY);
        let tier_order = |policy: &Self| number(policy.tier.as_ref().and_then(|tier| tier.order));
        (self.stage().cmp(&other.stage()))
            .then(self.tier.is_none().cmp(&other.tier.is_none()))
            .then(tier_order(self).total_cmp(&tier_order(other)))
            .then_with(|| self.tier_name.cmp(&other.tier_name))
            .then(number(self.value.order).total_cmp(&number(other.value.order)))
            .then_with(|| self.sorting_name(tie_break).cmp(other.sorting_name(tie_break)))
    }

    fn sorting_name(&self, tie_break: TieBreak) -> impl Iterator<Item = u8> {
        let parts: [&str; 5] = match (&self.legacy_name, &self.name, tie_break) {
            (Some(whole), _, TieBreak::LegacyName) => [whole, "", "", "", ""],
            (_, PolicyName { kind, namespace, name }, _) => [name, "/", namespace, "/", kind],
        };
        parts.into_iter().flat_map(str::bytes)
    }
}

pub(crate) fn selector_of((key, value): Pair<'_>) -> Result<Selector, Unreadable> {
    let selector = PolicyValue::selector_in(value).and_then(|text| Selector::parse(&text).ok());
    selector.ok_or_else(|| Unreadable(key.to_owned()))
}

impl ClusterPolicy<'_> {
    /// The one at this place among its policies.
    pub(crate) fn policy(&self, at: usize) -> Result<ApplyingPolicy, Unreadable> {
        let (parts, (key, value)) = self.policies[at];
        let value = object::<PolicyValue>(value).ok_or_else(|| Unreadable(key.to_owned()))?;
        let named = parts.tier().unwrap_or_else(|| value.tier.clone());
        let tier_name = if named.is_empty() { "default".to_owned() } else { named };
        Ok(ApplyingPolicy {
            name: parts.name(),
            is_staged: parts.is_staged(),
            legacy_name: parts.legacy_name(),
            tier: self.tier(&tier_name),
            tier_name,
            value,
        })
    }

    /// Whether a policy is taken to be enforced. A staged policy replaces the one of its name, even where it selects
    /// other endpoints.
    pub(crate) fn is_in_force(&self, policy: &ApplyingPolicy, staging: Staging<'_>) -> bool {
        match (staging, policy.is_staged) {
            (None, is_staged) => !is_staged,
            (Some(_), true) => !policy.value.is_ignored(),
            (Some(deletions), false) => !deletions.iter().any(|name| policy.is_named(name)) && !self.has_staged(policy),
        }
    }

    /// Whether a staged policy would take the place of this one.
    fn has_staged(&self, enforced: &ApplyingPolicy) -> bool {
        let is_it = |(parts, (_, value)): &(PolicyKey<'_>, Pair<'_>)| {
            parts.is_staged()
                && enforced.is_named(&parts.name())
                && object::<PolicyValue>(value).is_none_or(|staged| !staged.is_ignored())
        };
        self.policies.iter().filter(|(_, (key, _))| key.ends_with(enforced.own_name(&enforced.name))).any(is_it)
    }
}
