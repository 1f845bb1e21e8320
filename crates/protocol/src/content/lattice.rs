//! A collision-resistant hash of a set that is updated entry by entry: LtHash with 1,024 lanes of 16 bits.
//!
//! A plain sum or XOR of hashes would be as quick, but whoever can write a few hundred labels could make it collide.

use crate::{
    Entry,
    digest::{Digest, EntryId},
};

const LANES: usize = 1024;

type Lanes = [u8; 2 * LANES];

pub(super) fn hash(entry: &Entry) -> (EntryId, Lanes) {
    let key = entry.key();
    let mut lanes = [0; 2 * LANES];
    let mut hasher = blake3::Hasher::new();
    hasher.update(&(key.len() as u64).to_le_bytes()).update(key).update(entry.value());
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

    pub(super) fn add_all(&mut self, other: &Self) {
        self.add(&other.0);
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
