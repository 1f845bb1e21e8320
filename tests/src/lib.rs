//! The harness for suites that run real processes. `scripts/test` builds the binaries and finds the tools.

pub mod cluster;
pub mod process;
pub mod tools;
