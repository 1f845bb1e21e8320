//! One key with its value, in a single shared allocation.

use std::sync::Arc;

use crate::{
    gob::{Cursor, writer},
    message::{Update, UpdateType},
};

/// An owned [`Update`] without its type. Cloning shares the bytes.
#[derive(Debug, Clone)]
pub struct Entry(Arc<[u8]>);

const INTACT: &str = "an entry holds what `Entry::new` wrote";

impl Entry {
    pub fn new(update: &Update<'_>) -> Self {
        let parts = [update.key, update.value, update.revision, update.v3_resource_version];
        let mut bytes = Vec::with_capacity(parts.iter().map(|part| part.len()).sum::<usize>() + 32);
        parts.iter().for_each(|part| writer::bytes(&mut bytes, part));
        writer::int(&mut bytes, update.ttl_nanos);
        Self(bytes.into())
    }

    /// The deletion of this key.
    pub fn deletion(&self) -> Self {
        Self::new(&Update { key: self.key(), ..Update::default() })
    }

    /// The same, with this entry's revision.
    pub(crate) fn dated_deletion(&self) -> Self {
        Self::new(&Update { value: &[], ..self.as_update(UpdateType::Deleted) })
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        Cursor(&self.0).bytes().expect(INTACT)
    }

    pub fn value(&self) -> &[u8] {
        self.as_update(UpdateType::Unknown).value
    }

    pub fn as_update(&self, kind: UpdateType) -> Update<'_> {
        let mut cursor = Cursor(&self.0);
        let [key, value, revision, v3_resource_version] = std::array::from_fn(|_| cursor.bytes().expect(INTACT));
        Update { key, value, revision, v3_resource_version, ttl_nanos: cursor.int().expect(INTACT), kind }
    }

    /// The resource version of its last write, if it has one that is a number.
    pub fn revision(&self) -> Option<u64> {
        self.as_update(UpdateType::Unknown).own_revision().filter(|revision| *revision != 0)
    }

    /// About what it takes in memory, with the slot that holds it.
    pub(crate) fn size(&self) -> usize {
        self.0.len() + 64
    }

    /// How many clones of it there are.
    #[cfg(test)]
    pub(crate) fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }
}

impl serval_scope::KeyValue for Entry {
    fn key(&self) -> &[u8] {
        self.key()
    }

    fn value(&self) -> &[u8] {
        self.value()
    }
}
