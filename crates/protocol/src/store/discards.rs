//! The keys whose latest version Typha has found invalid since the last resync.

use std::sync::Arc;

use imbl::OrdMap;

/// A clone shares its memory.
#[derive(Debug, Clone, Default)]
pub struct Discards {
    /// The revision that was discarded, by key.
    pub(crate) revisions: OrdMap<Arc<[u8]>, u64>,
    /// The highest revision that the view has seen, of any kind.
    pub latest: u64,
    /// The first revision that came after the last resync. An earlier write may have been discarded unseen.
    pub attentive_since: Option<u64>,
}

impl Discards {
    /// Each key with the revision that was discarded.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.revisions.iter().map(|(key, revision)| (&**key, *revision))
    }

    pub(crate) fn reach(&mut self, latest: u64) {
        if latest > self.latest {
            self.attentive_since.get_or_insert(latest);
        }
        self.latest = latest;
    }
}
