//! The history itself.

use serval_flows::{Flow, FlowKey, FlowTally, HistoryCoverage, KernelCounts, ListeningPort};
use serval_report::NewlyDenied;

use crate::{
    budget, denials,
    row::{Row, Rows},
    text::{TextPool, shorten},
    timeline::{HostClock, Timeline},
};

/// The listening ports that are kept of a reading.
pub const MAX_LISTENING: usize = 4096;

#[derive(Debug, Default)]
pub struct FlowHistory {
    pub(crate) timeline: Timeline,
    pub(crate) rows: Rows,
    /// At the last reading.
    pub(crate) listening: Vec<ListeningPort>,
    /// Why an earlier history is not part of this one.
    pub(crate) predecessor: Option<String>,
    pub(crate) text: TextPool,
}

impl FlowHistory {
    /// An empty one. Its coverage says `why` for as long as the earlier one would have had something to add.
    pub fn replacing(mut why: String) -> Self {
        shorten(&mut why);
        Self { predecessor: Some(why), ..Self::default() }
    }

    /// Adds a reading that was made just now, whose flows have been judged. Returns the connections that found no room.
    ///
    /// If a flow was both allowed and denied in it, `is_denied_now` says which came last, by the latest policy.
    pub fn record(&mut self, counts: &KernelCounts, clock: HostClock, is_denied_now: impl Fn(&FlowKey) -> bool) -> u64 {
        self.timeline = self.timeline.at(clock);
        let running = self.timeline.read(counts, clock.wall);
        for Flow { key, tally, owner, decision, .. } in &counts.flows {
            let is_new = tally.count > 0;
            // An answer can come a reading after its connection.
            let has_lasted = !is_new && tally.answered == 0;
            let known = self.rows.get(key);
            let was_open = tally.was_open || has_lasted && known.is_none();
            // A connection that has only stayed open was decided when it began.
            let decision = decision.as_ref().filter(|_| is_new || known.is_none_or(|row| row.decision.is_none()));
            let row = Row {
                tally: FlowTally { first: running(tally.first), last: running(tally.last), was_open, ..*tally },
                owner: owner.as_ref().map(|owner| self.text.owner(owner)),
                decision: decision.map(|decision| self.text.decision(decision)),
                has_lasted,
                interruption: None,
            };
            row.add_to(&mut self.rows, *key);
        }
        denials::note(&mut self.rows, &counts.flows, self.timeline.now, is_denied_now);

        let oldest = self.timeline.oldest();
        self.rows.retain(|_, row| row.tally.last >= oldest);
        self.predecessor.take_if(|_| self.timeline.is_full());
        let evicted = budget::enforce(&mut self.rows);
        self.timeline.lose(evicted);
        self.keep_listening(&counts.listening);
        self.text.prune();
        evicted.saturating_add(counts.uncounted)
    }

    pub(crate) fn keep_listening(&mut self, ports: &[ListeningPort]) {
        let shared = ports.iter().take(MAX_LISTENING).map(|port| ListeningPort {
            owner: port.owner.as_ref().map(|owner| self.text.owner(owner)),
            ..port.clone()
        });
        self.listening = shared.collect();
    }

    /// In the order of their keys.
    pub fn flows(&self, clock: HostClock) -> impl Iterator<Item = Flow> {
        let calendar = self.timeline.at(clock).calendar();
        self.rows.iter().map(move |(key, Row { tally, owner, decision, .. })| Flow {
            key: *key,
            tally: FlowTally { first: calendar.date(tally.first), last: calendar.date(tally.last), ..*tally },
            owner: owner.clone(),
            decision: decision.clone(),
            staged: None,
        })
    }

    pub fn flow_count(&self) -> usize {
        self.rows.len()
    }

    pub fn listening(&self) -> &[ListeningPort] {
        &self.listening
    }

    /// Unless the host `is_counting`, the time since the last reading is a gap too.
    pub fn coverage(&self, clock: HostClock, is_counting: bool) -> HistoryCoverage {
        HistoryCoverage { problem: self.predecessor.clone(), ..self.timeline.at(clock).coverage(is_counting) }
    }

    pub fn newly_denied(&self, clock: HostClock) -> NewlyDenied {
        denials::signal(&self.rows, self.timeline.at(clock).now)
    }
}
