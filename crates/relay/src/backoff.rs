//! Pauses between attempts.

use std::time::Duration;

use serval_protocol::failover;

/// The protocol's [`failover::Backoff`], with this thread's random numbers.
#[derive(Debug, Clone)]
pub struct Backoff(pub(crate) failover::Backoff);

impl Backoff {
    pub const fn new(first: Duration, ceiling: Duration) -> Self {
        Self(failover::Backoff::new(first, ceiling))
    }

    pub fn reset(&mut self) {
        self.0.reset();
    }

    /// The next pause, which is never shorter than what the server `asked` for.
    pub fn pause(&mut self, asked: Option<Duration>) -> Duration {
        self.0.pause(asked, rand::random())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn pauses_are_spread_bounded_and_never_shorter_than_asked() {
        let second = Duration::from_secs(1);
        let mut backoff = Backoff::new(second, 8 * second);
        let pauses: Vec<_> = (0..100).map(|_| backoff.pause(None)).collect();
        assert!(pauses[0] <= second && pauses[3..].iter().all(|pause| (2 * second..=8 * second).contains(pause)));
        assert!(pauses.iter().collect::<HashSet<_>>().len() > 90);
        backoff.reset();
        assert!(backoff.pause(None) <= second);
        assert!(backoff.pause(Some(20 * second)) >= 20 * second);
    }
}
