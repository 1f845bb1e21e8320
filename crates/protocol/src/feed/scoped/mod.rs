//! Gives each host only its scope: the keys that can change its firewall.
//!
//! One [`Scoper`] takes a publisher's [`Changes`](super::Changes), and encodes each run of updates once for all the hosts
//! that it concerns. Every thread that serves clients applies those runs to its own [`RunLog`], and a session reads its
//! [`Scope`] there. A joining client's [`Ask`] is answered from encoded chunks that scopes share.

mod chunks;
mod job;
mod log;
mod scoper;

pub use job::{Ask, Holding, ScopeJob};
pub use log::{Routed, RunLog, Scope, Subscription};
pub use scoper::{Description, Scoper};
