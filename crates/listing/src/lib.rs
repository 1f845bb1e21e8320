//! The JSON of `GET /hosts` and its like, which a gateway replica writes and `servalctl` reads.
//!
//! Either may be the newer one, so a field that is absent takes its default and one that is unknown is skipped.

#![forbid(unsafe_code)]

mod delivery;
mod presence;

pub use delivery::{DeliveryStatus, Receipt, ReplicaProgress};
pub use presence::{Presence, PresenceList, cloned};
use serde::{Deserialize, Serialize};
use serval_report::HostReport;

/// Who is connected to one replica.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    #[serde(default)]
    pub replica: String,
    pub hosts: Vec<ListedStream>,
}

/// One stream. The name, the versions, the faults and the tunnel's id are the host's own words.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedStream {
    pub hostname: String,
    /// The authenticated user. `None` on the direct listener.
    pub identity: Option<String>,
    /// The address and port that the connection came from.
    pub peer: String,
    /// `tunnel` or `direct`.
    pub listener: String,
    pub syncer: String,
    pub agent_version: Option<String>,
    pub felix_version: Option<String>,
    /// In seconds since 1970.
    pub connected_since: i64,
    /// When it last showed life, in seconds since 1970.
    pub last_heard: i64,
    pub in_sync: bool,
    pub lag_seconds: f64,
    /// The names of what keeps the host from enforcing its policy, the gravest first. `None` until an agent has
    /// said.
    pub faults: Option<Vec<String>>,
    /// `None` for a Felix with no agent.
    pub tunnel: Option<TunnelId>,
    /// `None` for a stream that carries all of Typha's data.
    pub scope: Option<ListedScope>,
    /// `None` for a Felix with no agent, and until an agent has given [details](HostReport::has_details).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<HostReport>,
}

/// The JSON of `GET /replica` on the health port: what stays the same for as long as a process runs.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaInfo {
    pub io_driver: String,
    /// Why the replica runs that driver.
    pub io_driver_reason: String,
}

/// The keys that one host gets.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ListedScope {
    pub keys: usize,
    /// Hosts on one replica that have the same needs have the same class.
    pub class: String,
    /// The names of the reasons for which the scope is wider than the host's rules call for.
    pub fallbacks: Vec<String>,
}

/// Tells an agent's tunnels from another machine's, and puts them in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct TunnelId {
    /// The same for every tunnel that a host's agent opens until the host next boots.
    pub agent: u32,
    /// A tunnel replaces that agent's tunnels for the same syncer that have a lower one.
    pub serial: u32,
}

impl TunnelId {
    /// From the connection id in an agent's hello. Zero stands for none.
    pub fn from_connection_id(id: u64) -> Option<Self> {
        (id != 0).then_some(Self { agent: (id >> 32) as u32, serial: id as u32 })
    }
}
