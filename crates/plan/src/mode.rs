//! What differs between running the gateway and legacy mode, in which hosts reach a second Typha directly.
//!
//! The plan renders one or the other. All other code asks [`Mode`] what it may rely on.

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serval_k8s::object::Object;

use crate::names;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, JsonSchema, Serialize, Deserialize)]
pub enum Mode {
    #[default]
    Gateway,
    Legacy,
}

/// What only the gateway makes possible.
pub enum GatewayFeature {
    Groups,
    CaChange,
    Disconnection,
}

impl Mode {
    /// That of a NonClusterHost, whether or not the rest of its spec is valid.
    pub fn of(resource: &Object) -> Self {
        if resource.data["spec"]["typhaEndpoint"].as_str().is_none_or(str::is_empty) {
            Self::Gateway
        } else {
            Self::Legacy
        }
    }

    /// Without one there is no beacon and no route, and nobody knows who is connected.
    pub fn has_gateway(self) -> bool {
        self == Self::Gateway
    }

    pub fn require(self, feature: GatewayFeature) -> Result<()> {
        match feature {
            _ if self.has_gateway() => Ok(()),
            GatewayFeature::Groups => bail!("groups need the gateway, and the NonClusterHost is in legacy mode"),
            GatewayFeature::CaChange => bail!("hosts in legacy mode cannot follow a change of the CA"),
            GatewayFeature::Disconnection => bail!("in legacy mode a revoked host stays connected to Typha"),
        }
    }

    /// Why a HostEndpoint is not put on `*` unasked, where the agent cannot add the rules that spare loopback.
    pub fn objection_to_all_interfaces(self) -> Option<&'static str> {
        (self == Self::Legacy).then_some("in legacy mode, policy on '*' also filters the host's traffic to itself")
    }

    /// The name of the mode's Deployment and Service.
    pub fn workload(self) -> &'static str {
        if self.has_gateway() { names::GATEWAY } else { names::LEGACY }
    }

    pub fn default_hosts_per_replica(self) -> i32 {
        if self.has_gateway() { 5000 } else { 200 }
    }
}
