//! The answers of many hosts, as their reader gets them.

use ipnet::IpNet;

use crate::{FleetHost, FlowPeer, HostFlows};

/// A fleet's answers do not fit in memory, so they come one page at a time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum SurveyEvent {
    /// It comes first, and once. It has every host, and says of each whether it is asked.
    Fleet(Vec<(FleetHost, bool)>),
    /// It comes before the first page that has one of these ends. An end that never comes is a bare address.
    Peers(Vec<(IpNet, FlowPeer)>),
    Page {
        host: String,
        page: HostFlows,
        /// Whether the host's answer is whole with it.
        is_last: bool,
    },
    /// A host that is asked gave no answer, or not all of its pages.
    Unanswered { host: String, why: String },
}
