//! What the host knows of its connections beside the table: its routes, its sockets and what the kernel tracks.

pub mod listeners;
pub mod open;
pub mod owners;
pub mod routing;
pub mod sockets;
pub mod tracked;
