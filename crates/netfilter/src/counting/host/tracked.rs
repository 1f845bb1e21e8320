//! The connections that the kernel tracks.

use std::{net::SocketAddr, ops::ControlFlow};

use rustix::net::netlink::NETFILTER;
use serval_calico::Protocol;

use crate::{
    bytes::{address_at, port_at},
    counting::key::CountedKey,
    netlink::{Attributes, Netlink},
    nft::message::{ANY_FAMILY, IPV6, open, request},
};

const GET_CONNECTIONS: u16 = 0x101;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_STATE: u16 = 4;
const SEEN_REPLY: u32 = 2;
const ASSURED: u32 = 4;
const DESTINATION_NAT: u32 = 32;
const TCP_ESTABLISHED: u8 = 3;

#[derive(Debug, Clone, Copy)]
pub struct TrackedConnection {
    pub key: CountedKey,
    pub source_port: u16,
    pub translated: Option<SocketAddr>,
    pub is_answered: bool,
    /// For TCP the handshake was completed, and for another protocol packets have gone both ways for a while.
    pub is_assured: bool,
    /// It is of TCP, and has not begun to close.
    pub is_established: bool,
}

/// One direction of a connection, and its source port.
fn tuple(tuple: Attributes, ipv6: bool) -> Option<(CountedKey, u16)> {
    let address = |kind: u16| address_at(tuple.nested(1).get(if ipv6 { kind + 2 } else { kind })?, 0, ipv6);
    let byte = |kind| tuple.nested(2).get(kind)?.first().copied();
    let port = |kind| port_at(tuple.nested(2).get(kind)?, 0);
    let protocol = Protocol(byte(1)?);
    let (source_port, port) = match protocol {
        Protocol::ICMP => (0, u16::from_be_bytes([byte(5)?, byte(6)?])),
        Protocol::ICMPV6 => (0, u16::from_be_bytes([byte(8)?, byte(9)?])),
        _ if protocol.has_ports() => (port(2)?, port(3)?),
        _ => (0, 0),
    };
    Some((CountedKey { from: address(1)?, to: address(2)?, protocol, port }, source_port))
}

fn parse(message: &[u8]) -> Option<TrackedConnection> {
    let (family, attributes) = open(message).ok()?;
    let (key, source_port) = tuple(attributes.nested(ORIGINAL), family == IPV6)?;
    let status = attributes.number(STATUS)?;
    let reply = if status & DESTINATION_NAT != 0 { tuple(attributes.nested(REPLY), family == IPV6) } else { None };
    Some(TrackedConnection {
        key,
        source_port,
        translated: reply.map(|(reply, port)| SocketAddr::new(reply.from, port)),
        is_answered: status & SEEN_REPLY != 0,
        is_assured: status & ASSURED != 0,
        is_established: attributes.nested(PROTOCOL_STATE).nested(1).get(1) == Some(&[TCP_ESTABLISHED]),
    })
}

/// Shows `each` up to `most` connections, and returns their number. They come in the order of a hash, so the first ones
/// are a fair sample. A kernel that does not list them has none to show.
pub fn visit(most: usize, mut each: impl FnMut(TrackedConnection)) -> usize {
    let mut count = 0;
    let _ = Netlink::new(Some(NETFILTER)).visit(GET_CONNECTIONS, &request(ANY_FAMILY, &[]), |message| {
        if let Some(connection) = parse(message) {
            each(connection);
        }
        count += 1;
        if count < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    count
}
