//! A host's bounded history of flows, and its stored format. The crate has no I/O or clock.

#![forbid(unsafe_code)]

mod budget;
mod denials;
mod history;
mod recent;
mod row;
mod stored;
mod summary;
mod text;
mod timeline;

pub use history::{FlowHistory, MAX_LISTENING};
pub use recent::RecentReadings;
pub use stored::{MAX_STORED_BYTES, UnreadableHistory};
pub use text::{MAX_TEXT_BYTES, TextPool, shorten};
pub use timeline::{HostClock, RETENTION};
