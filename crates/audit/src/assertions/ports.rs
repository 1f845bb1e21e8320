//! The ports and protocols of an assertion.

use std::ops::RangeInclusive;

use serval_calico::Protocol;
use serval_explain::exact::{ConnectionSet, ConnectionSpace};
use serval_objects::FileError;
use serval_traffic::port_range;

use super::field::AssertionField;
use crate::protocols::connections_of;

const FORMS: &str = "5432, 8000-8099, udp/53, udp, icmp, ping, protocol/47 or all, with ports up to 65535";

#[derive(Debug)]
pub(super) enum AssertedPorts {
    All,
    Ping,
    Protocol(Protocol),
    Range(Protocol, RangeInclusive<u16>),
}

impl AssertedPorts {
    pub fn read(field: &AssertionField<'_>) -> Result<Self, FileError> {
        let text = field.text()?;
        Self::parse(&text.to_lowercase()).ok_or_else(|| field.error(format_args!("{text:?} is not like {FORMS}")))
    }

    fn parse(text: &str) -> Option<Self> {
        let is_number = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        let range = |protocol: &str, ports| {
            let protocol =
                protocol.trim().parse().ok().filter(|it: &Protocol| it.has_ports() && !is_number(protocol))?;
            port_range(ports).ok().map(|(first, last)| Self::Range(protocol, first..=last))
        };
        match (text, text.split_once('/')) {
            ("all", _) => Some(Self::All),
            ("ping", _) => Some(Self::Ping),
            (_, Some(("protocol", number))) => number.parse().ok().map(Self::Protocol),
            // Docker and /etc/services write the port first.
            (_, Some((one, other))) => range(one, other).or_else(|| range(other, one)),
            _ if is_number(text) => range("tcp", text),
            _ => text.parse().ok().map(Self::Protocol),
        }
    }

    pub fn connections(&self, space: &ConnectionSpace) -> ConnectionSet {
        match self {
            Self::All => ConnectionSet::all(),
            Self::Ping => space.icmp(false, 8, Some(0)).union(&space.icmp(true, 128, Some(0))),
            Self::Protocol(protocol) => connections_of(space, *protocol),
            Self::Range(protocol, ports) => space.protocol(*protocol).intersection(&space.ports(ports.clone())),
        }
    }
}
