//! From one upstream stream to any number of readers: the store, the shared log, snapshots and merged backlogs.

mod catchup;
mod ceilings;
mod charge;
mod delivery;
mod last_good;
mod ledger;
mod log;
mod offer;
mod pinned;
mod publication;
mod publisher;
mod readers;
mod reception;
pub mod scoped;
mod snapshots;
mod spans;

pub use catchup::{CatchupAnswer, CatchupJob, CatchupPlan, CatchupRequest, CatchupStart, Catchups};
pub use ceilings::FeedCeilings;
pub(crate) use delivery::FeedHead;
pub use delivery::{Delivery, Position};
pub use log::{Changes, FeedEvent, Log};
pub(crate) use offer::Offer;
pub use publication::Publication;
pub use publisher::Publisher;
pub(crate) use readers::ReaderPresence;
pub use reception::{Received, Reception};

pub use crate::store::{Discards, FrozenStore, Store};
