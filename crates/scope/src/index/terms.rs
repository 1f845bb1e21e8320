//! Terms, by which keys and the questions about them find each other without a scan.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, hash_map::Entry};
use roaring::{MultiOps, RoaringBitmap};
use smallvec::SmallVec;

/// Something that can be true of a key.
#[derive(Debug, Clone, Copy, Hash)]
pub(super) enum Fact<'a> {
    Exists,
    IsCommon,
    IsEndpoint,
    IsSlice,
    IsProfileLabels,
    IsNode,
    /// It is a pool or a global setting that says whether Nodes are needed.
    IsClusterSwitch,
    /// It is an unreadable endpoint. An endpoint also inherits this from a profile whose labels are unreadable.
    IsUnreadable,
    HasLabel(&'a str),
    LabelIs(&'a str, &'a str),
    HasPort(&'a str),
    NamesProfile(&'a str),
    BelongsToService(&'a str),
}

/// The hash of a [`Fact`]. A term only finds candidates, which are then tested, so a collision changes no result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Term(u64);

/// Makes terms, with a random seed.
#[derive(Debug, Default)]
pub(super) struct TermHasher(DefaultHashBuilder);

impl TermHasher {
    pub(super) fn of(&self, fact: Fact<'_>) -> Term {
        Term(self.0.hash_one(fact))
    }
}

pub(super) fn union<'a>(sets: impl Iterator<Item = &'a RoaringBitmap>) -> RoaringBitmap {
    let sets: SmallVec<[&RoaringBitmap; 8]> = sets.collect();
    // The library's union of many sets works on a bitmap of 8 KiB, which a few small sets do not repay.
    if sets.spilled() { sets.union() } else { sets.into_iter().fold(RoaringBitmap::new(), |all, set| all | set) }
}

/// About what a bitmap of a few numbers takes, with its allocations.
pub(super) const BITMAP_BYTES: usize = 240;

/// Numbers, filed under terms.
#[derive(Debug, Default)]
pub(super) struct Postings {
    by_term: HashMap<Term, Posting>,
    bitmaps: usize,
    in_bitmaps: usize,
}

/// Most terms, such as that of a pod's name, have one number.
#[derive(Debug)]
enum Posting {
    One(u32),
    Many(Box<RoaringBitmap>),
}

impl Postings {
    pub(super) fn insert(&mut self, terms: &[Term], id: u32) {
        for &term in terms {
            let posting = self.by_term.entry(term).or_insert(Posting::One(id));
            match posting {
                Posting::Many(ids) => self.in_bitmaps += usize::from(ids.insert(id)),
                Posting::One(first) if *first != id => {
                    *posting = Posting::Many(RoaringBitmap::from([*first, id]).into());
                    self.bitmaps += 1;
                    self.in_bitmaps += 2;
                }
                Posting::One(_) => {}
            }
        }
    }

    pub(super) fn remove(&mut self, terms: &[Term], id: u32) {
        for &term in terms {
            let Entry::Occupied(mut posting) = self.by_term.entry(term) else { continue };
            let is_empty = match posting.get_mut() {
                Posting::One(only) => *only == id,
                Posting::Many(ids) => {
                    self.in_bitmaps -= usize::from(ids.remove(id));
                    self.bitmaps -= usize::from(ids.is_empty());
                    ids.is_empty()
                }
            };
            if is_empty {
                posting.remove();
            }
        }
    }

    pub(super) fn ids(&self, term: Term) -> impl Iterator<Item = u32> {
        let (one, many) = match self.by_term.get(&term) {
            None => (None, None),
            Some(Posting::One(id)) => (Some(*id), None),
            Some(Posting::Many(ids)) => (None, Some(&**ids)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    /// How many are under the term, of all numbers or of those `among`.
    pub(super) fn count(&self, term: Term, among: Option<&RoaringBitmap>) -> u64 {
        match self.by_term.get(&term) {
            None => 0,
            Some(Posting::One(id)) => among.is_none_or(|among| among.contains(*id)).into(),
            Some(Posting::Many(ids)) => among.map_or_else(|| ids.len(), |among| ids.intersection_len(among)),
        }
    }

    /// Those under any of the terms.
    pub(super) fn any(&self, terms: impl IntoIterator<Item = Term>) -> RoaringBitmap {
        let mut singles = SmallVec::<[u32; 16]>::new();
        let mut all = union(terms.into_iter().filter_map(|term| match self.by_term.get(&term)? {
            Posting::Many(ids) => Some(&**ids),
            Posting::One(id) => {
                singles.push(*id);
                None
            }
        }));
        singles.sort_unstable();
        all.extend(singles);
        all
    }

    /// About what it takes in memory.
    pub(super) fn bytes(&self) -> usize {
        self.by_term.allocation_size() + self.bitmaps * BITMAP_BYTES + self.in_bitmaps * size_of::<u16>()
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        [self.by_term.len(), self.bitmaps, self.in_bitmaps] == [0; 3]
    }
}
