//! Ends the open connections that policy has come to deny.
//!
//! After a change that may deny any, a *sweep* waits until Felix has written the change, has `serval-agent netfilter` list the
//! connections, and judges each. It ends those that the latest policy still denies a moment later. All of that happens on a
//! thread of its own, so none of it can delay policy or end the agent.

mod condemned;
mod grounds;
mod sweeper;

use std::{sync::Arc, thread};

use serval_enrollment::DeniedConnections;
use tracing::warn;

use self::{grounds::GroundsWatch, sweeper::ConnectionSweeper};
use super::{flows::PolicyWatch, running_agent::RunningAgent};

/// The host's `own` setting wins over the cluster's.
pub fn start(agent: Arc<RunningAgent>, policy: Arc<PolicyWatch>, own: Option<DeniedConnections>) {
    let sweeper = ConnectionSweeper::new(agent.clone(), GroundsWatch::new(agent, policy, own));
    let sweep = move || {
        if let Err(error) = serval_cli::block_on(sweeper.run()) {
            warn!("no connections are ended: {error:#}");
        }
    };
    if let Err(error) = thread::Builder::new().name("sweeps".to_owned()).spawn(sweep) {
        warn!(%error, "no connections are ended, since the thread for that cannot start");
    }
}
