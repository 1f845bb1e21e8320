//! The fingerprint of each key's value, by key number. A host that holds a scope pays only for the pages that it uses.

const PAGE: usize = 256;

type Page = [u32; PAGE];

/// Zero stands for a key that does not exist.
#[derive(Debug, Clone, Default)]
pub struct Fingerprints(Vec<Option<Box<Page>>>);

impl Fingerprints {
    pub fn get(&self, number: usize) -> u32 {
        self.page(number / PAGE)[number % PAGE]
    }

    /// Returns the earlier one.
    pub(super) fn set(&mut self, number: usize, fingerprint: u32) -> u32 {
        if self.0.len() <= number / PAGE {
            self.0.resize(number / PAGE + 1, None);
        }
        let page = self.0[number / PAGE].get_or_insert_with(|| Box::new([0; PAGE]));
        std::mem::replace(&mut page[number % PAGE], fingerprint)
    }

    /// The number and the fingerprint of each key that exists.
    pub fn iter(&self) -> impl Iterator<Item = (usize, u32)> {
        let pages = self.0.iter().enumerate().filter_map(|(index, page)| Some((index * PAGE..).zip(**page.as_ref()?)));
        pages.flatten().filter(|(_, fingerprint)| *fingerprint != 0)
    }

    /// The numbers of the keys in which the two differ.
    pub(super) fn differences(&self, other: &Self) -> impl Iterator<Item = usize> {
        let differs = |&index: &usize| {
            let [own, others] = [self.page(index), other.page(index)];
            !std::ptr::eq(own, others) && own != others
        };
        let pages = (0..self.0.len().max(other.0.len())).filter(differs);
        pages.flat_map(|index| index * PAGE..(index + 1) * PAGE).filter(|&number| self.get(number) != other.get(number))
    }

    fn page(&self, index: usize) -> &Page {
        static EMPTY: Page = [0; PAGE];
        self.0.get(index).and_then(Option::as_deref).unwrap_or(&EMPTY)
    }
}

impl From<&[u32]> for Fingerprints {
    fn from(all: &[u32]) -> Self {
        let page = |some: &[u32]| {
            let mut page = Box::new([0; PAGE]);
            page[..some.len()].copy_from_slice(some);
            Some(page)
        };
        Self(all.chunks(PAGE).map(page).collect())
    }
}

#[test]
fn a_page_that_was_emptied_equals_one_that_never_existed() {
    let (mut sparse, dense) = (Fingerprints::default(), Fingerprints::from(&[0, 7][..]));
    assert_eq!([sparse.set(1, 7), sparse.set(3 * PAGE + 2, 9)], [0, 0]);
    assert_eq!(Vec::from_iter(sparse.iter()), [(1, 7), (3 * PAGE + 2, 9)]);
    assert_eq!(Vec::from_iter(dense.differences(&sparse)), [3 * PAGE + 2]);
    assert_eq!(sparse.set(3 * PAGE + 2, 0), 9);
    assert_eq!(sparse.differences(&dense).next(), None);
}
