//! What a fleet was asked to do, and what its hosts share.

use std::{
    num::NonZeroU32,
    sync::{Arc, atomic::AtomicU64},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serval_flows::FlowQuestion;
use serval_protocol::message::{ClientHello, Compression, SyncerType};
use serval_report::{HostQuestion, HostReply, HostReport};
use tokio::sync::Semaphore;

use super::{
    catalog::{KeyCatalog, SharedSummary},
    frames::DecodedFrames,
    target::FleetTarget,
    timing::Timing,
};

#[derive(Debug, Clone)]
pub struct FleetPlan {
    pub hosts: usize,
    /// The number in the first host's name.
    pub first: usize,
    /// Hosts that are between their first packet and their first InSync at any time.
    pub joining: usize,
    /// What each host holds at the start, by [`fingerprint`].
    pub held: Option<Vec<u32>>,
    /// Whether a host that loses its connection comes back. Otherwise that fails the run.
    pub reconnects: bool,
    pub compression: Compression,
    /// Whether these few hosts time the server alone: they go ahead of other fleets, however far behind those are.
    pub are_probes: bool,
    /// Whether a large frame is decoded once for all hosts that get it. It is only for a gateway's tunnels.
    pub shares_decoding: bool,
    /// The speed of each host's link, if that is slow.
    pub bytes_per_second: Option<NonZeroU32>,
    /// What the host with a number says of itself on each connection, as an agent does.
    pub report: Option<fn(usize) -> HostReport>,
    /// By a host's number, the pages with which it answers every question about flows. With none, it is silent.
    pub flow_pages: Option<Arc<[Vec<Vec<u8>>]>>,
}

impl FleetPlan {
    pub fn new(hosts: usize) -> Self {
        Self {
            hosts,
            first: 0,
            joining: 1000,
            held: None,
            reconnects: false,
            compression: Compression::Zstd,
            are_probes: false,
            shares_decoding: false,
            bytes_per_second: None,
            report: None,
            flow_pages: None,
        }
    }

    pub fn reconnecting(hosts: usize) -> Self {
        Self { reconnects: true, ..Self::new(hosts) }
    }

    /// Hosts that Typha serves itself.
    pub fn felixes(hosts: usize) -> Self {
        Self { compression: Compression::Snappy, ..Self::reconnecting(hosts) }
    }

    pub(super) fn hello(&self, number: usize) -> ClientHello {
        let hello = ClientHello::agent(&format!("host-{number}"), "serval-loadtest", SyncerType::Felix);
        ClientHello { compression: vec![self.compression], answers_flows: self.flow_pages.is_some(), ..hello }
    }

    /// A simulated host is its own Felix, so all that it has read is in force.
    pub(super) fn reply(&self, number: usize, question: &HostQuestion) -> Option<HostReply> {
        let HostQuestion::Flows(question) = question else { return Some(HostReply::InForce) };
        let FlowQuestion { page, .. } = serval_flows::decode(question).ok()?;
        self.flow_pages.as_ref()?.get(number)?.get(usize::from(page)).cloned().map(HostReply::Flows)
    }
}

pub(super) struct FleetState {
    pub(super) target: FleetTarget,
    pub(super) plan: FleetPlan,
    pub(super) catalog: Arc<KeyCatalog>,
    pub(super) mirror: Mutex<SharedSummary>,
    /// Only if the plan shares decoding.
    pub(super) frames: Option<DecodedFrames>,
    pub(super) joining: Semaphore,
    pub(super) synced: AtomicU64,
    pub(super) totals: Mutex<JoinTotals>,
    pub(super) timing: Mutex<Timing>,
    /// What every host says of itself, in place of the plan's report.
    pub(super) report: Mutex<Option<Arc<HostReport>>>,
    /// The first host's failure.
    pub(super) failure: Mutex<Option<String>>,
}

/// Over all hosts, since they started.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct JoinTotals {
    /// Connections that failed before they were in sync.
    pub retries: u64,
    pub snapshots: u64,
    pub resumes: u64,
    /// On the wire, both ways, from the upgrade to InSync.
    pub join_bytes: u64,
    /// The longest that a host went from losing a connection to being in sync again.
    pub longest_gap_seconds: f64,
}

impl JoinTotals {
    pub fn add(&mut self, other: &Self) {
        self.retries += other.retries;
        self.snapshots += other.snapshots;
        self.resumes += other.resumes;
        self.join_bytes += other.join_bytes;
        self.longest_gap_seconds = self.longest_gap_seconds.max(other.longest_gap_seconds);
    }
}
