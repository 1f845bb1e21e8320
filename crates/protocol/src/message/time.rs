//! Go's `time.Time` on the wire.

use std::time::{Duration, SystemTime};

use crate::WireError;

/// Seconds from Go's year 1 to 1970.
const UNIX_EPOCH: i64 = 62_135_596_800;

/// A point in time. The default is Go's zero time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Timestamp {
    seconds: i64,
    nanos: u32,
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let unix = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Self { seconds: UNIX_EPOCH.saturating_add_unsigned(unix.as_secs()), nanos: unix.subsec_nanos() }
    }
}

impl Timestamp {
    /// `None` if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Option<Duration> {
        let nanos = |time: Self| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
        u64::try_from(nanos(self) - nanos(earlier)).ok().map(Duration::from_nanos)
    }

    /// A version, seconds, nanoseconds and a zone. The zone does not move the instant, so it is dropped.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self, WireError> {
        if let ([1, rest @ ..], 15) | ([2, rest @ ..], 16) = (bytes, bytes.len())
            && let Some((seconds, rest)) = rest.split_first_chunk()
            && let Some(nanos) = rest.first_chunk()
        {
            return Ok(Self { seconds: i64::from_be_bytes(*seconds), nanos: u32::from_be_bytes(*nanos) });
        }
        Err(WireError::Gob("a time has an unknown form"))
    }

    pub(super) fn encode(self) -> [u8; 15] {
        // A zone offset of -1 is UTC.
        let mut bytes = [0xff; 15];
        bytes[0] = 1;
        bytes[1..9].copy_from_slice(&self.seconds.to_be_bytes());
        bytes[9..13].copy_from_slice(&self.nanos.to_be_bytes());
        bytes
    }
}
