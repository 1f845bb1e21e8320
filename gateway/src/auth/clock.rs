//! The API server's time, on which replicas agree even if their own clocks do not.

use std::time::{Duration, Instant, SystemTime};

use http::{HeaderMap, header};
use parking_lot::Mutex;

/// `Date` gives whole seconds, and an answer takes time to arrive. A smaller difference says nothing.
const TOLERANCE: Duration = Duration::from_secs(2);
/// The most by which two replicas differ once each has heard from the API server.
pub const MAX_SKEW: Duration = Duration::from_secs(5);

/// Milliseconds since 1970.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterTime(pub u64);

impl ClusterTime {
    fn of(time: SystemTime) -> Self {
        Self::default().plus(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
    }

    pub fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// A time, and the instant at which it was right. It starts from this machine's clock.
pub struct ClusterClock(Mutex<(ClusterTime, Instant)>);

impl ClusterClock {
    pub fn new() -> Self {
        Self(Mutex::new((ClusterTime::of(SystemTime::now()), Instant::now())))
    }

    pub fn now(&self) -> ClusterTime {
        let (time, at) = *self.0.lock();
        time.plus(at.elapsed())
    }

    /// Takes the headers of an answer that has just come from the API server.
    pub fn follow(&self, headers: &HeaderMap) {
        let date = headers.get(header::DATE).and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let (Some(theirs), ours) = (date.map(ClusterTime::of), self.now()) else { return };
        if theirs.since(ours).max(ours.since(theirs)) > TOLERANCE {
            *self.0.lock() = (theirs, Instant::now());
        }
    }
}

#[test]
fn a_replica_whose_own_clock_is_wrong_goes_by_the_api_server() {
    let hour = Duration::from_secs(3600);
    for theirs in [SystemTime::now() - hour, SystemTime::now() + hour] {
        let (clock, started) = (ClusterClock::new(), Instant::now());
        for date in [httpdate::fmt_http_date(theirs), "no date".to_owned()] {
            clock.follow(&HeaderMap::from_iter([(header::DATE, date.try_into().unwrap())]));
            let apart = clock.now().0.abs_diff(ClusterTime::of(theirs).0);
            assert!(Duration::from_millis(apart) <= TOLERANCE + started.elapsed(), "{apart} ms");
        }
    }
}
