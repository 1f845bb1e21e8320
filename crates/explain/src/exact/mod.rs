//! What firewalls do with all connections at once: both IP versions, and every address, protocol, port and type of ICMP.
//!
//! The answers come from the walk of [`explain`](crate::ClusterPolicy::explain), which is given sets where that has one
//! packet. Like it, they never guess: each connection is allowed, denied or unknown.
//!
//! ```
//! use std::collections::BTreeMap;
//!
//! use serval_calico::{Direction, Protocol};
//! use serval_explain::{ClusterPolicy, exact::*};
//!
//! let keys = [
//!     ("/calico/v1/host/db/endpoint/db", r#"{"name": "eth0", "expected_ipv4_addrs": ["192.0.2.7"]}"#),
//!     ("/calico/v1/policy/GlobalNetworkPolicy//db", r#"{"inbound_rules": [{"src_nets": ["10.0.0.0/8"]}]}"#),
//! ];
//! let cluster = ClusterPolicy::read(keys.map(|(key, value)| (key.as_bytes(), value.as_bytes())));
//! let (space, facts) = (ConnectionSpace::default(), BTreeMap::new());
//! let fleet = FleetAnalysis::new(&space, &cluster, &facts, None);
//! let db = fleet.named("db").unwrap();
//! let ingress = fleet.side(db, Direction::Ingress, fleet.own_addresses(db)[0]);
//! let postgres = space.protocol(Protocol::TCP).intersection(&space.ports(5432..=5432));
//! assert_eq!(ingress.allowed().intersection(&postgres).sources(), space.networks(["10.0.0.0/8".parse().unwrap()]));
//! ```

mod addresses;
mod analysis;
mod between;
mod blocks;
mod diagram;
mod hosts;
mod idle;
mod inventory;
mod masquerade;
mod memo;
mod services;
mod sets;
mod sides;
mod stopped;
#[cfg(test)]
mod tests;
mod traffic;
mod view;
mod walks;
mod witness;

pub use addresses::AddressSet;
pub use analysis::FleetAnalysis;
pub use between::EndToEnd;
pub use blocks::{BlockPorts, ConnectionBlock};
pub use diagram::{AnalysisBudget, TooComplex};
pub use hosts::ForwardedPort;
pub use idle::{IdleCause, IdlePolicies, IdleRule};
pub use inventory::{FleetPeer, FleetPeerId, OwnAddress};
pub use sets::{ConnectionSet, ConnectionSpace};
pub use sides::{SideVerdicts, VerdictRegion};
pub use witness::SingleConnection;
