//! A policy as people write it.

use serde_json::{Value, json};

use super::{
    json::{StreamEntry, number, without_empty},
    rule::{RuleSpec, in_namespace, prefixed, valid},
};
use crate::{
    Direction, KeyFormat, PolicyName, SelectorError,
    api::{ACCOUNT_LABEL, ACCOUNT_LABEL_PREFIX, NAMESPACE_LABEL_PREFIX},
    namespace::NAMESPACE_LABEL,
};

#[derive(Debug, Default)]
pub struct PolicySpec<'a> {
    /// `None` for a policy that is enforced, and empty for a staged one that names no action.
    pub staged_action: Option<&'a str>,
    pub tier: &'a str,
    pub order: Option<f64>,
    pub selector: &'a str,
    pub namespace_selector: &'a str,
    pub account_selector: &'a str,
    /// By [`Direction`].
    pub rules: [Vec<RuleSpec>; 2],
    pub types: Vec<Direction>,
    pub untracked: bool,
    pub pre_dnat: bool,
    pub apply_on_forward: bool,
    pub performance_hints: Vec<&'a str>,
}

impl PolicySpec<'_> {
    /// Typha passes no staged deletion on.
    pub fn entry(&self, name: &PolicyName, format: KeyFormat) -> Result<StreamEntry, SelectorError> {
        let key = name.key(format, self.staged_action.is_some());
        if self.staged_action == Some("Delete") {
            return Ok((key, String::new()));
        }
        let is_modern = format == KeyFormat::Modern;
        let rules = |direction: Direction| -> Result<Value, _> {
            self.rules[direction as usize].iter().map(|rule| rule.value(&name.namespace)).collect()
        };
        let types = self.types.iter().map(|direction| ["ingress", "egress"][*direction as usize]);
        let mut policy = without_empty(json!({
            "namespace": name.namespace,
            "tier": is_modern.then_some(self.tier),
            "order": self.order.map(number),
            "inbound_rules": rules(Direction::Ingress)?,
            "outbound_rules": rules(Direction::Egress)?,
            "types": Vec::from_iter(types),
            "untracked": self.untracked,
            "pre_dnat": self.pre_dnat,
            "apply_on_forward": self.apply_on_forward,
            "performance_hints": self.performance_hints,
            "staged_action": self.staged_action.map(|action| if action.is_empty() && is_modern { "Set" } else { action }),
        }));
        policy["selector"] = valid(self.whole_selector(&name.namespace)?)?.into();
        Ok((key, policy.to_string()))
    }

    /// The selector, with the tests of the namespace and of the ServiceAccount folded in.
    fn whole_selector(&self, namespace: &str) -> Result<String, SelectorError> {
        let and = |first: &str, second: &str| {
            if first.is_empty() || second.is_empty() {
                [first, second].concat()
            } else {
                format!("({first}) && {second}")
            }
        };
        let accounts = prefixed(self.account_selector, ACCOUNT_LABEL_PREFIX)?;
        if !namespace.is_empty() {
            return Ok(and(&and(self.selector, &in_namespace(namespace)), &accounts));
        }
        let namespaces = prefixed(self.namespace_selector, NAMESPACE_LABEL_PREFIX)?;
        let mut whole = self.selector.to_owned();
        for (test, label) in [(namespaces, NAMESPACE_LABEL), (accounts, ACCOUNT_LABEL)] {
            if !test.is_empty() {
                // Calico replaces the text, in the policy's own selector too.
                whole = and(&whole, &test).replace("all()", &format!("has({label})"));
            }
        }
        Ok(whole)
    }
}
