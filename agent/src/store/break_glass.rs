//! The host's list of break-glasses with the time that each has left, and its file.
//!
//! Time is counted off by whichever of the uptime and the wall clock has moved further. So a suspend counts, a clock that
//! is set back gains nothing, and one that is set forward ends a break-glass early. Across a boot only the wall clock can
//! tell, and everything ends if that reads earlier than when the file was written.
//!
//! The file is a line with the BLAKE3 hash of the rest, which is JSON.

use std::{
    fs::{self, File},
    io::{ErrorKind, Read},
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serval_report::{BreakGlass, BreakGlassEnd, Opening, Translation};

use crate::{
    files::{self, RuntimeFile, StateDir, StateFile},
    machine::clock,
};

const MAX_DURATION: Duration = Duration::from_hours(24);
/// One that has ended is reported for this long of a tunnel's time, so that the controller gets to hear of it.
const REPORTED_FOR: Duration = Duration::from_hours(1);
/// Several times what the longest list takes.
const MAX_FILE_BYTES: u64 = 64 * 1024;

/// One look at the host's clocks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ClockReading {
    boot: u64,
    uptime: Duration,
    /// Since 1970.
    wall: Duration,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BreakGlassList {
    /// The moment from which each one's time is left.
    at: ClockReading,
    /// The oldest first.
    entries: Vec<TimedBreakGlass>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct TimedBreakGlass {
    record: BreakGlass,
    /// Until it ends or, if it has, until it is forgotten.
    left: Duration,
}

impl ClockReading {
    pub fn now() -> Self {
        Self { boot: clock::look().boot, uptime: clock::uptime(), wall: UNIX_EPOCH.elapsed().unwrap_or_default() }
    }

    /// `None` if the clocks cannot tell.
    fn since(self, earlier: Self) -> Option<Duration> {
        let by_wall = self.wall.checked_sub(earlier.wall);
        if self.boot != earlier.boot {
            return by_wall;
        }
        Some(self.uptime.checked_sub(earlier.uptime)?.max(by_wall.unwrap_or_default()))
    }
}

impl TimedBreakGlass {
    fn end(&mut self, how: BreakGlassEnd) {
        self.record.end = Some(how);
        self.record.opening.targets.clear();
        self.left = REPORTED_FOR;
    }
}

impl BreakGlassList {
    pub fn records(&self) -> Vec<BreakGlass> {
        self.entries.iter().map(|entry| entry.record.clone()).collect()
    }

    /// Until the next one ends. `None` if none stands.
    pub fn next_end(&self) -> Option<Duration> {
        self.entries.iter().filter(|entry| entry.record.is_standing()).map(|entry| entry.left).min()
    }

    pub fn is_of_another_boot(&self, now: ClockReading) -> bool {
        self.at.boot != now.boot
    }

    fn standing(&mut self) -> impl Iterator<Item = &mut TimedBreakGlass> {
        self.entries.iter_mut().filter(|entry| entry.record.is_standing())
    }

    /// Counts the time off. `is_heard` says that the gateway has had the host's report meanwhile.
    pub fn advance(&mut self, now: ClockReading, is_heard: bool) {
        let earlier = std::mem::replace(&mut self.at, now);
        let heard_for = if is_heard { now.uptime.saturating_sub(earlier.uptime) } else { Duration::ZERO };
        for entry in &mut self.entries {
            match now.since(earlier) {
                _ if !entry.record.is_standing() => entry.left = entry.left.saturating_sub(heard_for),
                Some(elapsed) if elapsed < entry.left => entry.left -= elapsed,
                Some(_) => entry.end(BreakGlassEnd::Expired),
                None => entry.end(BreakGlassEnd::InDoubt),
            }
        }
        self.entries.retain(|entry| !entry.left.is_zero());
    }

    /// The list with `openings` too, from the moment of the last [`Self::advance`] on.
    pub fn with(&self, openings: &[Opening], seconds: u32, by: &str) -> Result<Self> {
        let left = Duration::from_secs(seconds.into());
        ensure!(!left.is_zero() && left <= MAX_DURATION, "a break-glass lasts between a second and 24 hours");
        let began = u32::try_from(self.at.wall.as_secs()).unwrap_or(u32::MAX);
        let mut list = self.clone();
        for opening in openings.iter().cloned() {
            list.standing()
                .filter(|it| it.record.opening.is_same(&opening))
                .for_each(|it| it.end(BreakGlassEnd::Replaced));
            let record =
                BreakGlass { id: rand::random(), opening, by: BreakGlass::user(by), began, seconds, end: None };
            list.entries.push(TimedBreakGlass { record, left });
        }
        ensure!(
            list.standing().count() <= BreakGlass::MAX_STANDING,
            "at most {} openings can stand together: end one with --end, or give a wider --from",
            BreakGlass::MAX_STANDING
        );
        let excess = list.entries.len().saturating_sub(BreakGlass::MAX_LISTED);
        list.entries.extract_if(.., |entry| !entry.record.is_standing()).take(excess).for_each(drop);
        Ok(list)
    }

    /// Ends these `openings` or, with none, all. Returns those that stood.
    ///
    /// One that has no source, and does not stand as such, means all of its port.
    pub fn end(&mut self, openings: &[Opening], how: &BreakGlassEnd) -> Vec<BreakGlass> {
        let standing = BreakGlass::openings(&self.records());
        let is_general = |named: &Opening| named.from.is_none() && !standing.iter().any(|it| it.is_same(named));
        let means = |named: &Opening, it: &Opening| named.is_same(it) || named.port == it.port && is_general(named);
        let is_meant = |opening: &Opening| openings.is_empty() || openings.iter().any(|named| means(named, opening));
        let meant = self.standing().filter(|entry| is_meant(&entry.record.opening));
        let end = |entry: &mut TimedBreakGlass| {
            entry.end(how.clone());
            entry.record.clone()
        };
        meant.map(end).collect()
    }

    pub fn follow(&mut self, translations: &[Translation]) {
        self.standing().for_each(|entry| entry.record.opening.follow(translations));
    }

    /// With no file, the list is empty.
    pub fn load(state: &StateDir) -> Result<Self> {
        let spare = state.runtime_path(RuntimeFile::SpareBreakGlass);
        let path = if spare.exists() { spare } else { state.path(StateFile::BreakGlass) };
        let mut text = String::new();
        match File::open(&path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => (read.map_err(Into::into).and_then(|_| Self::parse(&text)))
                .with_context(|| format!("cannot read {}", path.display())),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let (hash, json) = text.split_once('\n').unwrap_or_default();
        ensure!(hash == blake3::hash(json.as_bytes()).to_hex().as_str(), "it is damaged");
        let mut list: Self = serde_json::from_str(json)?;
        let is_within_limits = list.entries.len() <= BreakGlass::MAX_LISTED
            && list.standing().count() <= BreakGlass::MAX_STANDING
            && list.entries.iter().all(|entry| entry.left <= MAX_DURATION);
        ensure!(is_within_limits, "it goes beyond the limits of a break-glass");
        Ok(list)
    }

    /// After an error, the list is in the runtime folder if that could be written, and so lasts until the next boot.
    pub fn store(&self, state: &StateDir) -> Result<()> {
        let json = serde_json::to_string(self)? + "\n";
        let text = format!("{}\n{json}", blake3::hash(json.as_bytes()).to_hex());
        // An earlier list may have an opening that has ended since.
        let write = |path: &Path| files::replace(path, &text).inspect_err(|_| _ = fs::remove_file(path));
        let written = write(&state.path(StateFile::BreakGlass));
        match written {
            Ok(()) => _ = fs::remove_file(state.runtime_path(RuntimeFile::SpareBreakGlass)),
            Err(_) => _ = state.prepare(RuntimeFile::SpareBreakGlass).and_then(|spare| write(&spare)),
        }
        written
    }
}

#[cfg(test)]
mod tests {
    use serval_report::PortProtocol;
    use tempfile::TempDir;

    use super::*;
    use crate::settings::HostSettings;

    const NOON: u64 = 1_800_000_000;

    fn at(boot: u64, uptime: u64, wall: u64) -> ClockReading {
        ClockReading { boot, uptime: Duration::from_secs(uptime), wall: Duration::from_secs(wall) }
    }

    fn port(number: u16) -> Opening {
        Opening { port: Some((PortProtocol::Tcp, number)), ..Opening::default() }
    }

    /// Port 5432 has been opened for 600 s, at noon and 100 s into the first boot.
    fn opened() -> BreakGlassList {
        BreakGlassList { at: at(1, 100, NOON), entries: Vec::new() }.with(&[port(5432)], 600, "alice").unwrap()
    }

    #[test]
    fn no_clock_makes_it_last_longer() {
        for (what, readings, outcome) in [
            ("time passes", &[at(1, 699, NOON + 599)][..], Ok(1)),
            ("its time is up", &[at(1, 400, NOON + 300), at(1, 700, NOON + 600)], Err(BreakGlassEnd::Expired)),
            ("the clock is set back", &[at(1, 200, NOON - 9000), at(1, 300, NOON - 8900)], Ok(400)),
            ("a paused machine's clock catches up", &[at(1, 101, NOON + 600)], Err(BreakGlassEnd::Expired)),
            ("a short boot", &[at(2, 5, NOON + 200)], Ok(400)),
            ("a long boot", &[at(2, 5, NOON + 600)], Err(BreakGlassEnd::Expired)),
            ("a boot into 1970", &[at(2, 5, 5), at(2, 6, NOON + 1)], Err(BreakGlassEnd::InDoubt)),
            ("a boot after the clock was set back", &[at(1, 600, NOON - 9000), at(2, 5, NOON - 8950)], Ok(50)),
            ("an uptime that runs backwards", &[at(1, 50, NOON + 1)], Err(BreakGlassEnd::InDoubt)),
        ] {
            let mut list = opened();
            readings.iter().for_each(|now| list.advance(*now, false));
            let left = list.next_end().map(|left| left.as_secs());
            assert_eq!(left.ok_or_else(|| list.records()[0].end.clone().unwrap()), outcome, "{what}");
        }
    }

    #[test]
    fn one_that_has_ended_is_kept_until_a_gateway_has_had_it_for_an_hour() {
        let mut list = opened();
        for (seconds, is_heard, kept) in [(600, true, 1), (90_000, false, 1), (93_599, true, 1), (93_600, true, 0)] {
            list.advance(at(1, 100 + seconds, NOON + seconds), is_heard);
            assert_eq!(list.records().len(), kept, "{seconds}");
        }
    }

    #[test]
    fn the_list_keeps_to_its_limits_and_drops_none_that_stands() {
        let mut list = opened().with(&Vec::from_iter((1..8).map(port)), 600, "bob").unwrap();
        assert!(list.with(&[port(8)], 600, "bob").unwrap_err().to_string().contains("at most 8"));
        assert!([0, 86_401].iter().all(|seconds| list.with(&[port(1)], *seconds, "bob").is_err()));
        for _ in 0..20 {
            list = list.with(&[port(1)], 60, "bob").unwrap();
        }
        assert_eq!((list.records().len(), list.standing().count()), (BreakGlass::MAX_LISTED, 8));
        assert_eq!(list.end(&[port(1), port(9)], &BreakGlassEnd::Expired).len(), 1);
        assert_eq!(list.end(&[], &BreakGlassEnd::Expired).len(), 7);
    }

    #[test]
    fn an_end_with_no_source_ends_the_opening_for_everybody_or_else_all_of_the_port() {
        let narrow = |number| Opening { from: "10.0.0.0/8".parse().ok(), ..port(number) };
        let mut list = opened().with(&[narrow(5432), narrow(80)], 600, "bob").unwrap();
        for left in [&[narrow(5432), narrow(80)][..], &[narrow(80)]] {
            list.end(&[port(5432)], &BreakGlassEnd::Expired);
            assert_eq!(BreakGlass::openings(&list.records()), left);
        }
    }

    #[test]
    fn the_first_version_of_the_file_opens_and_a_damaged_one_opens_nothing() {
        let text = include_str!("../../tests/data/break-glass-1");
        let list = BreakGlassList::parse(text).unwrap();
        let described = Vec::from_iter(list.records().into_iter().map(|it| format!("{} {:?}", it.opening, it.end)));
        assert_eq!(described, [r#"everything Some(By("bob"))"#, "TCP port 5432 from 192.0.2.0/24 None"]);
        assert_eq!(list.next_end(), Some(Duration::from_secs(1500)));
        for damaged in [&text.replace("5432", "5433"), &text[..text.len() / 2], ""] {
            assert!(BreakGlassList::parse(damaged).is_err());
        }
    }

    #[test]
    fn a_list_that_the_disk_does_not_take_lasts_for_the_boot_and_leaves_no_older_one() {
        let folder = TempDir::new().unwrap();
        let state = StateDir::at(&HostSettings::within(folder.path())).unwrap();
        let mut list = opened();
        list.store(&state).unwrap();
        let obstacle = files::unfinished(&state.path(StateFile::BreakGlass));
        fs::create_dir(&obstacle).unwrap();
        list.end(&[], &BreakGlassEnd::By("bob".into()));
        list.store(&state).unwrap_err();
        assert_eq!(BreakGlassList::load(&state).unwrap(), list);
        assert!(!state.path(StateFile::BreakGlass).exists());

        fs::remove_dir(obstacle).unwrap();
        opened().store(&state).unwrap();
        assert!(BreakGlassList::load(&state).unwrap().next_end().is_some());
    }
}
