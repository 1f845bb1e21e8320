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
    /// Its scope as of this position, after which the log has dropped a run.
    Position(Position),
    /// Its scope up to this run.
    UpTo(Arc<LargeRun>),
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
    /// A backlog shares no memory with others. So it is made only if the answers that are alive then take less than
    /// `ceiling`, and counts at once.
    Backlog {
        backlog: ScopeBacklog,
        answers: Arc<AtomicUsize>,
        ceiling: usize,
    },
    Large(Arc<LargeRun>),
    /// The answer takes no work, and no memory that is not counted yet.
    Known(CatchupAnswer),
}

/// What [`Scoper::answered`](super::Scoper::answered) turns into a client's answer.
#[derive(Debug)]
pub struct ScopeAnswer(pub(super) UncountedAnswer);

#[derive(Debug)]
pub(super) enum UncountedAnswer {
    /// It is for one client.
    Own(Arc<Delivery>),
    /// A new encoding of a large run.
    Run(Arc<Delivery>),
    Counted(CatchupAnswer),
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
            ScopeMaterial::Backlog { .. } | ScopeMaterial::Large(..) => false,
            ScopeMaterial::Known(_) => true,
        }
    }

    pub fn run(self) -> ScopeAnswer {
        use UncountedAnswer::{Counted, Own, Run};
        let Self { material, target } = self;
        ScopeAnswer(match material {
            ScopeMaterial::Snapshot(chunks) => Own(target.snapshot(&chunks).into()),
            ScopeMaterial::Digest(chunks, theirs) if theirs == PartSummary::digest(&summaries(&chunks)) => {
                Own(target.resume(ContentDifference::default(), theirs).into())
            }
            ScopeMaterial::Digest(..) => Counted(CatchupAnswer::Undecoded(Undecoded::TooShort)),
            ScopeMaterial::Sketch(chunks, sketch) => {
                let (summaries, whole) = (summaries(&chunks), chunks.iter().map(|chunk| chunk.bytes).sum::<usize>());
                match PartSummary::difference_from(&summaries, &sketch) {
                    Err(undecoded) => Counted(CatchupAnswer::Undecoded(undecoded)),
                    Ok(found) if found.added.iter().map(Entry::size).sum::<usize>() > TARGET_MESSAGE.max(whole / 2) => {
                        Counted(CatchupAnswer::TooFarBehind)
                    }
                    Ok(found) => Own(target.resume(found, PartSummary::digest(&summaries)).into()),
                }
            }
            ScopeMaterial::Backlog { answers, ceiling, .. } if answers.load(Relaxed) >= ceiling => {
                Counted(CatchupAnswer::Busy)
            }
            ScopeMaterial::Backlog { backlog, answers, .. } => {
                let delivery = target.difference(backlog.into_changes(), target.to);
                delivery.set_charge(Charge::new(answers, delivery.footprint()));
                Own(delivery.into())
            }
            ScopeMaterial::Large(run) => match run.encode(target.compression) {
                (delivery, true) => Run(delivery),
                (delivery, false) => Counted(CatchupAnswer::Ready(delivery)),
            },
            ScopeMaterial::Known(answer) => Counted(answer),
        })
    }
}

fn summaries(chunks: &[Arc<Chunk>]) -> Vec<(&PartSummary, &[Entry])> {
    chunks.iter().map(|chunk| chunk.summary()).collect()
}

impl AnswerTarget {
    fn snapshot(&self, chunks: &[Arc<Chunk>]) -> Delivery {
        let Self { compression, to, created, .. } = *self;
        let parts = chunks.iter().map(|chunk| chunk.encoded(compression, to, created)).collect();
        Delivery::concatenate(parts, to, compression, created)
    }

    fn resume(&self, ContentDifference { added, removed }: ContentDifference, digest: Digest) -> Delivery {
        let changes = added.into_iter().map(|entry| (entry, UpdateType::New)).collect();
        let mut delivery = self.difference(changes, FeedHead { digest, ..self.to });
        delivery.end_resume(removed, self.compression);
        delivery
    }

    fn difference(&self, mut changes: Vec<Change>, to: FeedHead) -> Delivery {
        order_as_difference(&mut changes, Some(&self.host));
        Delivery::encode(&changes, to, &[self.compression], self.created)
    }
}
