//! Snapshots for joiners, differences for resumers and merged backlogs for laggards, shared and bounded in number.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Instant,
};

use super::{
    Delivery, FeedCeilings, FeedEvent, Position, Publication,
    delivery::FeedHead,
    ledger::{LiveDeliveries, Pruning},
    log::EventKind,
    pinned::Pinned,
    snapshots::Snapshots,
};
use crate::{
    Entry,
    content::{ContentDifference, Undecoded},
    limits::{MAX_MERGES_BUILDING, MERGED_LEASE, TARGET_MESSAGE},
    message::{Compression, UpdateType},
    store::{Backlog, FrozenStore, order_as_difference},
};

/// What a session needs and cannot get from its log.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct CatchupRequest {
    pub from: CatchupStart,
    pub compression: Compression,
}

/// What the client has.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum CatchupStart {
    Nothing,
    Position(Position),
    /// Clients share a difference only if they send the same sketch, so none can spoil another's.
    Sketch(Arc<[u8]>),
}

impl CatchupStart {
    /// What a client gets from here, as a metric label.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Nothing => "snapshot",
            Self::Position(_) => "backlog",
            Self::Sketch(_) => "difference",
        }
    }
}

/// Reaches the session after every event that was published before it.
#[derive(Debug, Clone)]
pub enum CatchupAnswer {
    Ready(Arc<Delivery>),
    /// Ask again later.
    Busy,
    /// The deletions since that position are forgotten, that sketch's difference costs more than a snapshot, or the
    /// build has failed.
    TooFarBehind,
    Undecoded(Undecoded),
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a step is acted on at once, and never stored")]
pub enum CatchupPlan<T> {
    Answer(T, CatchupAnswer),
    /// Run this off the serving threads and give the result to [`Catchups::built`], or call [`Catchups::failed`].
    Build(CatchupJob),
    /// A build that is under way will answer it.
    Wait,
}

#[derive(Debug)]
pub struct CatchupJob {
    want: CatchupRequest,
    material: Material,
    host: Option<Arc<str>>,
    to: FeedHead,
    created: Instant,
}

#[derive(Debug)]
enum Material {
    Snapshot(FrozenStore),
    Backlog(Backlog),
    Difference(ContentDifference),
}

impl CatchupJob {
    pub fn run(self) -> (CatchupRequest, Arc<Delivery>) {
        let (mut changes, removed) = match self.material {
            Material::Snapshot(whole) => (whole.into_changes(), None),
            Material::Backlog(backlog) => (backlog.into_changes(), None),
            Material::Difference(ContentDifference { added, removed }) => {
                (added.into_iter().map(|entry| (entry, UpdateType::New)).collect(), Some(removed))
            }
        };
        order_as_difference(&mut changes, self.host.as_deref());
        let mut delivery = Delivery::encode(&changes, self.to, &[self.want.compression], self.created);
        if let Some(removed) = removed {
            delivery.end_resume(removed, self.want.compression);
        }
        (self.want, Arc::new(delivery))
    }
}

/// `T` says who asked. No call does work in proportion to the store, or to the number of clients that are behind.
#[derive(Debug)]
pub struct Catchups<T> {
    ceilings: FeedCeilings,
    building: Vec<(CatchupRequest, Vec<T>)>,
    snapshots: Snapshots,
    /// The backlogs and differences that some client may still be reading.
    merged: LiveDeliveries,
    merged_by_want: HashMap<CatchupRequest, Weak<Delivery>>,
    pruning: Pruning,
    batches: Pinned,
    has_abandoned: bool,
}

impl<T> Catchups<T> {
    pub fn new(ceilings: FeedCeilings) -> Self {
        Self {
            ceilings,
            building: Vec::new(),
            snapshots: Snapshots::default(),
            merged: LiveDeliveries::default(),
            merged_by_want: HashMap::new(),
            pruning: Pruning::default(),
            batches: Pinned::default(),
            has_abandoned: false,
        }
    }

    /// Counts an event that is about to be published, and takes back the oldest batches if there are too many.
    pub fn published(&mut self, event: &FeedEvent) {
        if let EventKind::Batch(batch) = &event.0 {
            self.has_abandoned |= self.batches.enter(batch, self.ceilings);
        }
    }

    /// Whether anything was taken back since the last call. Its memory is free only once the sessions that hold it have
    /// had [`ServerSession::release_abandoned`](crate::server::ServerSession::release_abandoned).
    pub fn take_abandoned(&mut self) -> bool {
        std::mem::take(&mut self.has_abandoned)
    }

