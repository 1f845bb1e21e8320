//! Works out what Felix's firewall does with a new connection, and which policies apply to which hosts.
//!
//! The crate has no I/O, clock or thread. It reads the keys of Felix's syncer, and follows the order of Felix's iptables
//! rules. Where the outcome rests on something that those keys do not show, the verdict is [`Verdict::Unknown`].
//! [`FlowJudge`] does the same for the flows that a host has counted, and [`PeerDirectory`] names their ends.
//! [`exact`] does it for all connections at once.
//!
//! ```
//! use serval_explain::{ClusterPolicy, Question, Verdict};
//!
//! let keys = [
//!     ("/calico/v1/host/db-1/endpoint/db-1", r#"{"name": "eth0", "expected_ipv4_addrs": ["192.0.2.7"]}"#),
//!     (
//!         "/calico/v1/policy/GlobalNetworkPolicy//db",
//!         r#"{"selector": "all()", "inbound_rules": [{"action": "allow", "protocol": "tcp", "dst_ports": [5432]}]}"#,
//!     ),
//! ];
//! let cluster = ClusterPolicy::read(keys.map(|(key, value)| (key.as_bytes(), value.as_bytes())));
//! let verdict = |port| cluster.explain(&Question::tcp("198.51.100.1", "db-1", port)).unwrap().verdict;
//! assert_eq!([verdict(5432), verdict(80)], [Verdict::Allowed, Verdict::Denied]);
//! ```

#![forbid(unsafe_code)]

mod additions;
mod address_test;
mod answer;
mod applying;
mod branches;
mod cluster;
mod connection;
mod directory;
mod endpoint;
pub mod exact;
mod exposure;
mod firewall;
mod host;
mod interfaces;
mod judge;
mod matching;
mod members;
mod networks;
mod packet;
mod peer;
mod pod;
mod policy;
mod question;
mod reader;
mod revisions;
mod rule;
mod walk;

pub use additions::{Additions, OPENING_MARK, QUARANTINE_POLICY};
pub use answer::{Explanation, FirewallStep, Party, PolicyStage, SideExplanation, StepCause, Unanswerable, Verdict};
pub use applying::{AppliedPolicy, EndpointPolicies, PolicyHosts};
pub use cluster::ClusterPolicy;
pub use directory::PeerDirectory;
pub use exposure::EndpointExposure;
pub use judge::{ConnectionFate, FlowJudge, NewDenials};
pub use peer::suggest;
pub use question::{ConnectionArgs, HostFacts, Question};
pub use revisions::{HeldVersion, KindRevisions, StoreRevisions};
