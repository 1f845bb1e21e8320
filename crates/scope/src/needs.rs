//! Reads the rules of policies and profiles, for the other keys that they refer to.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use serde_json::Value;
use serval_calico::{
    Direction, Key, Selector,
    policy::{NEEDED_EVERYWHERE, PolicyValue, ProfileRules},
    rule::{Criteria, PolicyRule, PortMatch},
    value,
};

use crate::Fallback;

/// Rules with more queries than this have them answered in bundles of about as many, or up to twice as many. A bundle is
/// one group, so a key that answers thousands of a policy's queries, and a host that holds them, are noted a few times.
const QUERIES_PER_BUNDLE: usize = 128;

/// A set of keys that rules refer to. An endpoint in it brings the labels of its profiles along.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum KeyQuery {
    /// The endpoints and network sets that a selector selects.
    Selected(Selector),
    /// The endpoints that have a port of this name.
    Port(String),
    /// The endpoint slices of a Service, which is given as `namespace/name`.
    Service(String),
    /// A bundle of the three above.
    AnyOf(Box<[Arc<KeyQuery>]>),
    /// The keys that every host needs, whatever its rules are.
    Common,
    /// The Nodes, and the addresses from which they tunnel.
    Nodes,
    AllSlices,
    AllProfileLabels,
    Everything,
}

impl KeyQuery {
    /// The queries in a bundle, or else this one.
    pub(crate) fn parts(self: &Arc<Self>) -> &[Arc<Self>] {
        if let Self::AnyOf(parts) = &**self { parts } else { std::slice::from_ref(self) }
    }

    /// Whether the limits apply to it. There is one of each of the others, and the fallbacks rely on them.
    pub(crate) fn is_limited(&self) -> bool {
        *self != Self::Selected(Selector::All)
            && matches!(self, Self::Selected(_) | Self::Port(_) | Self::Service(_) | Self::AnyOf(_))
    }

    /// The names of the labels and ports that it tests, each once.
    pub(crate) fn names(self: &Arc<Self>) -> Vec<&str> {
        let mut names = Vec::new();
        for part in self.parts() {
            match &**part {
                Self::Selected(selector) => selector.list_labels(&mut names),
                Self::Port(name) => names.push(name),
                _ => {}
            }
        }
        names.sort_unstable();
        names.dedup();
        names
    }
}

/// What else a host needs that needs a policy, or a key of a profile.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs {
    pub(crate) queries: Vec<Arc<KeyQuery>>,
    pub(crate) fallback: Option<Fallback>,
}

impl Needs {
    pub(crate) fn of(key: &Key<'_>, value: &[u8]) -> Self {
        let mut needs = match key {
            Key::Policy(_) => Self::of_policy(value, key.namespace().is_none()),
            Key::ProfileRules(_) => Self::of_profile(value),
            Key::UnknownPolicy => Self::everything(Fallback::UnknownKey),
            _ => Self::default(),
        };
        if needs.queries.len() > QUERIES_PER_BUNDLE {
            needs.queries = bundle(needs.queries);
        }
        needs
    }

    /// Stands in for a value that is not understood.
    fn everything(reason: Fallback) -> Self {
        Self { queries: vec![KeyQuery::Everything.into()], fallback: Some(reason) }
    }

    fn of_policy(value: &[u8], is_global: bool) -> Self {
        let Some(policy) = value::object::<PolicyValue>(value) else {
            return Self::everything(Fallback::UnreadableValue);
        };
        if policy.unknown_field().is_some() {
            return Self::everything(Fallback::UnknownField);
        }
        let mut needs = Self::of_lists(|direction| policy.rules(direction));
        if is_global && policy.performance_hints.iter().flatten().any(|hint| hint != NEEDED_EVERYWHERE) {
            needs.fallback = Some(Fallback::UnknownField);
        } else if Selector::parse(&policy.selector).is_err() {
            needs.fallback.get_or_insert(Fallback::UnreadableSelector);
        }
        needs
    }

    fn of_profile(value: &[u8]) -> Self {
        match value::object::<ProfileRules>(value) {
            Some(profile) if profile.has_unknown_field() => Self::everything(Fallback::UnknownField),
            Some(profile) => Self::of_lists(|direction| profile.rules(direction)),
            None => Self::everything(Fallback::UnreadableValue),
        }
    }

    fn of_lists<'v>(list: impl Fn(Direction) -> &'v [Value]) -> Self {
        let mut needs = Self::default();
        for rule in [Direction::Ingress, Direction::Egress].into_iter().flat_map(list) {
            let Ok(rule) = PolicyRule::parse_leniently(rule) else { return Self::everything(Fallback::UnknownField) };
            needs.read_end(rule.source);
            needs.read_end(rule.destination);
        }
        needs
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
        self.queries.extend(selector.map(KeyQuery::Selected).map(Arc::new));
        for port in end.ports.into_iter().flatten() {
            if takes_any_port && let PortMatch::Named(name) = port {
                self.queries.push(KeyQuery::Port(name).into());
            }
        }
        self.queries.extend(service.map(KeyQuery::Service).map(Arc::new));
    }
}

/// A query's hash picks its bundle, so an edit of one rule leaves the other bundles as they are.
fn bundle(queries: Vec<Arc<KeyQuery>>) -> Vec<Arc<KeyQuery>> {
    let (limited, mut bundles): (Vec<_>, Vec<_>) = queries.into_iter().partition(|query| query.is_limited());
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    let mut hashed = Vec::from_iter(limited.into_iter().map(|query| (hasher.hash_one(&query), query)));
    hashed.sort_unstable_by_key(|(hash, _)| *hash);
    hashed.dedup();
    let Some(bits) = (hashed.len() / QUERIES_PER_BUNDLE).checked_ilog2() else {
        bundles.extend(hashed.into_iter().map(|(_, query)| query));
        return bundles;
    };
    let neighbours = hashed.chunk_by(|(first, _), (second, _)| (first ^ second).leading_zeros() >= bits);
    bundles
        .extend(neighbours.map(|parts| KeyQuery::AnyOf(parts.iter().map(|(_, part)| part.clone()).collect()).into()));
    bundles
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_rule(rule: &str) -> (Vec<KeyQuery>, Option<Fallback>) {
        let needs = Needs::of_policy(format!(r#"{{"selector":"has(a)","outbound_rules":[{rule}]}}"#).as_bytes(), true);
        (needs.queries.into_iter().map(Arc::unwrap_or_clone).collect(), needs.fallback)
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
    fn a_policy_that_is_not_understood_needs_everything() {
        for (policy, reason) in [
            (r#"{"selector":"has(a)","namespace_selector":"all()"}"#, Fallback::UnknownField),
            (r#"{"selector":["has(a)"]}"#, Fallback::UnreadableValue),
            (r#"{"selector":"has(a)","inbound_rules":{}}"#, Fallback::UnreadableValue),
        ] {
            assert_eq!(Needs::of_policy(policy.as_bytes(), true), Needs::everything(reason), "{policy}");
        }
    }

    #[test]
    fn an_unknown_hint_is_a_fallback_only_where_hints_count() {
        let fallback = |is_global| Needs::of_policy(br#"{"performance_hints":["Later"]}"#, is_global).fallback;
        assert_eq!([true, false].map(fallback), [Some(Fallback::UnknownField), None]);
    }
}
