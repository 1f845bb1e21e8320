//! Reads policies and the rules of profiles: which hosts they apply to, and which other keys they refer to.

use serde_json::{Map, Value};

use crate::Fallback;

use serval_calico::{Selector, value};

/// Fields of a policy that neither say where it applies nor refer to a key, other than a tier, which every host gets.
const PLAIN_POLICY_FIELDS: &[&str] = &[
    "namespace",
    "tier",
    "order",
    "untracked",
    "pre_dnat",
    "apply_on_forward",
    "types",
    "annotations",
    "staged_action",
];

/// Fields of a rule that refer to no key, with or without a leading `!`. Typha has already folded the `orig_` fields into
/// the selectors, and Felix ignores tags.
const PLAIN_RULE_FIELDS: &[&str] = &[
    "action",
    "ip_version",
    "protocol",
    "icmp_type",
    "icmp_code",
    "http",
    "log_prefix",
    "metadata",
    "src_net",
    "src_nets",
    "src_tag",
    "dst_net",
    "dst_nets",
    "dst_tag",
    "orig_src_selector",
    "orig_src_namespace_selector",
    "orig_src_service_acct_names",
    "orig_src_service_acct_selector",
    "orig_dst_selector",
    "orig_dst_namespace_selector",
    "orig_dst_service_acct_names",
    "orig_dst_service_acct_selector",
];

/// A set of keys that rules refer to. An endpoint in it brings the labels of its profiles along.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Query {
    /// The endpoints and network sets that a selector selects.
    Selected(Selector),
    /// The endpoints that have a port of this name.
    Port(String),
    /// The endpoint slices of a Service, which is given as `namespace/name`.
    Service(String),
    /// The keys that every host needs, whatever its rules are.
    Common,
    AllSlices,
    AllProfileLabels,
    Everything,
}

/// The hosts that need a key for its own sake.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Target {
    EveryHost,
    /// Those with a HostEndpoint that this selects.
    Selected(Selector),
    /// Those with a HostEndpoint that names this profile.
    Profile(String),
}

/// Who needs a key, and what else they then need.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Rules {
    pub(crate) target: Target,
    pub(crate) queries: Vec<Query>,
    pub(crate) fallback: Option<Fallback>,
}

type Object = Map<String, Value>;

impl Rules {
    /// Stands in for a value that is not understood.
    pub(crate) fn fallback(target: Target, queries: &[Query], reason: Fallback) -> Self {
        Self { target, queries: queries.into(), fallback: Some(reason) }
    }

    pub(crate) fn of_policy(value: &[u8]) -> Self {
        let read = |policy| {
            let mut rules = Self { target: Target::Selected(Selector::ALL), queries: Vec::new(), fallback: None };
            rules.read_policy(policy).map(|()| rules).ok_or(Fallback::UnknownField)
        };
        let rules = value::object(value).ok_or(Fallback::UnreadableValue).and_then(read);
        rules.unwrap_or_else(|reason| Self::fallback(Target::EveryHost, &[Query::Everything], reason))
    }

    pub(crate) fn of_profile(name: &str, value: &[u8]) -> Self {
        let mut rules = Self { target: Target::Profile(name.into()), queries: Vec::new(), fallback: None };
        match value::object::<Object>(value) {
            Some(mut profile) => {
                rules.read_lists(&mut profile);
                if !profile.is_empty() {
                    rules.need_everything(Fallback::UnknownField);
                }
            }
            None => rules.need_everything(Fallback::UnreadableValue),
        }
        rules
    }

    /// Like the other readers, it takes out the fields that it knows, and returns `None` if it does not understand.
    fn read_policy(&mut self, mut policy: Object) -> Option<()> {
        self.target = self.selector(&take_text(&mut policy, "selector")?).map_or(Target::EveryHost, Target::Selected);
        for hint in take_list(&mut policy, "performance_hints")? {
            self.target = Target::EveryHost;
            if hint != "AssumeNeededOnEveryNode" {
                self.fallback = Some(Fallback::UnknownField);
            }
        }
        self.read_lists(&mut policy);
        policy.keys().all(|field| PLAIN_POLICY_FIELDS.contains(&&**field)).then_some(())
    }

    fn read_lists(&mut self, object: &mut Object) {
        let lists = ["inbound_rules", "outbound_rules"].map(|field| take_list(object, field));
        let understood =
            lists.into_iter().try_for_each(|list| list?.into_iter().try_for_each(|rule| self.read_rule(rule)));
        if understood.is_none() {
            self.need_everything(Fallback::UnknownField);
        }
    }

