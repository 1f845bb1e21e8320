//! Compares this machine with its policy, for the running agent and for commands alike.

pub mod coverage;
pub mod finding;
pub mod host_network;
pub mod kernel;