    pub fn request(&mut self, served: &Publication, want: CatchupRequest, asker: T, now: Instant) -> CatchupPlan<T> {
        let Some((store, head)) = served.sealed() else { return CatchupPlan::Answer(asker, CatchupAnswer::Busy) };
        self.release(&head, now);
        if let Some(delivery) = self.reusable(&want, head.position, now) {
            return CatchupPlan::Answer(asker, CatchupAnswer::Ready(delivery));
        }
        if let Some((_, askers)) = self.building.iter_mut().find(|(building, _)| *building == want) {
            askers.push(asker);
            return CatchupPlan::Wait;
        }
        let material = match &want.from {
            CatchupStart::Nothing => Material::Snapshot(store.freeze()),
            CatchupStart::Position(from) if from.epoch != head.position.epoch || !self.may_merge() => {
                return CatchupPlan::Answer(asker, CatchupAnswer::Busy);
            }
            CatchupStart::Position(from) => match store.backlog_since(from.seq) {
                Some(backlog) => Material::Backlog(backlog),
                None => return CatchupPlan::Answer(asker, CatchupAnswer::TooFarBehind),
            },
            CatchupStart::Sketch(sketch) => match store.summary().map(|summary| summary.difference_from(sketch)) {
                Some(Ok(difference)) => Material::Difference(difference),
                Some(Err(undecoded)) => return CatchupPlan::Answer(asker, CatchupAnswer::Undecoded(undecoded)),
                None => return CatchupPlan::Answer(asker, CatchupAnswer::Busy),
            },
        };
        let job = CatchupJob { want, material, host: served.host.clone(), to: head, created: now };
        if let Material::Difference(difference) = &job.material {
            match difference.added.iter().map(Entry::size).sum::<usize>() {
                // Quicker than a hand-over to another thread, and a socket takes it whole.
                ..=TARGET_MESSAGE => return CatchupPlan::Answer(asker, CatchupAnswer::Ready(job.run().1)),
                size if size > store.bytes() / 2 || self.merged.bytes() >= self.ceilings.merged / 2 => {
                    return CatchupPlan::Answer(asker, CatchupAnswer::TooFarBehind);
                }
                _ if !self.may_merge() => return CatchupPlan::Answer(asker, CatchupAnswer::Busy),
                _ => {}
            }
        }
        self.building.push((job.want.clone(), vec![asker]));
        CatchupPlan::Build(job)
    }

    /// Records a finished job and returns who is waiting for it.
    pub fn built(&mut self, want: CatchupRequest, delivery: &Arc<Delivery>, now: Instant) -> Vec<T> {
        let askers = self.end_build(&want);
        if want.from == CatchupStart::Nothing {
            self.snapshots.add(want.compression, delivery, now);
        } else {
            self.merged.enter(delivery);
            self.pruning.run_if_due(self.merged_by_want.len(), || {
                self.merged_by_want.retain(|_, merged| merged.strong_count() > 0);
                self.merged_by_want.len()
            });
            self.merged_by_want.insert(want, Arc::downgrade(delivery));
        }
        askers
    }

    /// Records that a job will never finish, and returns who is waiting for it.
    pub fn failed(&mut self, want: &CatchupRequest) -> Vec<T> {
        self.end_build(want)
    }

    /// Whether another backlog or large difference may be built at once. If not, a request for one is [`CatchupAnswer::Busy`].
    pub fn has_free_builder(&self) -> bool {
        self.building.iter().filter(|(want, _)| want.from != CatchupStart::Nothing).count() < MAX_MERGES_BUILDING
    }

    fn end_build(&mut self, want: &CatchupRequest) -> Vec<T> {
        self.building.extract_if(.., |(building, _)| building == want).flat_map(|(_, askers)| askers).collect()
    }

    /// Takes back what leads nowhere, and what slow readers would keep from everybody else.
    fn release(&mut self, head: &FeedHead, now: Instant) {
        let is_full = self.merged.bytes() >= self.ceilings.merged;
        self.has_abandoned |= self.snapshots.abandon_before(head.horizon);
        self.has_abandoned |= self.merged.abandon_while(|merged, _| {
            merged.position().seq < head.horizon || is_full && merged.created() + MERGED_LEASE < now
        });
    }

    fn reusable(&self, want: &CatchupRequest, head: Position, now: Instant) -> Option<Arc<Delivery>> {
        if want.from == CatchupStart::Nothing {
            return self.snapshots.reusable(want.compression, head, self.ceilings.snapshots, now);
        }
        let merged = self.merged_by_want.get(want)?.upgrade()?;
        (merged.position().epoch == head.epoch && !merged.is_abandoned()).then_some(merged)
    }

    fn may_merge(&self) -> bool {
        self.has_free_builder() && self.merged.bytes() < self.ceilings.merged
    }
}

#[cfg(test)]
mod tests;
