//! Reads policies and the rules of profiles: which hosts they apply to, and which other keys they refer to.

use serde_json::Value;
use serval_calico::{
    Direction, Selector,
    policy::{NEEDED_EVERYWHERE, PolicyValue, ProfileRules},
    rule::{Criteria, PolicyRule, PortMatch},
    value,
};

use crate::Fallback;

/// A set of keys that rules refer to. An endpoint in it brings the labels of its profiles along.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum KeyQuery {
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
pub(crate) enum Recipients {
    EveryHost,
    /// Those with a HostEndpoint that this selects.
    Selected(Selector),
    /// Those with a HostEndpoint that names this profile.
    Profile(String),
}

/// Who needs a key, and what else they then need.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Needs {
    pub(crate) target: Recipients,
    pub(crate) queries: Vec<KeyQuery>,
    pub(crate) fallback: Option<Fallback>,
}

impl Needs {
    pub(crate) fn nothing_else(target: Recipients) -> Self {
        Self { target, queries: Vec::new(), fallback: None }
    }

    /// Stands in for a value that is not understood.
    pub(crate) fn fallback(target: Recipients, queries: &[KeyQuery], reason: Fallback) -> Self {
        Self { target, queries: queries.into(), fallback: Some(reason) }
    }

    pub(crate) fn of_policy(value: &[u8]) -> Self {
        let everything = |reason| Self::fallback(Recipients::EveryHost, &[KeyQuery::Everything], reason);
        let Some(policy) = value::object::<PolicyValue>(value) else { return everything(Fallback::UnreadableValue) };
        if policy.unknown_field().is_some() {
            return everything(Fallback::UnknownField);
        }
        let mut rules = match Selector::parse(&policy.selector) {
            Ok(selector) => Self::nothing_else(Recipients::Selected(selector)),
            Err(_) => Self::fallback(Recipients::EveryHost, &[], Fallback::UnreadableSelector),
        };
        for hint in policy.performance_hints.iter().flatten() {
            rules.target = Recipients::EveryHost;
            if hint != NEEDED_EVERYWHERE {
                rules.fallback = Some(Fallback::UnknownField);
            }
        }
        rules.read_lists(|direction| policy.rules(direction));
        rules
    }

    pub(crate) fn of_profile(name: &str, value: &[u8]) -> Self {
        let mut rules = Self::nothing_else(Recipients::Profile(name.into()));
        match value::object::<ProfileRules>(value) {
            Some(profile) if profile.has_unknown_field() => rules.need_everything(Fallback::UnknownField),
            Some(profile) => rules.read_lists(|direction| profile.rules(direction)),
            None => rules.need_everything(Fallback::UnreadableValue),
        }
        rules
    }

    fn read_lists<'v>(&mut self, list: impl Fn(Direction) -> &'v [Value]) {
        for rule in [Direction::Ingress, Direction::Egress].into_iter().flat_map(list) {
            let Ok(rule) = PolicyRule::parse_leniently(rule) else {
                return self.need_everything(Fallback::UnknownField);
            };
            self.read_end(rule.source);
            self.read_end(rule.destination);
        }
    }

    fn read_end(&mut self, end: Criteria) {
        self.fallback = self.fallback.or(end.selector_error.map(|_| Fallback::UnreadableSelector));
        let service = end.service();
        // With a selector, Felix looks for a port's name only among what that selects.
        let takes_any_port = end.selector[0].is_none();
        let selector = match end.selector {
            [Some(wanted), Some(unwanted)] => Some(wanted.without(unwanted)),
            // A lone negation becomes an IP set of its own, which the packet must not be in.
            [wanted, unwanted] => wanted.or(unwanted),
        };
        self.queries.extend(selector.map(KeyQuery::Selected));
        for port in end.ports.into_iter().flatten() {
            if takes_any_port && let PortMatch::Named(name) = port {
                self.queries.push(KeyQuery::Port(name));
            }
        }
        self.queries.extend(service.map(KeyQuery::Service));
    }

    fn need_everything(&mut self, reason: Fallback) {
        self.queries = vec![KeyQuery::Everything];
        self.fallback = Some(reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_rule(rule: &str) -> (Vec<KeyQuery>, Option<Fallback>) {
        let rules = Needs::of_policy(format!(r#"{{"selector":"has(a)","outbound_rules":[{rule}]}}"#).as_bytes());
        assert_eq!(rules.target, Recipients::Selected(Selector::parse("has(a)").unwrap()));
        (rules.queries, rules.fallback)
    }

    #[test]
    fn only_a_name_is_a_named_port() {
        let names = ["80a", "8-9"].map(|name| KeyQuery::Port(name.into()));
        assert_eq!(of_rule(r#"{"dst_ports":[80,"80","80:90","80a"],"!dst_ports":["8-9"]}"#), (names.into(), None));
    }

    #[test]
    fn an_unreadable_negation_takes_nothing_away() {
        let wanted = KeyQuery::Selected(Selector::parse("has(b)").unwrap());
        let read = of_rule(r#"{"src_selector":"has(b)","!src_selector":"("}"#);
        assert_eq!(read, (vec![wanted], Some(Fallback::UnreadableSelector)));
    }

    #[test]
    fn any_other_unreadable_selector_selects_everything() {
        let without_b = Selector::All.without(Selector::parse("has(b)").unwrap());
        for (rule, selector) in [
            (r#"{"dst_selector":"("}"#, Selector::All),
            (r#"{"!dst_selector":"(","dst_selector":"","dst_ports":["web"]}"#, Selector::All),
            (r#"{"!dst_selector":"(","dst_selector":"("}"#, Selector::All),
            (r#"{"!dst_selector":"has(b)","dst_selector":"("}"#, without_b),
        ] {
            assert_eq!(
                of_rule(rule),
                (vec![KeyQuery::Selected(selector)], Some(Fallback::UnreadableSelector)),
                "{rule}"
            );
        }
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
            r#"{"src_ports":["+80"]}"#,
        ] {
            assert_eq!(of_rule(rule), (vec![KeyQuery::Everything], Some(Fallback::UnknownField)), "{rule}");
        }
    }

    #[test]
    fn only_a_value_that_may_refer_to_a_key_must_be_readable() {
        assert_eq!(of_rule(r#"{"action":"reject","protocol":"later","src_nets":[null]}"#), (vec![], None));
    }

    #[test]
    fn a_policy_that_is_not_understood_gives_every_host_everything() {
        for (policy, reason) in [
            (r#"{"selector":"has(a)","namespace_selector":"all()"}"#, Fallback::UnknownField),
            (r#"{"selector":["has(a)"]}"#, Fallback::UnreadableValue),
            (r#"{"selector":"has(a)","inbound_rules":{}}"#, Fallback::UnreadableValue),
        ] {
            let everything = Needs::fallback(Recipients::EveryHost, &[KeyQuery::Everything], reason);
            assert_eq!(Needs::of_policy(policy.as_bytes()), everything, "{policy}");
        }
    }

    #[test]
    fn a_null_selector_is_an_empty_one() {
        assert_eq!(Needs::of_policy(br#"{"selector":null}"#), Needs::of_policy(br#"{"selector":"all()"}"#));
    }

    #[test]
    fn an_unknown_hint_sends_the_policy_to_every_host() {
        let rules = Needs::of_policy(br#"{"selector":"has(a)","performance_hints":["Later"]}"#);
        assert_eq!(rules, Needs::fallback(Recipients::EveryHost, &[], Fallback::UnknownField));
    }
}
