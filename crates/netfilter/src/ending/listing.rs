//! Lists the host's connections, each with what is known of who opened it.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    io,
    net::{IpAddr, SocketAddr},
    ops::ControlFlow,
};

use ipnet::IpNet;
use rustix::net::netlink::{NETFILTER, SOCK_DIAG};
use serval_calico::Protocol;
use serval_flows::{ConnectionFilter, ConnectionStart, FirstPacket, FlowDirection, LiveConnection, is_client_port};

use crate::{
    conntrack::{self, TCP_CLOSE_WAIT, TCP_ESTABLISHED, TrackedEntry, TrackedTuple},
    counting::{
        host::{
            listeners::HostListeners,
            routing::HostRouting,
            sockets::{self, SocketState},
        },
        key::CountedKey,
    },
    netlink::Netlink,
    writing::rule::ConnectionStatus,
};

/// Their hashes take 5 MiB. Of further sockets, only those that the kernel tracks are listed.
const MAX_SOCKETS: usize = 900_000;

/// A local end and its peer.
type SocketEnds = (SocketAddr, SocketAddr);

struct ConnectionLister {
    /// Sorted, and none overlaps another.
    networks: Option<Vec<IpNet>>,
    routing: HostRouting,
    listeners: HostListeners,
    spared: HashSet<SocketEnds>,
    /// Hashes of the TCP sockets for which no entry has turned up.
    untracked: HashSet<u32>,
    hasher: RandomState,
    /// Whether some socket has an address that the host has not, as those of a transparent proxy do.
    has_foreign_sockets: bool,
    /// Whether one of those is connected to the host itself.
    has_inner_clients: bool,
    conntrack: Netlink,
    sockets: Netlink,
}

/// Shows `each` the connections of this thread's network namespace, until it breaks: those that the kernel tracks, and the TCP
/// sockets that have been idle since before that. It leaves out those of the host to itself. It takes `CAP_NET_ADMIN`.
pub fn list_connections(
    filter: &ConnectionFilter,
    mut each: impl FnMut(LiveConnection) -> ControlFlow<()>,
) -> io::Result<()> {
    let mut lister = ConnectionLister::new(filter)?;
    let mut progress = ControlFlow::Continue(());
    conntrack::visit(|entry| {
        progress = lister.of_entry(&entry).map_or(progress, &mut each);
        progress
    })?;
    if !lister.untracked.is_empty() {
        sockets::visit(Protocol::TCP, &[SocketState::Connected], |socket| {
            if progress.is_continue() {
                progress = lister.of_socket((socket.local, socket.peer)).map_or(progress, &mut each);
            }
        });
    }
    Ok(())
}

impl ConnectionLister {
    fn new(filter: &ConnectionFilter) -> io::Result<Self> {
        let mut networks = filter.networks.as_ref().map(IpNet::aggregate);
        networks.iter_mut().for_each(|networks| networks.sort());
        let mut lister = Self {
            networks,
            routing: HostRouting::default(),
            listeners: HostListeners::default(),
            spared: HashSet::new(),
            untracked: HashSet::new(),
            hasher: RandomState::new(),
            has_foreign_sockets: false,
            has_inner_clients: false,
            conntrack: Netlink::new(Some(NETFILTER)),
            sockets: Netlink::new(Some(SOCK_DIAG)),
        };
        lister.routing.refresh()?;
        lister.listeners.refresh();
        sockets::visit(Protocol::TCP, &[SocketState::Connected], |socket| {
            let ends = (socket.local, socket.peer);
            let is_foreign = !lister.routing.is_own(socket.local.ip());
            if lister.routing.is_own(socket.peer.ip()) {
                lister.has_inner_clients |= is_foreign;
                return;
            }
            lister.has_foreign_sockets |= is_foreign;
            if filter.spared_sockets.contains(&socket.inode) && !lister.has_listener(socket.local) {
                lister.spared.insert(ends);
            } else if lister.untracked.len() < MAX_SOCKETS && lister.wants([socket.local, socket.peer]) {
                lister.untracked.insert(lister.hash(ends));
            }
        });
        Ok(lister)
    }

    fn hash(&self, ends: SocketEnds) -> u32 {
        self.hasher.hash_one(ends) as u32
    }

    fn has_listener(&self, local: SocketAddr) -> bool {
        self.listeners.owner(Protocol::TCP, local).is_some()
    }

    fn wants<const N: usize>(&self, ends: [SocketAddr; N]) -> bool {
        let Some(networks) = &self.networks else { return true };
        let has = |address: IpAddr| {
            let before = &networks[..networks.partition_point(|network| network.network() <= address)];
            before.last().is_some_and(|network| network.contains(&address))
        };
        ends.iter().any(|end| has(end.ip()))
    }

