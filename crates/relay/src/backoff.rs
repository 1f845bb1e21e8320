//! Pauses between attempts.

use std::time::Duration;

/// Doubles up to a ceiling. Each pause is random, so hosts that failed together do not retry together.
#[derive(Debug, Clone)]
pub struct Backoff {
    first: Duration,
    ceiling: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, ceiling: Duration) -> Self {
        Self { first, ceiling, next: first }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    /// The next pause, which is never shorter than what the server `asked` for.
    pub fn pause(&mut self, asked: Option<Duration>) -> Duration {
        let own = self.next.mul_f64(rand::random_range(0.25..1.0));
        self.next = (self.next * 2).min(self.ceiling);
        asked.map_or(own, |asked| asked.mul_f64(rand::random_range(1.0..1.5)).max(own))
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
