//! Several cases that are measured in interleaved rounds, and the table of their figures.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::figures::{Figures, median, rounded};

/// The values of `SERVAL_SCOPE`.
pub const SCOPES: [&str; 2] = ["cluster", "host"];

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

pub struct RoundsTable {
    /// Each case's name, and the cells of each of its rounds.
    cases: Vec<(String, Vec<Vec<Cell>>)>,
}

impl RoundsTable {
    /// Gives `turn` the number of each case, `rounds` times. A later case may lack some of the first one's figures.
    pub fn measure(
        names: &[impl ToString],
        rounds: NonZeroUsize,
        mut turn: impl FnMut(usize) -> Result<Vec<Cell>>,
    ) -> Result<Self> {
        let mut cases = Vec::from_iter(names.iter().map(|name| (name.to_string(), Vec::new())));
        for round in 0..rounds.get() {
            for case in (round..round + names.len()).map(|case| case % names.len()) {
                let (name, measured) = &mut cases[case];
                eprintln!("round {} of {rounds}: {name}", round + 1);
                measured.push(turn(case).context(name.clone())?);
            }
        }
        Ok(Self { cases })
    }

    /// The key and the label of each figure.
    pub fn rows(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.cases[0].1[0].iter().map(|&(key, label, _)| (key, label))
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
        Some(self.median(key, over)? / self.median(key, under)?)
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
        figures
    }
}
