//! Facts about this machine: its clocks, its network, its programs and services, and its kernel's firewall.

pub mod clock;
pub mod felix_process;
pub mod firewall;
pub mod network;
pub mod program;
pub mod saved_firewall;
pub mod service;
pub mod systemd;

pub use firewall::{CHAIN_PREFIX, EVERY_INTERFACE, RULE_MARK, SET_PREFIXES};
pub use network::{Interfaces, LOOPBACK};
