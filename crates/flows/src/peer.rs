//! Who has an address, by the cluster's word and never by a host's.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FlowPeer {
    pub kind: PeerKind,
    /// A pod's, and a namespaced network set's, is `namespace/name`.
    pub name: String,
    /// The object's own.
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum PeerKind {
    Host,
    /// A Node of the cluster, from whose address its pods' masqueraded traffic comes too.
    Node,
    Pod,
    /// The narrowest one that holds the address.
    NetworkSet,
    /// An IPPool, for an address that no pod has now.
    Pool,
}

/// A host outside the cluster that has a HostEndpoint.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FleetHost {
    pub name: String,
    /// Those that all of its HostEndpoints have.
    pub labels: BTreeMap<String, String>,
    /// Those that its HostEndpoints list.
    pub addresses: Vec<IpAddr>,
}
