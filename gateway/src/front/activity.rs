//! What an HTTP connection is doing, and so how long it may go on.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, sleep_until},
};

use super::admission::UnauthenticatedPermit;
use crate::{
    auth::GrantHold,
    connection_limit::ConnectionPlace,
    memory::{Reserved, Share},
    origin::TrustedBalancers,
    tls::TlsStream,
};

/// Longer than a load balancer's usual 60 s, so that it is the one to close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// For an HTTP/2 connection that the memory budget has no room to keep.
const BRIEF_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// What the buffers of an idle connection may have grown to.
const IDLE_BYTES: u64 = 80 * 1024;

pub struct Activity {
    pub peer: SocketAddr,
    /// Whose `X-Forwarded-For` is believed.
    pub proxies: TrustedBalancers,
    pub place: Arc<ConnectionPlace>,
    header_timeout: Duration,
    progress: Mutex<HttpProgress>,
}

struct HttpProgress {
    /// Until a request is authenticated, with when its time is up.
    unauthenticated: Option<(UnauthenticatedPermit, Instant)>,
    requests: usize,
    idle_since: Instant,
    /// The memory for staying open between requests.
    kept: Option<Reserved>,
    /// When the first byte came of a request whose head is not complete.
    head_since: Option<Instant>,
    /// Who was answered with a 101, and at which address.
    upgraded: Option<(GrantHold, SocketAddr)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Overdue {
    Idle,
    Head,
    /// No valid credential in time.
    Authentication,
}

impl Activity {
    pub fn new(
        peer: SocketAddr,
        proxies: TrustedBalancers,
        place: Arc<ConnectionPlace>,
        permit: UnauthenticatedPermit,
        header_timeout: Duration,
    ) -> Arc<Self> {
        let now = Instant::now();
        let deadline = now + permit.patience;
        let progress = HttpProgress {
            unauthenticated: Some((permit, deadline)),
            requests: 0,
            idle_since: now,
            kept: None,
            head_since: None,
            upgraded: None,
        };
        Arc::new(Self { peer, proxies, place, header_timeout, progress: Mutex::new(progress) })
    }

    pub fn request_began(&self) {
        let mut progress = self.progress.lock();
        (progress.requests, progress.head_since) = (progress.requests + 1, None);
    }

    pub fn request_ended(&self) {
        let mut progress = self.progress.lock();
        (progress.requests, progress.idle_since) = (progress.requests - 1, Instant::now());
    }

    pub fn has_requests(&self) -> bool {
        self.progress.lock().requests > 0
    }

    /// It only frees the connection's place among the unauthenticated. Each request still needs its own token.
    pub fn set_authenticated(&self) {
        self.progress.lock().unauthenticated = None;
    }

    pub fn is_authenticated(&self) -> bool {
        self.progress.lock().unauthenticated.is_none()
    }

    pub fn is_over_limit(&self) -> bool {
        self.progress.lock().unauthenticated.as_ref().is_some_and(|(permit, _)| permit.is_over_limit())
    }

    /// Whether the connection may stay open for further requests.
    pub fn keep_alive(&self, share: &Share) -> bool {
        let kept = &mut self.progress.lock().kept;
        *kept = kept.take().or_else(|| share.reserve(IDLE_BYTES));
        kept.is_some()
    }

    pub fn set_upgraded(&self, lease: GrantHold, peer: SocketAddr) {
        self.progress.lock().upgraded = Some((lease, peer));
    }

    pub fn take_upgraded(&self) -> Option<(GrantHold, SocketAddr)> {
        self.progress.lock().upgraded.take()
    }

    /// Returns when the connection has had its time.
    pub async fn overdue(&self) -> Overdue {
        loop {
            let now = Instant::now();
            // No deadline that is set later can fall before this, except a brief idle one, which may be met late.
            let soonest = now + self.header_timeout.min(IDLE_TIMEOUT);
            match self.deadline() {
                Some((deadline, overdue)) if deadline <= now => return overdue,
                deadline => sleep_until(deadline.map_or(soonest, |(deadline, _)| deadline.min(soonest))).await,
            }
        }
    }

    fn deadline(&self) -> Option<(Instant, Overdue)> {
        match &*self.progress.lock() {
            HttpProgress { unauthenticated: Some((_, deadline)), .. } => Some((*deadline, Overdue::Authentication)),
            HttpProgress { requests: 1.., .. } => None,
            HttpProgress { head_since: Some(since), .. } => Some((*since + self.header_timeout, Overdue::Head)),
            HttpProgress { idle_since, kept: None, .. } => Some((*idle_since + BRIEF_IDLE_TIMEOUT, Overdue::Idle)),
            HttpProgress { idle_since, .. } => Some((*idle_since + IDLE_TIMEOUT, Overdue::Idle)),
        }
    }
}

/// An HTTP/1 connection that tells its [`Activity`] when a request starts to arrive.
pub struct WatchedConnection {
    pub stream: TlsStream,
    pub activity: Arc<Activity>,
}

impl AsyncRead for WatchedConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_read(cx, out))?;
        let mut progress = self.activity.progress.lock();
        if progress.requests == 0 {
            progress.head_since.get_or_insert_with(Instant::now);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WatchedConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.activity.progress.lock().upgraded.is_some() {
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
