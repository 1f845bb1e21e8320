//! When a relay dials its upstream again, and when it leaves one replica for another.
//!
//! The caller owns the connections, the clock and the randomness. It tells a [`Failover`] what became of each
//! connection, and is told how long to pause and whether to run a [`UpstreamSearch`].

mod opening;
mod search;

use std::time::{Duration, Instant};

pub use opening::PreparedHello;
pub use search::{ServerFreshness, UpstreamSearch};
use serval_backoff::Backoff;
use serval_beacon::Beacon;

use crate::{
    client::{ClientError, ClientSession},
    feed::Publisher,
    limits::STABLE_AFTER,
    message::{ClientHello, FelixNeeds, SyncStatus},
};

/// Each refusal of an older view can cost a snapshot, and they may go on for ever. The ceiling leaves time to follow a
/// restore within 90 s.
const AFTER_OLDER_VIEWS: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(15));
/// Each look at another Typha costs part of a snapshot, and they go on for as long as the beacon's writer is down.
const AMONG_TYPHAS: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));

/// Why a connection ended, or an attempt at one failed, as far as that decides the pause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionLoss {
    /// The server asked for a new connection, because it is shutting down or another has more room.
    Moved,
    /// The server turned the connection away, and asked for a pause of this length.
    RetryAfter(Duration),
    Failed,
    /// The server's view could go back in time.
    OlderView,
}

impl ConnectionLoss {
    /// The pause that the server asked for.
    pub fn retry_after(self) -> Option<Duration> {
        if let Self::RetryAfter(pause) = self { Some(pause) } else { None }
    }
}

impl From<&ClientError> for ConnectionLoss {
    fn from(error: &ClientError) -> Self {
        match error {
            ClientError::Moved(_) => Self::Moved,
            ClientError::Rejected(rejection) if rejection.is_of_older_view() => Self::OlderView,
            _ => Self::Failed,
        }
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
    /// Whether that connection leads to Typha itself, and not to a relay.
    follows_typha: bool,
    after_older_views: Backoff,
}

impl Failover {
    /// A connection id in `hello` that is not zero goes up by one for every tenth of a second from `now` on, so the
    /// newest connection has the highest.
    pub fn new(hello: ClientHello, backoff: Backoff, now: Instant) -> Self {
        Self { hello, backoff, started: now, synced: None, follows_typha: false, after_older_views: AFTER_OLDER_VIEWS }
    }

    /// Every hello from here on says this.
    pub fn set_needs(&mut self, needs: FelixNeeds) {
        self.hello.needs = Some(needs);
    }

    /// What to say on the next connection.
    pub fn opening(&self, publisher: &Publisher, now: Instant) -> PreparedHello {
        let tenths = now.saturating_duration_since(self.started).as_millis() / 100;
        let connection_id = match self.hello.connection_id {
            0 => 0,
            first => first.wrapping_add(tenths as u64),
        };
        PreparedHello {
            hello: ClientHello { connection_id, held: publisher.held(now), ..self.hello.clone() },
            drawn_up: now,
        }
    }

    /// A new connection feeds `publisher` from here on, whether it was dialled or found by a search.
    pub fn connected(&mut self, publisher: &mut Publisher) {
        publisher.begin_resync();
        self.synced = None;
        self.follows_typha = false;
    }

    /// Call it after each read. Returns whether that read was the one that brought the connection into sync.
    pub fn received(&mut self, session: &ClientSession, now: Instant) -> bool {
        let is_first = self.synced.is_none() && session.status() == SyncStatus::InSync;
        if is_first {
            self.synced = Some(now);
            self.follows_typha = session.server_hello().is_some_and(|hello| !hello.extended);
            self.after_older_views.reset();
        }
        is_first
    }

    /// Whether a search should be under way. Ask after each read, and drop the search when the answer is no.
    ///
    /// The stale server is kept meanwhile: all of them may be stale, and it is the first to know when Typha is back.
    pub fn needs_search(&self, session: &ClientSession, publisher: &Publisher, now: Instant) -> bool {
        // A search tells other servers what was held when it started, so it runs only while that stands still.
        let is_changing = || self.synced.is_some() && publisher.held(now).is_some_and(|held| held.age < STABLE_AFTER);
        (session.server_is_stale(now) && !is_changing()) || self.overdue_beacon(publisher, now).is_some()
    }

    /// The beacon that a Typha has failed to replace. Agents leave that to their replicas, or a whole fleet would
    /// search whenever the beacon's writer is down.
    pub fn overdue_beacon(&self, publisher: &Publisher, now: Instant) -> Option<Beacon> {
        publisher.overdue_beacon(now).filter(|_| self.follows_typha)
    }

    pub fn search(&self, publisher: &Publisher, now: Instant) -> UpstreamSearch {
        let opening = self.opening(publisher, now);
        match self.overdue_beacon(publisher, now).zip(publisher.store()) {
            Some((beacon, store)) => {
                UpstreamSearch::new(opening, AMONG_TYPHAS).for_later_beacon(beacon, store.freeze())
            }
            None => UpstreamSearch::new(opening, self.backoff.clone()),
        }
    }

    /// There is no connection any more. Returns the pause before the next dial; `random` is for [`Backoff::pause_by`].
    pub fn lost(&mut self, loss: ConnectionLoss, publisher: &mut Publisher, now: Instant, random: u32) -> Duration {
        // An unfinished resync is of no more use.
        publisher.begin_resync();
        if self.synced.take().is_some_and(|since| loss == ConnectionLoss::Moved || since + STABLE_AFTER <= now) {
            self.backoff.reset();
        }
        let pause = self.backoff.pause_by(loss.retry_after(), random);
        if loss == ConnectionLoss::OlderView { pause.max(self.after_older_views.pause_by(None, random)) } else { pause }
    }
}
