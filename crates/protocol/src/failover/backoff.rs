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

    /// The next pause, which is never shorter than what the server `asked` for. The caller draws `random` anew for
    /// each pause, from all of its range.
    pub fn pause(&mut self, asked: Option<Duration>, random: u32) -> Duration {
        let fraction = f64::from(random) / f64::from(u32::MAX);
        let own = self.next.mul_f64(0.25 + 0.75 * fraction);
        self.next = (self.next * 2).min(self.ceiling);
        asked.map_or(own, |asked| asked.mul_f64(1.0 + 0.5 * fraction).max(own))
    }
}
