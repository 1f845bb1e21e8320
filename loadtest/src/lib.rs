//! The parts of a load test: a synthetic Typha, a fleet of hosts, and a gateway process to measure.

#![forbid(unsafe_code)]

pub mod fanout;
pub mod fleet;
pub mod gateway;
pub mod pki;
mod progress;
pub mod typha;
pub mod usage;
pub mod workload;
