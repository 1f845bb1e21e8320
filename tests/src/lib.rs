//! The harness for suites that run real processes. `scripts/test` builds the binaries and finds the tools.

pub mod agent;
pub mod cluster;
pub mod debian;
pub mod events;
pub mod flow_hosts;
pub mod gateway;
pub mod host;
pub mod http;
pub mod installed;
pub mod memory_cap;
pub mod netfilter;
pub mod network;
pub mod nginx;
pub mod openssl;
pub mod process;
pub mod proofs;
pub mod proxies;
pub mod receiver;
pub mod replicas;
pub mod site;
pub mod switch;
pub mod talk;
pub mod tools;
pub mod typha;
pub mod wire;