    fn of_entry(&mut self, entry: &TrackedEntry) -> Option<LiveConnection> {
        let (original, reply) = (entry.original, entry.reply);
        if !self.wants([original.from, original.to, reply.from, reply.to]) {
            return None;
        }
        if original.protocol == Protocol::TCP {
            // Whatever NAT has done, a socket sends one of the two.
            let sent = [original, reply].map(|tuple| (tuple.from, tuple.to));
            if sent.iter().any(|ends| self.spared.contains(ends)) {
                return None;
            }
            for ends in sent {
                self.untracked.remove(&self.hash(ends));
            }
        }
        let first = self.first_packet(original, entry.translated())?;
        // Open vSwitch and tc track in zones of their own what they pass on, and the firewall never sees that.
        if first.direction == FlowDirection::Forward && entry.id.zone != 0 {
            return None;
        }
        let masqueraded = entry.has(ConnectionStatus::SourceNat).then_some(reply.to);
        let start = match entry.master {
            Some(master) => {
                let found = conntrack::find(&mut self.conntrack, master, entry.id.zone).ok()?;
                let translated = found.filter(|it| it.original == master).and_then(|it| it.translated());
                ConnectionStart::Related(self.first_packet(master, translated)?.into())
            }
            // With NAT, a connection works only if it was tracked the right way round.
            None if entry.is_picked_up && first.translated.or(masqueraded).is_none() => self.guess_start(&first),
            None => ConnectionStart::BySender,
        };
        let is_open = match entry.tcp_state {
            Some(state) => (TCP_ESTABLISHED..=TCP_CLOSE_WAIT).contains(&state),
            None => entry.has(ConnectionStatus::SeenReply),
        };
        Some(LiveConnection { first, start, masqueraded, tracked: Some(entry.id), is_open })
    }

    fn of_socket(&mut self, (local, peer): SocketEnds) -> Option<LiveConnection> {
        if !self.untracked.contains(&self.hash((local, peer))) || self.spared.contains(&(local, peer)) {
            return None;
        }
        let tuple = TrackedTuple { protocol: Protocol::TCP, from: local, to: peer };
        let first = self.first_packet(tuple, None)?;
        // It may have spoken since, or be a later socket with the same hash.
        if let Some(entry) = conntrack::find(&mut self.conntrack, tuple, 0).ok()? {
            return self.of_entry(&entry);
        }
        Some(LiveConnection { first, start: self.guess_start(&first), masqueraded: None, tracked: None, is_open: true })
    }

    /// `None` for a connection of the host to itself, and for one that the host does not route.
    fn first_packet(&mut self, tuple: TrackedTuple, translated: Option<SocketAddr>) -> Option<FirstPacket> {
        let TrackedTuple { protocol, from, to } = tuple;
        let target = translated.unwrap_or(to);
        let key = CountedKey { from: from.ip(), to: target.ip(), protocol, port: target.port() };
        let mut direction = self.routing.direction(&key, None)?;
        if from.ip() == to.ip() && translated.is_none()
            || direction == FlowDirection::Out && self.routing.is_local(target.ip())
        {
            return None;
        }
        let may_mislead = self.has_inner_clients || self.has_foreign_sockets && direction == FlowDirection::Forward;
        if may_mislead && protocol == Protocol::TCP {
            direction = match sockets::find_each(&mut self.sockets, &[(target, from), (from, to)]).ok()?[..] {
                [Some(_), Some(_)] => return None,
                [Some(_), _] => FlowDirection::In,
                [_, Some(_)] => FlowDirection::Out,
                _ => direction,
            };
        }
        let is_routed = direction != FlowDirection::Forward || self.routing.would_deliver(direction, target.ip());
        let peers = [(from, FlowDirection::Out), (target, FlowDirection::In)];
        let detour = peers
            .iter()
            .filter(|(_, own_if)| direction != *own_if)
            .find_map(|(peer, _)| self.routing.detour(peer.ip()));
        is_routed.then_some(FirstPacket { direction, protocol, from, to, translated, detour })
    }

    /// For a connection of TCP whose handshake the kernel has missed.
    fn guess_start(&self, first: &FirstPacket) -> ConnectionStart {
        let (local, peer) = match first.direction {
            FlowDirection::In => (first.to, first.from),
            FlowDirection::Out => (first.from, first.to),
            FlowDirection::Forward => return ConnectionStart::Unknown,
        };
        let direction = match () {
            () if self.has_listener(local) && local.port() != peer.port() => FlowDirection::In,
            () if is_client_port(local.port()) && !is_client_port(peer.port()) => FlowDirection::Out,
            () => return ConnectionStart::Unknown,
        };
        if direction == first.direction { ConnectionStart::BySender } else { ConnectionStart::ByReceiver }
    }
}
