//! What a process uses, from `/proc`.

use std::{
    collections::HashMap,
    ffi::OsString,
    fs,
    process::Command,
    sync::Arc,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::Signal;

use crate::process::Process;

pub const MIB: f64 = 1024.0 * 1024.0;
/// A thread's time is lost when it ends. The gateway's threads end only after they have idled for longer than this.
const THREADS_READ_EVERY: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Usage {
    pid: u32,
    /// Nanoseconds by thread. Threads that have ended stay in.
    threads: Arc<Mutex<HashMap<OsString, u64>>>,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let usage = Self { pid, threads: Arc::default() };
        let threads = Arc::downgrade(&usage.threads);
        thread::spawn(move || {
            while threads.upgrade().is_some_and(|threads| Self { pid, threads }.cpu().is_ok()) {
                sleep(THREADS_READ_EVERY);
            }
        });
        usage
    }

    pub fn rss_kib(&self) -> Result<f64> {
        self.field("status", "VmRSS:")
    }

    pub fn rss_mib(&self) -> Result<f64> {
        Ok(self.rss_kib()? / 1024.0)
    }

    /// Its RSS without its code and other files.
    pub fn anonymous_mib(&self) -> Result<f64> {
        Ok(self.field("status", "RssAnon:")? / 1024.0)
    }

    pub fn peak_rss_mib(&self) -> Result<f64> {
        Ok(self.field("status", "VmHWM:")? / 1024.0)
    }

    /// What it has caused to be sent to storage, in whole pages.
    pub fn disk_bytes_written(&self) -> Result<f64> {
        self.field("io", "write_bytes:")
    }

    fn field(&self, file: &str, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/{file}", self.pid))?;
        let field = status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        Ok(field.context("the process has ended")?.parse()?)
    }

    /// User and system time so far. The scheduler's own count is exact, where `stat` is in steps of 10 ms.
    pub fn cpu(&self) -> Result<Duration> {
        let mut threads = self.threads.lock();
        for thread in fs::read_dir(format!("/proc/{}/task", self.pid))?.flatten() {
            let stat = fs::read_to_string(thread.path().join("schedstat")).unwrap_or_default();
            threads.extend(stat.split(' ').next().and_then(|nanos| Some((thread.file_name(), nanos.parse().ok()?))));
        }
        let total = (!threads.is_empty()).then(|| Duration::from_nanos(threads.values().sum()));
        total.context("this kernel has no /proc/PID/schedstat")
    }

    /// Waits for `time`, and returns how many cores it kept busy meanwhile.
    pub fn cores_over(&self, time: Duration) -> Result<f64> {
        let (cpu, started) = (self.cpu()?, Instant::now());
        sleep(time);
        Ok((self.cpu()? - cpu).div_duration_f64(started.elapsed()))
    }

    /// Its CPU seconds during `work`, less what it would have used at rest.
    pub fn cpu_during<T>(&self, cores_at_rest: f64, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let (cpu, started) = (self.cpu()?, Instant::now());
        let output = work()?;
        Ok((output, (self.cpu()? - cpu).as_secs_f64() - cores_at_rest * started.elapsed().as_secs_f64()))
    }

    /// Its system calls during `work`. `None` where there is no `perf`, or it may not trace.
    pub fn count_system_calls(&self, work: impl FnOnce() -> Result<()>) -> Result<Option<u64>> {
        const EVENT: &str = "raw_syscalls:sys_enter";
        let mut command = Command::new("perf");
        command.args(["stat", "-x,", "-e", EVENT, "-p", &self.pid.to_string()]);
        let Ok(perf) = Process::start(&mut command) else { return work().map(|()| None) };
        // It gives no sign of having attached.
        sleep(Duration::from_millis(500));
        work()?;
        let count = |log: &str| log.lines().find(|line| line.contains(EVENT))?.split(',').next()?.parse().ok();
        Ok(perf.signal(Signal::INT).and_then(|()| perf.wait_for(count)).ok())
    }
}

/// What the kernel holds, unsent or unacknowledged, for the connections that were accepted on a loopback port.
pub fn send_queue_bytes(port: u16) -> Result<u64> {
    let (table, local) = (fs::read_to_string("/proc/net/tcp")?, format!(":{port:04X}"));
    let queued = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, address, _, "01", queues, ..] if address.ends_with(&local) => {
            u64::from_str_radix(queues.split(':').next()?, 16).ok()
        }
        _ => None,
    };
    Ok(table.lines().filter_map(queued).sum())
}

/// What the kernel holds for all TCP sockets, which on loopback is both ends.
pub fn kernel_tcp_bytes() -> Result<u64> {
    let table = fs::read_to_string("/proc/net/sockstat")?;
    let pages = table.lines().find(|line| line.starts_with("TCP:")).and_then(|line| line.rsplit(' ').next());
    Ok(pages.context("/proc/net/sockstat has no line for TCP")?.parse::<u64>()? * rustix::param::page_size() as u64)
}
