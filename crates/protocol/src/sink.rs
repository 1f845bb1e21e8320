//! Where a client's session puts what it receives.

use crate::{
    Rejection,
    digest::{Digest, EntryId},
    message::{Revisions, SyncStatus, Update},
};

/// Takes what a session receives.
pub trait Sink {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection>;
    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection>;

    /// A sketch of the content that the hello said is held. Only a sink that resumes needs this and the next.
    fn sketch(&mut self, _symbols: usize) -> Option<Vec<u8>> {
        None
    }

    /// The updates so far were a difference from that content.
    fn resumed(&mut self, _removed: &[EntryId], _digest: Digest) -> Result<(), Rejection> {
        Err(Rejection::Mismatch)
    }

    /// What the server's view has seen. `InSync` follows.
    fn revisions(&mut self, _revisions: Revisions) {}
}
