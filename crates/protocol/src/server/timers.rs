//! How long a server session waits, and how often it pings.

use std::time::Duration;

#[derive(Debug, Clone, Copy)]
pub struct Timers {
    pub hello_timeout: Duration,
    pub ping_interval: Duration,
    /// How long a client may show no life: no pong, no ACK and no progress through a backlog.
    pub pong_timeout: Duration,
    /// How long a client that has just started waits for InSync while the view is stale. It keeps its old rules
    /// meanwhile, which may be newer.
    pub stale_hold: Duration,
}

impl Default for Timers {
    /// Typha's own, but for the pong: 50 s notices a black hole within a minute.
    fn default() -> Self {
        Self {
            hello_timeout: Duration::from_secs(10),
            ping_interval: Duration::from_secs(10),
            pong_timeout: Duration::from_secs(50),
            stale_hold: Duration::ZERO,
        }
    }
}

impl Timers {
    /// A part of the ping interval. Multiplying by the golden ratio spreads consecutive numbers evenly over it.
    pub fn ping_offset(&self, number: u64) -> Duration {
        self.ping_interval.mul_f64((number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as f64 / 65_536.0)
    }
}
