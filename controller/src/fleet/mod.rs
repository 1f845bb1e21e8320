//! The controller's work for hosts: it keeps the inventory, answers groups' claims, and removes hosts that are gone.

mod admission;
mod claim_states;
mod claims;
mod context;
mod expiry;
mod presence;
mod removal;

use crate::context::LeaderContext;

pub async fn run(leader: &LeaderContext<'_>) {
    let fleet = context::FleetContext::new(leader);
    tokio::join!(presence::run(&fleet), claims::run(&fleet));
}
