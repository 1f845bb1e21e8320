//! The text of owners and decisions: cut to a length, and held once for all flows that have it.

use std::{collections::HashSet, hash::Hash, sync::Arc};

use serval_flows::{Decider, Decision, FlowOwner};

/// Of each name or cause. The longest name that Kubernetes or systemd allows just fits.
pub const MAX_TEXT_BYTES: usize = 256;

pub fn shorten(text: &mut String) {
    text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
}

#[derive(Debug, Default)]
pub struct TextPool {
    owners: HashSet<Arc<FlowOwner>>,
    decisions: HashSet<Arc<Decision>>,
}

fn shared<T: Clone + Eq + Hash>(pool: &mut HashSet<Arc<T>>, value: &T, cut: impl FnOnce(&mut T)) -> Arc<T> {
    if let Some(known) = pool.get(value) {
        return known.clone();
    }
    let mut value = value.clone();
    cut(&mut value);
    // The second copy has no room left over from the cut.
    let value = pool.get(&value).cloned().unwrap_or_else(|| Arc::new(value.clone()));
    pool.insert(value.clone());
    value
}

impl TextPool {
    pub fn owner(&mut self, owner: &FlowOwner) -> Arc<FlowOwner> {
        shared(&mut self.owners, owner, |FlowOwner { unit, user }| unit.iter_mut().chain(user).for_each(shorten))
    }

    pub fn decision(&mut self, decision: &Decision) -> Arc<Decision> {
        shared(&mut self.decisions, decision, |decision| match &mut decision.decider {
            Decider::Rule(place) => [&mut place.tier, &mut place.policy].into_iter().for_each(shorten),
            Decider::EndOfTier { tier, policy } => [tier, policy].into_iter().for_each(shorten),
            Decider::Profile { name: text, .. } | Decider::Other(text) => shorten(text),
            Decider::EndOfProfiles | Decider::Failsafe | Decider::Unfiltered | Decider::BreakGlass => {}
        })
    }

    /// Forgets what nothing else holds.
    pub fn prune(&mut self) {
        self.owners.retain(|owner| Arc::strong_count(owner) > 1);
        self.decisions.retain(|decision| Arc::strong_count(decision) > 1);
    }
}
