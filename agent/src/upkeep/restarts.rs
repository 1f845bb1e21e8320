//! Says when a Felix whose settings are outdated is told to exit, so that its service starts it with the new ones.

use std::time::{Duration, Instant};

use crate::allowance::Allowance;

/// Felix gets this long to program what it was sent.
const SETTLE: Duration = Duration::from_secs(3);
/// Each restart delays new policy by a few seconds.
const ALLOWANCE: Allowance = Allowance::new(5, Duration::from_secs(60));

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    Restart,
    /// Felix came back with other settings than those on disk, so it does not read them.
    DidNotHelp,
}

pub struct Restarts {
    allowance: Allowance,
    /// The fingerprint that the last restart was to bring, and its time.
    last: Option<(String, Instant)>,
}

impl Restarts {
    pub fn new() -> Self {
        Self { allowance: ALLOWANCE, last: None }
    }

    /// For a Felix that has been in sync since `in_sync`, with other settings than those of the fingerprint `wanted`.
    pub fn judge(&mut self, wanted: &str, in_sync: Instant, now: Instant) -> Verdict {
        if let Some((_, ordered)) = self.last.as_ref().filter(|(tried, _)| tried == wanted) {
            return if in_sync > *ordered { Verdict::DidNotHelp } else { Verdict::Wait };
        }
        if now < in_sync + SETTLE || !self.allowance.take(now) {
            return Verdict::Wait;
        }
        self.last = Some((wanted.to_owned(), now));
        Verdict::Restart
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
        let mut restarts = Restarts::new();
        let verdicts = [(0, 2), (0, 3), (0, 4), (6, 60)].map(|(since, now)| restarts.judge("new", at(since), at(now)));
        assert_eq!(verdicts, [Verdict::Wait, Verdict::Restart, Verdict::Wait, Verdict::DidNotHelp]);
        restarts.succeeded();
        assert_eq!(restarts.judge("new", at(70), at(80)), Verdict::Restart);
    }

    #[test]
    fn settings_that_change_all_the_time_restart_felix_seldom() {
        let start = Instant::now();
        let mut restarts = Restarts::new();
        let verdict = |second: u64| restarts.judge(&second.to_string(), start, start + Duration::from_secs(second));
        let count = (3..603).map(verdict).filter(|verdict| *verdict == Verdict::Restart).count();
        assert!((10..=15).contains(&count), "{count} in ten minutes");
    }
}
