//! Runs the protocol's sessions on tokio: dialling, following an upstream, serving a client.
//!
//! The gateway and the agent are the same machine at the two ends of the tunnel. This is what they share.

#![forbid(unsafe_code)]

mod backoff;
pub mod dial;
mod follow;
mod hub;
mod link;
mod local;
mod proxy;
pub mod status_page;
pub mod tunnel;

use std::time::{Instant, SystemTime};

pub use backoff::Backoff;
pub use follow::follow;
pub use hub::{Audience, Editor, Hub, HubHandle, Report};
pub use link::{Connection, Upstream};
pub use local::{Local, LocalAudience, Order, Standing};
pub use proxy::{PROXY_VARIABLES, Proxy};
use serval_protocol::Now;
use tokio::io::{AsyncRead, AsyncWrite};

pub fn now() -> Now {
    Now { instant: Instant::now(), wall: SystemTime::now() }
}

/// A connection of any kind.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// This machine's name, for a hello.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
