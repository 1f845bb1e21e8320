//! How much memory one feed may spend on clients that are not up to date.

use crate::limits::{MAX_LOG_BYTES, MAX_MERGED_BYTES, MAX_PINNED_BYTES, MAX_SNAPSHOT_BYTES};

/// Each is in bytes, and holds for all the threads that serve the feed together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FeedCeilings {
    /// See [`MAX_LOG_BYTES`]. Give the same number to [`Log::with_ceiling`](super::Log::with_ceiling).
    pub log: usize,
    /// See [`MAX_PINNED_BYTES`].
    pub pinned: usize,
    /// See [`MAX_MERGED_BYTES`].
    pub merged: usize,
    /// See [`MAX_SNAPSHOT_BYTES`].
    pub snapshots: usize,
}

impl Default for FeedCeilings {
    fn default() -> Self {
        Self { log: MAX_LOG_BYTES, pinned: MAX_PINNED_BYTES, merged: MAX_MERGED_BYTES, snapshots: MAX_SNAPSHOT_BYTES }
    }
}
