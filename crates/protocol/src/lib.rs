//! Typha's sync protocol, with no sockets, clocks or threads.
//!
//! A relay is three parts. A [`client::ClientSession`] reads the upstream stream into a [`feed::Publisher`], which
//! keeps the store and encodes each batch of changes once. Every thread that serves clients applies those batches to
//! its own [`feed::Log`], and each [`server::ServerSession`] is a cursor into that log. A
//! [`failover::Failover`] says when to dial the upstream again, and when to look for another.

#![forbid(unsafe_code)]

mod buffer;
mod chunks;
pub mod client;
pub mod codec;
pub mod content;
mod digest;
mod entry;
mod error;
pub mod failover;
pub mod feed;
pub mod freshness;
mod gob;
pub mod limits;
pub mod message;
pub mod server;
mod sink;
mod store;
mod text;
pub mod websocket;

use std::time::{Duration, Instant, SystemTime};

pub use entry::Entry;
pub use error::{Rejection, WireError};

/// The caller's reading of both clocks. Deadlines use `instant`; `wall` goes into pings and pongs, and shows
/// up a beacon from the future.
#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall: SystemTime,
}

#[cfg(test)]
fn now() -> Now {
    Now { instant: Instant::now(), wall: SystemTime::now() }
}

impl std::ops::AddAssign<Duration> for Now {
    fn add_assign(&mut self, elapsed: Duration) {
        self.instant += elapsed;
        self.wall += elapsed;
    }
}
