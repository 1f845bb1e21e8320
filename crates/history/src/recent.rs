//! The last minute's readings, each by itself, for those who follow a host.

use std::collections::VecDeque;

use serval_flows::{Flow, FlowTally};

use crate::HostClock;

const KEPT_SECONDS: u64 = 60;
/// With more, the oldest readings go early. The latest always stays whole.
const MAX_FLOWS: usize = 16_384;

#[derive(Debug, Default)]
pub struct RecentReadings {
    /// Each with its uptime, the oldest first.
    readings: VecDeque<(u64, Vec<Flow>)>,
}

impl RecentReadings {
    /// No two may come in the same second. A connection that has only stayed open is left out.
    pub fn add(&mut self, flows: Vec<Flow>, clock: HostClock) {
        let dated = |flow: Flow| {
            let tally = FlowTally { first: flow.tally.first.min(clock.wall), last: clock.wall, ..flow.tally };
            Flow { tally, ..flow }
        };
        let mut flows = Vec::from_iter(flows.into_iter().filter(|flow| flow.tally.count > 0).map(dated));
        flows.shrink_to_fit();
        self.readings.retain(|(uptime, _)| uptime + KEPT_SECONDS >= clock.uptime);
        while self.readings.iter().map(|(_, flows)| flows.len()).sum::<usize>() + flows.len() > MAX_FLOWS
            && self.readings.pop_front().is_some()
        {}
        self.readings.push_back((clock.uptime, flows));
    }

    /// The oldest first. A flow's `last` is the time of its reading.
    pub fn flows(&self, clock: HostClock) -> impl Iterator<Item = Flow> {
        let recent = self.readings.iter().filter(move |(uptime, _)| uptime + KEPT_SECONDS >= clock.uptime);
        recent.flat_map(|(_, flows)| flows).cloned()
    }
}
