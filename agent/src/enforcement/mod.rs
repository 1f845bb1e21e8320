//! Compares this machine with its policy, for the running agent and for commands alike.

mod coverage;
pub mod finding;
mod kernel;

pub use coverage::Coverage;
pub use finding::Finding;
pub use kernel::{KernelRules, KernelState, WRITE_PATIENCE};
