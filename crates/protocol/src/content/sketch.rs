//! A rateless invertible Bloom lookup table: every prefix of it is a sketch of the whole set.
//!
//! Each id is XORed into symbol 0 and into ever fewer of the later ones. XORing two sketches cancels what both sets
//! hold. A symbol that is left with one id shows it, and taking that id out uncovers more.

use std::collections::BTreeSet;

use crate::{digest::EntryId, limits::MAX_SKETCH_SYMBOLS};

pub const SYMBOL_BYTES: usize = 12;

const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Undecoded {
    /// The sets differ by more than this many symbols can tell.
    TooShort,
    /// No set has such a sketch.
    Forged,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Symbol {
    ids: EntryId,
    checks: u32,
}

impl Symbol {
    fn of(id: EntryId) -> Self {
        Self { ids: id, checks: mix(!id) as u32 }
    }

    fn toggle(&mut self, other: Self) {
        self.ids ^= other.ids;
        self.checks ^= other.checks;
    }
}

/// SplitMix64's output function.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// The symbols below `length` that hold `id`: number `i` with a chance of `1 / (1 + i / 2)`.
fn places(id: EntryId, length: usize) -> impl Iterator<Item = usize> {
    let mut state = id;
    let next = move |&place: &usize| {
        state = state.wrapping_add(GAMMA);
        // IEEE 754 defines each of these operations to the bit, so every machine agrees.
        let gap = (place as f64 + 1.5) * (4_294_967_296.0 / (mix(state) as f64 + 1.0).sqrt() - 1.0);
        place.checked_add((gap.ceil() as usize).max(1))
    };
    std::iter::successors(Some(0), next).take_while(move |&place| place < length)
}

#[derive(Debug)]
pub(super) struct Sketch(Box<[Symbol]>);

impl Default for Sketch {
    fn default() -> Self {
        Self::empty(MAX_SKETCH_SYMBOLS)
    }
}

impl Sketch {
    pub(super) fn empty(symbols: usize) -> Self {
        Self(vec![Symbol::default(); symbols].into())
    }

    /// Adds all the ids of a sketch that is at least as long.
    pub(super) fn toggle_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| ours.toggle(*theirs));
    }

    /// Adds an id, or takes it out again.
    pub(super) fn toggle(&mut self, id: EntryId) {
        places(id, self.0.len()).for_each(|place| self.0[place].toggle(Symbol::of(id)));
    }

    pub(super) fn encode(&self, symbols: usize) -> Vec<u8> {
        let bytes = |symbol: &Symbol| symbol.ids.to_le_bytes().into_iter().chain(symbol.checks.to_le_bytes());
        self.0.iter().take(symbols).flat_map(bytes).collect()
    }

    /// The ids that exactly one of the two sets holds.
    pub(super) fn differing(&self, theirs: &[u8]) -> Result<BTreeSet<EntryId>, Undecoded> {
        let (theirs @ [_, ..], []) = theirs.as_chunks::<SYMBOL_BYTES>() else { return Err(Undecoded::Forged) };
        let mut symbols = self.0.get(..theirs.len()).ok_or(Undecoded::Forged)?.to_vec();
        for (symbol, &[ids @ .., a, b, c, d]) in symbols.iter_mut().zip(theirs) {
            symbol.toggle(Symbol { ids: u64::from_le_bytes(ids), checks: u32::from_le_bytes([a, b, c, d]) });
        }

        let (mut found, mut to_look_at) = (BTreeSet::new(), Vec::from_iter(0..symbols.len()));
        while let Some(place) = to_look_at.pop() {
            let symbol = symbols[place];
            if symbol == Symbol::default() || symbol != Symbol::of(symbol.ids) {
                continue;
            }
            // In a real sketch each id empties one symbol for good. This is what bounds the loop.
            if found.len() == symbols.len() || !found.insert(symbol.ids) {
                return Err(Undecoded::Forged);
            }
            for place in places(symbol.ids, symbols.len()) {
                symbols[place].toggle(symbol);
                to_look_at.push(place);
            }
        }
        if symbols.iter().all(|symbol| *symbol == Symbol::default()) { Ok(found) } else { Err(Undecoded::TooShort) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sketch(ids: impl Iterator<Item = u64>) -> Sketch {
        let mut sketch = Sketch::default();
        ids.map(mix).for_each(|id| sketch.toggle(id));
        sketch
    }

    #[test]
    fn one_and_a_half_symbols_for_each_difference_find_them_all_and_fewer_find_nothing_wrong() {
        let (ours, theirs) = (sketch(1..20_001), sketch(501..20_501));
        let expected: BTreeSet<u64> = (1..501).chain(20_001..20_501).map(mix).collect();
        assert_eq!(ours.differing(&theirs.encode(1500)), Ok(expected));
        for symbols in [1, 48, 1000] {
            assert_eq!(ours.differing(&theirs.encode(symbols)), Err(Undecoded::TooShort));
        }
    }

    #[test]
    fn a_sketch_that_would_peel_for_ever_is_forged() {
        let mut forged = Sketch::default();
        forged.0[0] = Symbol::of(7);
        assert!(places(7, 48).count() > 1);
        for bytes in [&forged.encode(48)[..], &[], &[0; 13], &vec![0; (MAX_SKETCH_SYMBOLS + 1) * SYMBOL_BYTES]] {
            assert_eq!(Sketch::default().differing(bytes), Err(Undecoded::Forged));
        }
    }
}
