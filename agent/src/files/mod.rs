//! The agent's files: their names, their folders, and how one is replaced.

mod names;
mod replace;
mod state_dir;

pub use names::{KubeconfigFile, RuntimeFile, StateFile, kubeconfig_copy, overrides, saved_firewall_copy, unfinished};
pub use replace::{create_folder, replace, replace_bytes, replace_unshared};
pub use state_dir::StateDir;
