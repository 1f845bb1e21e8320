//! Works out which keys of Felix's syncer a host needs, so that it can be sent those alone. They are the host's
//! *scope*.
//!
//! The crate has no I/O, clock or thread. It reads values, but never changes or validates one. A missing key can open a
//! firewall, so whatever it does not understand widens a scope, for a reason that [`Fallback`] names.
//!
//! ```
//! use serval_scope::{FelixNeeds, Index, ScopeChange};
//!
//! let endpoint = ("/calico/v1/host/web-1/endpoint/eth0", r#"{"labels": {"role": "web"}}"#);
//! let policy = (
//!     "/calico/v1/policy/GlobalNetworkPolicy//web",
//!     r#"{"selector": "role == 'web'", "inbound_rules": [{"action": "deny", "src_selector": "has(banned)"}]}"#,
//! );
//! let mut index = Index::new([]);
//! assert_eq!(index.apply_difference([endpoint, policy]), []);
//! let (host, _) = index.attach("web-1", FelixNeeds::Unstated);
//! assert_eq!(index.scope(host), Some(vec![&policy, &endpoint]));
//!
//! let banned = ("/calico/v1/netset/banned", r#"{"labels": {"banned": "yes"}}"#);
//! let other = ("/calico/v1/netset/other", "{}");
//! let runs = index.apply([banned, other]);
//! assert!(runs[0].hosts.contains(host));
//! assert_eq!(runs[0].steps, [ScopeChange::Add(banned)]);
//! ```
//!
//! # What a host needs
//!
//! | Keys | Which hosts need them |
//! |---|---|
//! | The ready flag, global settings, pools, tiers, the default BGP configuration, keys of an unknown shape, and the keys that the caller names | All hosts. |
//! | Nodes, and the addresses from which they tunnel | Hosts whose firewall has those, by the pools, the settings and what their clients say in [`FelixNeeds`]. |
//! | A host's settings and HostEndpoints | That host. |
//! | A policy | Hosts with a HostEndpoint that it selects, or all hosts if it is global and has the hint `AssumeNeededOnEveryNode`. |
//! | The rules of a profile | Hosts with a HostEndpoint that names the profile. |
//! | HostEndpoints, pods and network sets | Hosts that need a rule which selects them, or which names one of their ports. |
//! | An endpoint slice | Hosts that need a rule which names its Service. |
//! | The labels of a profile | Hosts that need an endpoint or a network set which names the profile. |
//! | [Unneeded](serval_calico::Key::is_unneeded) keys | No host. |
//!
//! A host that has the name of a Node needs everything. A pod that gives a host's name as its node is like any other
//! pod.
//!
//! # Order
//!
//! Felix may program the firewall after any update. So the [`SharedChanges`]s of a change come in three phases:
//!
//! 1. Unchanged keys that enter the scope, by rising [`Rank`](serval_calico::Rank). None has an effect yet.
//! 2. The keys that changed upstream: new and updated ones by rising rank, and then deletions by falling rank.
//! 3. Unchanged keys that leave the scope, by falling rank. None has an effect any more.
//!
//! Felix queues updates, and a deletion takes the place of a waiting update of the same key. It can thereby overtake
//! the change that made it safe. So a policy that a host's labels no longer call for, and the members that its rules no
//! longer select, *linger*: they stay in the scope, and up to date, until the second [`Index::release`] from then. A
//! key that is deleted upstream, and an endpoint that ceases to match a selector, leave at once.
//!
//! Two indexes of the same keys give a host the same scope, except for what lingers and for [`Fallback::TooMuchWork`].
//!
//! # Design
//!
//! An endpoint's labels and a policy's selector are read when they arrive, and a policy's rules only once it applies to an
//! attached host. The index then keeps *groups*, each with a bitmap of its keys and a bitmap of
//! the hosts that hold it. There is a group for each policy and profile that applies to an attached host, and one for
//! each distinct selector, port name and Service in their rules. A policy with hundreds of those has them bundled in a
//! few groups. A scope is the union of the groups that a host holds,
//! and the host's own keys. No scope is stored, so 10,000 different scopes copy nothing.
//!
//! Keys and selectors are both filed by label. A changed pod is tried only against the selectors that are filed under
//! one of its labels, and a new selector only on the pods that have the rarest label that it requires. A selector that
//! requires no label, such as `!has(a)`, is tried on all. If only labels change, only the selectors that test those are
//! tried.
//!
//! A namespaced policy is filed under its namespace's label alone, if [its selector requires
//! that](serval_calico::namespace). Until an attached host has the label, the policy costs one pass over its bytes, and no
//! limit or fallback applies to it.
//!
//! During a change, a journal notes the earlier groups of each key that moves, and the earlier holders of each group.
//! Keys with the same groups before and after go to the same hosts, so those hosts are worked out once, from the
//! bitmaps.
//!
//! # Limits
//!
//! [`serval_calico`] bounds the length of a value whose rules are read and the size of a selector, [`limits`] the work of
//! all selectors, and [`Index::limit_selector_bytes`] their memory. The caller must bound the number of keys and of hosts.
//! [`Counts`] has an estimate of the memory.
//!
//! A change to a key takes time in proportion to its length, and to the selectors that it is tried against or is in. A
//! change to a profile's label that a selector tests takes that time for each of its endpoints. A change that moves a
//! large part of the cluster into a scope takes time in proportion to that part. So the index belongs on a thread of its
//! own.
//!
//! A scope gives the firewall that the whole stream would give, with these exceptions:
//!
//! - Felix's flow logs lack the names of peers that are outside the scope, and its metrics count only what is inside.
//! - Features that read unneeded keys, such as the BPF dataplane and WireGuard, do not work on a scope.
//! - Felix does not program a namespaced policy ahead of its use, as its hint may ask.
//! - A staged policy whose selector breaks out of its namespace makes no IP sets on the hosts outside that namespace.
//! - Felix programs chains for a pod that claims the host as its node only from the policies that are in the scope.
//! - When one [`Index::apply_difference`] changes several keys, a host passes through mixtures of the old and the new
//!   values, as it does on the whole stream. Such a mixture may call for a key that neither the old nor the new scope has.
//!
//! The example `scale` measures the index with 250,000 pods, 10,000 policies and 10,000 hosts, and under odd loads.

mod fallback;
mod felix;
mod index;
pub mod limits;
mod meaning;
mod needs;
mod nodes;
mod recipients;

pub use fallback::Fallback;
pub use felix::FelixNeeds;
pub use index::{
    Index,
    listing::{Class, Counts, ScopePart},
    run::{HostId, HostSet, KeyValue, ScopeChange, SharedChanges},
};
