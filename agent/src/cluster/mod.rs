//! Single requests to the cluster.

mod api;
pub mod calico;

pub use api::{ApiClient, ApiResponse, Hop, send_on};
