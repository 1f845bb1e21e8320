//! When a host's own credential is reviewed again, and for how long a review can be proven.

use std::time::Duration;

use super::{clock::ClusterTime, token::TokenDigest};

/// The least time for a review to be made and for its proof to reach the host with a ping, if the interval has room.
const MIN_LEAD: Duration = Duration::from_secs(15);
/// Credentials in one second, each of which is two requests. At the default interval it keeps up with 80,000 hosts.
const MAX_PACE: usize = 100;

/// Everything here happens before `interval` has passed since the last review.
#[derive(Debug, Clone, Copy)]
pub struct ReviewTimetable {
    pub interval: Duration,
}

impl ReviewTimetable {
    /// Half the time between two reviews of an open tunnel.
    fn half_period(self) -> Duration {
        let lead = (self.interval / 10).max(MIN_LEAD).min(self.interval / 2);
        ((self.interval - lead) / 2).max(Duration::from_millis(1))
    }

    /// What is left of the interval is for skewed clocks, and for closing a tunnel that opened at the last moment.
    pub fn proof_lifetime(self) -> Duration {
        self.interval - self.interval / 20
    }

    /// How long after a review the next one is due.
    ///
    /// Each token has moments of its own, half a period apart, and takes the last that is within a period. So a fleet
    /// that joined together is spread out, and every replica comes to the same moment for a host that moves.
    pub fn next_review(self, key: &TokenDigest, reviewed: ClusterTime) -> Duration {
        let half = self.half_period();
        let offset = key.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let past_own_moment = (u128::from(reviewed.0) + u128::from(offset)) % half.as_millis();
        Duration::from_nanos_u128((2 * half.as_millis() - past_own_moment) * 1_000_000)
    }

    /// How many of so many credentials may be reviewed in a second: twice what they need if they all joined together.
    pub fn pace(self, credentials: usize) -> usize {
        let needed = credentials as f64 / self.half_period().as_secs_f64();
        ((2.0 * needed).ceil() as usize).clamp(1, MAX_PACE)
    }
}

#[cfg(test)]
mod tests {
    use super::{super::token::digest, *};

    const DEFAULT: ReviewTimetable = ReviewTimetable { interval: Duration::from_secs(1800) };
    const JOINED: ClusterTime = ClusterTime(1_800_000_000_000);

    #[test]
    fn a_fleet_that_joined_together_has_new_proofs_before_the_first_ones_lapse() {
        for hosts in [1, 400, 2_000, 10_000, 75_000] {
            let wait = |host| DEFAULT.next_review(&digest(&format!("token-{host}")), JOINED);
            let mut waits = Vec::from_iter((0..hosts).map(wait));
            waits.sort();
            assert!(waits[0] > Duration::from_secs(810));
            let (mut second, mut reviewed) = (0, 0);
            while reviewed < hosts {
                second += 1;
                let due = waits.partition_point(|wait| *wait <= Duration::from_secs(second));
                reviewed = due.min(reviewed + DEFAULT.pace(hosts));
            }
            let next_ping = Duration::from_secs(second + 10);
            assert!(next_ping < DEFAULT.proof_lifetime(), "{hosts} hosts take {second} s");
        }
    }

    #[test]
    fn later_reviews_are_a_whole_period_apart_even_if_one_is_late() {
        let (key, late) = (digest("token"), Duration::from_secs(3));
        let due = JOINED.plus(DEFAULT.next_review(&key, JOINED));
        assert_eq!(DEFAULT.next_review(&key, due.plus(late)), Duration::from_secs(27 * 60) - late);
        let shortest = ReviewTimetable { interval: Duration::from_millis(1) };
        assert_eq!((shortest.next_review(&key, due), shortest.pace(5)), (Duration::from_millis(2), MAX_PACE));
    }
}
