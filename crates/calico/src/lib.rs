//! Calico's model, without I/O: the keys and values of Felix's syncer, selectors, failsafes, and the choice of API group.

#![forbid(unsafe_code)]

pub mod account;
pub mod api;
pub mod failsafe;
pub mod key;
mod labels;
pub mod namespace;
pub mod policy;
mod protocol;
pub mod rule;
pub mod selector;
pub mod spec;
pub mod value;
mod version;

pub use key::{ADDED_TIERS, Key, KeyFormat, PolicyName, Rank};
pub use labels::Labels;
pub use policy::Direction;
pub use protocol::Protocol;
pub use selector::{Selector, SelectorError};
pub use version::CalicoVersion;
