//! The parts of a load test: a synthetic Typha, a fleet of hosts, gateway processes to measure, and the scenarios.

#![forbid(unsafe_code)]

pub mod cluster;
mod enrollment;
pub mod figures;
pub mod fleet;
pub mod flow_reader;
pub mod gateway;
mod launcher;
mod layout;
pub mod machine;
mod pace;
pub mod pki;
pub mod process;
mod progress;
mod sample;
pub mod scenarios;
mod synthetic_cluster;
pub mod synthetic_flows;
mod testbed;
pub mod typha;
pub mod usage;
pub mod workload;
