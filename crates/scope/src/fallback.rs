//! Why a scope is wider than the rules call for.

use strum::{IntoStaticStr, VariantArray};

/// Why a key widens the scope of some hosts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, thiserror::Error, VariantArray, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Fallback {
    /// The key goes to every host. If it lies among the policies, every host gets everything.
    #[error("the key has an unknown shape")]
    UnknownKey,
    /// The hosts that a policy or a profile's rules may apply to get everything, and so does a HostEndpoint's own host. An
    /// endpoint, a network set or a slice goes to the hosts whose rules could select it, and the first two take the labels
    /// of all profiles along. The labels of a profile are taken to be whatever a selector asks for.
    #[error("the value is too long, or is not the JSON that its key calls for")]
    UnreadableValue,
    /// For a field of a rule, a profile or a HostEndpoint, the hosts that it applies to get everything. For a field of a
    /// policy itself, which might say where the policy applies, every host does, or every host with the label of its
    /// namespace. An unknown performance hint sends a global policy to every host.
    #[error("the value has a field that is not understood")]
    UnknownField,
    /// The selector is taken to select everything, or for a namespaced policy's own, everything in that namespace.
    #[error("a selector is malformed, or over a limit")]
    UnreadableSelector,
    /// The hosts that the rules apply to get every endpoint, network set and endpoint slice.
    #[error("the selectors of the rules would take too much work or memory")]
    TooMuchWork,
    /// The host gets everything, because a node's Felix also routes and serves pods.
    #[error("a Node has the host's name")]
    HostIsNode,
}

impl Fallback {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// A name that suits a metric's label.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[test]
fn the_names_are_those_of_the_metrics_label() {
    let names = Vec::from_iter(Fallback::ALL.iter().map(|reason| reason.name()));
    assert_eq!(
        names.join(" "),
        "unknown_key unreadable_value unknown_field unreadable_selector too_much_work host_is_node"
    );
}
