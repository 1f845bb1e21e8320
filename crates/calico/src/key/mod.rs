//! The keys of Felix's syncer: what one names, where it belongs in a safe order, and how to spell one.

mod parse;
mod policy;
mod spell;

pub use parse::{Key, Rank};
pub use policy::{ADDED_TIERS, KeyFormat, PolicyKey, PolicyName, respelled, without_default_tier};
pub use spell::*;
