//! The policies that are there already, and where a new one goes among them.

use std::collections::BTreeSet;

use serde_json::Value;
use serval_calico::Selector;

use crate::selectors::LabelMap;

const OPEN: &str = "allows everything. Until it stops selecting them, they stay open";
const UNORDERED: &str = "has no order, so the recommended one may override its Deny rules. Give it an order";
const IN_THE_WAY: &str = "lets nothing reach the recommended one, which must follow its Deny rules. \
                          Delete its rule that matches everything";

/// What matters of a GlobalNetworkPolicy, staged or not.
#[derive(Debug, Clone)]
pub struct ExistingPolicy {
    name: String,
    is_in_default_tier: bool,
    order: Option<f64>,
    /// `None` if it selects no host.
    selector: Option<Selector>,
    /// Whether a rule with no condition lets everything in or out.
    allows_all: bool,
    /// Whether such a rule denies or passes everything, so that a later policy of the tier allows nothing.
    is_wall: bool,
    /// Whether it has a rule that denies only some things.
    has_denials: bool,
}

impl ExistingPolicy {
    pub fn read(name: String, spec: &Value) -> Self {
        let text = |field: &str| spec[field].as_str().unwrap_or_default();
        let is_in_default_tier = ["", "default"].contains(&text("tier"));
        let rules = [("ingress", "Ingress"), ("egress", "Egress")].map(|(rules, direction)| {
            let is_governed = spec["types"].as_array().is_none_or(|types| types.iter().any(|it| it == direction));
            spec[rules].as_array().filter(|_| is_governed).map_or(&[][..], Vec::as_slice)
        });
        let last_words = rules.map(|rules| rules.iter().find(|rule| matches_all(rule) && rule["action"] != "Log"));
        let is_ordinary = spec["preDNAT"] != true && spec["doNotTrack"] != true;
        let denies_some = |rule: &Value| rule["action"] == "Deny" && !matches_all(rule);
        let ends_in = |action: &str| last_words.iter().flatten().any(|rule| rule["action"] == action);
        let is_for_pods = ["namespaceSelector", "serviceAccountSelector"].iter().any(|field| !text(field).is_empty());
        let is_in_force = !is_for_pods && !["Delete", "Ignore"].contains(&text("stagedAction"));
        Self {
            name,
            is_in_default_tier,
            order: spec["order"].as_f64(),
            selector: Selector::parse(text("selector")).ok().filter(|_| is_in_force),
            allows_all: ends_in("Allow") || is_in_default_tier && ends_in("Pass"),
            is_wall: is_ordinary && (ends_in("Deny") || ends_in("Pass")),
            has_denials: is_ordinary && rules.into_iter().flatten().any(denies_some),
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
    /// The policy that lets nothing reach a later one, and that it precedes.
    pub(crate) before: Option<String>,
    /// Other policies, each with what a reviewer must know of it.
    pub(crate) cautions: BTreeSet<(String, &'static str)>,
}

impl PolicyPlacement {
    pub(crate) fn among<'p>(existing: impl Iterator<Item = &'p ExistingPolicy>, hosts: &[&LabelMap]) -> Self {
        let mut applying = Vec::from_iter(existing.filter(|policy| hosts.iter().any(|labels| policy.selects(labels))));
        let rank = |policy: &ExistingPolicy| policy.order.unwrap_or(f64::INFINITY);
        applying.sort_by(|a, b| rank(a).total_cmp(&rank(b)).then(a.name.cmp(&b.name)));
        let caution = |policy: &&ExistingPolicy, what| (policy.name.clone(), what);
        let mut cautions = BTreeSet::from_iter(applying.iter().filter(|it| it.allows_all).map(|it| caution(it, OPEN)));
        applying.retain(|policy| policy.is_in_default_tier);
        let unordered = applying.iter().filter(|policy| policy.has_denials && policy.order.is_none());
        cautions.extend(unordered.map(|policy| caution(policy, UNORDERED)));
        let mut wall = applying.iter().find(|policy| policy.is_wall);
        cautions.extend(wall.take_if(|wall| wall.has_denials).map(|wall| caution(wall, IN_THE_WAY)));
        let order = wall.map(|wall| {
            let earlier = applying.iter().filter_map(|policy| policy.order).rfind(|order| *order < rank(wall));
            match (earlier, wall.order) {
                (Some(earlier), Some(order)) => (order - 1.0).max(earlier.midpoint(order)),
                (None, Some(order)) => order - 1.0,
                (earlier, None) => earlier.unwrap_or_default() + 1000.0,
            }
        });
        Self { order, before: wall.map(|wall| wall.name.clone()), cautions }
    }
}
