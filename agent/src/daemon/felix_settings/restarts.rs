//! Says when a Felix whose settings are outdated is told to exit, so that its service starts it with the new ones.

use std::time::{Duration, Instant};

/// Felix gets this long to program what it was sent.
const SETTLE: Duration = Duration::from_secs(3);
/// Each restart delays new policy by a few seconds. So this many may come at once, and then one in each interval.
const BURST: u32 = 5;
const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Eq)]
pub enum RestartDecision {
    Wait,
    Restart,
    /// Felix came back with other settings than those on disk, so it does not read them.
    DidNotHelp,
}

#[derive(Default)]
pub struct RestartPacer {
    /// When all restarts so far will have been earned back.
    repaid: Option<Instant>,
    /// The fingerprint that the last restart was to bring, and its time.
    last: Option<(String, Instant)>,
}

impl RestartPacer {
    /// For a Felix that has been in sync since `in_sync`, with other settings than those of the fingerprint `wanted`.
    pub fn judge(&mut self, wanted: &str, in_sync: Instant, now: Instant) -> RestartDecision {
        if let Some((_, ordered)) = self.last.as_ref().filter(|(tried, _)| tried == wanted) {
            return if in_sync > *ordered { RestartDecision::DidNotHelp } else { RestartDecision::Wait };
        }
        let repaid = self.repaid.map_or(now, |repaid| repaid.max(now)) + INTERVAL;
        if now < in_sync + SETTLE || repaid > now + INTERVAL * BURST {
            return RestartDecision::Wait;
        }
        self.repaid = Some(repaid);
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
        let mut restarts = RestartPacer::default();
        let verdicts = [(0, 2), (0, 3), (0, 4), (6, 60)].map(|(since, now)| restarts.judge("new", at(since), at(now)));
        assert_eq!(
            verdicts,
            [RestartDecision::Wait, RestartDecision::Restart, RestartDecision::Wait, RestartDecision::DidNotHelp]
        );
        restarts.succeeded();
        assert_eq!(restarts.judge("new", at(70), at(80)), RestartDecision::Restart);
    }

    #[test]
    fn settings_that_change_all_the_time_restart_felix_in_a_burst_and_then_once_a_minute() {
        let start = Instant::now();
        let mut restarts = RestartPacer::default();
        let restarts_at = |second: &u64| {
            restarts.judge(&second.to_string(), start, start + Duration::from_secs(*second)) == RestartDecision::Restart
        };
        let seconds = Vec::from_iter((3..200).chain(1000..1010).filter(restarts_at));
        assert_eq!(seconds, [3, 4, 5, 6, 7, 63, 123, 183, 1000, 1001, 1002, 1003, 1004]);
    }
}
