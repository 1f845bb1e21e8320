//! What lets a host keep four bytes for each key, and still check and resume like an agent that keeps every value.

use std::hash::BuildHasher;

use foldhash::{HashMap, fast::FixedState};
use parking_lot::{RwLock, RwLockReadGuard};
use serval_protocol::{Entry, content::ContentSummary};

use super::fingerprints::Fingerprints;

/// The fingerprint of each key's value.
pub type ExpectedValues = HashMap<Box<[u8]>, u32>;

/// Zero for a key that does not exist.
pub fn fingerprint(value: &[u8]) -> u32 {
    if value.is_empty() { 0 } else { (FixedState::default().hash_one(value) as u32).max(1) }
}

/// Every key and value so far.
#[derive(Debug, Default)]
pub struct KeyCatalog {
    index: RwLock<KeyIndex>,
    /// Whether hosts add what they are sent, because nobody here knows what the Typha holds.
    pub(super) learns: bool,
}

#[derive(Debug, Default)]
pub(super) struct KeyIndex {
    numbers: HashMap<Box<[u8]>, u32>,
    entries: HashMap<(u32, u32), Entry>,
    /// The fingerprint that was last recorded, by number. It spares most look-ups in `entries`.
    latest: Vec<u32>,
}

impl KeyCatalog {
    pub fn learning() -> Self {
        Self { learns: true, ..Self::default() }
    }

    /// Returns the key's number, which counts keys in the order of their first record.
    pub fn record(&self, entry: &Entry) -> usize {
        let mut index = self.index.write();
        let next = index.numbers.len() as u32;
        let number = *index.numbers.entry(entry.key().into()).or_insert(next);
        let (fingerprint, keys) = (fingerprint(entry.value()), index.numbers.len());
        index.entries.insert((number, fingerprint), entry.clone());
        index.latest.resize(keys, 0);
        index.latest[number as usize] = fingerprint;
        number as usize
    }

    /// By number.
    pub fn keys(&self) -> Vec<Box<[u8]>> {
        let index = self.index();
        let mut keys = vec![Box::default(); index.keys()];
        index.numbers.iter().for_each(|(key, number)| keys[*number as usize] = key.clone());
        keys
    }

    pub(super) fn index(&self) -> RwLockReadGuard<'_, KeyIndex> {
        self.index.read()
    }
}

impl KeyIndex {
    pub(super) fn number(&self, key: &[u8]) -> Option<usize> {
        self.numbers.get(key).map(|&number| number as usize)
    }

    pub(super) fn entry(&self, number: usize, fingerprint: u32) -> Option<&Entry> {
        self.entries.get(&(number as u32, fingerprint)).filter(|_| fingerprint != 0)
    }

    pub(super) fn knows(&self, number: usize, fingerprint: u32) -> bool {
        self.latest[number] == fingerprint || self.entries.contains_key(&(number as u32, fingerprint))
    }

    pub(super) fn keys(&self) -> usize {
        self.numbers.len()
    }
}

/// One summary for the whole fleet. Hosts hold nearly the same, so moving it from one to the next is cheap.
#[derive(Debug, Default)]
pub(super) struct SharedSummary {
    content: Fingerprints,
    summary: ContentSummary,
}

impl SharedSummary {
    pub(super) fn of(&mut self, content: &Fingerprints, index: &KeyIndex) -> &ContentSummary {
        for number in Vec::from_iter(self.content.differences(content)) {
            let new = content.get(number);
            if let Some(entry) = index.entry(number, self.content.set(number, new)) {
                self.summary.remove(entry);
            }
            if let Some(entry) = index.entry(number, new) {
                self.summary.add(entry);
            }
        }
        &self.summary
    }
}
