//! When a relay dials its upstream again, and when it leaves one replica for another.
//!
//! The caller owns the connections, the clock and the randomness. It tells a [`Failover`] what became of each
//! connection, and is told how long to pause and whether to run a [`Search`].

mod backoff;
mod opening;
mod search;

use std::time::{Duration, Instant};

pub use backoff::Backoff;
pub use opening::Opening;
pub use search::{Search, Verdict};

use crate::{
    client::{ClientError, ClientSession},
    feed::Publisher,
    limits::STABLE_AFTER,
    message::{ClientHello, SyncStatus},
};

/// Why a connection ended, or an attempt at one failed, as far as that decides the pause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loss {
    /// The server asked for a new connection, because it is shutting down or another has more room.
    Moved,
    /// The server turned the connection away, and asked for a pause of this length.
    RetryAfter(Duration),
    Failed,
}

impl Loss {
    /// The pause that the server asked for.
    pub fn retry_after(self) -> Option<Duration> {
        if let Self::RetryAfter(pause) = self { Some(pause) } else { None }
    }
}

impl From<&ClientError> for Loss {
    fn from(error: &ClientError) -> Self {
        if matches!(error, ClientError::Moved(_)) { Self::Moved } else { Self::Failed }
    }
}

/// The rules by which one [`Publisher`] is kept in step with an upstream, through any number of connections.
#[derive(Debug)]
pub struct Failover {
    hello: ClientHello,
    backoff: Backoff,
    started: Instant,
    /// When the current connection came into sync.
    synced: Option<Instant>,
}

impl Failover {
    /// A connection id in `hello` that is not zero goes up by one for every tenth of a second from `now` on, so the
    /// newest connection has the highest.
    pub fn new(hello: ClientHello, backoff: Backoff, now: Instant) -> Self {
        Self { hello, backoff, started: now, synced: None }
    }

    /// What to say on the next connection.
    pub fn opening(&self, publisher: &Publisher, now: Instant) -> Opening {
        let tenths = now.saturating_duration_since(self.started).as_millis() / 100;
        let connection_id = match self.hello.connection_id {
            0 => 0,
            first => first.wrapping_add(tenths as u64),
        };
        Opening { hello: ClientHello { connection_id, held: publisher.held(now), ..self.hello.clone() }, drawn_up: now }
    }

    /// A new connection feeds `publisher` from here on, whether it was dialled or found by a search.
    pub fn connected(&mut self, publisher: &mut Publisher) {
        publisher.begin_resync();
        self.synced = None;
    }

    /// Call it after each read. Returns whether that read was the one that brought the connection into sync.
    pub fn received(&mut self, session: &ClientSession, now: Instant) -> bool {
        let is_first = self.synced.is_none() && session.status() == SyncStatus::InSync;
        if is_first {
            self.synced = Some(now);
        }
        is_first
    }

    /// Whether a search should be under way. Ask after each read, and drop the search when the answer is no.
    ///
    /// The stale server is kept meanwhile: all of them may be stale, and it is the first to know when Typha is back.
    pub fn needs_search(&self, session: &ClientSession, publisher: &Publisher, now: Instant) -> bool {
        // A search tells other servers what was held when it started, so it runs only while that stands still.
        let is_changing = || self.synced.is_some() && publisher.held(now).is_some_and(|held| held.age < STABLE_AFTER);
        session.server_is_stale(now) && !is_changing()
    }

    pub fn search(&self, publisher: &Publisher, now: Instant) -> Search {
        Search::new(self.opening(publisher, now), self.backoff.clone())
    }

    /// There is no connection any more. Returns the pause before the next dial; `random` is for [`Backoff::pause`].
    pub fn lost(&mut self, loss: Loss, publisher: &mut Publisher, now: Instant, random: u32) -> Duration {
        // An unfinished resync is of no more use.
        publisher.begin_resync();
        if self.synced.take().is_some_and(|since| loss == Loss::Moved || since + STABLE_AFTER <= now) {
            self.backoff.reset();
        }
        self.backoff.pause(loss.retry_after(), random)
    }
}
