//! What is known of a view's age without its content. It is small enough to send and to store.

use serval_beacon::Beacon;

use crate::message::Revisions;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Evidence {
    pub beacon: Option<Beacon>,
    pub revisions: Revisions,
    /// The highest revision seen before the beacon's current run, or zero. A restore may have undone those writes.
    pub before_run: u64,
    pub has_ready_key: bool,
}

impl Evidence {
    pub const BYTES: usize = 48;

    /// Six little-endian numbers: the beacon's two times or zeros, the three revisions, and a sum of 1 for a `Ready`
    /// key and 2 for a scope.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let Beacon { time, since } = self.beacon.unwrap_or(Beacon { time: 0, since: 0 });
        let Revisions { any, policies, of_scope } = self.revisions;
        let flags = u64::from(self.has_ready_key) | u64::from(of_scope) << 1;
        let numbers = [time, since, any, policies, self.before_run, flags];
        std::array::from_fn(|index| numbers[index / 8].to_le_bytes()[index % 8])
    }

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let [time, since, any, policies, before_run, flags] =
            std::array::from_fn(|n| u64::from_le_bytes(bytes.as_chunks().0[n]));
        Self {
            beacon: (time != 0).then_some(Beacon { time, since }),
            revisions: Revisions { any, policies, of_scope: flags & 2 != 0 },
            before_run,
            has_ready_key: flags & 1 != 0,
        }
    }
}
