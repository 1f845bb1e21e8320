//! Which hosts a policy or a profile applies to. This reads no rule.

use serval_calico::{
    Selector,
    namespace::{NAMESPACE_LABEL, may_select_outside},
    policy::{PolicyOutline, PolicyValue},
    value,
};

/// The hosts that need a key for its own sake.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Recipients {
    EveryHost,
    /// Those with a HostEndpoint that this selects.
    Selected(Selector),
    /// Those with a HostEndpoint that has the label of this namespace, and that the selector selects. Hardly any has such
    /// a label, so the selector is read only once one does.
    Namespace(String, Option<Selector>),
    /// Those with a HostEndpoint that names this profile.
    Profile(String),
}

impl Recipients {
    /// A hint only has Felix program chains to which nothing jumps yet. So that of a namespaced policy is ignored, or
    /// whoever may write in one namespace could send anything to every host. A staged policy decides no packet,
    /// so it is kept in its namespace whatever its selector says.
    pub(crate) fn of_policy(namespace: Option<String>, is_staged: bool, value: &[u8]) -> Self {
        let is_global = namespace.is_none();
        let is_confined = |name: &String| {
            is_staged || PolicyValue::selector_in(value).is_some_and(|text| !may_select_outside(&text, name))
        };
        if let Some(name) = namespace.filter(is_confined) {
            return Self::Namespace(name, None);
        }
        let is_hinted = |policy: &PolicyOutline| policy.performance_hints.iter().flatten().next().is_some();
        let policy = value::outline(value).filter(|policy| !(is_global && is_hinted(policy)));
        policy.and_then(understood_selector).map_or(Self::EveryHost, Self::Selected)
    }

    /// The selector for [`Self::Namespace`].
    pub(crate) fn selector_of(policy: &[u8]) -> Selector {
        value::outline(policy).and_then(understood_selector).unwrap_or(Selector::All)
    }

    /// The labels by which its HostEndpoints are looked for.
    pub(crate) fn names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        match self {
            Self::Selected(selector) => selector.list_labels(&mut names),
            Self::Namespace(..) => names.push(NAMESPACE_LABEL),
            Self::EveryHost | Self::Profile(_) => {}
        }
        names
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        match self {
            Self::EveryHost => 0,
            Self::Selected(selector) => selector.bytes(),
            Self::Namespace(name, selector) => name.len() + selector.as_ref().map_or(0, Selector::bytes),
            Self::Profile(name) => name.len(),
        }
    }
}

/// An unknown field might say where the policy applies.
fn understood_selector(policy: PolicyOutline) -> Option<Selector> {
    Selector::parse(&policy.selector).ok().filter(|_| policy.unknown_field().is_none())
}

#[test]
fn a_global_policy_goes_to_every_host_if_it_has_a_hint_or_may_apply_anywhere() {
    let of_policy = |policy: &str| Recipients::of_policy(None, false, policy.as_bytes());
    for policy in [
        r#"{"selector":"has(a)","namespace_selector":"all()"}"#,
        r#"{"selector":["has(a)"]}"#,
        r#"{"selector":"has(a"}"#,
        r#"{"selector":"has(a)","performance_hints":["Later"]}"#,
    ] {
        assert_eq!(of_policy(policy), Recipients::EveryHost, "{policy}");
    }
    assert_eq!(of_policy(r#"{"selector":null,"inbound_rules":{}}"#), Recipients::Selected(Selector::All));
}
