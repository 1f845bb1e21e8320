//! The snapshots that clients may still be reading, and whether the newest serves one more joiner.

use std::{
    sync::{Arc, Weak},
    time::Instant,
};

use super::{Delivery, Position};
use crate::{
    limits::{MAX_SNAPSHOTS, SNAPSHOT_REUSE},
    message::Compression,
};

#[derive(Debug, Default)]
pub(super) struct Snapshots {
    live: Vec<(Compression, Weak<Delivery>)>,
    /// The newest in each compression, and when it was finished.
    newest: [Option<(Arc<Delivery>, Instant)>; Compression::ALL.len()],
}

impl Snapshots {
    pub(super) fn add(&mut self, compression: Compression, snapshot: &Arc<Delivery>, now: Instant) {
        self.live.push((compression, Arc::downgrade(snapshot)));
        self.newest[compression as usize] = Some((snapshot.clone(), now));
    }

    /// No backlog leads on from before `horizon`. Returns whether any snapshot was that old.
    pub(super) fn abandon_before(&mut self, horizon: u64) -> bool {
        let too_old = self.alive().map(|(_, snapshot)| snapshot).filter(|snapshot| snapshot.position().seq < horizon);
        let abandoned = too_old.inspect(|snapshot| snapshot.abandon()).count();
        for newest in &mut self.newest {
            newest.take_if(|(snapshot, _)| snapshot.is_abandoned());
        }
        self.live.retain(|(_, weak)| weak.upgrade().is_some_and(|snapshot| !snapshot.is_abandoned()));
        abandoned > 0
    }

    /// `None` if a new one is to be built. All of them together may take `ceiling` bytes.
    pub(super) fn reusable(
        &self,
        compression: Compression,
        head: Position,
        ceiling: usize,
        now: Instant,
    ) -> Option<Arc<Delivery>> {
        let (newest, finished) = self.newest[compression as usize].as_ref()?;
        let are_too_many = || {
            let alike =
                |(kind, other): &(_, Arc<Delivery>)| *kind == compression && other.position().epoch == head.epoch;
            self.alive().filter(alike).count() >= MAX_SNAPSHOTS
        };
        // One that nobody reads is freed by its successor, which then takes no more room.
        let are_too_large = || {
            let bytes: usize = self.alive().map(|(_, snapshot)| snapshot.encoded_bytes()).sum();
            Arc::strong_count(newest) > 1 && bytes + newest.encoded_bytes() > ceiling
        };
        let serves = newest.position() == head
            || newest.position().epoch == head.epoch
                && (now < *finished + SNAPSHOT_REUSE || are_too_many() || are_too_large());
        serves.then(|| newest.clone())
    }

    fn alive(&self) -> impl Iterator<Item = (Compression, Arc<Delivery>)> {
        self.live.iter().filter_map(|(compression, weak)| Some((*compression, weak.upgrade()?)))
    }
}
