//! A real kube-apiserver and etcd on loopback.

pub use serval_loadtest::cluster::{LocalCluster, write_kubeconfig};

use crate::process::free_port;

/// Starts a cluster on ports that no other test has. `flags` go to the API server.
pub fn start(flags: &[&str]) -> LocalCluster {
    LocalCluster::temporary([free_port(), free_port(), free_port()], flags).unwrap()
}
