//! The controller's work for hosts: it keeps the inventory, answers groups' claims, removes hosts that are gone, and
//! writes their Events.

mod admission;
mod break_glass;
mod claim_states;
mod claims;
mod context;
mod events;
mod expiry;
mod presence;
mod removal;

use crate::context::LeaderContext;

pub async fn run(leader: &LeaderContext<'_>) {
    let fleet = context::FleetContext::new(leader);
    tokio::join!(presence::run(&fleet), claims::run(&fleet), fleet.events.run(leader.api));
}
