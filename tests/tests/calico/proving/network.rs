//! One host with a published port, and a machine that has every other address. Probes go between them in batches.
//!
//! The kernel takes a packet over a veth pair within the call that sends it, and one thread plays both ends of all probes.
//! So a verdict needs no long wait, however busy the machine is.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs,
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    num::NonZeroU32,
    os::fd::OwnedFd,
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use serval_calico::Protocol;
use serval_explain::exact::SingleConnection;
use serval_tests::{
    installed::stage::Stage,
    network::{GATEWAY, Machine, sh},
    process::{Process, wait_for},
};

use crate::{
    explaining::network::{PORTS, Place},
    metal::Metal,
};

pub const HOST: Place = Place::Host(0);
/// A NAT rule sends this TCP port of the host's IPv4 addresses to the container.
pub const PUBLISHED: u16 = PORTS[2];
const CONTAINER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(172, 17, 0, 2)), PORTS[0]);
/// The agent's own connections come from here, so that those of the probes can be forgotten without them.
const AGENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 200);
/// The kernel parses the packets of these protocols, or takes their numbers for headers of IPv6.
const PARSED: [u8; 17] = [0, 1, 2, 4, 33, 41, 43, 44, 47, 50, 51, 58, 59, 60, 132, 136, 255];
/// A batch is over once nothing has arrived for two of these.
const PAUSE: Duration = Duration::from_millis(10);

pub struct Network {
    pub metal: Metal,
    outside: Machine,
    container: Machine,
    addresses: HashSet<IpAddr>,
    _agent: Process,
}

/// The receiver's part in some probes.
enum Server {
    Stream(TcpListener, Vec<TcpStream>),
    Datagrams(UdpSocket),
}

pub fn own_address(is_ipv6: bool) -> IpAddr {
    HOST.addresses()[usize::from(is_ipv6)]
}

pub fn is_inbound(probe: &SingleConnection) -> bool {
    probe.to == own_address(probe.to.is_ipv6())
}

pub fn is_published(probe: &SingleConnection) -> bool {
    (probe.to, probe.protocol, probe.port) == (own_address(false), Protocol::TCP, Some(PUBLISHED))
}

/// Whether another machine can talk to the host from this address.
pub fn is_usable(address: IpAddr) -> bool {
    let is_taken = HOST.addresses().contains(&address) || [GATEWAY, AGENT].map(IpAddr::from).contains(&address);
    !is_taken
        && match address {
            IpAddr::V4(it) => !matches!(it.octets(), [0 | 127 | 224.., ..] | [172, 17, ..] | [192, 0, 2, 0 | 255]),
            IpAddr::V6(it) => (0x2000..0xfe00).contains(&it.segments()[0]),
        }
}

pub fn icmp(is_ipv6: bool) -> Protocol {
    if is_ipv6 { Protocol::ICMPV6 } else { Protocol::ICMP }
}

pub fn can_send(protocol: Protocol, is_ipv6: bool) -> bool {
    protocol == icmp(is_ipv6) || !PARSED.contains(&protocol.0)
}

fn ends(probe: &SingleConnection) -> [SocketAddr; 2] {
    [(probe.from, probe.source_port), (probe.to, probe.port)].map(|(ip, port)| SocketAddr::new(ip, port.unwrap_or(0)))
}

/// In the namespace of the calling thread.
fn bound(protocol: Protocol, own: SocketAddr) -> OwnedFd {
    let family = if own.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let kind = match protocol {
        Protocol::TCP => SocketType::STREAM,
        Protocol::UDP | Protocol::ICMP | Protocol::ICMPV6 => SocketType::DGRAM,
        _ => SocketType::RAW,
    };
    let number = NonZeroU32::new(protocol.0.into()).map(net::Protocol::from_raw);
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, number).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    // Nothing of it lingers into the next batch.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
    net::bind(&socket, &own).unwrap_or_else(|error| panic!("{protocol} at {own}: {error}"));
    socket
}

/// The kernel answers a ping by itself.
fn servers<'p>(probes: impl Iterator<Item = &'p SingleConnection>) -> Vec<Server> {
    let mut listening = BTreeSet::new();
    let server = |probe: &SingleConnection| match (probe.protocol, ends(probe)) {
        (Protocol::ICMP | Protocol::ICMPV6, _) => None,
        (Protocol::TCP, [_, to]) => {
            let own = if is_published(probe) { CONTAINER } else { to };
            let socket = listening.insert(own).then(|| bound(Protocol::TCP, own))?;
            net::listen(&socket, 4096).unwrap();
            Some(Server::Stream(socket.into(), Vec::new()))
        }
        (protocol, [from, to]) => {
            let socket = bound(protocol, to);
            net::connect(&socket, &from).unwrap();
            Some(Server::Datagrams(socket.into()))
        }
    };
    probes.filter_map(server).collect()
}

/// The sender's own firewall may refuse the packet.
fn send(probe: &SingleConnection) -> fs::File {
    let [from, to] = ends(probe);
    let socket = bound(probe.protocol, from);
    // A socket of the last batch can live on in another thread's child, until its exec.
    let connect = || Some(net::connect(&socket, &to)).filter(|it| *it != Err(Errno::ADDRNOTAVAIL));
    match wait_for("the ports are free", connect) {
        Ok(()) => {
            _ = net::send(&socket, &[probe.icmp.map_or(0, |it| it.0), 0, 0, 0, 0, 0, 0, 0], net::SendFlags::empty())
        }
        Err(error) => assert_eq!(error, Errno::INPROGRESS, "{probe:?}"),
    }
    socket.into()
}

