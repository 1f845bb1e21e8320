//! A child that logs into a file and is killed when dropped.

use std::{
    fs,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Process {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Its log goes into `dir`.
    pub fn start(command: &mut Command, dir: &Path) -> Result<Self> {
        let (name, log) = (command.get_program().display().to_string(), NamedTempFile::new_in(dir)?);
        let file = log.reopen()?;
        let spawned = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: spawned.with_context(|| format!("cannot start {name}"))?, name, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until `ready`, which is given the log, has a value.
    pub fn wait_for<T>(&mut self, mut ready: impl FnMut(&str) -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let (ended, log) = (self.child.try_wait()?.is_some(), self.log());
            if let Some(value) = ready(&log) {
                return Ok(value);
            }
            let (name, last_line) = (&self.name, log.lines().last().unwrap_or_default());
            ensure!(!ended, "{name} did not start: {last_line}");
            ensure!(Instant::now() < deadline, "{name} is not ready after {START_TIMEOUT:?}: {last_line}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
