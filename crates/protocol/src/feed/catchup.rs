//! Snapshots for joiners, differences for resumers and merged backlogs for laggards, shared and bounded in number.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Instant,
};

use super::{
    Ceilings, Delivery, Event, Position, Publication,
    delivery::Head,
    ledger::{Ledger, Pruning},
    log::Kind,
    pinned::Pinned,
    snapshots::Snapshots,
};
use crate::{
    Entry,
    content::{Difference, Undecoded},
    limits::{MAX_MERGES_BUILDING, MERGED_LEASE, TARGET_MESSAGE},
    message::{Compression, UpdateType},
    store::{Backlog, Frozen, order_as_difference},
};

/// What a session needs and cannot get from its log.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Want {
    pub from: Origin,
    pub compression: Compression,
}

/// What the client has.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Origin {
    Nothing,
    Position(Position),
    /// Clients share a difference only if they send the same sketch, so none can spoil another's.
    Sketch(Arc<[u8]>),
}

impl Origin {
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
pub enum Answer {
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
pub enum Step<T> {
    Answer(T, Answer),
    /// Run this off the serving threads and give the result to [`Catchups::built`], or call [`Catchups::failed`].
    Build(Job),
    /// A build that is under way will answer it.
    Wait,
}

#[derive(Debug)]
pub struct Job {
    want: Want,
    material: Material,
    host: Option<Arc<str>>,
    to: Head,
    created: Instant,
}

#[derive(Debug)]
enum Material {
    Snapshot(Frozen),
    Backlog(Backlog),
    Difference(Difference),
}

impl Job {
    pub fn run(self) -> (Want, Arc<Delivery>) {
        let (mut changes, removed) = match self.material {
            Material::Snapshot(whole) => (whole.into_changes(), None),
            Material::Backlog(backlog) => (backlog.into_changes(), None),
            Material::Difference(Difference { added, removed }) => {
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
    ceilings: Ceilings,
    building: Vec<(Want, Vec<T>)>,
    snapshots: Snapshots,
    /// The backlogs and differences that some client may still be reading.
    merged: Ledger,
    merged_by_want: HashMap<Want, Weak<Delivery>>,
    pruning: Pruning,
    batches: Pinned,
    has_abandoned: bool,
}

impl<T> Default for Catchups<T> {
    fn default() -> Self {
        Self::new(Ceilings::default())
    }
}

impl<T> Catchups<T> {
    pub fn new(ceilings: Ceilings) -> Self {
        Self {
            ceilings,
            building: Vec::new(),
            snapshots: Snapshots::default(),
            merged: Ledger::default(),
            merged_by_want: HashMap::new(),
            pruning: Pruning::default(),
            batches: Pinned::default(),
            has_abandoned: false,
        }
    }

    /// Counts an event that is about to be published, and takes back the oldest batches if there are too many.
    pub fn published(&mut self, event: &Event) {
        if let Kind::Batch(batch) = &event.0 {
            self.has_abandoned |= self.batches.enter(batch, self.ceilings);
        }
    }

    /// Whether anything was taken back since the last call. Its memory is free only once the sessions that hold it have
    /// had [`ServerSession::release_abandoned`](crate::server::ServerSession::release_abandoned).
    pub fn take_abandoned(&mut self) -> bool {
        std::mem::take(&mut self.has_abandoned)
    }

    pub fn request(&mut self, served: &Publication, want: Want, asker: T, now: Instant) -> Step<T> {
        let Some((store, head)) = served.sealed() else { return Step::Answer(asker, Answer::Busy) };
        self.release(&head, now);
        if let Some(delivery) = self.reusable(&want, head.position, now) {
            return Step::Answer(asker, Answer::Ready(delivery));
        }
        if let Some((_, askers)) = self.building.iter_mut().find(|(building, _)| *building == want) {
            askers.push(asker);
            return Step::Wait;
        }
        let material = match &want.from {
            Origin::Nothing => Material::Snapshot(store.freeze()),
            Origin::Position(from) if from.epoch != head.position.epoch || !self.may_merge() => {
                return Step::Answer(asker, Answer::Busy);
            }
            Origin::Position(from) => match store.backlog_since(from.seq) {
                Some(backlog) => Material::Backlog(backlog),
                None => return Step::Answer(asker, Answer::TooFarBehind),
            },
            Origin::Sketch(sketch) => match store.summary().map(|summary| summary.difference_from(sketch)) {
                Some(Ok(difference)) => Material::Difference(difference),
                Some(Err(undecoded)) => return Step::Answer(asker, Answer::Undecoded(undecoded)),
                None => return Step::Answer(asker, Answer::Busy),
            },
        };
        let job = Job { want, material, host: served.host.clone(), to: head, created: now };
        if let Material::Difference(difference) = &job.material {
            match difference.added.iter().map(Entry::size).sum::<usize>() {
                // Quicker than a hand-over to another thread, and a socket takes it whole.
                ..=TARGET_MESSAGE => return Step::Answer(asker, Answer::Ready(job.run().1)),
                size if size > store.bytes() / 2 || self.merged.bytes() >= self.ceilings.merged / 2 => {
                    return Step::Answer(asker, Answer::TooFarBehind);
                }
                _ if !self.may_merge() => return Step::Answer(asker, Answer::Busy),
                _ => {}
            }
        }
        self.building.push((job.want.clone(), vec![asker]));
        Step::Build(job)
    }

    /// Records a finished job and returns who is waiting for it.
    pub fn built(&mut self, want: Want, delivery: &Arc<Delivery>, now: Instant) -> Vec<T> {
        let askers = self.end_build(&want);
        if want.from == Origin::Nothing {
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
    pub fn failed(&mut self, want: &Want) -> Vec<T> {
        self.end_build(want)
    }

    /// Whether another backlog or large difference may be built at once. If not, a request for one is [`Answer::Busy`].
    pub fn has_free_builder(&self) -> bool {
        self.building.iter().filter(|(want, _)| want.from != Origin::Nothing).count() < MAX_MERGES_BUILDING
    }

    fn end_build(&mut self, want: &Want) -> Vec<T> {
        self.building.extract_if(.., |(building, _)| building == want).flat_map(|(_, askers)| askers).collect()
    }

    /// Takes back what leads nowhere, and what slow readers would keep from everybody else.
    fn release(&mut self, head: &Head, now: Instant) {
        let is_full = self.merged.bytes() >= self.ceilings.merged;
        self.has_abandoned |= self.snapshots.abandon_before(head.horizon);
        self.has_abandoned |= self.merged.abandon_while(|merged, _| {
            merged.position().seq < head.horizon || is_full && merged.created() + MERGED_LEASE < now
        });
    }

    fn reusable(&self, want: &Want, head: Position, now: Instant) -> Option<Arc<Delivery>> {
        if want.from == Origin::Nothing {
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
