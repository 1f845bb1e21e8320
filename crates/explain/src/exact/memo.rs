//! Keeps what has been worked out, and groups what is alike.

use std::{cell::RefCell, collections::HashMap, hash::Hash};

use foldhash::fast::RandomState;

use super::sets::ConnectionSpace;

pub(super) struct Memo<K, V>(RefCell<HashMap<K, V, RandomState>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    /// It keeps nothing that may rest on an operation which passed the budget.
    pub(super) fn get(&self, space: &ConnectionSpace, key: K, work_out: impl FnOnce() -> V) -> V {
        if let Some(known) = self.0.borrow().get(&key) {
            return known.clone();
        }
        let value = work_out();
        if !space.has_failed() {
            self.0.borrow_mut().insert(key, value.clone());
        }
        value
    }
}

/// The values of each key. The keys stay in the order in which they first come, so the work on them is the same each time.
pub(super) fn grouped<K: Eq + Hash + Clone, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let (mut groups, mut places) = (Vec::new(), HashMap::<K, usize, RandomState>::default());
    for (key, value) in pairs {
        let place = *places.entry(key).or_insert_with_key(|key| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[place].1.push(value);
    }
    groups
}
