//! Policy as a frozen store has it.

use serval_explain::ClusterPolicy;
use serval_protocol::feed::FrozenStore;

/// It reads every key, so it belongs on a thread that nobody's policy waits for.
pub fn policy_of(store: &FrozenStore) -> ClusterPolicy<'_> {
    ClusterPolicy::read(store.under(b"").map(|entry| (entry.key(), entry.value())))
}
