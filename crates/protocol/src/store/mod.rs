//! What a relay holds of its upstream.

mod discards;
mod entries;

pub use discards::Discards;
pub(crate) use entries::{Backlog, Change, order_as_difference};
pub use entries::{FrozenStore, Store};
