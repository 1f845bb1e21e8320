//! What a client says of its Felix.

/// What a Felix needs because of its local settings, which the stream does not show. Each variant gets all that the one
/// before it gets.
///
/// "The Nodes" are the Node resources, and the addresses from which nodes tunnel.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FelixNeeds {
    /// `IpInIpEnabled` and `VXLANEnabled` are `false` on the host, and `NATOutgoingExclusions` is not set there. It gets
    /// the Nodes only for an IPv6 pool with VXLAN, which has no switch, or if the cluster sets
    /// `NATOutgoingExclusions=IPPoolsAndHostIPs` for it.
    TunnelsOff,
    /// None of those three is set on the host. It also gets the Nodes for any pool with IPIP or VXLAN, or if the cluster
    /// sets one of the two switches to `true` for it.
    #[default]
    Unstated,
    /// It gets the Nodes, whatever the cluster's pools and settings are.
    Nodes,
    /// It gets every key, as the BPF dataplane and WireGuard need.
    Everything,
}
