//! HTTP plumbing that Serval's programs share: dialling, also through a proxy, opening a tunnel, and the health port.

#![forbid(unsafe_code)]

pub mod dial;
mod proxy;
pub mod status_page;
pub mod tunnel;

pub use dial::Stream;
pub use proxy::{PROXY_VARIABLES, Proxy};
