//! A joining client's request, and the work that answers it.

use std::{sync::Arc, time::Instant};

use super::chunks::Chunk;
use crate::{
    Entry,
    content::{ContentDifference, Digest, PartSummary, Undecoded},
    feed::{CatchupAnswer, Delivery, FeedHead},
    limits::TARGET_MESSAGE,
    message::{Compression, UpdateType},
    store::order_as_difference,
};

/// Encoding or hashing this much takes about a millisecond.
const QUICK_BYTES: usize = 4 * TARGET_MESSAGE;

/// What a session needs before it can follow the runs of its scope.
#[derive(Debug, Clone)]
pub struct ScopeQuery {
    pub holding: HeldScope,
    pub compression: Compression,
    /// Whether the client applies nothing before it has everything.
    pub stages: bool,
}

/// What the client has.
#[derive(Debug, Clone)]
pub enum HeldScope {
    Nothing,
    /// If the scope has another digest, the answer is [`Undecoded::TooShort`].
    Digest(Digest),
    Sketch(Arc<[u8]>),
}

#[derive(Debug)]
pub struct ScopeJob {
    pub(super) ask: ScopeQuery,
    pub(super) host: Box<str>,
    /// The scope, in a safe order.
    pub(super) chunks: Vec<Arc<Chunk>>,
    pub(super) to: FeedHead,
    pub(super) created: Instant,
}

impl ScopeJob {
    /// Whether it can run on the scoper's thread without holding up a change.
    pub fn is_quick(&self) -> bool {
        let is_done = |chunk: &Chunk| match self.ask.holding {
            HeldScope::Nothing => chunk.is_encoded(self.ask.compression),
            _ => chunk.is_summarized(),
        };
        let left: usize = self.chunks.iter().filter(|chunk| !is_done(chunk)).map(|chunk| chunk.bytes).sum();
        left <= QUICK_BYTES && !matches!(self.ask.holding, HeldScope::Sketch(_))
    }

    /// Pass the answer through [`Scoper::answered`](super::Scoper::answered).
    pub fn run(self) -> CatchupAnswer {
        let summaries = || Vec::from_iter(self.chunks.iter().map(|chunk| chunk.summary()));
        match &self.ask.holding {
            HeldScope::Nothing => self.snapshot(),
            HeldScope::Digest(theirs) if *theirs == PartSummary::digest(&summaries()) => {
                self.difference(ContentDifference::default(), *theirs)
            }
            HeldScope::Digest(_) => CatchupAnswer::Undecoded(Undecoded::TooShort),
            HeldScope::Sketch(sketch) => {
                let summaries = summaries();
                let difference = PartSummary::difference_from(&summaries, sketch);
                difference.map_or_else(CatchupAnswer::Undecoded, |found| {
                    self.difference(found, PartSummary::digest(&summaries))
                })
            }
        }
    }

    fn snapshot(&self) -> CatchupAnswer {
        let Self { ask: ScopeQuery { compression, .. }, to, created, .. } = *self;
        let parts = self.chunks.iter().map(|chunk| chunk.encoded(compression, to, created)).collect();
        CatchupAnswer::Ready(Arc::new(Delivery::concatenate(parts, to, compression, created)))
    }

    fn difference(&self, ContentDifference { added, removed }: ContentDifference, digest: Digest) -> CatchupAnswer {
        let whole: usize = self.chunks.iter().map(|chunk| chunk.bytes).sum();
        if added.iter().map(Entry::size).sum::<usize>() > TARGET_MESSAGE.max(whole / 2) {
            return CatchupAnswer::TooFarBehind;
        }
        let mut changes = Vec::from_iter(added.into_iter().map(|entry| (entry, UpdateType::New)));
        order_as_difference(&mut changes, Some(&self.host));
        let mut delivery =
            Delivery::encode(&changes, FeedHead { digest, ..self.to }, &[self.ask.compression], self.created);
        delivery.end_resume(removed, self.ask.compression);
        CatchupAnswer::Ready(Arc::new(delivery))
    }
}
