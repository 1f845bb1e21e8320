//! One read from an upstream, on its way into a publisher.

use super::{Offer, Publisher};
use crate::{
    Now, Rejection,
    content::{Digest, EntryId},
    freshness::Resync,
    message::{Revisions, SyncStatus, Update},
    sink::Sink,
};

/// The sink for one read.
#[derive(Debug)]
pub struct Reception<'p> {
    publisher: &'p mut Publisher,
    now: Now,
    pub received: Received,
}

/// What a read has brought.
#[derive(Debug, Clone, Copy, Default)]
pub struct Received {
    pub updates: usize,
    /// Whether a difference took the place of a snapshot.
    pub is_resumed: bool,
    /// Whether the upstream's view was refused because it could go back in time.
    pub is_behind: bool,
    /// The complete view that was taken.
    pub resync: Option<Resync>,
}

impl<'p> Reception<'p> {
    pub fn new(publisher: &'p mut Publisher, now: Now) -> Self {
        Self { publisher, now, received: Received::default() }
    }

    /// Offers a complete view that was staged elsewhere.
    pub(crate) fn consider(&mut self, offer: Offer) -> Result<(), Rejection> {
        let outcome = self.publisher.consider(offer, self.now);
        self.note(outcome.map(Some))
    }

    fn note(&mut self, outcome: Result<Option<Resync>, Rejection>) -> Result<(), Rejection> {
        let resync = outcome.inspect_err(|rejection| self.received.is_behind |= rejection.is_of_older_view())?;
        self.received.resync = resync.or(self.received.resync);
        Ok(())
    }
}

impl Sink for Reception<'_> {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        self.received.updates += updates.len();
        let outcome = self.publisher.apply(updates);
        self.note(outcome.map(|()| None))
    }

    /// A later fall from `InSync` changes nothing: the updates still build on a complete view.
    fn status(&mut self, status: SyncStatus) -> Result<(), Rejection> {
        let outcome = if status == SyncStatus::InSync { self.publisher.complete_resync(self.now) } else { Ok(None) };
        self.note(outcome)
    }

    fn sketch(&mut self, symbols: usize) -> Option<Vec<u8>> {
        self.publisher.summary().map(|summary| summary.sketch(symbols))
    }

    fn resumed(&mut self, removed: &[EntryId], digest: Digest) -> Result<(), Rejection> {
        self.publisher.resume(removed, digest).inspect(|()| self.received.is_resumed = true)
    }

    fn revisions(&mut self, revisions: Revisions) {
        self.publisher.state_revisions(revisions);
    }
}
