//! The connections that the kernel tracks.

use std::{collections::HashMap, fs, net::SocketAddr, ops::ControlFlow};

use rustix::net::netlink::NETFILTER;
use serval_calico::Protocol;

use crate::{
    bytes::{address_at, port_at},
    counting::{
        key::{CountedKey, SummaryKind},
        table::ConnectionStatus,
    },
    netlink::{Attributes, Netlink},
    nft::message::{ANY_FAMILY, IPV6, open, request},
};

const GET_CONNECTIONS: u16 = 0x101;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOCOL_STATE: u16 = 4;
const TCP_ESTABLISHED: u8 = 3;
/// The kernel sets this flag if it does not know a connection's windows.
const TCP_LIBERAL: u8 = 8;
/// To list this many takes under 10 ms.
pub const SAMPLE: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub struct TrackedConnection {
    pub key: CountedKey,
    pub source_port: u16,
    pub translated: Option<SocketAddr>,
    pub is_answered: bool,

    pub is_assured: bool,
    /// It is of TCP, and has not begun to close.
    pub is_established: bool,
    /// Tracking began in the middle of it, so the kernel took whichever end spoke first for its source.
    pub is_picked_up: bool,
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
    let has = |wanted: ConnectionStatus| status & wanted as u32 != 0;
    let reply = tuple(attributes.nested(REPLY), family == IPV6).filter(|_| has(ConnectionStatus::DestinationNat));
    let tcp = attributes.nested(PROTOCOL_STATE).nested(1);
    Some(TrackedConnection {
        key,
        source_port,
        translated: reply.map(|(reply, port)| SocketAddr::new(reply.from, port)),
        is_answered: has(ConnectionStatus::SeenReply),
        is_assured: has(ConnectionStatus::Assured),
        is_established: tcp.get(1) == Some(&[TCP_ESTABLISHED]),
        is_picked_up: tcp.nested(4).0.first().is_some_and(|flags| flags & TCP_LIBERAL != 0),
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

/// About how many answered connections the kernel remembers of each key, or of each summary's. It remembers one for a while
/// after its end.
pub fn answers(keys: impl Iterator<Item = CountedKey>) -> HashMap<CountedKey, u32> {
    let mut answers: HashMap<_, u32> = keys.map(|key| (key, 0)).collect();
    if answers.is_empty() {
        return answers;
    }
    let listed = visit(SAMPLE, |TrackedConnection { key, is_answered, is_assured, .. }| {
        // SCTP's refusal is a reply too.
        if is_assured || is_answered && key.protocol != Protocol::SCTP {
            let summaries = SummaryKind::in_order(key.protocol.has_ports()).iter().map(|kind| key.summary(*kind));
            for key in summaries.chain([key]) {
                answers.entry(key).and_modify(|count| *count += 1);
            }
        }
    });
    if listed == SAMPLE {
        let all = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count").unwrap_or_default();
        let scale = all.trim().parse::<u32>().unwrap_or(0).div_ceil(SAMPLE as u32).max(1);
        answers.values_mut().for_each(|count| *count *= scale);
    }
    answers
}
