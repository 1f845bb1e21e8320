//! This machine's descriptors and cores.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::{
    process::{Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

/// Descriptors that are not hosts' connections.
const SPARE: u64 = 64;

/// How many connections this process can hold.
pub(crate) fn room() -> usize {
    getrlimit(Resource::Nofile).maximum.map_or(usize::MAX, |hard| hard.saturating_sub(SPARE) as usize)
}

/// Raises this process's descriptor limit.
pub fn make_room_for(connections: usize) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let (needed, hard) = (connections as u64 + SPARE, maximum.unwrap_or(u64::MAX));
    ensure!(needed <= hard, "{connections} hosts need {needed} descriptors, and the limit (ulimit -Hn) is {hard}");
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// Cores for the server and cores for the rest, if there are enough to keep them apart.
pub struct Cores(Option<[CpuSet; 2]>);

impl Cores {
    /// Moves this thread, and whatever it starts from here on, off the server's cores.
    pub fn split(server_threads: usize) -> Result<Self> {
        let (allowed, mut sides) = (sched_getaffinity(None)?, [CpuSet::new(), CpuSet::new()]);
        for (position, core) in (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).enumerate() {
            sides[usize::from(position >= server_threads)].set(core);
        }
        let cores = Self((sides[1].count() > 0).then_some(sides));
        cores.move_to(1).map(|()| cores)
    }

    fn move_to(&self, side: usize) -> Result<()> {
        Ok(self.0.as_ref().map_or(Ok(()), |cores| sched_setaffinity(None, &cores[side]))?)
    }

    /// A child inherits the cores of the thread that starts it.
    pub fn for_server<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        self.move_to(0)?;
        let started = start();
        self.move_to(1).and(started)
    }

    pub fn are_apart(&self) -> bool {
        self.0.is_some()
    }
}

/// Clock ticks so far on the cores that this thread may use.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Ticks {
    all: u64,
    idle: u64,
}

impl Ticks {
    pub fn now() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        Self::parse(&fs::read_to_string("/proc/stat")?, |core| core < CpuSet::MAX_CPU && allowed.is_set(core))
            .context("/proc/stat has a line for a core without its eight times")
    }

    fn parse(stat: &str, is_allowed: impl Fn(usize) -> bool) -> Option<Self> {
        let cores = stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split_once(' '));
        cores.filter(|(core, _)| core.parse().is_ok_and(&is_allowed)).try_fold(Self::default(), |sum, (_, times)| {
            // Later fields count guests' time again.
            let times: Vec<u64> = times.split(' ').map_while(|time| time.parse().ok()).collect();
            let times @ [_, _, _, idle, waiting, ..] = times.first_chunk::<8>()?;
            Some(Self { all: sum.all + times.iter().sum::<u64>(), idle: sum.idle + idle + waiting })
        })
    }

    /// The share of the time for which any process kept those cores busy.
    pub fn busy_since(self, earlier: Self) -> f64 {
        let (all, idle) = (self.all.saturating_sub(earlier.all), self.idle.saturating_sub(earlier.idle));
        all.saturating_sub(idle) as f64 / all.max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_allowed_cores_count_as_busy() {
        let before = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 5 0 0 5 0 0 0 0 0 0\ncpu1 5 0 0 5 0 0 0 0 0 0\nintr 1 2\n";
        let after = "cpu  9 9 9 9 9 9 9 9 0 0\ncpu0 5 0 0 105 0 0 0 0 0 0\ncpu1 45 0 20 25 5 0 10 5 40 0\nintr 1 2\n";
        let busy = |cores: &[usize]| {
            let [before, after] = [before, after].map(|stat| Ticks::parse(stat, |core| cores.contains(&core)).unwrap());
            after.busy_since(before)
        };
        assert_eq!([busy(&[0]), busy(&[1]), busy(&[0, 1])], [0.0, 0.75, 0.375]);
        assert_eq!(Ticks::parse("cpu0 1 2 3 4\n", |_| true), None);
    }
}
