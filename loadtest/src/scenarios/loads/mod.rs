//! The loads that are hardest on scopes, each on the whole stream and on the scoped stream.

mod args;
mod bursts;
mod slow;
mod threads;

use std::{panic::resume_unwind, thread};

use anyhow::Result;
use args::LoadKind;
pub use args::LoadsArgs;
use bursts::Bursts;
use clap::ValueEnum;

use super::rounds::{RoundsTable, TurnOutcome};
use crate::{figures::Figures, gateway::StreamScope, typha::UPDATES_PER_MESSAGE};

pub fn run(settings: &LoadsArgs) -> Result<Figures> {
    let (launcher, rounds) = (&settings.trial.launcher()?, settings.rounds);
    let bursts = Bursts { settings, launcher };
    let mut figures = Figures::new(format!("Medians of {rounds} rounds"));
    let in_turn = |name: &str, turn: &dyn Fn(StreamScope) -> Result<TurnOutcome>| {
        eprintln!("{name}");
        let table = RoundsTable::measure(&StreamScope::BOTH, rounds, |case| turn(StreamScope::BOTH[case]))?;
        anyhow::Ok((name.to_owned(), table))
    };
    let loads = if settings.loads.is_empty() { LoadKind::value_variants() } else { &settings.loads };
    for load in loads {
        let tables = match load {
            LoadKind::Bulk => vec![in_turn("bulk", &|scope| bursts.bulk(scope, usize::MAX))?],
            LoadKind::BulkMessages => vec![in_turn("bulk-messages", &|scope| bursts.bulk(scope, UPDATES_PER_MESSAGE))?],
            LoadKind::Widen => vec![in_turn("widen", &|scope| bursts.widen(scope))?],
            LoadKind::Tenant => vec![in_turn("tenant", &|scope| bursts.tenant(scope))?],
            LoadKind::Selectors => (settings.selectors.iter())
                .map(|count| in_turn(&format!("selectors-{count}"), &|scope| bursts.selectors(scope, count.get())))
                .collect::<Result<_>>()?,
            LoadKind::Nodes => (settings.nodes.iter())
                .map(|&count| in_turn(&format!("nodes-{count}"), &|scope| bursts.nodes(scope, count as usize)))
                .collect::<Result<_>>()?,
            LoadKind::Slow => {
                eprintln!("slow");
                // Both take long and use next to no CPU, so they run at once.
                let both = |_| {
                    thread::scope(|threads| {
                        let turns =
                            StreamScope::BOTH.map(|scope| threads.spawn(move || slow::turn(settings, launcher, scope)));
                        turns.into_iter().map(|turn| turn.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
                    })
                };
                vec![("slow".to_owned(), RoundsTable::measure_together(&StreamScope::BOTH, rounds, both)?)]
            }
            LoadKind::Threads => {
                eprintln!("threads");
                let both = |round| threads::round(settings, launcher, round);
                vec![("threads".to_owned(), RoundsTable::measure_together(&["many", "one"], rounds, both)?)]
            }
        };
        for (name, table) in tables {
            figures.add_part(&name, table.report(name.clone()));
        }
    }
    Ok(figures)
}
