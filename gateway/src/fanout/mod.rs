//! One worker's established streams: the broadcast to them, and the other jobs that take turns with it.

mod admission;
mod broadcast;
mod client;
mod event_loop;
mod feeds;
mod listing;
mod mail;
mod open_pages;
mod pace;
mod schedule;
mod scopes;
mod stream;
mod table;

pub use broadcast::Fanout;
pub use event_loop::EventLoop;
pub use feeds::{Feeds, Hubs};
pub use listing::with_report;
pub use mail::{Arrival, FEW_STREAMS, FlowTunnel, Mail, Mailboxes, PageOutcome, PageRequest, StreamId};
pub use pace::Drain;
pub use scopes::{ScopeHandle, ScopeRequest};
