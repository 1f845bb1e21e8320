//! What a host with a scope cannot know of the staged policies.

use serval_calico::{
    Key, PolicyName,
    key::{POLICY_PREFIX, without_default_tier},
    policy::PolicyValue,
    value::object,
};
use serval_protocol::feed::FrozenStore;

/// The global policies whose staged version has another selector.
///
/// A host that the staged version no longer selects is not sent it, and yet would lose the policy. So a question names
/// these among its deletions, which take away only what is enforced.
pub fn with_new_selectors(store: &FrozenStore) -> Vec<PolicyName> {
    let global = |is_staged| {
        let policies = store.under(POLICY_PREFIX).filter_map(move |entry| match Key::parse(entry.key()) {
            Key::Policy(policy) if policy.is_staged() == is_staged => Some((policy.name(), entry.value())),
            _ => None,
        });
        policies.filter(|(name, _)| name.namespace.is_empty())
    };
    let enforced = Vec::from_iter(global(false));
    let changed = global(true).filter(|(staged, value)| {
        let differs = |(name, old): &(PolicyName, &[u8])| {
            without_default_tier(&name.name) == without_default_tier(&staged.name)
                && PolicyValue::selector_in(old) != PolicyValue::selector_in(value)
        };
        enforced.iter().any(differs) && object::<PolicyValue>(value).is_none_or(|staged| !staged.is_ignored())
    });
    changed.map(|(name, _)| name).collect()
}
