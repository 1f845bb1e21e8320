//! Runs the protocol's sessions on tokio: following an upstream, serving a client.
//!
//! The gateway and the agent are the same machine at the two ends of the tunnel. This is what they share.

#![forbid(unsafe_code)]

mod follow;
mod gate;
mod hub;
mod link;
mod local;
mod uplink;

use std::time::{Instant, SystemTime};

pub use follow::follow;
pub use gate::{FelixGate, GateEvent, ServedView};
pub use hub::{Audience, Hub, HubEvent, HubHandle, StoreEditor};
pub use link::{Upstream, UpstreamConnection};
pub use local::{ClientCommand, LocalAudience, LocalServer};
use serval_protocol::Now;
pub use uplink::{PendingReply, Uplink, UplinkCommand};

pub fn now() -> Now {
    Now { instant: Instant::now(), wall: SystemTime::now() }
}

/// This machine's name, for a hello.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
