//! The controller's work for hosts: it keeps the inventory, answers groups' claims, and removes hosts that are gone.

mod admission;
mod claim_states;
mod claims;
mod context;
mod expiry;
mod presence;
mod removal;
mod watched;

use std::{cell::RefCell, collections::BTreeSet};

use tokio::sync::watch;

use self::{context::FleetContext, watched::FleetWatches};
use crate::context::LeaderContext;

/// It tells `cloned` of the hosts whose credential is on more than one machine.
pub async fn run(leader: &LeaderContext<'_>, cloned: &watch::Sender<BTreeSet<String>>) {
    let fleet = FleetContext { leader, watches: FleetWatches::new(leader), last_survey: RefCell::default() };
    tokio::join!(presence::run(&fleet, cloned), claims::run(&fleet));
}
