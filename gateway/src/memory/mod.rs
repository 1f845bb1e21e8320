//! The replica's one memory budget, and how it is divided.
//!
//! Whatever a slow peer can make grow has a part of its own, so that no trouble of one kind starves another. The parts
//! come to 27/32, with the one for the selectors that scopes follow. The rest is for the store, for what the index of
//! scopes knows of each key, and for the connections.

mod share;

use std::num::NonZeroUsize;

use serval_protocol::feed::FeedCeilings;
pub use share::{Reserved, Share};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::metrics::Metrics;

/// The budget where neither a limit nor the machine's memory can be read, as without `/proc`.
const FALLBACK_BYTES: u64 = 1 << 30;
/// About what a remembered credential takes, with its identity.
const CREDENTIAL_BYTES: u64 = 1024;
/// Budget for each connection. An idle tunnel takes about half of this, with its socket.
const CONNECTION_BYTES: u64 = 16 * 1024;

/// The label of the share that [`Budget::selector_bytes`] gives.
pub const SELECTORS_SHARE: [(&str, &str); 1] = [("share", "selectors")];

#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub bytes: u64,
}

/// The parts of the budget that HTTP takes.
pub struct HttpShares {
    pub logs: Share,
    pub api: Share,
    /// For bodies that arrive while the API server is asked about their sender.
    pub reviews: Share,
    /// For connections that stay open between requests.
    pub keepalive: Share,
}

impl Budget {
    /// What is `wanted`, or else the limit of this process's cgroup, or else the machine's memory.
    pub fn new(wanted: Option<u64>) -> Self {
        Self { bytes: wanted.or_else(available).unwrap_or(FALLBACK_BYTES) }
    }

    pub fn http_shares(self, metrics: &Metrics) -> HttpShares {
        HttpShares {
            logs: Share::new("logs", self.bytes / 8, metrics),
            api: Share::new("api", self.bytes / 8, metrics),
            reviews: Share::new("reviews", self.bytes / 16, metrics),
            keepalive: Share::new("keepalive", self.bytes / 16, metrics),
        }
    }

    /// What questions about flows may hold, together with copies of the store.
    pub fn flows_share(self, metrics: &Metrics) -> Share {
        Share::new("flows", self.bytes / 16, metrics)
    }

    /// The part of that which one question may fill with pages that its reader has yet to take.
    pub fn unread_page_bytes(self) -> usize {
        saturating(self.bytes / 128)
    }

    /// What one syncer type may spend on hosts that are not up to date.
    pub fn feed_ceilings(self) -> FeedCeilings {
        let mut ceilings = FeedCeilings::default();
        for ceiling in [&mut ceilings.log, &mut ceilings.pinned, &mut ceilings.merged, &mut ceilings.snapshots] {
            *ceiling = saturating(self.bytes / 16).min(*ceiling);
        }
        ceilings
    }

    /// What the selectors in use, and the keys that they have found, may take in the index of scopes.
    pub fn selector_bytes(self, metrics: &Metrics) -> usize {
        metrics.memory_share_bytes.get_or_create(&SELECTORS_SHARE).set((self.bytes / 8) as i64);
        saturating(self.bytes / 8)
    }

    /// How many connections are accepted, unless a setting says otherwise.
    pub fn connections(self) -> NonZeroUsize {
        NonZeroUsize::new(saturating(self.bytes / CONNECTION_BYTES)).unwrap_or(NonZeroUsize::MIN)
    }

    /// How many credentials may be remembered for an outage of the API server.
    pub fn credentials(self) -> usize {
        saturating(self.bytes / 32 / CREDENTIAL_BYTES)
    }
}

fn saturating(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

fn available() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let cgroup = system.process(own).and_then(|process| process.cgroup_limits()).or_else(|| system.cgroup_limits());
    Some(cgroup.map_or(system.total_memory(), |limits| limits.total_memory)).filter(|bytes| *bytes > 0)
}
