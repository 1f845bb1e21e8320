//! What `serval-agent netfilter` gives the agent.

use serde::{Deserialize, Serialize};

use crate::{Flow, ListeningPort};

/// What the kernel has counted since the last time that it was asked. Times are in seconds since 1970.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelCounts {
    /// Counting went on without a break from this time.
    pub from: u64,
    pub until: u64,
    /// They have no decision. One whose count is 0 has a connection that is still open.
    pub flows: Vec<Flow>,
    /// All that listen now.
    pub listening: Vec<ListeningPort>,
    /// Attempts that found no room, even in a summary.
    pub uncounted: u64,
}
