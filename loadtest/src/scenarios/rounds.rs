//! Several cases that are measured in interleaved rounds, and the table of their figures.

use std::{
    collections::HashSet,
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::figures::{Figures, median, rounded};

#[derive(Debug, clap::Args)]
pub struct Rounds {
    /// Each round runs every case once, and starts with another.
    #[arg(long = "rounds", env = "SERVAL_LOADTEST_ROUNDS", value_name = "ROUNDS", default_value = "3")]
    pub count: NonZeroUsize,

    /// How long the hosts rest. It takes 10s for each to be pinged once.
    #[arg(long, env = "SERVAL_LOADTEST_REST", default_value = "10s", value_parser = serval_cli::duration)]
    pub rest: Duration,

    /// Changes that are made one at a time.
    #[arg(long, env = "SERVAL_LOADTEST_UPDATES", default_value = "8")]
    pub updates: NonZeroU32,
}

/// A figure's key in the JSON, its label with the unit, and its value in one round.
pub type Cell = (&'static str, &'static str, f64);

/// What one case gave in one round.
pub struct TurnOutcome {
    pub cells: Vec<Cell>,
    /// Each fails the run, once all figures have been reported.
    pub faults: Vec<String>,
}

impl From<Vec<Cell>> for TurnOutcome {
    fn from(cells: Vec<Cell>) -> Self {
        Self { cells, faults: Vec::new() }
    }
}

pub struct RoundsTable {
    /// Each case's name, and the cells of each of its rounds.
    cases: Vec<(String, Vec<Vec<Cell>>)>,
    faults: Vec<String>,
}

impl RoundsTable {
    fn new(names: &[impl ToString]) -> Self {
        Self { cases: names.iter().map(|name| (name.to_string(), Vec::new())).collect(), faults: Vec::new() }
    }

    /// Gives `turn` the number of each case, `rounds` times. A case may lack some of the others' figures.
    pub fn measure<T: Into<TurnOutcome>>(
        names: &[impl ToString],
        rounds: NonZeroUsize,
        mut turn: impl FnMut(usize) -> Result<T>,
    ) -> Result<Self> {
        let mut table = Self::new(names);
        for round in 0..rounds.get() {
            for case in (round..round + names.len()).map(|case| case % names.len()) {
                let name = names[case].to_string();
                eprintln!("round {} of {rounds}: {name}", round + 1);
                table.add(case, turn(case).context(name)?.into());
            }
        }
        Ok(table)
    }

    /// For cases that run at the same time. Given the number of a round, `all` returns the outcome of each.
    pub fn measure_together(
        names: &[impl ToString],
        rounds: NonZeroUsize,
        mut all: impl FnMut(usize) -> Result<Vec<TurnOutcome>>,
    ) -> Result<Self> {
        let mut table = Self::new(names);
        for round in 0..rounds.get() {
            eprintln!("round {} of {rounds}", round + 1);
            all(round)?.into_iter().enumerate().for_each(|(case, outcome)| table.add(case, outcome));
        }
        Ok(table)
    }

    fn add(&mut self, case: usize, TurnOutcome { cells, faults }: TurnOutcome) {
        let (name, rounds) = &mut self.cases[case];
        rounds.push(cells);
        self.faults.extend(faults.iter().map(|fault| format!("{name}, round {}: {fault}", rounds.len())));
    }

    /// The key and the label of each figure.
    pub fn rows(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let mut seen = HashSet::new();
        let cells = self.cases.iter().flat_map(|(_, rounds)| rounds).flatten();
        cells.map(|&(key, label, _)| (key, label)).filter(move |(key, _)| seen.insert(*key))
    }

    /// One figure of one case, in each round.
    pub fn values(&self, key: &str, case: usize) -> Vec<f64> {
        let cells = self.cases.get(case).into_iter().flat_map(|(_, rounds)| rounds).flatten();
        cells.filter(|(found, ..)| *found == key).map(|&(.., value)| value).collect()
    }

    fn median(&self, key: &str, case: usize) -> Option<f64> {
        let values = self.values(key, case);
        (!values.is_empty()).then(|| median(values))
    }

    /// Of two cases' medians.
    pub fn ratio(&self, key: &str, over: usize, under: usize) -> Option<f64> {
        Some(self.median(key, over)? / self.median(key, under)?).filter(|ratio| ratio.is_finite())
    }

    /// Each case's median and rounds, and the first case's ratio to it. The JSON's `ratio` is that to the second.
    pub fn report(&self, title: String) -> Figures {
        let mut figures = Figures::new(title);
        for (key, label) in self.rows() {
            figures.row(label, String::new());
            let mut summary = json!({"ratio": self.ratio(key, 0, 1)});
            for (case, (name, _)) in self.cases.iter().enumerate() {
                let Some(middle) = self.median(key, case) else { continue };
                let ratio = match self.ratio(key, 0, case) {
                    Some(ratio) if case > 0 => format!("{} ÷ {name} = {}", self.cases[0].0, rounded(ratio)),
                    _ => String::new(),
                };
                figures.rounds(&format!("  {name}"), &self.values(key, case), &ratio);
                summary[name] = middle.into();
            }
            figures.data(key, summary);
        }
        let by_key = |cells: &Vec<Cell>| Value::from_iter(cells.iter().map(|&(key, _, value)| (key, value)));
        let rounds = self.cases.iter().map(|(name, rounds)| (name.clone(), rounds.iter().map(by_key).collect()));
        figures.data("rounds", Map::from_iter(rounds));
        figures.data("faults", &self.faults);
        self.faults.iter().for_each(|fault| figures.require(false, fault.clone()));
        figures
    }
}
