//! Says when a Felix whose settings are outdated is told to exit, so that its service starts it with the new ones.

use std::time::{Duration, Instant};

use super::rate_limit::RateLimit;

/// Felix gets this long to program what it was sent.
const SETTLE: Duration = Duration::from_secs(3);
/// Each restart delays new policy by a few seconds.
const RATE_LIMIT: RateLimit = RateLimit::new(5, Duration::from_secs(60));

#[derive(Debug, PartialEq, Eq)]
pub enum RestartDecision {
    Wait,
    Restart,
    /// Felix came back with other settings than those on disk, so it does not read them.
    DidNotHelp,
}

pub struct RestartPacer {
    limit: RateLimit,
    /// The fingerprint that the last restart was to bring, and its time.
    last: Option<(String, Instant)>,
}

impl RestartPacer {
    pub fn new() -> Self {
        Self { limit: RATE_LIMIT, last: None }
    }

    /// For a Felix that has been in sync since `in_sync`, with other settings than those of the fingerprint `wanted`.
    pub fn judge(&mut self, wanted: &str, in_sync: Instant, now: Instant) -> RestartDecision {
        if let Some((_, ordered)) = self.last.as_ref().filter(|(tried, _)| tried == wanted) {
            return if in_sync > *ordered { RestartDecision::DidNotHelp } else { RestartDecision::Wait };
        }
        if now < in_sync + SETTLE || !self.limit.take(now) {
            return RestartDecision::Wait;
        }
        self.last = Some((wanted.to_owned(), now));
        RestartDecision::Restart
    }

    /// Felix has the settings that it should have.
    pub fn succeeded(&mut self) {
        if let Some((tried, _)) = &mut self.last {
            tried.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn felix_is_restarted_once_for_one_set_of_settings() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut restarts = RestartPacer::new();
        let verdicts = [(0, 2), (0, 3), (0, 4), (6, 60)].map(|(since, now)| restarts.judge("new", at(since), at(now)));
        assert_eq!(
            verdicts,
            [RestartDecision::Wait, RestartDecision::Restart, RestartDecision::Wait, RestartDecision::DidNotHelp]
        );
        restarts.succeeded();
        assert_eq!(restarts.judge("new", at(70), at(80)), RestartDecision::Restart);
    }

    #[test]
    fn settings_that_change_all_the_time_restart_felix_seldom() {
        let start = Instant::now();
        let mut restarts = RestartPacer::new();
        let verdict = |second: u64| restarts.judge(&second.to_string(), start, start + Duration::from_secs(second));
        let count = (3..603).map(verdict).filter(|verdict| *verdict == RestartDecision::Restart).count();
        assert!((10..=15).contains(&count), "{count} in ten minutes");
    }
}
