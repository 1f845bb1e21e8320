//! The values of policies, and of the rules of profiles. Each rule stays JSON until [`rule`](crate::rule) reads it, so
//! that one which is not understood spoils no other.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

use crate::value::{object, or_empty, outline};

/// The performance hint that asks for a policy on every host.
pub const NEEDED_EVERYWHERE: &str = "AssumeNeededOnEveryNode";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub fn opposite(self) -> Self {
        if self == Self::Ingress { Self::Egress } else { Self::Ingress }
    }
}

/// Go writes `null` for an empty list.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PolicyValue<Rules = Vec<Value>> {
    #[serde(deserialize_with = "or_empty")]
    pub selector: String,
    /// Empty for the default tier, and where the key names the tier.
    pub tier: String,
    pub order: Option<f64>,
    pub untracked: bool,
    pub pre_dnat: bool,
    pub apply_on_forward: bool,
    pub performance_hints: Option<Vec<String>>,
    inbound_rules: Option<Rules>,
    outbound_rules: Option<Rules>,
    types: Option<Vec<String>>,
    staged_action: String,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

/// A policy without its rules, which are skipped.
pub type PolicyOutline = PolicyValue<IgnoredAny>;

impl PolicyValue {
    /// Reads that field alone, which spares building the rules of a policy that does not apply.
    pub fn selector_in(value: &[u8]) -> Option<String> {
        #[derive(Deserialize)]
        struct SelectorOnly {
            #[serde(default, deserialize_with = "or_empty")]
            selector: String,
        }
        outline::<SelectorOnly>(value).map(|policy| policy.selector)
    }

    pub fn rules(&self, direction: Direction) -> &[Value] {
        [&self.inbound_rules, &self.outbound_rules][direction as usize].as_deref().unwrap_or_default()
    }

    pub fn governs(&self, direction: Direction) -> bool {
        let name = if direction == Direction::Ingress { "ingress" } else { "egress" };
        let types = self.types.as_deref().unwrap_or_default();
        (types.is_empty() || types.iter().any(|listed| listed.eq_ignore_ascii_case(name)))
            && (self.untracked || !self.pre_dnat || direction == Direction::Ingress)
    }

    /// Whether it is a staged policy that is not meant to be enforced.
    pub fn is_ignored(&self) -> bool {
        self.staged_action == "Ignore"
    }
}

impl<Rules> PolicyValue<Rules> {
    /// A field that is not understood, and might change where the policy applies or what it does.
    pub fn unknown_field(&self) -> Option<&str> {
        self.others.keys().map(String::as_str).find(|field| !["namespace", "annotations"].contains(field))
    }
}

#[derive(Debug, Deserialize)]
pub struct ProfileRules {
    inbound_rules: Option<Vec<Value>>,
    outbound_rules: Option<Vec<Value>>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

impl ProfileRules {
    pub fn rules(&self, direction: Direction) -> &[Value] {
        [&self.inbound_rules, &self.outbound_rules][direction as usize].as_deref().unwrap_or_default()
    }

    pub fn has_unknown_field(&self) -> bool {
        !self.others.is_empty()
    }
}

/// A doNotTrack or preDNAT policy with `first_rules` before its own, for those of its endpoints that `also` selects too.
/// `first_rules` is told whether the policy is doNotTrack. Every other field is kept. `None` for any other policy.
pub fn amend_early(value: &[u8], also: &str, first_rules: impl Fn(Direction, bool) -> Vec<Value>) -> Option<String> {
    let has = |field: &[u8]| memchr::memmem::find(value, field).is_some();
    if !has(b"\"untracked\"") && !has(b"\"pre_dnat\"") {
        return None;
    }
    let mut policy: Map<String, Value> = object(value)?;
    let is_untracked = policy.get("untracked") == Some(&Value::Bool(true));
    if !is_untracked && policy.get("pre_dnat") != Some(&Value::Bool(true)) {
        return None;
    }
    let lists = [("inbound_rules", Direction::Ingress), ("outbound_rules", Direction::Egress)];
    for (field, direction) in lists.into_iter().take(1 + usize::from(is_untracked)) {
        let own = policy.get(field).and_then(Value::as_array).cloned().unwrap_or_default();
        policy.insert(field.to_owned(), [first_rules(direction, is_untracked), own].concat().into());
    }
    let selector = policy.get("selector").and_then(Value::as_str).filter(|text| !text.trim().is_empty());
    let selector = format!("({}) && {also}", selector.unwrap_or("all()"));
    policy.insert("selector".to_owned(), selector.into());
    Some(Value::Object(policy).to_string())
}
