//! Keeps callers who are refused over and over from filling the log.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    hash::{BuildHasher, Hash, RandomState},
    net::IpAddr,
    time::Duration,
};

use parking_lot::Mutex;
use tracing::warn;

/// The time between two summaries.
const PERIOD: Duration = Duration::from_secs(60);
/// Different refusals of one kind that are logged in full in each period.
const IN_FULL: usize = 10;

/// Logs a warning if the first argument is true, and otherwise logs the same line at DEBUG.
macro_rules! warn_if {
    ($is_news:expr, $($line:tt)+) => {
        if $is_news { tracing::warn!($($line)+) } else { tracing::debug!($($line)+) }
    };
}
pub(crate) use warn_if;

/// Each field is a metric's label, from a closed set, which bounds the memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RefusalKind {
    Connection { reason: &'static str },
    Request { route: &'static str, status: u16 },
    Stream { reason: &'static str },
}

/// The refusals of this period, over all workers.
#[derive(Default)]
pub struct Refusals {
    tallies: Mutex<BTreeMap<RefusalKind, RefusalCount>>,
    hasher: RandomState,
}

struct RefusalCount {
    /// The hashes of the refusals that were logged in full.
    logged: Vec<u64>,
    /// How many others there were.
    count: u64,
    last_peer: IpAddr,
}

impl Refusals {
    /// Whether to log this refusal in full. If not, it is counted for the next summary.
    pub fn is_news(&self, kind: RefusalKind, peer: IpAddr, details: impl Hash) -> bool {
        let hash = self.hasher.hash_one((peer, details));
        let mut tallies = self.tallies.lock();
        let tally = tallies.entry(kind).or_insert(RefusalCount { logged: Vec::new(), count: 0, last_peer: peer });
        let is_news = tally.logged.len() < IN_FULL && !tally.logged.contains(&hash);
        if is_news {
            tally.logged.push(hash);
        } else {
            tally.count += 1;
            tally.last_peer = peer;
        }
        is_news
    }

    /// Logs what was left out, and starts a new period.
    pub fn summarize(&self) {
        let tallies = std::mem::take(&mut *self.tallies.lock());
        for (kind, RefusalCount { count, last_peer, .. }) in tallies.into_iter().filter(|(_, tally)| tally.count > 0) {
            match kind {
                RefusalKind::Connection { reason } => {
                    warn!(reason, count, %last_peer, "closed more connections in the last minute than were logged");
                }
                RefusalKind::Request { route, status } => {
                    warn!(route, status, count, %last_peer, "refused more requests in the last minute than were logged");
                }
                RefusalKind::Stream { reason } => {
                    warn!(reason, count, %last_peer, "closed more streams in the last minute than were logged");
                }
            }
        }
    }

    pub async fn summarize_periodically(&self) -> Infallible {
        loop {
            tokio::time::sleep(PERIOD).await;
            self.summarize();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_fleet_of_refused_hosts_gets_a_few_lines_in_each_period_and_hides_no_other_kind() {
        let refusals = Refusals::default();
        let refuse = |status, host| {
            refusals.is_news(RefusalKind::Request { route: "tunnel", status }, Ipv4Addr::from_bits(host).into(), "why")
        };
        for _period in 0..2 {
            assert_eq!((0..2000).filter(|host| refuse(401, *host)).count(), IN_FULL);
            assert_eq!([refuse(403, 0), refuse(403, 0)], [true, false]);
            let tallies =
                Vec::from_iter(refusals.tallies.lock().values().map(|tally| (tally.logged.len(), tally.count)));
            assert_eq!(tallies, [(IN_FULL, 2000 - IN_FULL as u64), (1, 1)]);
            refusals.summarize();
        }
    }
}
