//! Which compressions a feed's clients read, so that no batch is encoded for a kind of client that is not there.

use std::sync::Arc;

use crate::message::Compression;

/// Its clones all count the same readers, on any thread.
#[derive(Debug, Clone, Default)]
pub(crate) struct FeedReaders(Arc<[Arc<()>; Compression::ALL.len()]>);

/// Batches are encoded in one compression for as long as this lives.
#[derive(Debug)]
pub(crate) struct ReaderPresence {
    _count: Arc<()>,
}

impl FeedReaders {
    pub(crate) fn enter(&self, compression: Compression) -> ReaderPresence {
        ReaderPresence { _count: self.0[compression as usize].clone() }
    }

    pub(super) fn compressions(&self) -> Vec<Compression> {
        Compression::ALL.into_iter().filter(|&kind| Arc::strong_count(&self.0[kind as usize]) > 1).collect()
    }
}
