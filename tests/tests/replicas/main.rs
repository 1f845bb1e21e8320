//! Several replicas, and hosts that move between them.

mod balancers;
mod rebalancing;
mod tickets;
mod upstream;
