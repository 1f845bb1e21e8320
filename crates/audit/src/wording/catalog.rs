//! The sets of addresses of one answer. Its JSON has each set once, and refers to it by its place.

use std::{cell::RefCell, fmt, rc::Rc};

use serde::{Serialize, Serializer};
use serval_explain::exact::AddressSet;
use serval_traffic::amount;

use super::spans::AddressSpan;

/// Groups, networks and names that a text has of one set. The JSON has all of it.
pub(crate) const MAX_TERMS: usize = 12;

/// Its clones are the same catalog.
#[derive(Default, Clone, Serialize)]
pub struct AddressCatalog(Rc<RefCell<Vec<CatalogEntry>>>);

/// The set is `ranges` and the sets that it `includes`, without those that it `excludes`. Only a large set has either.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CatalogEntry {
    pub text: String,
    pub ranges: Vec<AddressSpan>,
    pub includes: Vec<usize>,
    pub excludes: Vec<usize>,
    /// This and the next two are the peers that `text` stands for, less those of the included sets.
    pub hosts: Vec<Rc<str>>,
    pub nodes: Vec<Rc<str>>,
    pub pods: Vec<Rc<str>>,
    pub network_sets: Vec<Rc<str>>,
}

impl AddressCatalog {
    pub(crate) fn add(&self, entry: CatalogEntry) -> usize {
        let mut entries = self.0.borrow_mut();
        entries.push(entry);
        entries.len() - 1
    }
}

/// The first few groups, networks and names of a list.
#[derive(Debug, Default)]
pub(crate) struct AddressTerms {
    pub first: Vec<String>,
    pub count: usize,
}

impl AddressTerms {
    pub fn push(&mut self, term: impl FnOnce() -> String) {
        self.count += 1;
        self.first.extend((self.count <= MAX_TERMS).then(term));
    }

    fn lines(&self, most: usize) -> impl Iterator<Item = String> {
        let shown = &self.first[..most.min(self.first.len())];
        let more = Some(self.count - shown.len()).filter(|more| *more > 0);
        shown.iter().cloned().chain(more.map(|more| format!("and {} more (see --json)", amount(more as u64))))
    }
}

/// A set of addresses in words.
#[derive(Debug, Default)]
pub(crate) struct AddressWords {
    pub terms: AddressTerms,
    pub exceptions: AddressTerms,
    /// Whether some term is a host, a Node or a pod, or a group of those.
    pub names_peers: bool,
}

impl AddressWords {
    pub fn lines(&self, most: usize) -> Vec<String> {
        let exceptions = self.exceptions.lines(most).enumerate();
        let exceptions =
            exceptions.map(|(at, term)| if at < most.min(MAX_TERMS) { format!("but not {term}") } else { term });
        self.terms.lines(most).chain(exceptions).collect()
    }
}

impl fmt::Display for AddressWords {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines(MAX_TERMS).join("; "))
    }
}

/// A set of addresses, with its words and its place in the catalog.
#[derive(Debug, Clone)]
pub struct AddressMention {
    pub set: AddressSet,
    pub(crate) words: Rc<AddressWords>,
    pub(crate) place: usize,
}

impl AddressMention {
    /// A line for each group, network or name, up to `most`, and then as many for the exceptions.
    pub fn terms(&self, most: usize) -> Vec<String> {
        self.words.lines(most)
    }

    /// Whether it is every address of one IP version, or of both.
    pub fn is_any(&self) -> bool {
        [AddressSet::of_version(false), AddressSet::of_version(true), AddressSet::all()].contains(&self.set)
    }
}

impl fmt::Display for AddressMention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.words.fmt(f)
    }
}

impl Serialize for AddressMention {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct MentionJson {
            text: String,
            set: usize,
        }
        MentionJson { text: self.to_string(), set: self.place }.serialize(serializer)
    }
}
