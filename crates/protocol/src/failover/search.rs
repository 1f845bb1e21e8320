//! Looking for a better upstream while the connection to a stale one is kept.
//!
//! An agent looks for a replica that is in touch with Typha. A gateway looks for a Typha with a later beacon.

use std::time::{Duration, Instant};

use serval_backoff::Backoff;
use serval_beacon::Beacon;

use super::opening::PreparedHello;
use crate::{
    Rejection,
    client::{ClientSession, Sink},
    feed::{FrozenStore, Offer, Reception},
    message::{SyncStatus, Update},
};

/// The caller pauses, dials, and reads with this as the sink until there is a [`ServerFreshness`]. It repeats that until a
/// server is fresh, and then calls [`Self::hand_over`].
#[derive(Debug)]
pub struct UpstreamSearch {
    opening: PreparedHello,
    backoff: Backoff,
    /// `None` among replicas, whose hellos say enough.
    probe: Option<BeaconSearch>,
}

/// A Typha shows its beacon only in its snapshot, which is kept in case that Typha is chosen.
#[derive(Debug)]
struct BeaconSearch {
    held: FrozenStore,
    overdue: Beacon,
    offer: Offer,
    /// Whether this Typha's beacon is later, once it has come.
    is_later: Option<bool>,
}

/// What a server has shown of itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServerFreshness {
    /// Its connection takes the place of the stale one.
    Fresh,
    Stale,
}

impl UpstreamSearch {
    pub(super) fn new(mut opening: PreparedHello, mut backoff: Backoff) -> Self {
        // A server that compresses sends no content until it gets an ACK, so a look at its hello costs it little.
        opening.hello.skips_ack = false;
        backoff.reset();
        Self { opening, backoff, probe: None }
    }

    pub(super) fn for_later_beacon(self, overdue: Beacon, held: FrozenStore) -> Self {
        Self { probe: Some(BeaconSearch { held, overdue, offer: Offer::default(), is_later: None }), ..self }
    }

    /// How long to wait before the next dial, the first one too. The arguments are those of [`Backoff::pause_by`].
    pub fn pause(&mut self, asked: Option<Duration>, random: u32) -> Duration {
        if let Some(probe) = &mut self.probe {
            probe.offer = Offer::default();
            probe.is_later = None;
        }
        self.backoff.pause_by(asked, random)
    }

    pub fn opening(&self) -> &PreparedHello {
        &self.opening
    }

    /// `None` until the server has sent enough to tell.
    pub fn judge(&self, session: &ClientSession, now: Instant) -> Option<ServerFreshness> {
        let is_fresh = match &self.probe {
            None => session.server_hello().map(|_| session.server_is_fresh(now))?,
            Some(probe) if session.status() == SyncStatus::InSync => probe.is_later == Some(true),
            Some(probe) => probe.is_later.filter(|is_later| !is_later)?,
        };
        Some(if is_fresh { ServerFreshness::Fresh } else { ServerFreshness::Stale })
    }

    /// Gives a publisher what the fresh server has sent so far. Call it after [`Failover::connected`](super::Failover::connected).
    pub fn hand_over(self, reception: &mut Reception<'_>) -> Result<(), Rejection> {
        self.probe.map_or(Ok(()), |probe| reception.consider(probe.offer))
    }
}

/// No content is taken from a server that has not been chosen.
impl Sink for UpstreamSearch {
    fn updates(&mut self, updates: &[Update<'_>]) -> Result<(), Rejection> {
        let BeaconSearch { held, overdue, offer, is_later } = self.probe.as_mut().ok_or(Rejection::Mismatch)?;
        if let Some(labels) = updates.iter().rfind(|update| update.key == Beacon::KEY) {
            *is_later = Some(Beacon::in_labels(labels.value).is_some_and(|beacon| beacon.time > overdue.time));
        }
        offer.apply(updates, |key| held.get(key))
    }

    fn status(&mut self, _: SyncStatus) -> Result<(), Rejection> {
        self.probe.as_ref().map(drop).ok_or(Rejection::Mismatch)
    }
}
