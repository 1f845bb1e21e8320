//! Tiers, IP pools, and what every cluster has.

use ipnet::IpNet;
use serde_json::json;

use super::{
    endpoint::{LabelMap, profile},
    json::{StreamEntry, number},
};
use crate::{CalicoVersion, KeyFormat, key};

/// A tier without an order has that of the default tier.
pub fn tier(name: &str, order: Option<f64>, passes: bool) -> StreamEntry {
    let value = json!({"order": number(order.unwrap_or(1e6)), "defaultAction": if passes { "Pass" } else { "Deny" }});
    (key::tier(name), value.to_string())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encapsulation {
    Never,
    Always,
    CrossSubnet,
}

#[derive(Debug)]
pub struct PoolSpec<'a> {
    pub cidr: IpNet,
    pub ipip: Encapsulation,
    pub vxlan: Encapsulation,
    pub nat_outgoing: bool,
    pub disabled: bool,
    pub disable_bgp_export: bool,
    pub assignment_mode: &'a str,
    pub allowed_uses: Vec<&'a str>,
}

impl PoolSpec<'_> {
    pub fn entry(&self, format: KeyFormat) -> StreamEntry {
        let mode = |mode: Encapsulation| ["", "always", "cross-subnet"][mode as usize];
        let mut pool = json!({
            "cidr": self.cidr,
            "ipip": if self.ipip == Encapsulation::Never { "" } else { "tunl0" },
            "ipip_mode": mode(self.ipip),
            "vxlan_mode": mode(self.vxlan),
            "masquerade": self.nat_outgoing,
            "ipam": !self.disabled,
            "disabled": self.disabled,
            "disableBGPExport": self.disable_bgp_export,
            "assignment_mode": self.assignment_mode,
        });
        if format == KeyFormat::Modern && !self.allowed_uses.is_empty() {
            pool["allowed_uses"] = json!(self.allowed_uses);
        }
        (key::pool(self.cidr), pool.to_string())
    }
}

/// The keys that bear on a verdict, in a cluster to which nobody has added an object.
pub fn empty_cluster(version: CalicoVersion) -> Vec<StreamEntry> {
    let mut entries = profile("projectcalico-default-allow", LabelMap::new(), true);
    entries.extend(version.tiers().map(|(name, order, passes)| tier(name, Some(order), passes)));
    entries.extend([version.setting(), (String::from_utf8_lossy(key::READY).into(), "true".into())]);
    entries
}
