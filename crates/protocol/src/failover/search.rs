//! Looking for a better upstream while the connection to a stale one is kept.
//!
//! An agent looks for a replica that is in touch with Typha. A gateway looks for a Typha with a later beacon.

use std::time::{Duration, Instant};

use serval_backoff::Backoff;
use serval_beacon::Beacon;

use super::opening::Opening;
use crate::{
    Rejection,
    client::{ClientSession, Sink},
    feed::{Frozen, Offer, Reception},
    message::{SyncStatus, Update},
};

/// The caller pauses, dials, and reads with this as the sink until there is a [`Verdict`]. It repeats that until a
/// server is fresh, and then calls [`Self::hand_over`].
#[derive(Debug)]
pub struct Search {
    opening: Opening,
    backoff: Backoff,
    /// `None` among replicas, whose hellos say enough.
    probe: Option<Probe>,
}

/// A Typha shows its beacon only in its snapshot, which is kept in case that Typha is chosen.
#[derive(Debug)]
struct Probe {
    held: Frozen,
    overdue: Beacon,
    offer: Offer,
    /// Whether this Typha's beacon is later, once it has come.
    is_later: Option<bool>,
}

/// What a server has shown of itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// Its connection takes the place of the stale one.
    Fresh,
    Stale,
}

impl Search {
    pub(super) fn new(mut opening: Opening, mut backoff: Backoff) -> Self {
        // A server that compresses sends no content until it gets an ACK, so a look at its hello costs it little.
        opening.hello.skips_ack = false;
        backoff.reset();
        Self { opening, backoff, probe: None }
    }

    pub(super) fn for_later_beacon(self, overdue: Beacon, held: Frozen) -> Self {
        Self { probe: Some(Probe { held, overdue, offer: Offer::default(), is_later: None }), ..self }
    }

    /// How long to wait before the next dial, the first one too. The arguments are those of [`Backoff::pause_by`].
    pub fn pause(&mut self, asked: Option<Duration>, random: u32) -> Duration {
        if let Some(probe) = &mut self.probe {
            probe.offer = Offer::default();
            probe.is_later = None;
        }
        self.backoff.pause_by(asked, random)
    }

    pub fn opening(&self) -> &Opening {
        &self.opening
    }

    /// `None` until the server has sent enough to tell.
    pub fn judge(&self, session: &ClientSession, now: Instant) -> Option<Verdict> {
        let is_fresh = match &self.probe {
            None => session.server_hello().map(|_| session.server_is_fresh(now))?,
            Some(probe) if session.status() == SyncStatus::InSync => probe.is_later == Some(true),
            Some(probe) => probe.is_later.filter(|is_later| !is_later)?,
        };
        Some(if is_fresh { Verdict::Fresh } else { Verdict::Stale })
    }

    /// Gives a publisher what the fresh server has sent so far. Call it after [`Failover::connected`](super::Failover::connected).
    pub fn hand_over(self, reception: &mut Reception<'_>) -> Result<(), Rejection> {
        self.probe.map_or(Ok(()), |probe| reception.consider(probe.offer))
    }
}

/// No content is taken from a server that has not been chosen.
impl Sink for Search {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        let Probe { held, overdue, offer, is_later } = self.probe.as_mut().ok_or(Rejection::Mismatch)?;
        if let Some(labels) = updates.iter().rfind(|update| update.key == Beacon::KEY) {
            *is_later = Some(Beacon::in_labels(labels.value).is_some_and(|beacon| beacon.time > overdue.time));
        }
        offer.apply(updates, |key| held.get(key))
    }

    fn status(&mut self, _: SyncStatus) -> Result<(), Rejection> {
        self.probe.as_ref().map(drop).ok_or(Rejection::Mismatch)
    }
}
