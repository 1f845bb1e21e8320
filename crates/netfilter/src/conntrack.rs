//! The kernel's table of tracked connections, over netlink.

use std::{io, net::SocketAddr, ops::ControlFlow};

use rustix::net::netlink::NETFILTER;
use serval_calico::Protocol;
use serval_flows::TrackingId;

use crate::{
    bytes::{address_at, octets, port_at},
    netlink::{Attributes, Netlink, NewAttributes, attributes},
    nft::message::{ANY_FAMILY, IPV4, IPV6, header, open, request},
    writing::{rule::ConnectionStatus, unless_absent},
};

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_STATE: u16 = 4;
const ID: u16 = 12;
const MASTER: u16 = 14;
const ZONE: u16 = 18;
/// In a tuple, for a zone that holds in one direction alone.
const TUPLE_ZONE: u16 = 3;
pub const TCP_ESTABLISHED: u8 = 3;
/// The last state in which one end can still send data.
pub const TCP_CLOSE_WAIT: u8 = 5;
/// The kernel sets this flag if it does not know a connection's windows.
const TCP_LIBERAL: u8 = 8;

/// One direction of a connection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TrackedTuple {
    pub protocol: Protocol,
    /// For ICMP, the port is the identifier.
    pub from: SocketAddr,
    /// For ICMP, the port is the type and the code.
    pub to: SocketAddr,
}

#[derive(Debug, Clone, Copy)]
pub struct TrackedEntry {
    pub original: TrackedTuple,
    pub reply: TrackedTuple,
    /// The original direction of the connection that a helper has related it to.
    pub master: Option<TrackedTuple>,
    pub id: TrackingId,
    status: u32,
    pub tcp_state: Option<u8>,
    /// Tracking began in the middle of it, so the kernel took whichever end spoke first for its source.
    pub is_picked_up: bool,
}

/// That of the identifier. The type and the code have the next two.
fn icmp_attribute(protocol: Protocol) -> u16 {
    if protocol == Protocol::ICMP { 4 } else { 7 }
}

impl TrackedTuple {
    fn parse(tuple: Attributes, ipv6: bool) -> Option<Self> {
        let (addresses, transport) = (tuple.nested(1), tuple.nested(2));
        let address = |kind: u16| address_at(addresses.get(if ipv6 { kind + 2 } else { kind })?, 0, ipv6);
        let byte = |kind| transport.get(kind)?.first().copied();
        let port = |kind| port_at(transport.nested(kind).0, 0).unwrap_or(0);
        let protocol = Protocol(byte(1)?);
        let icmp = icmp_attribute(protocol);
        let (from, to) = match protocol.is_icmp() {
            true => (port(icmp), u16::from_be_bytes([byte(icmp + 1)?, byte(icmp + 2)?])),
            false => (port(2), port(3)),
        };
        Some(Self { protocol, from: (address(1)?, from).into(), to: (address(2)?, to).into() })
    }

    /// The body of a request for the entry that has it, in either direction.
    fn request(&self, zone: u16) -> NewAttributes {
        let (family, first) = if self.to.is_ipv6() { (IPV6, 3) } else { (IPV4, 1) };
        let addresses = attributes().bytes(first, &octets(self.from.ip())).bytes(first + 1, &octets(self.to.ip()));
        let [from, to] = [self.from, self.to].map(|end| end.port().to_be_bytes());
        let (transport, icmp) = (attributes().bytes(1, &[self.protocol.0]), icmp_attribute(self.protocol));
        let transport = match self.protocol.is_icmp() {
            true => transport.bytes(icmp, &from).bytes(icmp + 1, &to[..1]).bytes(icmp + 2, &to[1..]),
            false => transport.bytes(2, &from).bytes(3, &to),
        };
        let body = header(family).nested(ORIGINAL, attributes().nested(1, addresses).nested(2, transport));
        // A kernel that has no zones refuses any.
        if zone == 0 { body } else { body.bytes(ZONE, &zone.to_be_bytes()) }
    }
}

impl TrackedEntry {
    fn parse(message: &[u8]) -> Option<Self> {
        let (family, attributes) = open(message).ok()?;
        // One pass is several times as fast as a search for each.
        let mut found = [Attributes::default(); ZONE as usize + 1];
        for (kind, value) in attributes.iter().filter(|(kind, _)| *kind <= ZONE) {
            found[usize::from(kind)] = Attributes(value);
        }
        let get = |kind: u16| found[usize::from(kind)];
        let tuple = |kind| TrackedTuple::parse(get(kind), family == IPV6);
        let number = |kind| get(kind).0.first_chunk().copied().map(u32::from_be_bytes);
        let zone = port_at(get(ZONE).0, 0).or_else(|| port_at(get(ORIGINAL).get(TUPLE_ZONE)?, 0));
        let tcp = get(PROTOCOL_STATE).nested(1);
        Some(Self {
            original: tuple(ORIGINAL)?,
            reply: tuple(REPLY)?,
            master: tuple(MASTER),
            id: TrackingId { zone: zone.unwrap_or(0), id: number(ID)? },
            status: number(STATUS)?,
            tcp_state: tcp.nested(1).0.first().copied(),
            is_picked_up: tcp.nested(4).0.first().is_some_and(|flags| flags & TCP_LIBERAL != 0),
        })
    }

    pub fn has(&self, status: ConnectionStatus) -> bool {
        self.status & status as u32 != 0
    }

    /// Where a NAT rule sent it.
    pub fn translated(&self) -> Option<SocketAddr> {
        let port = if self.reply.protocol.has_ports() { self.reply.from.port() } else { 0 };
        self.has(ConnectionStatus::DestinationNat).then(|| SocketAddr::new(self.reply.from.ip(), port))
    }
}

/// Shows `each` the entries of all zones, until it breaks. They come in the order of a hash.
pub fn visit(mut each: impl FnMut(TrackedEntry) -> ControlFlow<()>) -> io::Result<()> {
    Netlink::new(Some(NETFILTER)).visit(GET, &request(ANY_FAMILY, &[]), |message| {
        TrackedEntry::parse(message).map_or(ControlFlow::Continue(()), &mut each)
    })
}

/// The entry that has `tuple` in either direction.
pub fn find(netlink: &mut Netlink, tuple: TrackedTuple, zone: u16) -> io::Result<Option<TrackedEntry>> {
    Ok(unless_absent(netlink.get(GET, &tuple.request(zone).0))?.and_then(|message| TrackedEntry::parse(&message)))
}

/// Deletes entries, by their original direction. Says of each whether it was still there.
pub fn delete(netlink: &mut Netlink, entries: &[(TrackedTuple, TrackingId)]) -> io::Result<Vec<bool>> {
    let bodies = Vec::from_iter(entries.iter().map(|(tuple, id)| tuple.request(id.zone).number(ID, id.id).0));
    let answers = netlink.ask_each(DELETE, &bodies)?;
    answers.into_iter().map(|answer| Ok(unless_absent(answer)?.is_some())).collect()
}
