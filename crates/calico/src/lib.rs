//! Calico's model, as Felix's syncer carries it: keys, selectors, values and failsafes. No other crate spells them.

#![forbid(unsafe_code)]

pub mod failsafe;
pub mod key;
mod key_format;
mod labels;
pub mod limits;
pub mod selector;
pub mod value;

pub use key::{ADDED_TIERS, Key, Rank};
pub use key_format::KeyFormat;
pub use labels::Labels;
pub use selector::{Selector, SelectorError};
