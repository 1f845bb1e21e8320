//! What an HTTP connection is doing, and so how long it may go on.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep_until},
};

use super::admission::Stranger;
use crate::{auth::Lease, tls::TlsStream};

/// Longer than a load balancer's usual 60 s, so that it is the one to close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Activity {
    pub peer: SocketAddr,
    header_timeout: Duration,
    state: Mutex<State>,
}

struct State {
    /// Until a request is authenticated, with when its time is up.
    stranger: Option<(Stranger, Instant)>,
    requests: usize,
    idle_since: Instant,
    /// When the first byte came of a request whose head is not complete.
    head_since: Option<Instant>,
    /// Who was answered with a 101.
    upgraded: Option<Lease>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Overdue {
    Idle,
    Head,
    /// No valid credential in time.
    Stranger,
}

impl Activity {
    pub fn new(peer: SocketAddr, stranger: Stranger, header_timeout: Duration) -> Arc<Self> {
        let now = Instant::now();
        let deadline = now + stranger.patience();
        let state = State {
            stranger: Some((stranger, deadline)),
            requests: 0,
            idle_since: now,
            head_since: None,
            upgraded: None,
        };
        Arc::new(Self { peer, header_timeout, state: Mutex::new(state) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn request_began(&self) {
        let mut state = self.state();
        (state.requests, state.head_since) = (state.requests + 1, None);
    }

    pub fn request_ended(&self) {
        let mut state = self.state();
        (state.requests, state.idle_since) = (state.requests - 1, Instant::now());
    }

    pub fn has_requests(&self) -> bool {
        self.state().requests > 0
    }

    /// It only frees the connection's place among strangers. Each request is still authenticated by itself.
    pub fn authenticated(&self) {
        self.state().stranger = None;
    }

    pub fn is_stranger(&self) -> bool {
        self.state().stranger.is_some()
    }

    pub fn is_over_limit(&self) -> bool {
        self.state().stranger.as_ref().is_some_and(|(stranger, _)| stranger.is_over_limit())
    }

    pub fn set_upgraded(&self, lease: Lease) {
        self.state().upgraded = Some(lease);
    }

    pub fn take_upgraded(&self) -> Option<Lease> {
        self.state().upgraded.take()
    }

    /// Returns when the connection has had its time.
    pub async fn overdue(&self) -> Overdue {
        loop {
            let now = Instant::now();
            // No deadline that is set later can fall before this.
            let soonest = now + self.header_timeout.min(IDLE_TIMEOUT);
            match self.deadline() {
                Some((deadline, overdue)) if deadline <= now => return overdue,
                deadline => sleep_until(deadline.map_or(soonest, |(deadline, _)| deadline.min(soonest))).await,
            }
        }
    }

    fn deadline(&self) -> Option<(Instant, Overdue)> {
        match &*self.state() {
            State { stranger: Some((_, deadline)), .. } => Some((*deadline, Overdue::Stranger)),
            State { requests: 1.., .. } => None,
            State { head_since: Some(since), .. } => Some((*since + self.header_timeout, Overdue::Head)),
            State { idle_since, .. } => Some((*idle_since + IDLE_TIMEOUT, Overdue::Idle)),
        }
    }
}

/// An HTTP/1 connection that tells its [`Activity`] when a request starts to arrive.
pub struct Watched {
    pub stream: TlsStream,
    pub activity: Arc<Activity>,
}

impl AsyncRead for Watched {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(cx, out))?;
        let mut state = self.activity.state();
        if state.requests == 0 {
            state.head_since.get_or_insert_with(Instant::now);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Watched {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.activity.state().upgraded.is_some() {
            self.stream.hold_output();
        }
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
