//! The settings of a scenario that measures several cases in interleaved rounds.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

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

impl Rounds {
    /// Each turn's round and case, both counted from zero.
    pub fn turns(&self, cases: usize) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count.get()).flat_map(move |round| (0..cases).map(move |turn| (round, (turn + round) % cases)))
    }
}
