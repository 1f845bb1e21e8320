//! Doing things at a steady rate, and timing requests meanwhile.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, sleep},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};

use crate::fleet::Latencies;

const BETWEEN_REQUESTS: Duration = Duration::from_millis(10);

/// Yields each of `steps` once it is due, which is that many times `interval` from now, and says when that was.
pub fn paced(steps: impl Iterator<Item = u32>, interval: Duration) -> impl Iterator<Item = SystemTime> {
    let started = Instant::now();
    steps.map(move |step| {
        let due = started + interval * step;
        sleep(due.saturating_duration_since(Instant::now()));
        SystemTime::now() - due.elapsed()
    })
}

/// The time between two steps, at `rate` a second.
pub fn interval(rate: u32) -> Duration {
    Duration::from_secs(1) / rate
}

/// How many steps fill `time`, at `rate` a second.
pub fn steps_in(time: Duration, rate: u32) -> u32 {
    (time.as_secs_f64() * f64::from(rate)).ceil().max(1.0) as u32
}

/// Times `request` again and again, on another thread, while `work` runs.
pub fn time_requests(request: impl Fn() -> Result<()> + Send, work: impl FnOnce() -> Result<()>) -> Result<Latencies> {
    let (working, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let asker = scope.spawn(move || {
            let mut latencies = Latencies::default();
            while ended.recv_timeout(BETWEEN_REQUESTS) == Err(RecvTimeoutError::Timeout) {
                let asked = Instant::now();
                request()?;
                latencies.record(asked.elapsed().as_micros() as u64, 1);
            }
            Ok(latencies)
        });
        let worked = work();
        drop(working);
        worked?;
        asker.join().ok().context("the thread that times requests crashed")?
    })
}
