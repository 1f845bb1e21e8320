//! A collision-resistant hash of a set that is updated entry by entry: LtHash with 1,024 lanes of 16 bits.
//!
//! A plain sum or XOR of hashes would be as quick, but whoever can write a few hundred labels could make it collide.

use std::fmt;

use super::EntryId;
use crate::{Entry, message::UpdateType};

const LANES: usize = 1024;

type Lanes = [u8; 2 * LANES];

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

pub(super) fn hash(entry: &Entry) -> (EntryId, Lanes) {
    let (update, mut lanes) = (entry.as_update(UpdateType::Unknown), [0; 2 * LANES]);
    let mut hasher = blake3::Hasher::new();
    hasher.update(&(update.key.len() as u64).to_le_bytes()).update(update.key).update(update.value);
    hasher.finalize_xof().fill(&mut lanes);
    (u64::from_le_bytes(lanes.as_chunks().0[0]), lanes)
}

#[derive(Debug, Clone)]
pub(super) struct Lattice(Box<Lanes>);

impl Default for Lattice {
    fn default() -> Self {
        Self(Box::new([0; 2 * LANES]))
    }
}

impl Lattice {
    pub(super) fn add(&mut self, lanes: &Lanes) {
        self.combine(lanes, u16::wrapping_add);
    }

    pub(super) fn subtract(&mut self, lanes: &Lanes) {
        self.combine(lanes, u16::wrapping_sub);
    }

    fn combine(&mut self, lanes: &Lanes, operation: impl Fn(u16, u16) -> u16) {
        for (sum, lane) in self.0.as_chunks_mut().0.iter_mut().zip(lanes.as_chunks().0) {
            *sum = operation(u16::from_le_bytes(*sum), u16::from_le_bytes(*lane)).to_le_bytes();
        }
    }

    pub(super) fn digest(&self) -> Digest {
        Digest(blake3::hash(&*self.0).into())
    }
}
