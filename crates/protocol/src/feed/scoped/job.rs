//! A client's request, and the work that answers it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use super::{chunks::Chunk, history::ScopeBacklog, large::LargeRun};
use crate::{
    Entry,
    content::{ContentDifference, Digest, PartSummary, SYMBOL_BYTES, Undecoded},
    feed::{CatchupAnswer, Delivery, FeedHead, Position, charge::Charge},
    limits::{FIRST_SKETCH_SYMBOLS, TARGET_MESSAGE},
    message::{Compression, UpdateType},
    store::{Change, order_as_difference},
};

/// Encoding or hashing this much takes about a millisecond.
const QUICK_BYTES: usize = 4 * TARGET_MESSAGE;

/// What a session needs before it can follow the runs of its scope, or follow them again.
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
    /// Its scope as of this position, after which the log lacks a run or its encoding.
    Position(Position),
}

#[derive(Debug)]
pub struct ScopeJob {
    pub(super) material: ScopeMaterial,
    pub(super) target: AnswerTarget,
}

/// The chunks are those of the whole scope, in a safe order.
#[derive(Debug)]
pub(super) enum ScopeMaterial {
    Snapshot(Vec<Arc<Chunk>>),
    Digest(Vec<Arc<Chunk>>, Digest),
    Sketch(Vec<Arc<Chunk>>, Arc<[u8]>),
    Backlog(ScopeBacklog, AnswerRoom),
    Large(Arc<LargeRun>, AnswerRoom),
    /// The answer takes no work.
    Known(CatchupAnswer),
}

/// The memory of the answers that are alive. A job that takes much looks at it when it runs, and adds to it at once, or
/// all the jobs in line could pass the ceiling together.
#[derive(Debug)]
pub(super) struct AnswerRoom {
    pub(super) used: Arc<AtomicUsize>,
    pub(super) ceiling: usize,
}

impl AnswerRoom {
    fn has_room(&self) -> bool {
        self.used.load(Relaxed) < self.ceiling
    }

    fn charge(&self, delivery: Option<Arc<Delivery>>) -> CatchupAnswer {
        let Some(delivery) = delivery else { return CatchupAnswer::Busy };
        delivery.set_charge(Charge::new(self.used.clone(), delivery.footprint()));
        CatchupAnswer::Ready(delivery)
    }
}

/// Whom an answer is for, and where it leads.
#[derive(Debug)]
pub(super) struct AnswerTarget {
    pub(super) host: Box<str>,
    pub(super) compression: Compression,
    pub(super) to: FeedHead,
    pub(super) created: Instant,
}

impl ScopeJob {
    /// Whether it can run on the scoper's thread without holding up a change.
    pub fn is_quick(&self) -> bool {
        let is_small = |chunks: &[Arc<Chunk>], is_done: &dyn Fn(&Chunk) -> bool| {
            chunks.iter().filter(|chunk| !is_done(chunk)).map(|chunk| chunk.bytes).sum::<usize>() <= QUICK_BYTES
        };
        match &self.material {
            ScopeMaterial::Snapshot(chunks) => is_small(chunks, &|chunk| chunk.is_encoded(self.target.compression)),
            ScopeMaterial::Digest(chunks, _) => is_small(chunks, &Chunk::is_summarized),
            ScopeMaterial::Sketch(chunks, sketch) => {
                sketch.len() <= FIRST_SKETCH_SYMBOLS * SYMBOL_BYTES && is_small(chunks, &|_| false)
            }
            ScopeMaterial::Backlog(..) | ScopeMaterial::Large(..) => false,
            ScopeMaterial::Known(_) => true,
        }
    }

    /// Pass the answer through [`Scoper::answered`](super::Scoper::answered).
    pub fn run(self) -> CatchupAnswer {
        let Self { material, target } = self;
        match material {
            ScopeMaterial::Snapshot(chunks) => target.snapshot(&chunks),
            ScopeMaterial::Digest(chunks, theirs) if theirs == PartSummary::digest(&summaries(&chunks)) => {
                target.resume(ContentDifference::default(), theirs)
            }
            ScopeMaterial::Digest(..) => CatchupAnswer::Undecoded(Undecoded::TooShort),
            ScopeMaterial::Sketch(chunks, sketch) => {
                let (summaries, whole) = (summaries(&chunks), chunks.iter().map(|chunk| chunk.bytes).sum::<usize>());
                match PartSummary::difference_from(&summaries, &sketch) {
                    Err(undecoded) => CatchupAnswer::Undecoded(undecoded),
                    Ok(found) if found.added.iter().map(Entry::size).sum::<usize>() > TARGET_MESSAGE.max(whole / 2) => {
                        CatchupAnswer::TooFarBehind
                    }
                    Ok(found) => target.resume(found, PartSummary::digest(&summaries)),
                }
            }
            ScopeMaterial::Backlog(backlog, room) => {
                room.charge(room.has_room().then(|| Arc::new(target.difference(backlog.into_changes(), target.to))))
            }
            ScopeMaterial::Large(run, room) => room.charge(run.encoded(target.compression, room.has_room())),
            ScopeMaterial::Known(answer) => answer,
        }
    }
}

fn summaries(chunks: &[Arc<Chunk>]) -> Vec<(&PartSummary, &[Entry])> {
    chunks.iter().map(|chunk| chunk.summary()).collect()
}

impl AnswerTarget {
    fn snapshot(&self, chunks: &[Arc<Chunk>]) -> CatchupAnswer {
        let Self { compression, to, created, .. } = *self;
        let parts = chunks.iter().map(|chunk| chunk.encoded(compression, to, created)).collect();
        CatchupAnswer::Ready(Arc::new(Delivery::concatenate(parts, to, compression, created)))
    }

    fn resume(&self, ContentDifference { added, removed }: ContentDifference, digest: Digest) -> CatchupAnswer {
        let changes = added.into_iter().map(|entry| (entry, UpdateType::New)).collect();
        let mut delivery = self.difference(changes, FeedHead { digest, ..self.to });
        delivery.end_resume(removed, self.compression);
        CatchupAnswer::Ready(Arc::new(delivery))
    }

    fn difference(&self, mut changes: Vec<Change>, to: FeedHead) -> Delivery {
        order_as_difference(&mut changes, Some(&self.host));
        Delivery::encode(&changes, to, &[self.compression], self.created)
    }
}
