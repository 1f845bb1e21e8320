//! What a replica can ask a host.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A question goes out behind all the updates that the host is due. One of each kind can be open at a time.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostQuestion {
    /// Say when all that came before this question is in force.
    InForce,
    /// Give one page of your flows. The bytes are an encoded `FlowQuestion` of `serval-flows`, and never empty.
    Flows(Arc<[u8]>),
}

/// The reply to the [`HostQuestion`] of the same name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HostReply {
    InForce,
    /// One encoded page, which is never empty.
    Flows(Vec<u8>),
}

/// How far all that came before a question has got.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reach {
    /// The host has not read it all.
    #[default]
    Replica,
    /// An agent has read the question, and has not replied.
    Agent,
    Felix,
}
