//! What the stored copy's writer is told, and what it tells.

use std::collections::BTreeSet;

/// Past this many changed keys, the whole store counts as changed.
const MAX_CHANGED: usize = 100_000;

/// How the stored copy is doing.
#[derive(Debug, Clone, Default)]
pub struct CopyCondition {
    /// When the copy on disk was written, in seconds since 1970. `None` if there is no sound one.
    pub written: Option<i64>,
    /// Why the last write failed.
    pub failure: Option<String>,
    /// By this process.
    pub bytes_written: u64,
}

/// What the copy's writer has found so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CopyProgress {
    /// It rises with each look that finds a change to the host's rules, or to the addresses in them.
    pub version: u64,
    /// Whether the disk has every such change.
    pub is_stored: bool,
    /// The number of the last [`HostPolicy::store_now`] that a look began after.
    pub(super) request: u64,
}

/// The keys in which two views differ.
#[derive(Debug, Default)]
pub(super) enum ChangedKeys {
    Keys(BTreeSet<Box<[u8]>>),
    #[default]
    All,
}

impl ChangedKeys {
    pub(super) fn none() -> Self {
        Self::Keys(BTreeSet::new())
    }

    pub(super) fn add(&mut self, more: Option<impl Iterator<Item = Box<[u8]>>>) {
        match (&mut *self, more) {
            (Self::Keys(keys), Some(more)) if keys.len() < MAX_CHANGED => keys.extend(more),
            _ => *self = Self::All,
        }
    }

    pub(super) fn keys(&self) -> Option<impl Iterator<Item = &[u8]>> {
        if let Self::Keys(keys) = self { Some(keys.iter().map(|key| &**key)) } else { None }
    }
}
