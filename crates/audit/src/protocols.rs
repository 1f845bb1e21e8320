//! What a person means by the name of a protocol.

use serval_calico::Protocol;
use serval_explain::exact::{ConnectionSet, ConnectionSpace};

/// As in `explain`, ICMP stands for that of either IP version, and ICMPv6 exists only in IPv6.
pub(crate) fn connections_of(space: &ConnectionSpace, protocol: Protocol) -> ConnectionSet {
    let in_version = |is_ipv6, protocol| space.protocol(protocol).intersection(&space.version(is_ipv6));
    match protocol {
        Protocol::ICMP => in_version(false, Protocol::ICMP).union(&in_version(true, Protocol::ICMPV6)),
        Protocol::ICMPV6 => in_version(true, Protocol::ICMPV6),
        _ => space.protocol(protocol),
    }
}
