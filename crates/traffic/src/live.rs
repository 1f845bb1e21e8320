//! Which of the last minute's readings `--follow` has already printed.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    time::Duration,
};

use serval_flows::Flow;

use crate::{
    account::{MAX_NAMED_HOSTS, SurveyAccount},
    words::name_list,
};

/// The pause between two rounds of `--follow`.
pub const FOLLOW_INTERVAL: Duration = Duration::from_secs(2);
/// What a host's answer reaches back.
pub(crate) const LIVE_SECONDS: u64 = 60;
/// Above one for each second of that.
const MAX_READINGS: usize = 128;

#[derive(Debug, Default)]
pub(crate) struct SeenReadings(HashMap<String, HostReadings>);

/// A reading is known by its time. A host's clock may go back, so the latest time alone would not do.
#[derive(Debug, Default)]
struct HostReadings {
    earlier: BTreeSet<u64>,
    this_round: BTreeSet<u64>,
    answered_at: Option<u64>,
}

impl SeenReadings {
    /// Drops the flows of readings that an earlier round had.
    pub fn keep_new(&mut self, host: &str, flows: &mut Vec<Flow>) {
        let readings = self.0.entry(host.to_owned()).or_default();
        flows.retain(|flow| {
            if readings.this_round.len() < MAX_READINGS {
                readings.this_round.insert(flow.tally.last);
            }
            !readings.earlier.contains(&flow.tally.last)
        });
    }

    /// Returns a sentence if readings may have passed unseen.
    pub fn end_round(&mut self, account: &SurveyAccount) -> Option<String> {
        let mut missed = Vec::new();
        for (host, coverage) in account.answered() {
            let readings = self.0.entry(host.to_owned()).or_default();
            // An agent that cannot answer just now sends no flows, and has the same readings next time.
            if !readings.this_round.is_empty() {
                readings.earlier = mem::take(&mut readings.this_round);
            }
            let before = readings.answered_at.replace(coverage.now);
            missed.extend(before.filter(|before| coverage.now.saturating_sub(*before) > LIVE_SECONDS).map(|_| host));
        }
        // What is left is of answers that broke off.
        for readings in self.0.values_mut() {
            readings.earlier.extend(&readings.this_round);
        }
        let hosts = (!missed.is_empty()).then(|| name_list(missed, MAX_NAMED_HOSTS))?;
        Some(format!(
            "Over a minute lay between two answers from {hosts}, so some connections are only in the history."
        ))
    }
}
