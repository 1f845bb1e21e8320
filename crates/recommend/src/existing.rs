//! The policies that are there already, and where a new one goes among them.

use serde_json::Value;
use serval_calico::Selector;

use crate::selectors::LabelMap;

/// What matters of a GlobalNetworkPolicy, staged or not.
#[derive(Debug, Clone)]
pub struct ExistingPolicy {
    name: String,
    is_in_default_tier: bool,
    order: Option<f64>,
    /// `None` if it selects no host.
    selector: Option<Selector>,
    /// Whether a rule with no condition lets everything past the later policies, in either direction.
    allows_all: bool,
    denies_all: bool,
}

impl ExistingPolicy {
    pub fn read(name: String, spec: &Value) -> Self {
        let text = |field: &str| spec[field].as_str().unwrap_or_default();
        let is_in_default_tier = ["", "default"].contains(&text("tier"));
        let last_words = [("ingress", "Ingress"), ("egress", "Egress")].map(|(rules, direction)| {
            let is_governed = spec["types"].as_array().is_none_or(|types| types.iter().any(|it| it == direction));
            let rules = spec[rules].as_array().filter(|_| is_governed);
            rules.into_iter().flatten().filter(|rule| matches_all(rule)).find(|rule| rule["action"] != "Log")
        });
        let ends_in = |action: &str| last_words.iter().flatten().any(|rule| rule["action"] == action);
        let is_for_pods = ["namespaceSelector", "serviceAccountSelector"].iter().any(|field| !text(field).is_empty());
        let is_in_force = !is_for_pods && !["Delete", "Ignore"].contains(&text("stagedAction"));
        Self {
            name,
            is_in_default_tier,
            order: spec["order"].as_f64(),
            selector: Selector::parse(text("selector")).ok().filter(|_| is_in_force),
            allows_all: ends_in("Allow") || is_in_default_tier && ends_in("Pass"),
            denies_all: ends_in("Deny") && spec["preDNAT"] != true && spec["doNotTrack"] != true,
        }
    }

    fn selects(&self, labels: &LabelMap) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(|key| labels.get(key).map(String::as_str)))
    }
}

fn matches_all(rule: &Value) -> bool {
    let is_no_condition = |(field, value): (&String, &Value)| {
        ["action", "metadata"].contains(&&**field) || value.as_object().is_some_and(|fields| fields.is_empty())
    };
    rule.as_object().is_some_and(|fields| fields.iter().all(is_no_condition))
}

/// Where a policy for some hosts goes in the default tier.
pub(crate) struct PolicyPlacement {
    /// As late as can be, so that it overrides no rule that denies. `None` comes last.
    pub(crate) order: Option<f64>,
    /// The policy that denies everything, which it must precede.
    pub(crate) before: Option<String>,
    pub(crate) allowing_all: Vec<String>,
}

impl PolicyPlacement {
    pub(crate) fn among<'p>(existing: impl Iterator<Item = &'p ExistingPolicy>, hosts: &[&LabelMap]) -> Self {
        let mut applying = Vec::from_iter(existing.filter(|policy| hosts.iter().any(|labels| policy.selects(labels))));
        let rank = |policy: &ExistingPolicy| policy.order.unwrap_or(f64::INFINITY);
        applying.sort_by(|a, b| rank(a).total_cmp(&rank(b)).then(a.name.cmp(&b.name)));
        let mut allowing_all = Vec::from_iter(applying.iter().filter(|it| it.allows_all).map(|it| it.name.clone()));
        allowing_all.dedup();
        applying.retain(|policy| policy.is_in_default_tier);
        let wall = applying.iter().find(|policy| policy.denies_all);
        let order = wall.map(|wall| {
            let earlier = applying.iter().filter_map(|policy| policy.order).rfind(|order| *order < rank(wall));
            match (earlier, wall.order) {
                (Some(earlier), Some(order)) => (order - 1.0).max(earlier.midpoint(order)),
                (None, Some(order)) => order - 1.0,
                (earlier, None) => earlier.unwrap_or_default() + 1000.0,
            }
        });
        Self { order, before: wall.map(|wall| wall.name.clone()), allowing_all }
    }
}