impl Server {
    /// Returns whether anything had come. Over TCP it speaks only once its own side of the handshake is complete.
    fn answer(&mut self) -> bool {
        match self {
            Self::Stream(listener, streams) => {
                let before = streams.len();
                streams.extend(listener.incoming().map_while(Result::ok));
                streams[before..].iter_mut().for_each(|stream| _ = stream.write(b"!"));
                streams.len() > before
            }
            Self::Datagrams(socket) => socket.recv(&mut [0]).map(|_| socket.send(b"!")).is_ok(),
        }
    }
}

impl Network {
    pub fn new(stage: &Stage, version: &'static str) -> Self {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let (mut metal, outside) = (Metal::on(version, Arc::new(Machine::bare(0, &[]))), Machine::bare(1, &[]));
        let six = own_address(true);
        // Neighbours are fixed, or policy would also decide whether IPv6 finds them. With SYN cookies, a handshake that
        // policy has cut short leaves nothing behind.
        let plug = |own: u8, other: u8, way: &str| {
            format!(
                "ip link set eth0 address 02:00:00:00:00:{own}; echo 0 0 >/proc/sys/net/ipv4/ping_group_range
                echo 2 >/proc/sys/net/ipv4/tcp_syncookies
                ip neighbour add fe80::{other} lladdr 02:00:00:00:00:{other} dev eth0 nud permanent
                ip -6 route add {way} via fe80::{other} dev eth0"
            )
        };
        outside.inside(|| sh(&plug(11, 10, &six.to_string())));
        metal.sh(&format!(
            "{}; ip address add {six} dev eth0 nodad; ip route add default via {}
            ip address add {AGENT}/24 dev eth0; ip route add {GATEWAY} dev eth0 src {AGENT}",
            plug(10, 11, "default"),
            outside.address,
        ));
        let container = metal.machine.publish("legacy", PUBLISHED, CONTAINER.port());

        // Felix's rules alone are on trial.
        metal.mounts += "export SERVAL_DENIED_CONNECTIONS=keep SERVAL_FLOWS=false FELIX_LOGSEVERITYSCREEN=warning\n";
        metal.run(&["join", &stage.enroll(&[&HOST.name(), "--no-endpoint"])]).unwrap();
        let agent = metal.agent();
        metal.supervise();
        Self { metal, addresses: [outside.address.into()].into(), outside, container, _agent: agent }
    }

    /// Says for each probe whether it got an answer.
    pub fn probe(&mut self, probes: &HashSet<SingleConnection>) -> Vec<(SingleConnection, bool)> {
        let peers = probes.iter().map(|it| if is_inbound(it) { it.from } else { it.to });
        let new = peers.filter(|address| self.addresses.insert(*address));
        let script = String::from_iter(new.map(|address| format!("address add {address} dev lo\n")));
        self.outside.inside(|| sh(&format!("ip -batch - <<END\n{script}END")));
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        probes.iter().for_each(|probe| batches.entry(is_inbound(probe)).or_default().push(*probe));
        batches.into_iter().flat_map(|(is_inbound, batch)| self.probe_batch(batch, is_inbound)).collect()
    }

    /// The kernel would take a probe for the reply to one of the other direction.
    fn probe_batch(&self, probes: Vec<SingleConnection>, is_inbound: bool) -> Vec<(SingleConnection, bool)> {
        let host = &*self.metal.machine;
        let (sender, receiver) = if is_inbound { (&self.outside, host) } else { (host, &self.outside) };
        let mut all = receiver.inside(|| servers(probes.iter().filter(|it| !is_published(it))));
        all.extend(self.container.inside(|| servers(probes.iter().filter(|it| is_published(it)))));
        let found = sender.inside(|| {
            let mut clients = Vec::from_iter(probes.iter().map(|probe| (send(probe), false)));
            let mut quiet_passes = 0;
            while quiet_passes < 3 {
                let mut has_moved = all.iter_mut().map(Server::answer).filter(|has_come| *has_come).count() > 0;
                for (client, is_open) in clients.iter_mut().filter(|(_, is_open)| !is_open) {
                    *is_open = client.read(&mut [0]).is_ok_and(|length| length > 0);
                    has_moved |= *is_open;
                }
                quiet_passes = if has_moved { 0 } else { quiet_passes + 1 };
                thread::sleep(PAUSE * u32::from(matches!(quiet_passes, 1 | 2)));
            }
            Vec::from_iter(clients.into_iter().map(|(_, is_open)| is_open))
        });
        drop(all);
        // The reply to an untracked packet can be tracked as a first one. The command fails if it finds nothing.
        let forget = |own: IpAddr| format!("conntrack -D -s {own} || :; conntrack -D -d {own} || :\n");
        self.metal.sh(&String::from_iter(HOST.addresses().into_iter().map(forget)));
        probes.into_iter().zip(found).collect()
    }
}
