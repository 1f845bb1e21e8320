//! Hosts as the cluster stores them. `servalctl` and the controller both read and write these objects.

#![forbid(unsafe_code)]

pub mod account;
pub mod discarded;
pub mod endpoint_edits;
pub mod endpoints;
pub mod events;
pub mod group;
pub mod inventory;
pub mod parallel;
pub mod replicas;
pub mod storage;
pub mod tokens;
