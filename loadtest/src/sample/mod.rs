//! A sample fleet, and what `servalctl exposure` and `servalctl diff` do with it once they have fetched it.
//!
//! The example `analysis` of `crates/audit` includes this folder, which therefore names no other module.

pub mod commands;
pub mod fleet;
