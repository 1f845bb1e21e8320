//! The sockets that wait for connections.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use serval_calico::Protocol;
use serval_flows::ListeningPort;

use super::{
    owners::{OwnerNames, SocketOwner},
    routing::network_file,
    sockets::{self, HostSocket, SocketState},
};

/// For TCP, for UDP, and for UDP on ephemeral ports. Further ones are left out.
const MAX_LISTENERS: usize = 4096;
/// Each with its type and code.
const ECHO_REQUESTS: [(Protocol, u16); 2] = [(Protocol::ICMP, 0x0800), (Protocol::ICMPV6, 0x8000)];

#[derive(Debug)]
struct ListeningSocket {
    socket: HostSocket,
    /// A UDP client's socket looks like a server's. On an ephemeral port, it is taken for a client's until a connection
    /// comes to it.
    is_server: bool,
}

#[derive(Debug, Default)]
pub struct HostListeners {
    sockets: BTreeMap<(Protocol, SocketAddr), ListeningSocket>,
    /// The protocols that raw sockets receive, such as VRRP.
    raw: HashSet<Protocol>,
}

impl HostListeners {
    pub fn refresh(&mut self) {
        let former = std::mem::take(&mut self.sockets);
        let ephemeral = sockets::ephemeral_ports();
        for (protocol, state) in [(Protocol::TCP, SocketState::Listening), (Protocol::UDP, SocketState::Unconnected)] {
            let mut counts = [0; 2];
            sockets::visit(protocol, &[state], |socket| {
                let place = (protocol, socket.local);
                let is_server = protocol == Protocol::TCP
                    || !ephemeral.contains(&socket.local.port())
                    || former.get(&place).is_some_and(|former| former.is_server);
                let count = &mut counts[usize::from(is_server)];
                if *count < MAX_LISTENERS && self.sockets.insert(place, ListeningSocket { socket, is_server }).is_none()
                {
                    *count += 1;
                }
            });
        }
        let protocol = |line: &str| u8::from_str_radix(line.split_whitespace().nth(1)?.split_once(':')?.1, 16).ok();
        self.raw = (network_file("raw") + &network_file("raw6")).lines().filter_map(protocol).map(Protocol).collect();
    }

    fn find(&self, protocol: Protocol, to: SocketAddr) -> Option<&ListeningSocket> {
        let at = |address: IpAddr| self.sockets.get(&(protocol, SocketAddr::new(address, to.port())));
        at(to.ip())
            .or_else(|| at(Ipv4Addr::UNSPECIFIED.into()).filter(|_| to.is_ipv4()))
            .or_else(|| at(Ipv6Addr::UNSPECIFIED.into()).filter(|it| to.is_ipv6() || !it.socket.is_ipv6_only))
    }

    /// The owner of the socket that gets a connection to this address.
    pub fn owner(&self, protocol: Protocol, to: SocketAddr) -> Option<SocketOwner> {
        self.find(protocol, to).map(|listener| listener.socket.owner)
    }

    /// Whether a socket or the kernel waits for this connection, although it may never answer.
    pub fn takes_up(&self, protocol: Protocol, to: SocketAddr) -> bool {
        match protocol {
            Protocol::TCP | Protocol::UDP => self.find(protocol, to).is_some(),
            Protocol::ICMP | Protocol::ICMPV6 => ECHO_REQUESTS.contains(&(protocol, to.port())),
            _ => self.raw.contains(&protocol),
        }
    }

    /// Whether this address has a socket that is taken for a client's.
    pub fn is_client(&self, protocol: Protocol, to: SocketAddr) -> bool {
        self.find(protocol, to).is_some_and(|listener| !listener.is_server)
    }

    /// A connection has come to this address.
    pub fn note_connection(&mut self, protocol: Protocol, to: SocketAddr) {
        if let Some(local) = self.find(protocol, to).map(|listener| listener.socket.local) {
            self.sockets.entry((protocol, local)).and_modify(|listener| listener.is_server = true);
        }
    }

    pub fn ports(&self, names: &mut OwnerNames) -> Vec<ListeningPort> {
        let servers = self.sockets.iter().filter(|(_, listener)| listener.is_server);
        Vec::from_iter(servers.map(|(&(protocol, local), listener)| ListeningPort {
            protocol,
            address: local.ip(),
            port: local.port(),
            owner: names.name(listener.socket.owner),
        }))
    }
}
