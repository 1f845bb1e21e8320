//! One established stream: its TLS state, its session, and whatever the socket did not take.

use std::io;

use rustix::io::Errno;
use serval_protocol::{
    Now,
    server::{CloseReason, ServerSession, Transmitted},
};
use tracing::{debug, error};

use super::{client::Client, feeds::Feeds, mail::StreamId};
use crate::{
    metrics::Metrics,
    refusals::{RefusalKind, warn_if},
    tls::TlsSession,
};

/// What one send carries at most. A socket that reports room takes this much, so little is ever left over.
pub const SEND_SIZE: usize = 32 * 1024;
/// A left-over up to this size, such as the answer to an upgrade, goes out with what follows it.
pub const SHARES_A_SEND: usize = 2048;
/// Only TLS's own answers can add to what is left over. Past this the client is closed.
const MAX_UNSENT: usize = 2 * SEND_SIZE;

pub struct HostStream {
    pub session: ServerSession,
    pub tls: Box<TlsSession>,
    /// Ciphertext that must go out before anything else.
    pub unsent: Vec<u8>,
    pub turn: Turn,
    pub ticket: StreamId,
    pub client: Box<Client>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Idle,
    Queued,
    /// In the bulk queue, though in sync. A broadcast serves it too, or it would only fall further behind there.
    Behind,
    Sending,
    AwaitingRoom,
}

/// Why a stream ended.
#[derive(Debug)]
pub enum StreamEnd {
    Session(CloseReason),
    Tls(io::Error),
    Socket(io::Error),
    /// A bug of ours, which costs this stream alone.
    Panic,
}

impl From<Errno> for StreamEnd {
    fn from(error: Errno) -> Self {
        Self::Socket(error.into())
    }
}

impl HostStream {
    /// Takes ciphertext. Returns whether there is now something to send.
    pub fn receive(
        &mut self,
        input: &mut [u8],
        scratch: &mut Vec<u8>,
        feeds: &Feeds,
        now: Now,
    ) -> Result<bool, StreamEnd> {
        scratch.clear();
        let unopened = self.tls.unopened() + input.len();
        self.tls.open(input, scratch, &mut self.unsent).map_err(StreamEnd::Tls)?;
        self.session.charge(unopened.saturating_sub(self.tls.unopened() + scratch.len()));
        let due = self.receive_plain(scratch, feeds, now);
        if self.unsent.len() > MAX_UNSENT {
            self.session.close(CloseReason::Flood);
        }
        if self.tls.peer_closed() {
            self.session.close(CloseReason::ByClient);
        }
        Ok(due || !self.unsent.is_empty() || self.session.closed().is_some())
    }

    pub fn receive_plain(&mut self, plain: &mut [u8], feeds: &Feeds, now: Now) -> bool {
        self.session.receive(plain, now, &feeds.view(self.ticket, &mut self.client))
    }

    /// Appends the ciphertext for this stream's next send to `arena`.
    pub fn prepare(
        &mut self,
        arena: &mut Vec<u8>,
        scratch: &mut Vec<u8>,
        feeds: &Feeds,
        now: Now,
    ) -> Result<Transmitted, StreamEnd> {
        let left_over = std::mem::take(&mut self.unsent);
        arena.extend_from_slice(&left_over);
        if left_over.len() > SHARES_A_SEND {
            return Ok(Transmitted::More);
        }
        scratch.clear();
        let flow = self.session.transmit(&feeds.view(self.ticket, &mut self.client), now, scratch, SEND_SIZE);
        if !scratch.is_empty() {
            self.tls.seal(scratch, arena).map_err(StreamEnd::Tls)?;
        }
        if matches!(flow, Transmitted::Closed(_)) {
            self.tls.close(arena).map_err(StreamEnd::Tls)?;
        }
        Ok(flow)
    }

    /// Logs and counts the end.
    pub fn finish(mut self, end: StreamEnd, metrics: &Metrics) {
        let end = match end {
            StreamEnd::Socket(error)
                if matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe) =>
            {
                // The session knows if it was already on its way out.
                self.session.close(CloseReason::ByClient);
                StreamEnd::Session(self.session.closed().cloned().unwrap_or(CloseReason::ByClient))
            }
            end => end,
        };
        let (reason, detail) = match &end {
            StreamEnd::Session(close) => (close.label(), close.to_string()),
            StreamEnd::Tls(error) => ("tls", error.to_string()),
            StreamEnd::Socket(error) => ("socket", error.to_string()),
            StreamEnd::Panic => ("internal", "a bug in the gateway".to_owned()),
        };
        metrics.streams_closed.get_or_create(&[("reason", reason)]).inc();
        self.client.count(metrics, -1);
        let (Client { peer, greeting, .. }, user) = (&*self.client, self.client.user());
        let (host, version) = greeting.as_ref().map(|greeting| (&*greeting.hostname, &*greeting.version)).unzip();
        match end {
            StreamEnd::Session(close) if close.is_routine() => debug!(%peer, user, host, reason, "a stream ended"),
            StreamEnd::Panic => error!(%peer, user, host, version, reason, "closed a stream: {detail}"),
            _ => {
                let is_news =
                    metrics.refusals.is_news(RefusalKind::Stream { reason }, peer.ip(), (user, host, &detail));
                warn_if!(is_news, %peer, user, host, version, reason, "closed a stream: {detail}");
            }
        }
    }
}
