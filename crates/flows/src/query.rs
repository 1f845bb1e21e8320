//! What a host is asked.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serval_calico::PolicyName;

use crate::{Flow, FlowDirection};

/// A replica's request for one page. The host works out its whole answer for the first, and keeps it for the others.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowQuestion {
    /// The same for all pages of one answer.
    pub id: u64,
    /// Counted from 0.
    pub page: u16,
    pub query: FlowQuery,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowQuery {
    pub topic: FlowTopic,
    pub filter: FlowFilter,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum FlowTopic {
    /// The flows of the history.
    #[default]
    History,
    /// The last minute's counts, one flow for each reading of the kernel. A flow's `last` is the time of its reading,
    /// and no two readings have the same.
    Live,
    /// The flows that the staged policies would treat otherwise than the enforced ones, or may. Each has today's
    /// decision and the staged one. Typha passes no staged deletion on, so the asker names those. The replica
    /// adds the policies whose staged version may not select the host.
    Staged {
        deletions: Vec<PolicyName>,
    },
    Listening,
    /// Every rule of the policies that apply to the host.
    Rules,
}

/// What is `None` or empty matches every flow. Times are ages, so that no two clocks need agree.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowFilter {
    /// The flow was last seen at most this many seconds ago.
    pub since: Option<u64>,
    /// The flow was first seen at least this many seconds ago.
    pub until: Option<u64>,
    pub direction: Option<FlowDirection>,
    /// An IP protocol's number.
    pub protocol: Option<u8>,
    /// Ranges, each with its first and last port. A translated flow has two ports, of which either counts.
    pub ports: Vec<(u16, u16)>,
    /// The other end of a flow, or either end of a forwarded one.
    pub networks: Vec<IpNet>,
    pub allowed: Option<bool>,
}

impl FlowFilter {
    /// `now` is by the clock of the flow's host.
    pub fn matches(&self, Flow { key, tally, .. }: &Flow, now: u64) -> bool {
        let ports = key.ports.range().into_iter().chain(key.translated.map(|to| (to.port(), to.port())));
        let has_port = |&(first, last): &(u16, u16)| ports.clone().any(|(from, to)| from <= last && first <= to);
        let ends = [
            (key.direction != FlowDirection::Out).then_some(key.from),
            (key.direction != FlowDirection::In).then_some(key.to),
            key.translated.filter(|_| key.direction != FlowDirection::In).map(|to| to.ip().into()),
        ];
        let has_end = |network: &IpNet| ends.iter().flatten().any(|end| network.contains(end) || end.contains(network));
        self.since.is_none_or(|age| now.saturating_sub(tally.last) <= age)
            && self.until.is_none_or(|age| now.saturating_sub(tally.first) >= age)
            && self.direction.is_none_or(|direction| direction == key.direction)
            && self.protocol.is_none_or(|protocol| protocol == key.protocol.0)
            && self.allowed.is_none_or(|allowed| allowed == key.allowed)
            && (self.ports.is_empty() || self.ports.iter().any(has_port))
            && (self.networks.is_empty() || self.networks.iter().any(has_end))
    }
}
