//! Turns a NonClusterHost into a running gateway.
//!
//! The crate `serval-plan` decides what should exist. [`run`] watches whatever the plan reads and writes the
//! difference. The other modules are those of `serval-plan` and `servalctl`.

#![forbid(unsafe_code)]

pub mod run;

pub use serval_plan::site;
pub use servalctl::{fleet, install, render, yaml};
