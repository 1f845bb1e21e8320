//! From one upstream stream to any number of readers: the store, the shared log, snapshots and merged backlogs.

mod catchup;
mod ceilings;
mod delivery;
mod discards;
mod ledger;
mod log;
mod offer;
mod pinned;
mod publisher;
pub mod scoped;
mod snapshots;
mod spans;
mod store;

pub use catchup::{Answer, Catchups, Job, Origin, Step, Want};
pub use ceilings::Ceilings;
pub(crate) use delivery::Head;
pub use delivery::{Delivery, Position};
pub use discards::Discards;
pub use log::{Changes, Event, Log};
pub(crate) use offer::Offer;
pub use publisher::{Publisher, Rejection};
pub use store::{Frozen, Store};
