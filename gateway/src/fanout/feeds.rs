//! What a worker's sessions read from and report to.

use std::{cell::Cell, sync::Arc};

use serval_protocol::{
    feed::{Log, Want},
    message::SyncerType,
    server::{Notice, Source},
};

use super::Ticket;
use crate::worker::Shared;

pub struct Feeds {
    pub shared: Arc<Shared>,
    pub logs: [Log; SyncerType::ALL.len()],
    /// Counted here and added to the shared metric once a turn.
    pub delivered: Cell<u64>,
}

/// [`Feeds`] for the length of one call into one session.
pub struct View<'a> {
    pub feeds: &'a Feeds,
    pub ticket: Ticket,
    pub greeted: Cell<Option<Greeting>>,
}

/// What is kept of a hello.
#[derive(Debug)]
pub struct Greeting {
    pub hostname: Box<str>,
    pub version: Box<str>,
    /// `agent`, or for a Felix the newest policy keys that it reads: `modern` or `legacy`.
    pub client: &'static str,
}

impl Feeds {
    pub fn view(&self, ticket: Ticket) -> View<'_> {
        View { feeds: self, ticket, greeted: Cell::new(None) }
    }
}

impl Source for View<'_> {
    fn log(&self, syncer: SyncerType) -> &Log {
        &self.feeds.logs[syncer as usize]
    }

    fn request(&self, syncer: SyncerType, want: Want) {
        self.feeds.shared.hubs[syncer as usize].request(want, self.ticket);
    }

    fn notice(&self, notice: Notice<'_>) {
        let Feeds { shared, delivered, .. } = self.feeds;
        match notice {
            Notice::Delivered(_, delivery) => delivered.set(delivered.get() + delivery.updates() as u64),
            Notice::Pong(round_trip) => shared.metrics.ping_seconds.observe(round_trip.as_secs_f64()),
            Notice::InSync(_) => _ = shared.metrics.streams_synced.inc(),
            Notice::Hello(hello) => {
                shared.hubs[hello.syncer as usize].open();
                let client = match (hello.stages_resyncs, hello.supports_modern_policy_keys) {
                    (true, _) => "agent",
                    (false, true) => "modern",
                    (false, false) => "legacy",
                };
                let (hostname, version) = (hello.hostname.as_str().into(), hello.version.as_str().into());
                self.greeted.set(Some(Greeting { hostname, version, client }));
            }
            _ => {}
        }
    }
}
