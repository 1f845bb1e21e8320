//! A limit on how often something is done, which lets a short burst through.

use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct RateLimit {
    burst: u32,
    interval: Duration,
    /// When all that was taken will have been earned back.
    repaid: Option<Instant>,
}

impl RateLimit {
    /// Allows `burst` times at once, and then once in each `interval`.
    pub const fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, repaid: None }
    }

    pub fn take(&mut self, now: Instant) -> bool {
        let repaid = self.repaid.map_or(now, |repaid| repaid.max(now)) + self.interval;
        let is_allowed = repaid <= now + self.interval * self.burst;
        if is_allowed {
            self.repaid = Some(repaid);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_passes_and_then_one_in_each_interval() {
        let start = Instant::now();
        let mut limit = RateLimit::new(3, Duration::from_secs(10));
        let seconds = (0..35).chain(1000..1005);
        let taken: Vec<u64> = seconds.filter(|second| limit.take(start + Duration::from_secs(*second))).collect();
        assert_eq!(taken, [0, 1, 2, 10, 20, 30, 1000, 1001, 1002]);
    }
}
