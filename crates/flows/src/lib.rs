//! Hosts' flows, the questions about them, and their answers.
//!
//! A *flow* is all the connections that one host has seen from one address to one port of another, with one outcome. All
//! that a host says of its flows is its own claim, so a caller must escape its text. The crate has no I/O or clock.
//!
//! The types are encoded with postcard, which has no field names. So a change to one of them needs a new [`FORMAT`].

#![forbid(unsafe_code)]

pub mod address;
mod answer;
mod counts;
mod decision;
mod encoding;
mod flow;
mod live;
mod page;
mod peer;
mod query;
mod survey;

pub use answer::{HistoryCoverage, HostFlows, ListeningPort, RuleHits};
pub use counts::KernelCounts;
pub use decision::{Decider, Decision, PolicyOutcome, RulePlace};
pub use encoding::{FORMAT, MalformedFlows, decode, encode};
pub use flow::{Flow, FlowBreadth, FlowDirection, FlowKey, FlowOwner, FlowPorts, FlowTally};
pub use live::{
    ConnectionFilter, ConnectionStart, EndOrder, EndOutcome, FirstPacket, LiveConnection, TrackingId, is_client_port,
};
pub use page::{FlowPage, MAX_PAGE_BYTES, MAX_PAGES};
pub use peer::{FleetHost, FlowPeer, PeerKind};
pub use query::{FlowFilter, FlowQuery, FlowQuestion, FlowTopic};
pub use survey::SurveyEvent;
