//! This machine's two clocks.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

/// The time since the machine booted. Setting the clock does not change it.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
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
