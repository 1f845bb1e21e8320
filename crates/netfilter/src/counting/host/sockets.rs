//! The host's TCP and UDP sockets.

use std::{
    fs, io,
    net::SocketAddr,
    ops::{ControlFlow, RangeInclusive},
};

use rustix::net::netlink::SOCK_DIAG;
use serval_calico::Protocol;

use super::owners::SocketOwner;
use crate::{
    bytes::{address_at, array, octets, port_at, u32_at},
    netlink::{Attributes, Netlink},
    nft::message::{IPV4, IPV6},
};

const BY_FAMILY: u16 = 20;
const DESTROY: u16 = 21;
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
    pub inode: u64,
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
        inode: u32_at(message, 68)?.into(),
    })
}

fn request(family: u8, protocol: Protocol, states: u32, id: &[u8]) -> Vec<u8> {
    [&[family, protocol.0, 0, 0][..], &states.to_ne_bytes(), id].concat()
}

/// Shows `each` the sockets in these states. A kernel that does not list a protocol's sockets has none to show.
pub fn visit(protocol: Protocol, states: &[SocketState], mut each: impl FnMut(HostSocket)) {
    let states: u32 = states.iter().map(|state| 1 << *state as u32).sum();
    let mut netlink = Netlink::new(Some(SOCK_DIAG));
    for family in [IPV4, IPV6] {
        let _ = netlink.visit(BY_FAMILY, &request(family, protocol, states, &[0; ID_BYTES]), |message| {
            if let Some(socket) = parse(message) {
                each(socket);
            }
            ControlFlow::Continue(())
        });
    }
}

/// For each local end and its peer, the request that names just their TCP socket. One that is bound to an interface is not found.
pub fn find_each(netlink: &mut Netlink, ends: &[(SocketAddr, SocketAddr)]) -> io::Result<Vec<Option<Vec<u8>>>> {
    let by_ends = |(local, peer): &(SocketAddr, SocketAddr)| {
        let mut id = [local.port().to_be_bytes(), peer.port().to_be_bytes()].concat();
        for (end, until) in [(local, 20), (peer, 40)] {
            id.extend(octets(end.ip()));
            id.resize(until, 0);
        }
        // It stands for any cookie.
        id.resize(ID_BYTES, 0xff);
        request(if local.is_ipv6() { IPV6 } else { IPV4 }, Protocol::TCP, u32::MAX, &id)
    };
    let answers = netlink.ask_each(BY_FAMILY, &Vec::from_iter(ends.iter().map(by_ends)))?;
    let named = |(answer, ends): (io::Result<Vec<u8>>, &(SocketAddr, SocketAddr))| {
        let message = answer.ok()?;
        // Where the connection has no socket, the kernel answers with the one that listens on its port.
        parse(&message).filter(|socket| (socket.local, socket.peer) == *ends)?;
        Some(request(message[0], Protocol::TCP, u32::MAX, &message[4..][..ID_BYTES]))
    };
    Ok(answers.into_iter().zip(ends).map(named).collect())
}

/// Aborts the TCP socket of each local end and its peer, and resets the peer. Says of each whether that was done, which takes a
/// kernel with `CONFIG_INET_DIAG_DESTROY`.
pub fn abort_each(netlink: &mut Netlink, ends: &[(SocketAddr, SocketAddr)]) -> io::Result<Vec<bool>> {
    let found = find_each(netlink, ends)?;
    let mut answers = netlink.ask_each(DESTROY, &Vec::from_iter(found.iter().flatten().cloned()))?.into_iter();
    Ok(found.iter().map(|socket| socket.is_some() && matches!(answers.next(), Some(Ok(_)))).collect())
}

/// The ports that the kernel gives to a socket that asks for none.
pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let setting = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    match Vec::from_iter(setting.split_whitespace().filter_map(|port| port.parse().ok()))[..] {
        [first, last] => first..=last,
        _ => 32768..=60999,
    }
}
