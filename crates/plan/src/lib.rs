//! The NonClusterHost resource, and the objects that should exist for one.
//!
//! [`plan()`] decides that, and does no I/O. The controller writes the plan to a cluster, and `servalctl render` prints
//! it.

#![forbid(unsafe_code)]

pub mod address;
pub mod mode;
pub mod names;
pub mod pki;
mod plan;
pub mod resource;
pub mod rotation;
pub mod scaling;
pub mod site;

pub use plan::{
    Child, HostReasons, Inputs, MOVE_IS_HELD, Obstacle, Plan, Problem, ProblemReason, ReadError, ca_key,
    directions_key, plan, workload,
};
