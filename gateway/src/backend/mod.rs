//! The servers that the gateway is an HTTP client of: the API server and the log receiver.

mod pool;
mod targets;

pub use pool::{Backend, Body, BoxError, CallersToken, Reservation, read_body};
pub use targets::Targets;
