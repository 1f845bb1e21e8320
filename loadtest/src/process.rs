//! A child that logs into a file and is killed when dropped. The test suites use it too.

use std::{
    env, fs,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// How long to wait for something that must happen. It bounds a hang, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Finds a program in the folder `first`, or else in `PATH`.
pub(crate) fn find_program(name: &str, first: Option<PathBuf>) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    first.into_iter().chain(env::split_paths(&path)).map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// A child process. If a panic drops it, it prints the end of its log.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    log: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        Self::spawn(&command.get_program().display().to_string(), command)
    }

    /// Messages call it `name`.
    pub fn spawn(name: &str, command: &mut Command) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let file = log.reopen()?;
        let spawned = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self { child: Mutex::new(spawned.with_context(|| format!("cannot start {name}"))?), name: name.into(), log })
    }

    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// Standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.lock().try_wait(), Ok(None))
    }

    /// Waits until `ready`, which is given the log, has a value. It fails if the process ends first.
    pub fn wait_for<T>(&self, mut ready: impl FnMut(&str) -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let ended = self.child.lock().try_wait()?.is_some();
            let log = self.log();
            if let Some(value) = ready(&log) {
                return Ok(value);
            }
            let (name, last_line) = (&self.name, log.lines().last().unwrap_or_default());
            ensure!(!ended, "{name} did not start: {last_line}");
            ensure!(Instant::now() < deadline, "{name} is not ready after {PATIENCE:?}: {last_line}");
            thread::sleep(POLL_INTERVAL);
        }
    }

    pub fn wait_for_output(&self, text: &str) -> Result<()> {
        let printed = self.wait_for(|log| log.contains(text).then_some(()));
        printed.with_context(|| format!("{} never printed {text:?}", self.name))
    }

    /// Waits until it exits.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        let exited = self.wait_for(|_| self.child.lock().try_wait().ok()?);
        exited.with_context(|| format!("{} did not exit", self.name))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child.lock()), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.lock().kill();
        let _ = self.child.lock().wait();
        if thread::panicking() {
            let lines = Vec::from_iter(self.log().lines().map(|line| String::from_iter(line.chars().take(400))));
            eprintln!("--- {} ---\n{}", self.name, lines[lines.len().saturating_sub(10)..].join("\n"));
        }
    }
}
