//! The host's TCP and UDP sockets.

use std::{
    fs,
    net::SocketAddr,
    ops::{ControlFlow, RangeInclusive},
};

use rustix::net::netlink::SOCK_DIAG;
use serval_calico::Protocol;

use super::owners::SocketOwner;
use crate::{
    bytes::{address_at, array, port_at, u32_at},
    netlink::{Attributes, Netlink},
    nft::message::{IPV4, IPV6},
};

const BY_FAMILY: u16 = 20;
/// The sizes of `struct inet_diag_sockid` and `struct inet_diag_msg`.
const ID_BYTES: usize = 48;
const HEADER: usize = 72;
const IPV6_ONLY: u16 = 11;
const CGROUP: u16 = 21;

/// The kernel gives UDP sockets TCP's states too.
#[derive(Debug, Clone, Copy)]
pub enum SocketState {
    Connected = 1,
    Connecting = 2,
    Unconnected = 7,
    Listening = 10,
}

#[derive(Debug, Clone, Copy)]
pub struct HostSocket {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub is_ipv6_only: bool,
    pub owner: SocketOwner,
}

fn parse(message: &[u8]) -> Option<HostSocket> {
    let ([family, ..], rest) = message.split_first_chunk::<HEADER>()?;
    let end = |port, address| {
        Some(SocketAddr::new(address_at(message, address, *family == IPV6)?.to_canonical(), port_at(message, port)?))
    };
    let cgroup = Attributes(rest).get(CGROUP).and_then(|id| array(id, 0)).map(u64::from_ne_bytes);
    // A connection that no program has accepted yet has no file, and so no user.
    let user = u32_at(message, 64).filter(|_| u32_at(message, 68) != Some(0));
    Some(HostSocket {
        local: end(4, 8)?,
        peer: end(6, 24)?,
        is_ipv6_only: Attributes(rest).get(IPV6_ONLY) == Some(&[1]),
        owner: SocketOwner { user, cgroup },
    })
}

/// Shows `each` the sockets in these states. A kernel that does not list a protocol's sockets has none to show.
pub fn visit(protocol: Protocol, states: &[SocketState], mut each: impl FnMut(HostSocket)) {
    let states: u32 = states.iter().map(|state| 1 << *state as u32).sum();
    let mut netlink = Netlink::new(Some(SOCK_DIAG));
    for family in [IPV4, IPV6] {
        let request = [&[family, protocol.0, 0, 0][..], &states.to_ne_bytes(), &[0; ID_BYTES]].concat();
        let _ = netlink.visit(BY_FAMILY, &request, |message| {
            if let Some(socket) = parse(message) {
                each(socket);
            }
            ControlFlow::Continue(())
        });
    }
}

/// The ports that the kernel gives to a socket that asks for none.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let setting = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    match Vec::from_iter(setting.split_whitespace().filter_map(|port| port.parse().ok()))[..] {
        [first, last] => first..=last,
        _ => 32768..=60999,
    }
}
