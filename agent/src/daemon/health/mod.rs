//! Whether the host is enforcing the cluster's policy, and if not, why.

pub mod checker;
mod exposure;
pub mod host;
pub mod report;
mod stamps;
