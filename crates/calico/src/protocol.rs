//! IP protocols, by Calico's names for them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// An IP protocol's number. It is read from a name or a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub struct Protocol(pub u8);

impl Protocol {
    pub const ICMP: Self = Self(1);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const ICMPV6: Self = Self(58);
    pub const SCTP: Self = Self(132);

    const NAMES: [(&str, Self); 6] = [
        ("TCP", Self::TCP),
        ("UDP", Self::UDP),
        ("SCTP", Self::SCTP),
        ("ICMP", Self::ICMP),
        ("ICMPv6", Self::ICMPV6),
        ("UDPLite", Self(136)),
    ];

    /// Whether Calico's rules can match its ports.
    pub fn has_ports(self) -> bool {
        [Self::TCP, Self::UDP, Self::SCTP].contains(&self)
    }

    pub fn is_icmp(self) -> bool {
        [Self::ICMP, Self::ICMPV6].contains(&self)
    }
}

impl FromStr for Protocol {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, protocol)| *protocol);
        let numbered = || text.parse().ok().filter(|number| *number > 0).map(Self);
        named.or_else(numbered).ok_or("expected TCP, UDP, SCTP, ICMP, ICMPv6, UDPLite, or a number from 1 to 255")
    }
}

impl TryFrom<Value> for Protocol {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Self::NAMES.iter().find(|(_, protocol)| protocol == self) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "protocol {}", self.0),
        }
    }
}
