//! What a running agent tells commands on its socket, and how they ask.

pub mod client;
pub mod schema;
