//! What a node does with the traffic of its pods, besides their own policies.

use std::{net::IpAddr, sync::Arc};

use serval_calico::{PolicyName, Protocol};

use crate::{
    ClusterPolicy, PolicyStage,
    endpoint::{LabelledEndpoint, Unreadable},
    firewall::Firewall,
    reader::PolicyReader,
};

/// IPIP and VXLAN, each with its port.
pub(crate) const TUNNELS: [(Protocol, Option<u16>); 2] = [(Protocol(4), None), (Protocol::UDP, Some(4789))];
pub(crate) const TUNNEL_PACKETS: &str = "a node drops its pods' own tunnel packets, unless its settings allow them";

impl PolicyReader<'_> {
    pub(crate) fn firewall_of_pod(&self, pod: &LabelledEndpoint) -> Result<Arc<Firewall>, Unreadable> {
        let mut policies = self.policies_of(pod)?;
        policies.retain(|policy| policy.applying.stage() == PolicyStage::Normal);
        Ok(self.firewall(pod, policies, &*self.added(None)?, &Default::default()))
    }

    /// For each HostEndpoint of a node, the first policy that applies to what it forwards. Each comes with whether it can
    /// only drop more than a pod's own policies do.
    pub(crate) fn forward_policies_of(&self, node: &str) -> Result<Vec<(PolicyName, bool)>, Unreadable> {
        let mut found = Vec::new();
        for endpoint in self.cluster.endpoints_of(node)? {
            let policies = self.policies_of(&endpoint)?;
            let first = policies.iter().find(|policy| policy.applying.value.apply_on_forward && policy.is_in_force);
            found.extend(first.map(|it| (it.applying.name.clone(), it.applying.stage() == PolicyStage::Normal)));
        }
        Ok(found)
    }
}

impl ClusterPolicy<'_> {
    /// Whether a node leaves its pods' traffic to other Nodes unmasqueraded.
    pub(crate) fn spares_nodes(&self, node: &str) -> bool {
        self.setting(node, "NATOutgoingExclusions").as_deref() == Some("IPPoolsAndHostIPs")
    }

    /// The address from which the masqueraded traffic of a node's pods arrives. `None` if it is not known.
    pub(crate) fn masquerade_address(&self, node: &str, is_ipv6: bool) -> Option<IpAddr> {
        let chosen = self.setting(node, "NATOutgoingAddress").and_then(|text| text.parse().ok());
        let mut addresses = chosen.into_iter().chain(self.node_addresses(node).into_iter().flatten());
        addresses.find(|address| address.is_ipv6() == is_ipv6)
    }
}
