//! What one host answers.

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use serval_calico::Protocol;

use crate::{Flow, FlowOwner, RulePlace, encoding::ProtocolNumber};

/// A whole answer, or one page of it. The question's topic says which lists are filled.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostFlows {
    /// Of an answer's pages, the first has it.
    pub coverage: Option<HistoryCoverage>,
    pub flows: Vec<Flow>,
    pub listening: Vec<ListeningPort>,
    pub rules: Vec<RuleHits>,
}

/// How far a host's history can be trusted to be whole. Times are in seconds since 1970, by the host's clock.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HistoryCoverage {
    /// When the host answered.
    pub now: u64,
    /// The start of what the history covers. `None` if nothing was ever counted.
    pub since: Option<u64>,
    /// The start and the end of each time without counting since then, the oldest first.
    pub gaps: Vec<(u64, u64)>,
    /// Connections that the kernel or the history had no room for.
    pub lost: u64,
    /// When that last happened.
    pub last_loss: Option<u64>,
    /// Why the host is not counting now, or cannot give all that was asked.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ListeningPort {
    #[serde(with = "ProtocolNumber")]
    pub protocol: Protocol,
    /// Unspecified for all of the host's addresses.
    pub address: IpAddr,
    pub port: u16,
    pub owner: Option<Arc<FlowOwner>>,
}

/// One of the rules that apply to a host, with the recorded connections that it matches today.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleHits {
    pub place: RulePlace,
    /// Such as `allow`.
    pub action: String,
    pub count: u64,
    /// Some flow may reach it, but that cannot be worked out.
    pub is_uncertain: bool,
}
