//! Tells a key that was written or deleted from one that only entered or left a host's scope.

use serval_calico::{Key, Rank};
use serval_scope::{FelixNeeds, HostId, Index};

use crate::{Entry, store::Store};

/// Judges the keys that only one of two views has.
///
/// Such a key says something about the age of the views only if the held view's own endpoints and rules call for it.
/// Otherwise a change to those explains it, and that change is judged for itself.
pub(super) struct Relevance<'a> {
    /// `None` where neither view is a scope, so that every key counts.
    host: Option<&'a str>,
    held: &'a Store,
    offered: &'a Store,
    /// It is built when it is first needed, and has no endpoints or sets but the host's own.
    index: Option<(Index<Entry>, HostId)>,
}

impl<'a> Relevance<'a> {
    pub(super) fn new(host: Option<&'a str>, held: &'a Store, offered: &'a Store) -> Self {
        Self { host, held, offered, index: None }
    }

    pub(super) fn counts(&mut self, entry: &Entry) -> bool {
        let Some(name) = self.host else { return true };
        let is_indexed = self.is_indexed(entry, name);
        let (index, host) = self.index(name);
        if is_indexed {
            return index.get(*host, entry.key()).is_some();
        }
        let _ = index.apply([entry.clone()]);
        let counts = index.get(*host, entry.key()).is_some();
        let _ = index.apply([entry.deletion()]);
        counts
    }

    /// Whether it may count keys that the held view does not call for. That happens if this build cannot read something
    /// that a newer gateway can, or if an endpoint of the host's own inherits labels that only the offer has.
    pub(super) fn is_guessing(&self) -> bool {
        self.index.as_ref().is_some_and(|(index, host)| {
            let is_offered = |entry: &Entry| self.held.get(entry.key()).is_none();
            !index.fallbacks().is_empty() || index.scope(*host).into_iter().flatten().any(is_offered)
        })
    }

    /// The labels of a profile that only the offer has are there too, because a key that is tried may inherit them.
    fn is_indexed(&self, entry: &Entry, name: &str) -> bool {
        match Key::parse(entry.key()) {
            Key::ProfileLabels(_) => true,
            key => key.rank(Some(name)) != Rank::Member && self.held.get(entry.key()).is_some(),
        }
    }

    fn index(&mut self, name: &str) -> &mut (Index<Entry>, HostId) {
        let built = self.index.take().unwrap_or_else(|| {
            let mut index = Index::new([]);
            // Of two values for one key, the last counts.
            let entries = self.offered.entries().chain(self.held.entries());
            let _ = index.apply_difference(entries.filter(|entry| self.is_indexed(entry, name)).cloned());
            // Only the keys that every kind of Felix gets are sure to be in both views.
            let (host, _) = index.attach(name, FelixNeeds::TunnelsOff);
            (index, host)
        });
        self.index.insert(built)
    }
}
