//! The kernel's firewall, for an agent that has no right to read it. `serval-agent netfilter` has, and answers on a socket.

mod exchange;
mod ip_sets;
mod server;

pub use exchange::{ask, take_counts};
pub use server::serve;
