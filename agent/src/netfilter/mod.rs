//! The kernel's firewall and its counts of connections, for an agent that has no right to read them.
//! `serval-agent netfilter` has, and answers on a socket.

mod counting;
mod exchange;
mod ip_sets;
mod server;

pub use exchange::{ask, take_counts};
pub use server::serve;
