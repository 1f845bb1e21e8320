//! Gives each host only its scope: the keys that can change its firewall.
//!
//! One [`Scoper`] takes a publisher's [`Changes`](super::Changes), and encodes each run of updates once for all the hosts
//! that it concerns. A thread that serves such hosts applies those runs to its own [`RunLog`], and a session reads its
//! [`ScopeView`] there. A joining client's [`ScopeQuery`] is answered from encoded chunks that scopes share,
//! and that of a client which has fallen off its log from the history of runs.

mod chunks;
mod history;
mod job;
mod large;
mod log;
mod router;
mod scoper;
#[cfg(test)]
mod tests;

pub use job::{HeldScope, ScopeAnswer, ScopeJob, ScopeQuery};
pub use log::{RoutedChange, RunLog, ScopeView, Subscription};
pub use scoper::{ScopeDescription, Scoper};
