//! Facts about this machine: its clocks, its network, its programs and services, and its kernel's firewall.

pub mod clock;
pub mod felix_process;
pub mod firewall;
pub mod network;
pub mod program;
pub mod saved_firewall;
pub mod service;
pub mod systemd;
