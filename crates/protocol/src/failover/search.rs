//! Looking for a replica that is in touch with Typha, while the connection to a stale one is kept.

use std::time::{Duration, Instant};

use super::{backoff::Backoff, opening::Opening};
use crate::{
    client::{ClientSession, Sink},
    feed::Rejection,
    message::{SyncStatus, Update},
};

/// The caller pauses, dials, and reads with this as the sink until there is a [`Verdict`]. It repeats that until a
/// server is fresh.
#[derive(Debug)]
pub struct Search {
    opening: Opening,
    backoff: Backoff,
}

/// What a server's hello says of it.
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
        Self { opening, backoff }
    }

    /// How long to wait before the next dial, the first one too. The arguments are those of [`Backoff::pause`].
    pub fn pause(&mut self, asked: Option<Duration>, random: u32) -> Duration {
        self.backoff.pause(asked, random)
    }

    pub fn opening(&self) -> &Opening {
        &self.opening
    }

    /// `None` until the server's hello has come.
    pub fn judge(&self, session: &ClientSession, now: Instant) -> Option<Verdict> {
        session.server_hello().map(|_| if session.server_is_fresh(now) { Verdict::Fresh } else { Verdict::Stale })
    }
}

/// No content is taken from a server that has not been chosen.
impl Sink for Search {
    fn updates(&mut self, _: &[Update<'_>]) -> Result<(), Rejection> {
        Err(Rejection::Mismatch)
    }

    fn status(&mut self, _: SyncStatus) -> Result<(), Rejection> {
        Err(Rejection::Mismatch)
    }
}
