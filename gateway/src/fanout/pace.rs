//! Spreads a job over a worker's ticks.

use std::time::{Duration, Instant};

/// The pace of draining, shedding and metrics.
pub const TICK: Duration = Duration::from_millis(100);

/// How many of `count` fall to this tick, if all must be done by `deadline`.
pub fn share_of_this_tick(count: usize, now: Instant, deadline: Instant) -> usize {
    let ticks = deadline.saturating_duration_since(now).div_duration_f64(TICK) as usize;
    count.div_ceil(ticks.max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_are_even_and_all_is_due_at_the_deadline() {
        let now = Instant::now();
        assert_eq!(share_of_this_tick(1000, now, now + 10 * TICK), 100);
        assert_eq!(share_of_this_tick(3, now, now + 10 * TICK), 1);
        assert_eq!(share_of_this_tick(1000, now + TICK, now), 1000);
    }
}
