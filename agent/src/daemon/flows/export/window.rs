//! Adds up the readings of one interval, so that a flow or a rule has one record in it.

use std::{collections::BTreeMap, sync::Arc};

use ipnet::IpNet;
use serde_json::Value;
use serval_flows::{Decision, Flow, FlowKey, FlowOwner, FlowPeer, FlowTally, RuleHits, RulePlace};

use super::record::{self, FlowRecord, RuleRecord};

/// Of flows. A window is in memory, and is written anew after each reading, so one that has as many ends early.
pub const MAX_WINDOW_RECORDS: usize = 2048;

type RecordKey = (FlowKey, Option<Arc<Decision>>, Option<Arc<FlowOwner>>);

#[derive(Default)]
pub struct LogWindow {
    flows: BTreeMap<RecordKey, FlowRecord>,
    rules: BTreeMap<RulePlace, RuleRecord>,
}

impl LogWindow {
    pub fn is_full(&self) -> bool {
        self.flows.len() >= MAX_WINDOW_RECORDS
    }

    /// `from` is when the reading began. A flow has only the time at which it was read.
    pub fn add_flow(&mut self, flow: &Flow, from: u64, peer: &dyn Fn(IpNet) -> Option<FlowPeer>) {
        let record = self.flows.entry((flow.key, flow.decision.clone(), flow.owner.clone())).or_insert_with(|| {
            let tally = FlowTally { first: from, ..FlowTally::default() };
            FlowRecord { flow: Flow { tally, ..flow.clone() }, started: 0, peers: record::ends(&flow.key).map(peer) }
        });
        record.flow.tally.add(&flow.tally);
        record.started = record.started.saturating_add(if flow.tally.was_open { 0 } else { flow.tally.count });
    }

    /// `from` and `until` are the times of the reading.
    pub fn add_hits(&mut self, hits: &RuleHits, from: u64, until: u64) {
        let new = || RuleRecord { action: hits.action.clone(), count: 0, from, until };
        let record = self.rules.entry(hits.place.clone()).or_insert_with(new);
        record.count = record.count.saturating_add(hits.count);
        record.until = until;
    }

    pub fn flow_records(&self, host: &str) -> impl Iterator<Item = Value> {
        self.flows.values().map(move |record| record.json(host))
    }

    pub fn rule_records(&self, host: &str) -> impl Iterator<Item = Value> {
        self.rules.iter().map(move |(place, record)| record.json(host, place))
    }
}
