//! Snapshots for joiners and merged backlogs for laggards, shared and bounded in number.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use super::{
    Delivery, Position, Publisher,
    delivery::Head,
    store::{Change, order_as_difference},
};
use crate::{
    limits::{MAX_MERGED_BYTES, MAX_MERGES_BUILDING, MAX_SNAPSHOTS, SNAPSHOT_REUSE},
    message::{Compression, UpdateType},
};

/// What a session needs and cannot get from its log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Want {
    /// `None` asks for a snapshot.
    pub from: Option<Position>,
    pub compression: Compression,
}

/// Reaches the session after every event that was published before it.
#[derive(Debug, Clone)]
pub enum Answer {
    Ready(Arc<Delivery>),
    /// Ask again later.
    Busy,
    /// The deletions since that position are forgotten.
    TooFarBehind,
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
    changes: Vec<Change>,
    to: Head,
    created: Instant,
}

impl Job {
    pub fn run(mut self) -> (Want, Arc<Delivery>) {
        order_as_difference(&mut self.changes);
        (self.want, Arc::new(Delivery::encode(&self.changes, self.to, &[self.want.compression], self.created)))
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
        self.live.retain(|(_, delivery)| delivery.strong_count() > 0);
        if let Some(delivery) = self.reusable(want, head.position, now) {
            return Step::Answer(asker, Answer::Ready(delivery));
        }
        if let Some((_, askers)) = self.building.iter_mut().find(|(building, _)| *building == want) {
            askers.push(asker);
            return Step::Wait;
        }
        let changes = match want.from {
            None => store.entries().map(|entry| (entry.clone(), UpdateType::New)).collect(),
            Some(from) if from.epoch != head.position.epoch || !self.may_merge() => {
                return Step::Answer(asker, Answer::Busy);
            }
            Some(from) => match store.changes_since(from.seq) {
                Some(changes) => changes,
                None => return Step::Answer(asker, Answer::TooFarBehind),
            },
        };
        self.building.push((want, vec![asker]));
        Step::Build(Job { want, changes, to: head, created: now })
    }

    /// Records a finished job and returns who is waiting for it.
    pub fn built(&mut self, want: Want, delivery: &Arc<Delivery>, now: Instant) -> Vec<T> {
        self.live.push((want, Arc::downgrade(delivery)));
        if want.from.is_none() {
            self.newest[want.compression as usize] = Some((delivery.clone(), now));
        }
        self.building.extract_if(.., |(building, _)| *building == want).flat_map(|(_, askers)| askers).collect()
    }

    fn reusable(&self, want: Want, head: Position, now: Instant) -> Option<Arc<Delivery>> {
        let alike = || self.live.iter().filter(|(built, _)| *built == want).filter_map(|(_, weak)| weak.upgrade());
        if want.from.is_some() {
            return alike().next();
        }
        let (snapshot, finished) = self.newest[want.compression as usize].as_ref()?;
        let crowded = || alike().filter(|other| other.position().epoch == head.epoch).count() >= MAX_SNAPSHOTS;
        let serves = snapshot.position() == head
            || snapshot.position().epoch == head.epoch && (now < *finished + SNAPSHOT_REUSE || crowded());
        serves.then(|| snapshot.clone())
    }

    fn may_merge(&self) -> bool {
        let merged = self.live.iter().filter(|(want, _)| want.from.is_some()).filter_map(|(_, weak)| weak.upgrade());
        self.building.iter().filter(|(want, _)| want.from.is_some()).count() < MAX_MERGES_BUILDING
            && merged.map(|delivery| delivery.encoded_bytes()).sum::<usize>() < MAX_MERGED_BYTES
    }
}
