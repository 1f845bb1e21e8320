//! This machine's descriptors and cores.

use anyhow::{Result, ensure};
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
