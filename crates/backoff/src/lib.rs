//! Pauses between attempts.

#![forbid(unsafe_code)]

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
        self.pause_by(asked, rand::random())
    }

    /// As [`Self::pause`], for a caller that draws `random` itself: anew for each pause, and from all of its range.
    pub fn pause_by(&mut self, asked: Option<Duration>, random: u32) -> Duration {
        let fraction = f64::from(random) / f64::from(u32::MAX);
        let own = self.next.mul_f64(0.25 + 0.75 * fraction);
        self.next = (self.next * 2).min(self.ceiling);
        asked.map_or(own, |asked| asked.mul_f64(1.0 + 0.5 * fraction).max(own))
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
