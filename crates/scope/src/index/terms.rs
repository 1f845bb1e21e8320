//! Terms, by which keys and the questions about them find each other without a scan.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashMap, hash_map::Entry};
use roaring::{MultiOps, RoaringBitmap};
use serval_calico::Labels;
use smallvec::SmallVec;

/// Something that can be true of a key.
#[derive(Debug, Clone, Copy, Hash)]
pub(super) enum Fact<'a> {
    Exists,
    IsCommon,
    IsEndpoint,
    IsSlice,
    IsProfileLabels,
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

    pub(super) fn of_labels(&self, labels: &Labels) -> impl Iterator<Item = Term> {
        labels.iter().flat_map(|(name, value)| [self.of(Fact::HasLabel(name)), self.of(Fact::LabelIs(name, value))])
    }
}

pub(super) fn union<'a>(sets: impl Iterator<Item = &'a RoaringBitmap>) -> RoaringBitmap {
    let sets: SmallVec<[&RoaringBitmap; 8]> = sets.collect();
    // The library's union of many sets works on a bitmap of 8 KiB, which a few small sets do not repay.
    if sets.spilled() { sets.union() } else { sets.into_iter().fold(RoaringBitmap::new(), |all, set| all | set) }
}

/// Numbers, filed under terms.
#[derive(Debug, Default)]
pub(super) struct Postings(HashMap<Term, RoaringBitmap>);

impl Postings {
    pub(super) fn insert(&mut self, terms: &[Term], id: u32) {
        for &term in terms {
            self.0.entry(term).or_default().insert(id);
        }
    }

    pub(super) fn remove(&mut self, terms: &[Term], id: u32) {
        for &term in terms {
            if let Entry::Occupied(mut ids) = self.0.entry(term) {
                ids.get_mut().remove(id);
                if ids.get().is_empty() {
                    ids.remove();
                }
            }
        }
    }

    pub(super) fn get(&self, term: Term) -> Option<&RoaringBitmap> {
        self.0.get(&term)
    }

    /// Those under any of the terms.
    pub(super) fn any(&self, terms: impl IntoIterator<Item = Term>) -> RoaringBitmap {
        union(terms.into_iter().filter_map(|term| self.get(term)))
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
