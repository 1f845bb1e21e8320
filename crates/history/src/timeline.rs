//! The history's own time, and the parts of it in which nothing was counted.
//!
//! A wall clock can start in 1970 and be stepped by years. So the history keeps *running time*, the sum of the host's
//! uptimes, in which nothing jumps. The wall clock only says when each boot began, and is applied to an answer.

use serde::{Deserialize, Serialize};
use serval_flows::{HistoryCoverage, KernelCounts};

pub const DAY: u64 = 24 * 3600;
/// The running time, in seconds, for which a flow stays after it was last seen. A monthly job fits with days to spare.
pub const RETENTION: u64 = 35 * DAY;
/// With one more, the two closest become one.
const MAX_GAPS: usize = 32;
/// With one more, the boot after the shortest downtime is forgotten, so its times read early by that downtime.
const MAX_BOOTS: usize = 64;

/// One look at the host's clocks, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct HostClock {
    /// It differs from boot to boot.
    pub boot: u64,
    pub uptime: u64,
    /// Since 1970.
    pub wall: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Boot {
    start: u64,
    /// The wall clock less the running time, at the last look in this boot.
    offset: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Timeline {
    pub now: u64,
    boot: u64,
    /// The oldest first.
    boots: Vec<Boot>,
    since: Option<u64>,
    /// The last reading, and its end as the kernel's counts gave it.
    read: Option<(u64, u64)>,
    gaps: Vec<(u64, u64)>,
    lost: u64,
    last_loss: Option<u64>,
}

/// Turns running time into the wall clock's.
pub struct Calendar(Vec<Boot>);

impl Calendar {
    pub fn date(&self, time: u64) -> u64 {
        let boot = self.0.partition_point(|boot| boot.start <= time).saturating_sub(1);
        time.saturating_add(self.0.get(boot).map_or(0, |boot| boot.offset))
    }
}

impl Timeline {
    /// As it is at `clock`.
    pub fn at(&self, clock: HostClock) -> Self {
        let mut later = self.clone();
        // A container that restarts is in a new boot, but its kernel and so its uptime may be those from before.
        let began = clock.wall.saturating_sub(clock.uptime);
        let has_same_kernel = |boot: &Boot| began > DAY && began.abs_diff(boot.start.saturating_add(boot.offset)) <= 2;
        // Uptimes are rounded, so one may be a second behind the last.
        let continues = |boot: &mut Boot| {
            (self.boot == clock.boot || has_same_kernel(boot)) && boot.start + clock.uptime + 1 >= self.now
        };
        let start = later.boots.pop_if(continues).map_or(self.now + 1, |boot| boot.start);
        later.now = self.now.max(start + clock.uptime);
        later.boot = clock.boot;
        later.boots.push(Boot { start, offset: clock.wall.saturating_sub(later.now) });
        if later.boots.len() > MAX_BOOTS {
            let downtime = |at: &usize| later.boots[*at].offset.abs_diff(later.boots[at - 1].offset);
            let shortest = (1..later.boots.len() - 1).min_by_key(downtime).unwrap_or(0);
            later.boots.remove(shortest);
        }
        later
    }

    /// Notes a reading that was made just now. Returns what turns its times into running time.
    pub fn read(&mut self, counts: &KernelCounts, wall: u64) -> impl Fn(u64) -> u64 + use<> {
        let now = self.now;
        let booted = self.boots.last().map_or(0, |boot| boot.start);
        let earliest = self.read.map_or(booted, |(read, _)| read.max(booted)).min(now);
        let running = move |time: u64| now.saturating_sub(wall.saturating_sub(time)).max(earliest);
        let from = running(counts.from);
        match self.read.replace((now, counts.until)) {
            Some((read, until)) if read < booted || counts.from != until => self.add_gap(read, from),
            Some(_) => {}
            None => self.since = Some(from),
        }
        self.lose(counts.uncounted);

        let oldest = self.oldest();
        self.since = self.since.map(|since| since.max(oldest));
        self.gaps.retain(|(_, end)| *end > oldest);
        if self.last_loss.take_if(|loss| *loss < oldest).is_some() {
            self.lost = 0;
        }
        running
    }

    /// What was last seen before this time is forgotten.
    pub fn oldest(&self) -> u64 {
        self.now.saturating_sub(RETENTION)
    }

    /// Whether it reaches as far back as it ever will.
    pub fn is_full(&self) -> bool {
        self.since.is_some_and(|since| self.now.saturating_sub(since) >= RETENTION)
    }

    pub fn lose(&mut self, connections: u64) {
        if connections > 0 {
            self.lost = self.lost.saturating_add(connections);
            self.last_loss = Some(self.now);
        }
    }

    fn add_gap(&mut self, start: u64, end: u64) {
        if start < end {
            self.gaps.push((start, end));
        }
        if self.gaps.len() > MAX_GAPS {
            let between = |at: &usize| self.gaps[*at].0.saturating_sub(self.gaps[at - 1].1);
            let closest = (1..self.gaps.len()).min_by_key(between).unwrap_or(1);
            self.gaps[closest - 1].1 = self.gaps.remove(closest).1;
        }
    }

    /// A host is never off for less than no time. So a boot whose clock was behind an earlier one's, or far ahead of the
    /// present one's, is taken to have followed the boot before it at once.
    pub fn calendar(&self) -> Calendar {
        let present = self.boots.last().map_or(0, |boot| boot.offset);
        let credible = |boot: &Boot| (boot.offset <= present.saturating_add(DAY)).then_some(boot.offset.min(present));
        let mut offset = self.boots.iter().find_map(credible).unwrap_or(present);
        let mended = self.boots.iter().map(|boot| {
            offset = offset.max(credible(boot).unwrap_or(0));
            Boot { offset, ..*boot }
        });
        Calendar(mended.collect())
    }

    /// Unless the host `is_counting`, the time since the last reading is a gap too.
    pub fn coverage(&self, is_counting: bool) -> HistoryCoverage {
        let calendar = self.calendar();
        let date = |time| calendar.date(time);
        let open = self.read.filter(|(read, _)| !is_counting && *read < self.now).map(|(read, _)| (read, self.now));
        let since = self.since.unwrap_or(0);
        let gaps = self.gaps.iter().copied().chain(open);
        HistoryCoverage {
            now: date(self.now),
            since: self.since.map(date),
            gaps: gaps.map(|(start, end)| (date(start.max(since)), date(end))).collect(),
            lost: self.lost,
            last_loss: self.last_loss.map(date),
            problem: None,
        }
    }

    /// Whether one that was read from a file keeps to the limits, and has no time that a sum could overflow with.
    pub fn is_sound(&self) -> bool {
        self.now < u64::from(u32::MAX)
            && self.boots.len() <= MAX_BOOTS
            && self.gaps.len() <= MAX_GAPS
            && self.boots.iter().all(|boot| boot.start <= self.now)
    }
}

#[test]
fn a_container_that_restarts_does_not_live_its_kernels_uptime_twice() {
    let first = HostClock { boot: 1, uptime: 2 * RETENTION, wall: 1_800_000_000 };
    let before = Timeline::default().at(first);
    let after = before.at(HostClock { boot: 2, uptime: first.uptime + 9, wall: first.wall + 9 });
    assert_eq!((after.now, after.calendar().date(before.now)), (before.now + 9, first.wall));
}
