//! The ceiling on client connections, and who gets a place when all are taken.
//!
//! One identity may hold every place. At the limit a few spare connections are still accepted, to find out whose they
//! are, and one that belongs to another identity displaces a connection of the identity that holds the most.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use slab::Slab;
use tokio_util::sync::CancellationToken;

/// An identity with no more connections than this is never displaced, so single hosts do not push each other out.
const SAFE_HOLDING: usize = 32;

#[derive(Clone)]
pub struct ConnectionLimit {
    ledger: Arc<Mutex<PlaceTable>>,
}

#[derive(Default)]
struct PlaceTable {
    limit: usize,
    /// How many connections may be open beyond the limit.
    spare: usize,
    open: usize,
    /// The open connections that count against the limit.
    placed: usize,
    /// The open connections that have been displaced.
    leaving: usize,
    /// For each user, the means to displace each of its connections.
    holders: HashMap<Arc<str>, Slab<CancellationToken>>,
    displacements: Counter,
}

/// One connection's place, which ends on drop.
pub struct ConnectionPlace {
    ledger: Arc<Mutex<PlaceTable>>,
    /// It is locked before the ledger.
    standing: Mutex<PlaceState>,
    /// It is cancelled only while the ledger is locked.
    displaced: CancellationToken,
}

enum PlaceState {
    Spare,
    Anonymous,
    Held { user: Arc<str>, key: usize },
}

impl ConnectionLimit {
    /// As many as are `wanted`, if the descriptor limit has room for them.
    pub fn new(wanted: NonZeroUsize, workers: usize, displacements: Counter) -> Result<Self> {
        let (room, reserve) = connections_that_fit(workers)?;
        let limit = room.min(wanted.get());
        let ledger = PlaceTable { limit, spare: reserve / 4, displacements, ..PlaceTable::default() };
        Ok(Self { ledger: Arc::new(Mutex::new(ledger)) })
    }

    /// `None` if the spare connections are all in use too.
    pub fn take(&self) -> Option<Arc<ConnectionPlace>> {
        let mut ledger = self.ledger.lock();
        if ledger.open >= ledger.limit + ledger.spare {
            return None;
        }
        ledger.open += 1;
        let standing = Mutex::new(if ledger.take_free() { PlaceState::Anonymous } else { PlaceState::Spare });
        Some(Arc::new(ConnectionPlace { ledger: self.ledger.clone(), standing, displaced: CancellationToken::new() }))
    }

    pub fn free(&self) -> usize {
        let ledger = self.ledger.lock();
        ledger.limit - ledger.placed
    }

    pub fn used(&self) -> usize {
        self.ledger.lock().open
    }

    pub fn limit(&self) -> usize {
        self.ledger.lock().limit
    }

    /// Whether a connection that was displaced is still open.
    pub fn has_displaced(&self) -> bool {
        self.ledger.lock().leaving > 0
    }
}

impl PlaceTable {
    fn take_free(&mut self) -> bool {
        let is_free = self.placed < self.limit;
        self.placed += usize::from(is_free);
        is_free
    }

    /// Takes a place from the user who holds the most, unless that would leave it with fewer than `user`.
    fn displace_for(&mut self, user: &str) -> bool {
        let own = self.holders.get(user).map_or(0, Slab::len);
        let safe = SAFE_HOLDING.min(self.limit / 2).max(own + 1);
        let largest = self.holders.values_mut().max_by_key(|held| held.len()).filter(|held| held.len() > safe);
        let Some(held) = largest else { return false };
        let Some((key, _)) = held.iter().next_back() else { return false };
        held.remove(key).cancel();
        self.leaving += 1;
        self.displacements.inc();
        true
    }

    fn release(&mut self, standing: &PlaceState) {
        if let PlaceState::Held { user, key } = standing
            && let Some(held) = self.holders.get_mut(user)
        {
            held.try_remove(*key);
            if held.is_empty() {
                self.holders.remove(user);
            }
        }
    }
}

impl ConnectionPlace {
    /// Whether the connection is beyond the limit, and must [claim](Self::claim) a place or close.
    pub fn is_spare(&self) -> bool {
        matches!(*self.standing.lock(), PlaceState::Spare)
    }

    /// Counts the connection as this user's, and finds a place for it if it is a spare one. False if there is none.
    pub fn claim(&self, user: &str) -> bool {
        let mut standing = self.standing.lock();
        if matches!(&*standing, PlaceState::Held { user: holder, .. } if **holder == *user) {
            return !self.is_displaced();
        }
        let mut ledger = self.ledger.lock();
        let has_place = match *standing {
            PlaceState::Spare => ledger.take_free() || ledger.displace_for(user),
            _ => !self.is_displaced(),
        };
        if has_place {
            ledger.release(&standing);
            let user = Arc::<str>::from(user);
            let held = ledger.holders.entry(user.clone()).or_insert_with(|| Slab::with_capacity(1));
            *standing = PlaceState::Held { key: held.insert(self.displaced.clone()), user };
        }
        has_place
    }

    /// Whether the place has gone to another user, so that the connection must close.
    pub fn is_displaced(&self) -> bool {
        self.displaced.is_cancelled()
    }

    pub async fn displacement(&self) {
        self.displaced.cancelled().await;
    }
}

impl Drop for ConnectionPlace {
    fn drop(&mut self) {
        let standing = self.standing.lock();
        let mut ledger = self.ledger.lock();
        ledger.open -= 1;
        if self.displaced.is_cancelled() {
            ledger.leaving -= 1;
        } else if !matches!(*standing, PlaceState::Spare) {
            ledger.placed -= 1;
            ledger.release(&standing);
        }
    }
}

/// Raises the soft descriptor limit to the hard one, and divides it into room for clients and a reserve.
///
/// containerd and systemd start a process at 1,024, and Rust, unlike Go, leaves it there.
fn connections_that_fit(workers: usize) -> Result<(usize, usize)> {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!(%error, "cannot raise the descriptor limit");
    }
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
    // For listeners, rings, Typha, health checks, files, spare connections, and those to the backends.
    let reserve = 64 + 8 * workers + limit / 32;
    ensure!(limit > reserve, "the descriptor limit (ulimit -n) of {limit} leaves no room for connections");
    Ok((limit - reserve, reserve))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_large_users_end_up_level_and_single_hosts_displace_no_other() {
        let limit = ConnectionLimit::new(NonZeroUsize::new(100).unwrap(), 1, Counter::default()).unwrap();
        let mut open = Vec::new();
        let mut connect = |user: &str| {
            open.retain(|place: &Arc<ConnectionPlace>| !place.is_displaced());
            limit.take().filter(|place| place.claim(user)).map(|place| open.push(place)).is_some()
        };
        assert_eq!((0..200).filter(|_| connect("first")).count(), 100);
        assert_eq!((0..200).filter(|_| connect("second")).count(), 50);
        assert!(!connect("first"));
        assert_eq!((0..200).filter(|host| connect(&host.to_string())).count(), 100 - 2 * SAFE_HOLDING);

        drop(open);
        assert_eq!((limit.used(), limit.free(), limit.has_displaced()), (0, 100, false));
        assert!(limit.ledger.lock().holders.is_empty());
    }
}
