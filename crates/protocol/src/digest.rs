//! The names by which two ends speak of content. Messages carry them, and [`crate::content`] computes them.

use std::fmt;

/// Names one key with one value. Two entries with one id only cost a fall back to a snapshot.
pub type EntryId = u64;

/// Equal if and only if the keys and values are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// Its first 48 bits, which a metric's value holds exactly.
    pub fn short(&self) -> i64 {
        self.0[..6].iter().fold(0, |short, &byte| short << 8 | i64::from(byte))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
