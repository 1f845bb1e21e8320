//! A joining client's request, and the work that answers it.

use std::{sync::Arc, time::Instant};

use super::chunks::Chunk;
use crate::{
    Entry,
    content::{Difference, Digest, PartSummary, Undecoded},
    feed::{Answer, Delivery, Head},
    limits::TARGET_MESSAGE,
    message::{Compression, UpdateType},
    store::order_as_difference,
};

/// Encoding or hashing this much takes about a millisecond.
const QUICK_BYTES: usize = 4 * TARGET_MESSAGE;

/// What a session needs before it can follow the runs of its scope.
#[derive(Debug, Clone)]
pub struct Ask {
    pub holding: Holding,
    pub compression: Compression,
    /// Whether the client applies nothing before it has everything.
    pub stages: bool,
}

/// What the client has.
#[derive(Debug, Clone)]
pub enum Holding {
    Nothing,
    /// If the scope has another digest, the answer is [`Undecoded::TooShort`].
    Digest(Digest),
    Sketch(Arc<[u8]>),
}

#[derive(Debug)]
pub struct ScopeJob {
    pub(super) ask: Ask,
    pub(super) host: Box<str>,
    /// The scope, in a safe order.
    pub(super) chunks: Vec<Arc<Chunk>>,
    pub(super) to: Head,
    pub(super) created: Instant,
}

impl ScopeJob {
    /// Whether it can run on the scoper's thread without holding up a change.
    pub fn is_quick(&self) -> bool {
        let is_done = |chunk: &Chunk| match self.ask.holding {
            Holding::Nothing => chunk.is_encoded(self.ask.compression),
            _ => chunk.is_summarized(),
        };
        let left: usize = self.chunks.iter().filter(|chunk| !is_done(chunk)).map(|chunk| chunk.bytes).sum();
        left <= QUICK_BYTES && !matches!(self.ask.holding, Holding::Sketch(_))
    }

    /// Pass the answer through [`Scoper::answered`](super::Scoper::answered).
    pub fn run(self) -> Answer {
        let summaries = || Vec::from_iter(self.chunks.iter().map(|chunk| chunk.summary()));
        match &self.ask.holding {
            Holding::Nothing => self.snapshot(),
            Holding::Digest(theirs) if *theirs == PartSummary::digest(&summaries()) => {
                self.difference(Difference::default(), *theirs)
            }
            Holding::Digest(_) => Answer::Undecoded(Undecoded::TooShort),
            Holding::Sketch(sketch) => {
                let summaries = summaries();
                let difference = PartSummary::difference_from(&summaries, sketch);
                difference
                    .map_or_else(Answer::Undecoded, |found| self.difference(found, PartSummary::digest(&summaries)))
            }
        }
    }

    fn snapshot(&self) -> Answer {
        let Self { ask: Ask { compression, .. }, to, created, .. } = *self;
        let parts = self.chunks.iter().map(|chunk| chunk.encoded(compression, to, created)).collect();
        Answer::Ready(Arc::new(Delivery::concatenate(parts, to, compression, created)))
    }

    fn difference(&self, Difference { added, removed }: Difference, digest: Digest) -> Answer {
        let whole: usize = self.chunks.iter().map(|chunk| chunk.bytes).sum();
        if added.iter().map(Entry::size).sum::<usize>() > TARGET_MESSAGE.max(whole / 2) {
            return Answer::TooFarBehind;
        }
        let mut changes = Vec::from_iter(added.into_iter().map(|entry| (entry, UpdateType::New)));
        order_as_difference(&mut changes, Some(&self.host));
        let mut delivery =
            Delivery::encode(&changes, Head { digest, ..self.to }, &[self.ask.compression], self.created);
        delivery.end_resume(removed, self.ask.compression);
        Answer::Ready(Arc::new(delivery))
    }
}
