//! Single requests to the cluster.

pub mod api;
pub mod calico;
