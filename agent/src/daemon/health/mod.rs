//! Whether the host is enforcing the cluster's policy, and if not, why.

mod checker;
mod exposure;
mod host;
mod quarantine;
pub mod report;
mod stamps;

pub use checker::KernelChecker;
pub use host::{DIVERGING, HostHealth};
