//! A rule on a host that sends arriving connections to another address or port, as for a container's published port.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// It covers at least all that the kernel's rule matches: a condition that is not understood is left out.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Translation {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ipv6: bool,
    /// An IP protocol's number. `None` is any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<u8>,
    /// The address that a connection is made to. `None` is any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// The first and the last port that a connection is made to. `None` is any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ports: Option<(u16, u16)>,
    /// `None` if it is not one known address, as for a redirect to the host itself, a range or a lookup in a map.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_address: Option<IpAddr>,
    /// The first and the last port that a connection may be sent to. `None` if the port stays as it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_ports: Option<(u16, u16)>,
}
