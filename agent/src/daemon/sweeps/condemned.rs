//! The connections that one sweep has found denied.

use std::{cmp::Reverse, collections::BTreeMap, ops::ControlFlow};

use anyhow::Result;
use serval_cli::printable;
use serval_enrollment::DeniedConnections;
use serval_explain::{ConnectionFate, FlowJudge, QUARANTINE_POLICY};
use serval_flows::{Decider, EndOrder, EndOutcome, FirstPacket, LiveConnection};
use tracing::info;

use crate::{
    files::StateDir,
    netfilter::sweeping::{self, CONNECTIONS_PER_FRAME},
};

/// They take about 22 MiB. With more, the sweep ends these and starts again.
const MAX_CONDEMNED: usize = 131_072;
/// The rules that get a line in the log, for one sweep.
const MAX_LOGGED: usize = 5;

/// What one policy says of connections.
pub struct ConnectionTrial<'j> {
    pub judge: &'j FlowJudge,
    /// That of the sweep before.
    pub earlier: Option<&'j FlowJudge>,
    pub setting: DeniedConnections,
}

#[derive(Default)]
pub struct CondemnedConnections {
    by_decider: BTreeMap<Decider, Vec<EndOrder>>,
    count: usize,
    /// The open connections that policy may or may not deny.
    pub undecided: u64,
    /// Why, for the first of those.
    pub doubt: Option<String>,
}

impl CondemnedConnections {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// It breaks when there is no room for another.
    pub fn consider(&mut self, connection: LiveConnection, trial: &ConnectionTrial<'_>) -> ControlFlow<()> {
        let ends_all = trial.setting == DeniedConnections::End;
        match trial.judge.fate(&connection, trial.earlier) {
            // A decider may name several rules, one for each interface.
            ConnectionFate::Denied { decider, bars } if ends_all || decider.to_string().contains(QUARANTINE_POLICY) => {
                self.by_decider.entry(decider).or_default().push(EndOrder { connection, bars });
                self.count += 1;
            }
            ConnectionFate::Undecided(why) if ends_all && connection.is_open => {
                self.undecided += 1;
                self.doubt.get_or_insert_with(|| format!("{}: {why}", described(&connection.first)));
            }
            _ => {}
        }
        if self.count < MAX_CONDEMNED { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    /// Those that a later policy denies too.
    pub fn retried(self, trial: &ConnectionTrial<'_>) -> Self {
        let mut left = Self::default();
        let _ = self.by_decider.into_values().flatten().try_for_each(|order| left.consider(order.connection, trial));
        left
    }

    /// Adds to `outcome` as it goes.
    pub fn end(&self, state: &StateDir, outcome: &mut EndOutcome) -> Result<()> {
        let mut tallies = Vec::new();
        for (decider, orders) in &self.by_decider {
            let before = outcome.ended;
            for orders in orders.chunks(CONNECTIONS_PER_FRAME) {
                let EndOutcome { ended, unbarred } = sweeping::end(state, orders)?;
                outcome.ended += ended;
                outcome.unbarred = outcome.unbarred.take().or(unbarred);
            }
            let example = orders.iter().find(|order| order.connection.is_open).filter(|_| outcome.ended > before);
            tallies.extend(example.map(|order| (outcome.ended - before, decider, order.connection.first)));
        }
        tallies.sort_by_key(|(connections, ..)| Reverse(*connections));
        for (connections, decider, example) in tallies.iter().take(MAX_LOGGED) {
            let by = printable(&decider.to_string());
            info!(connections, %by, example = described(example), "ended connections that policy denies");
        }
        if let Some(rest @ [_, ..]) = tallies.get(MAX_LOGGED..) {
            let connections: u64 = rest.iter().map(|(connections, ..)| connections).sum();
            info!(connections, rules = rest.len(), "ended connections that further rules deny");
        }
        Ok(())
    }
}

fn described(FirstPacket { protocol, from, to, .. }: &FirstPacket) -> String {
    match protocol.has_ports() {
        true => format!("{protocol} from {from} to {to}"),
        false => format!("{protocol} from {} to {}", from.ip(), to.ip()),
    }
}
