//! What is remembered about the writes to one object, and so when the next may go.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::FieldsV1;
use serval_backoff::Backoff;
use serval_k8s::object::Object;

use crate::retry;

/// How long a write has to show up in its watch before the object is judged again.
const ECHO_WAIT: Duration = Duration::from_secs(2);
/// Losing a race is routine. Losing this many in a row is reported.
const MAX_RACES: u32 = 10;
/// This many repairs within the window mean that something else wants the object its own way.
const CONTESTED_AFTER: usize = 3;
const CONTEST_WINDOW: Duration = Duration::from_secs(600);

/// An object's `resourceVersion`. `None` when the object is absent.
pub type Version = Option<String>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Damage {
    Deleted,
    Edited,
}

#[derive(Debug)]
pub struct WriteHistory {
    pub in_flight: bool,
    /// What was last written or found in place.
    pub wanted: Option<Object>,
    /// The fields that we owned after that write.
    pub fields: Option<FieldsV1>,
    pub error: Option<String>,
    after_failure: Backoff,
    races: u32,
    /// The version that the last write was based on, and how long to wait for a newer one.
    outdated: Option<(Version, Instant)>,
    not_before: Option<Instant>,
    /// The last [`CONTESTED_AFTER`] at most.
    repairs: VecDeque<(Instant, Damage)>,
    after_repair: Backoff,
}

impl Default for WriteHistory {
    fn default() -> Self {
        Self {
            in_flight: false,
            wanted: None,
            fields: None,
            error: None,
            after_failure: retry::backoff(),
            races: 0,
            outdated: None,
            not_before: None,
            repairs: VecDeque::new(),
            after_repair: retry::backoff(),
        }
    }
}

impl WriteHistory {
    /// Until when `version` is known to be older than the object on the server.
    pub fn outdated_until(&self, version: &Version, now: Instant) -> Option<Instant> {
        self.outdated.as_ref().filter(|(outdated, until)| outdated == version && now < *until).map(|(_, until)| *until)
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.not_before.filter(|until| now < *until)
    }

    pub fn resume(&mut self) {
        self.not_before = None;
    }

    /// The object is as it should be.
    pub fn settle(&mut self) {
        if self.error.take().is_some() {
            self.not_before = None;
        }
        self.after_failure.reset();
        self.races = 0;
    }

    /// The write was based on `version`, and changed it.
    pub fn changed(&mut self, version: Version, repaired: Option<Damage>, now: Instant) {
        self.outdated = Some((version, now + ECHO_WAIT));
        let Some(damage) = repaired else { return };
        self.repairs.retain(|(at, _)| now < *at + CONTEST_WINDOW);
        if self.repairs.len() == CONTESTED_AFTER {
            self.repairs.pop_front();
        }
        self.repairs.push_back((now, damage));
        if self.repairs.len() == CONTESTED_AFTER {
            self.not_before = Some(now + self.after_repair.pause(None));
        } else {
            self.after_repair.reset();
        }
    }

    /// Somebody else changed `version` first.
    pub fn lost_race(&mut self, version: Version, error: String, now: Instant) {
        self.outdated = Some((version, now + ECHO_WAIT));
        self.races += 1;
        if self.races >= MAX_RACES {
            self.failed(error, now);
        }
    }

    pub fn failed(&mut self, error: String, now: Instant) {
        self.not_before = Some(now + self.after_failure.pause(None));
        self.error = Some(error);
    }

    /// What keeps happening to the object, and when that verdict lapses.
    pub fn contest(&self, now: Instant) -> Option<(Damage, Instant)> {
        let lapses = self.repairs.iter().nth_back(CONTESTED_AFTER - 1)?.0 + CONTEST_WINDOW;
        (now < lapses).then_some((self.repairs.back()?.1, lapses))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_contest_starts_at_the_third_repair_slows_down_and_lapses() {
        let (mut entry, now) = (WriteHistory::default(), Instant::now());
        for repair in 1..=100 {
            entry.changed(None, Some(Damage::Deleted), now);
            assert_eq!(entry.contest(now).is_some(), repair >= 3);
            assert_eq!(entry.paused_until(now).is_some(), repair >= 3);
        }
        assert_eq!(entry.repairs.len(), CONTESTED_AFTER);
        assert!(entry.paused_until(now + Duration::from_secs(7)).is_some());
        assert!(entry.paused_until(now + Duration::from_secs(30)).is_none());
        assert!(entry.contest(now + CONTEST_WINDOW).is_none());
    }

    #[test]
    fn rare_repairs_are_no_contest() {
        let (mut entry, mut now) = (WriteHistory::default(), Instant::now());
        for _ in 0..10 {
            now += CONTEST_WINDOW / 2;
            entry.changed(None, Some(Damage::Edited), now);
            assert!(entry.contest(now).is_none());
        }
    }

    #[test]
    fn only_a_long_run_of_lost_races_is_an_error() {
        let (mut entry, now) = (WriteHistory::default(), Instant::now());
        for race in 1..=MAX_RACES {
            entry.lost_race(None, "conflict".into(), now);
            assert_eq!(entry.error.is_some(), race == MAX_RACES);
        }
        entry.settle();
        assert!(entry.error.is_none() && entry.paused_until(now).is_none());
    }
}