    fn read_rule(&mut self, rule: Value) -> Option<()> {
        let Value::Object(mut rule) = rule else { return None };
        self.read_side(&mut rule, "src")?;
        self.read_side(&mut rule, "dst")?;
        rule.keys().all(|field| PLAIN_RULE_FIELDS.contains(&field.strip_prefix('!').unwrap_or(field))).then_some(())
    }

    fn read_side(&mut self, rule: &mut Object, side: &str) -> Option<()> {
        let wanted = take_text(rule, &format!("{side}_selector"))?;
        let unwanted = take_text(rule, &format!("!{side}_selector"))?;
        let selector = match (&*wanted, &*unwanted) {
            ("", "") => None,
            // A lone negation becomes an IP set of its own, which the packet must not be in.
            (only, "") | ("", only) => Some(self.selector(only).unwrap_or(Selector::ALL)),
            (wanted, unwanted) => {
                let wanted = self.selector(wanted).unwrap_or(Selector::ALL);
                Some(match self.selector(unwanted) {
                    Some(unwanted) => wanted.without(unwanted),
                    None => wanted,
                })
            }
        };
        self.queries.extend(selector.map(Query::Selected));

        for field in [format!("{side}_ports"), format!("!{side}_ports")] {
            for port in take_list(rule, &field)? {
                match port {
                    // With a selector, Felix looks for the name only among what that selects.
                    Value::String(name) if wanted.is_empty() && !is_numeric(&name) => {
                        self.queries.push(Query::Port(name))
                    }
                    Value::String(_) | Value::Number(_) => {}
                    _ => return None,
                }
            }
        }

        let service = take_text(rule, &format!("{side}_service"))?;
        let namespace = take_text(rule, &format!("{side}_service_ns"))?;
        if !service.is_empty() {
            self.queries.push(Query::Service(format!("{namespace}/{service}")));
        }
        Some(())
    }

    fn selector(&mut self, text: &str) -> Option<Selector> {
        let selector = Selector::parse(text).ok();
        if selector.is_none() {
            self.fallback.get_or_insert(Fallback::UnreadableSelector);
        }
        selector
    }

    fn need_everything(&mut self, reason: Fallback) {
        self.queries = vec![Query::Everything];
        self.fallback = Some(reason);
    }
}

/// A field that is absent or `null` is empty. `None` means that it has another type.
fn take_text(object: &mut Object, field: &str) -> Option<String> {
    match object.remove(field) {
        None | Some(Value::Null) => Some(String::new()),
        Some(Value::String(text)) => Some(text),
        Some(_) => None,
    }
}

/// As [`take_text`], for a list.
fn take_list(object: &mut Object, field: &str) -> Option<Vec<Value>> {
    match object.remove(field) {
        None | Some(Value::Null) => Some(Vec::new()),
        Some(Value::Array(list)) => Some(list),
        Some(_) => None,
    }
}

/// Whether a port is a number or a range, and not a name.
fn is_numeric(port: &str) -> bool {
    port.splitn(2, ':').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_rule(rule: &str) -> (Vec<Query>, Option<Fallback>) {
        let rules = Rules::of_policy(format!(r#"{{"selector":"has(a)","outbound_rules":[{rule}]}}"#).as_bytes());
        assert_eq!(rules.target, Target::Selected(Selector::parse("has(a)").unwrap()));
        (rules.queries, rules.fallback)
    }

    #[test]
    fn only_a_name_is_a_named_port() {
        let names = ["80a", "8-9"].map(|name| Query::Port(name.into()));
        assert_eq!(of_rule(r#"{"dst_ports":[80,"80","80:90","80a"],"!dst_ports":["8-9"]}"#), (names.into(), None));
    }

    #[test]
    fn an_unreadable_negation_takes_nothing_away() {
        let wanted = Query::Selected(Selector::parse("has(b)").unwrap());
        let read = of_rule(r#"{"src_selector":"has(b)","!src_selector":"("}"#);
        assert_eq!(read, (vec![wanted], Some(Fallback::UnreadableSelector)));
    }

    #[test]
    fn a_rule_that_is_not_understood_needs_everything() {
        for rule in [
            "7",
            r#"{"dst_domains":["a"]}"#,
            r#"{"!dst_service":"a"}"#,
            r#"{"Src_Selector":"all()"}"#,
            r#"{"src_selector":["all()"]}"#,
            r#"{"src_ports":[{"name":"a"}]}"#,
        ] {
            assert_eq!(of_rule(rule), (vec![Query::Everything], Some(Fallback::UnknownField)), "{rule}");
        }
    }

    #[test]
    fn an_unknown_hint_sends_the_policy_to_every_host() {
        let rules = Rules::of_policy(br#"{"selector":"has(a)","performance_hints":["Later"]}"#);
        assert_eq!(rules, Rules::fallback(Target::EveryHost, &[], Fallback::UnknownField));
    }
}
