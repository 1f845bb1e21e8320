//! This machine's clocks.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};
use serval_history::HostClock;

use super::network;

/// The time since the machine booted. Setting the clock does not change it.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The time for which this thread has run on a core.
pub fn thread_cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Its uptime ticks together with its wall clock, so the two differ by the same until that is set.
pub fn look() -> HostClock {
    let boot = u64::from_le_bytes(network::boot_id().as_bytes().as_chunks().0[0]);
    let wall = UNIX_EPOCH.elapsed().unwrap_or_default();
    let booted = wall.saturating_sub(uptime());
    HostClock { boot, uptime: wall.as_secs() - booted.as_secs(), wall: wall.as_secs() }
}

/// Since 1970.
pub fn seconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}

pub fn now() -> i64 {
    seconds(SystemTime::now())
}

pub fn date(seconds: i64) -> String {
    // httpdate panics outside the years 1970 to 9999.
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(seconds.clamp(0, 253_402_300_799) as u64))
}

/// The time since a moment that is in [`seconds`], or zero if that lies ahead.
pub fn since(seconds: i64) -> Duration {
    Duration::from_secs(now().saturating_sub(seconds).max(0) as u64)
}
