//! The addresses that the gateway's name, or the proxy's, has had lately.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::config::MAX_SERVERS;

/// A name that answers with a few of its addresses at a time would otherwise lose its way at each lookup.
const KEPT_FOR: Duration = Duration::from_secs(300);

/// When each was last in an answer.
pub struct RecentAddresses(BTreeMap<SocketAddr, Instant>);

impl RecentAddresses {
    pub fn new(known: &[SocketAddr], now: Instant) -> Self {
        Self(known.iter().take(MAX_SERVERS).map(|address| (*address, now)).collect())
    }

    /// Takes an answer. A lookup that fails drops nothing, so it is not passed in.
    pub fn resolved(&mut self, answer: &[SocketAddr], now: Instant) {
        self.0.extend(answer.iter().take(MAX_SERVERS).map(|address| (*address, now)));
        self.0.retain(|_, seen| now < *seen + KEPT_FOR);
        while self.0.len() > MAX_SERVERS
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, seen)| **seen)
        {
            self.0.remove(&oldest);
        }
    }

    pub fn all(&self) -> Vec<SocketAddr> {
        self.0.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(last: u8) -> SocketAddr {
        ([192, 0, 2, last], 443).into()
    }

    #[test]
    fn an_old_address_is_dropped_after_five_minutes() {
        let start = Instant::now();
        let mut addresses = RecentAddresses::new(&[address(1)], start);
        addresses.resolved(&[address(2)], start + Duration::from_secs(299));
        assert_eq!(addresses.all(), [address(1), address(2)]);
        addresses.resolved(&[address(2)], start + Duration::from_secs(300));
        assert_eq!(addresses.all(), [address(2)]);
    }

    #[test]
    fn only_the_newest_sixteen_are_kept() {
        let start = Instant::now();
        let mut addresses = RecentAddresses::new(&[], start);
        for last in 0..100 {
            addresses.resolved(&[address(99 - last)], start + Duration::from_secs(last.into()));
        }
        assert_eq!(addresses.all(), (0..16).map(address).collect::<Vec<_>>());
        addresses.resolved(&(100..200).map(address).collect::<Vec<_>>(), start + Duration::from_secs(100));
        assert_eq!(addresses.all(), (100..116).map(address).collect::<Vec<_>>());
    }
}
