//! The HTTPS listener's requests. Each is routed, authenticated and authorized by itself.

mod activity;
mod admission;
mod connection;
mod exchange;
mod failure;
mod logs;
mod proxy;
mod queries;
mod route;
mod router;
mod tunnel;
mod upload;

pub use activity::Activity;
pub use admission::{UnauthenticatedLimit, UnauthenticatedPermit};
pub use connection::serve;
pub use queries::Queries;
pub use router::{HttpRouter, Routes};
