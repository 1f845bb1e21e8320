//! The kernel's firewall and the host's connections, for an agent that has no right to read or end them.
//! `serval-agent netfilter` has, and answers on a socket.

mod counting;
mod ending;
mod exchange;
mod ip_sets;
mod server;
pub mod sweeping;

pub use exchange::{ask, take_counts};
pub use server::serve;
