//! Snapshots for joiners, differences for resumers and merged backlogs for laggards, shared and bounded in number.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use super::{
    Delivery, Position, Publisher,
    delivery::Head,
    store::{Change, Frozen, order_as_difference},
};
use crate::{
    Entry,
    content::{Difference, EntryId, Undecoded},
    limits::{MAX_MERGED_BYTES, MAX_MERGES_BUILDING, MAX_SNAPSHOTS, MERGED_LEASE, SNAPSHOT_REUSE, TARGET_MESSAGE},
    message::{Compression, UpdateType},
};

/// What a session needs and cannot get from its log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Want {
    pub from: Origin,
    pub compression: Compression,
}

/// What the client has.
#[derive(Debug, Clone, PartialEq, Eq)]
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
    /// The deletions since that position are forgotten, or that sketch's difference costs more than a snapshot.
    TooFarBehind,
    Undecoded(Undecoded),
}

#[derive(Debug)]
pub enum Step<T> {
    Answer(T, Answer),
    /// Run this off the serving threads and give the result to [`Catchups::built`].
    Build(Job),
    /// A build that is under way will answer it.
    Wait,
}

#[derive(Debug)]
pub struct Job {
    want: Want,
    /// For a snapshot, in place of `changes`.
    whole: Option<Frozen>,
    changes: Vec<Change>,
    /// For a resume.
    removed: Option<Vec<EntryId>>,
    to: Head,
    created: Instant,
}

impl Job {
    pub fn run(self) -> (Want, Arc<Delivery>) {
        let mut changes = self.whole.map_or(self.changes, Frozen::into_changes);
        order_as_difference(&mut changes);
        let mut delivery = Delivery::encode(&changes, self.to, &[self.want.compression], self.created);
        self.removed.into_iter().for_each(|removed| delivery.end_resume(removed, self.want.compression));
        (self.want, Arc::new(delivery))
    }
}

/// `T` says who asked.
#[derive(Debug)]
pub struct Catchups<T> {
    building: Vec<(Want, Vec<T>)>,
    /// Everything that some client may still be reading.
    live: Vec<(Want, Weak<Delivery>)>,
    /// The newest snapshot in each compression, and when it was finished.
    newest: [Option<(Arc<Delivery>, Instant)>; Compression::ALL.len()],
}

impl<T> Default for Catchups<T> {
    fn default() -> Self {
        Self { building: Vec::new(), live: Vec::new(), newest: Default::default() }
    }
}

impl<T> Catchups<T> {
    pub fn request(&mut self, publisher: &Publisher, want: Want, asker: T, now: Instant) -> Step<T> {
        let Some((store, head)) = publisher.sealed() else { return Step::Answer(asker, Answer::Busy) };
        self.release(&head, now);
        if let Some(delivery) = self.reusable(&want, &head, now) {
            return Step::Answer(asker, Answer::Ready(delivery));
        }
        if let Some((_, askers)) = self.building.iter_mut().find(|(building, _)| *building == want) {
            askers.push(asker);
            return Step::Wait;
        }
        let new = |entry: Entry| (entry, UpdateType::New);
        let (changes, removed) = match &want.from {
            Origin::Nothing => (Vec::new(), None),
            Origin::Position(from) if from.epoch != head.position.epoch || !self.may_merge() => {
                return Step::Answer(asker, Answer::Busy);
            }
            Origin::Position(from) => match store.changes_since(from.seq) {
                Some(changes) => (changes, None),
                None => return Step::Answer(asker, Answer::TooFarBehind),
            },
            Origin::Sketch(sketch) => match publisher.summary().map(|summary| summary.difference_from(sketch)) {
                Some(Ok(Difference { added, removed })) => (added.into_iter().map(new).collect(), Some(removed)),
                Some(Err(undecoded)) => return Step::Answer(asker, Answer::Undecoded(undecoded)),
                None => return Step::Answer(asker, Answer::Busy),
            },
        };
        let whole = (want.from == Origin::Nothing).then(|| store.freeze());
        let job = Job { want, whole, changes, removed, to: head, created: now };
        if job.removed.is_some() {
            match job.changes.iter().map(|(entry, _)| entry.size()).sum::<usize>() {
                // Quicker than a hand-over to another thread, and a socket takes it whole.
                ..=TARGET_MESSAGE => return Step::Answer(asker, Answer::Ready(job.run().1)),
                size if size > store.bytes() / 2 || self.merged_bytes() >= MAX_MERGED_BYTES / 2 => {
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
        self.live.push((want.clone(), Arc::downgrade(delivery)));
        if want.from == Origin::Nothing {
            self.newest[want.compression as usize] = Some((delivery.clone(), now));
        }
        self.building.extract_if(.., |(building, _)| *building == want).flat_map(|(_, askers)| askers).collect()
    }

    /// Forgets what nobody reads, and takes back what slow readers would keep from everybody else.
    fn release(&mut self, head: &Head, now: Instant) {
        let is_full = self.merged_bytes() >= MAX_MERGED_BYTES;
        self.live.retain(|(want, delivery)| {
            let Some(delivery) = delivery.upgrade() else { return false };
            let leads_nowhere = delivery.position().seq < head.horizon;
            if leads_nowhere || is_full && want.from != Origin::Nothing && delivery.created() + MERGED_LEASE < now {
                delivery.abandon();
            }
            !delivery.is_abandoned()
        });
    }

    fn reusable(&self, want: &Want, Head { position: head, .. }: &Head, now: Instant) -> Option<Arc<Delivery>> {
        let alike = || self.live.iter().filter(|(built, _)| built == want).filter_map(|(_, weak)| weak.upgrade());
        if want.from != Origin::Nothing {
            return alike().find(|delivery| delivery.position().epoch == head.epoch);
        }
        let (snapshot, finished) =
            self.newest[want.compression as usize].as_ref().filter(|(newest, _)| !newest.is_abandoned())?;
        let crowded = || alike().filter(|other| other.position().epoch == head.epoch).count() >= MAX_SNAPSHOTS;
        let serves = snapshot.position() == *head
            || snapshot.position().epoch == head.epoch && (now < *finished + SNAPSHOT_REUSE || crowded());
        serves.then(|| snapshot.clone())
    }

    fn may_merge(&self) -> bool {
        self.building.iter().filter(|(want, _)| want.from != Origin::Nothing).count() < MAX_MERGES_BUILDING
            && self.merged_bytes() < MAX_MERGED_BYTES
    }

    fn merged_bytes(&self) -> usize {
        let merged = self.live.iter().filter(|(want, _)| want.from != Origin::Nothing);
        let sizes = merged.filter_map(|(_, weak)| Some(weak.upgrade()?.encoded_bytes()));
        sizes.sum()
    }
}
