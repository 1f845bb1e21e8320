//! Waiting for a count, with progress on standard error.

use std::{
    io::{IsTerminal, stderr},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

/// How long a count may stand still.
const STALL: Duration = Duration::from_secs(120);
pub const POLL: Duration = Duration::from_millis(5);

/// One line that is rewritten on a terminal, and repeated now and then in a log.
pub struct ProgressLine {
    label: &'static str,
    total: u64,
    shown: Option<Instant>,
}

impl ProgressLine {
    pub fn new(label: &'static str, total: u64) -> Self {
        Self { label, total, shown: None }
    }

    pub fn show(&mut self, done: u64) {
        let (terminal, finished) = (stderr().is_terminal(), done >= self.total);
        let interval = Duration::from_millis(if terminal { 100 } else { 5000 });
        if self.total > 1 && (finished || self.shown.is_none_or(|shown| shown.elapsed() >= interval)) {
            self.shown = Some(Instant::now());
            eprint!("{:<16} {done} of {}{}", self.label, self.total, if terminal && !finished { '\r' } else { '\n' });
        }
    }

    /// Shows `count` until it reaches the total.
    pub fn follow(mut self, mut count: impl FnMut() -> Result<u64>) -> Result<()> {
        wait(self.label, self.total, || count().inspect(|&done| self.show(done)))
    }
}

/// Polls `count` until it reaches `total`.
pub fn wait(what: &str, total: u64, mut count: impl FnMut() -> Result<u64>) -> Result<()> {
    let (mut last, mut moved) = (0, Instant::now());
    loop {
        let done = count()?;
        if done >= total {
            return Ok(());
        }
        if done != last {
            (last, moved) = (done, Instant::now());
        }
        ensure!(moved.elapsed() < STALL, "{what} has stood at {done} of {total} for {STALL:?}");
        thread::sleep(POLL);
    }
}
