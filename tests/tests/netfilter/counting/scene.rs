//! A counting host with a peer and a container, and the packets that they send.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket},
    num::NonZeroU32,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, Protocol, SendFlags, SocketFlags, SocketType},
};
use serval_flows::{Flow, FlowBreadth, FlowKey, FlowPorts, KernelCounts};
use serval_netfilter::FlowCounter;
use serval_tests::{
    network::{Machine, sh},
    process::PATIENCE,
};

use crate::Kernel;

pub const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const PEER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 11);
const IGMP: u8 = 2;

/// The test's thread is the host. The peer is its default route, and also has all of 198.18.0.0/15.
pub struct Scene {
    pub kernel: Kernel,
    pub peer: Machine,
}

impl Scene {
    pub fn new() -> Self {
        let kernel = Kernel::new();
        let peer = Machine::bare(1, &[]);
        sh(&format!(
            "ip link delete bridge0; ip address add {HOST}/24 dev host1; ip address add 2001:db8::1/64 dev host1 nodad
            ip route add default via {PEER}"
        ));
        peer.inside(|| {
            sh(&format!(
                "ip address add 2001:db8::11/64 dev eth0 nodad; ip route add local 198.18.0.0/15 dev lo
                ip route add default via {HOST}"
            ))
        });
        Self { kernel, peer }
    }

    /// It has 198.51.100.2, and the host forwards for it.
    pub fn container(&self) -> Machine {
        sh("ip link add bridge0 up type bridge; ip address add 198.51.100.1/24 dev bridge0
            echo 1 >/proc/sys/net/ipv4/ip_forward");
        let container = Machine::bare(2, &[]);
        container.inside(|| {
            sh("ip address flush dev eth0; ip address add 198.51.100.2/24 dev eth0; ip route add default via 198.51.100.1")
        });
        container
    }

    /// As a boot would. Each layout of the table must be in a test that calls this.
    pub fn load_saved_ruleset_elsewhere(&self) {
        self.kernel.load("unshare --net nft -f -", &sh("nft list ruleset"));
    }

    /// Each line is a chain's hook, its priority and a rule, as in `input 0 tcp dport 81 drop`.
    pub fn firewall(&self, lines: &[&str]) {
        let mut script = "table inet own\ndelete table inet own\ntable inet own {\n".to_owned();
        for (number, line) in lines.iter().enumerate() {
            let [hook, priority, rule] = Vec::from_iter(line.splitn(3, ' '))[..] else { panic!("{line}") };
            let is_nat = ["dnat", "redirect", "masquerade"].iter().any(|word| rule.contains(word));
            let kind = if is_nat { "nat" } else { "filter" };
            script += &format!("chain c{number} {{\ntype {kind} hook {hook} priority {priority}\n{rule}\n}}\n");
        }
        self.kernel.load("nft -f -", &(script + "}\n"));
    }
}

pub fn start_counting() -> FlowCounter {
    let mut counter = FlowCounter::new(false);
    counter.keep_counting().unwrap();
    counter
}

/// As in `in TCP 192.0.2.11 > 192.0.2.1 80 allowed 3/2`, for three connections of which two were answered.
pub fn show(Flow { key, tally, .. }: &Flow) -> String {
    let ports = match key.ports {
        FlowPorts::None => "-".to_owned(),
        FlowPorts::One(port) => port.to_string(),
        FlowPorts::Range(first, last) => format!("{first}-{last}"),
        FlowPorts::Icmp { kind, code } => format!("{kind}/{code}"),
    };
    let [from, to] = [key.from, key.to].map(|end| end.to_string().replace("/32", "").replace("/128", ""));
    let mut line = format!("{} {} {from} > {to} {ports}", key.direction, key.protocol);
    line.extend(key.translated.map(|to| format!(" as {to}")));
    line += &format!(" {} {}/{}", if key.allowed { "allowed" } else { "denied" }, tally.count, tally.answered);
    line.extend((key.breadth != FlowBreadth::Single).then(|| format!(" {}", key.breadth)));
    line.extend(tally.was_open.then_some(" open"));
    line
}

/// The sum of as many readings as it takes for `attempts` to be counted and `answers` to be answered.
#[track_caller]
pub fn gather(attempts: u64, answers: u64, mut take: impl FnMut() -> Result<KernelCounts, String>) -> Vec<Flow> {
    let mut flows: BTreeMap<FlowKey, Flow> = BTreeMap::new();
    let started = Instant::now();
    loop {
        let counts = take().unwrap();
        assert_eq!(counts.uncounted, 0);
        // The kernels announce their multicast groups whenever they like.
        for flow in counts.flows.into_iter().filter(|flow| flow.key.protocol.0 != IGMP) {
            flows.entry(flow.key).and_modify(|sum| sum.tally.add(&flow.tally)).or_insert(flow);
        }
        let sum = |part: fn(&Flow) -> u64| flows.values().map(part).sum::<u64>();
        if sum(|flow| flow.tally.count) >= attempts && sum(|flow| flow.tally.answered) >= answers {
            return flows.into_values().collect();
        }
        assert!(
            started.elapsed() < PATIENCE,
            "only these came: {:#?}",
            Vec::from_iter(flows.values().map(show).take(50))
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Exactly these flows come, as [`show`] spells them.
#[track_caller]
pub fn assert_counts(expected: &[&str], take: impl FnMut() -> Result<KernelCounts, String>) -> Vec<Flow> {
    let tallies = expected.iter().map(|line| {
        let (count, answered) = line.rsplit(' ').find_map(|word| word.split_once('/')).unwrap();
        (count.parse::<u64>().unwrap(), answered.parse::<u64>().unwrap())
    });
    let flows = gather(tallies.clone().map(|it| it.0).sum(), tallies.map(|it| it.1).sum(), take);
    let mut found: Vec<_> = flows.iter().map(show).collect();
    let mut expected = expected.to_vec();
    found.sort();
    expected.sort();
    assert_eq!(found.join("\n"), expected.join("\n"));
    flows
}

pub fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

/// On both IP versions, with a long queue.
pub fn listen(port: u16) -> TcpListener {
    let listener = TcpListener::bind(("::", port)).unwrap();
    net::listen(&listener, 4096).unwrap();
    listener
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET }
}

pub fn connect(to: &str) -> TcpStream {
    TcpStream::connect_timeout(&at(to), PATIENCE).unwrap()
}

pub fn connect_from(from: Ipv4Addr, to: SocketAddr) -> OwnedFd {
    connect_between((from, 0).into(), to)
}

pub fn connect_between(from: SocketAddr, to: SocketAddr) -> OwnedFd {
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    net::bind(&socket, &from).unwrap();
    net::connect(&socket, &to).unwrap();
    socket
}

/// Sends one SYN, and does not wait for what becomes of it.
pub fn attempt(to: &str) {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family(at(to).ip()), SocketType::STREAM, flags, None).unwrap();
    assert_eq!(net::connect(&socket, &at(to)), Err(Errno::INPROGRESS));
}

/// Sends the datagrams from one new socket. A firewall of the sender's own may refuse them.
pub fn send_udp(to: &str, datagrams: usize) -> UdpSocket {
    let socket = UdpSocket::bind(if at(to).is_ipv6() { "[::]:0" } else { "0.0.0.0:0" }).unwrap();
    socket.set_broadcast(true).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..datagrams {
        let _ = socket.send_to(b"x", to);
    }
    socket
}

pub fn raw_socket(to: IpAddr, protocol: u8) -> OwnedFd {
    let protocol = Protocol::from_raw(NonZeroU32::new(protocol.into()).unwrap());
    net::socket_with(family(to), SocketType::RAW, SocketFlags::CLOEXEC, Some(protocol)).unwrap()
}

/// `payload` follows the IP header.
pub fn send_raw(to: &str, protocol: u8, payload: &[u8]) {
    let to = SocketAddr::new(to.parse().unwrap(), 0);
    net::sendto(raw_socket(to.ip(), protocol), payload, SendFlags::empty(), &to).unwrap();
}

pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    (!((folded + (folded >> 16)) as u16)).to_be_bytes()
}

pub const SYN: u8 = 0x02;
pub const ACK: u8 = 0x10;

/// Sends TCP segments that no socket stands behind.
pub struct SegmentSender(OwnedFd);

impl SegmentSender {
    pub fn new() -> Self {
        Self(raw_socket(HOST.into(), libc::IPPROTO_RAW as u8))
    }

    pub fn send(&self, from: SocketAddrV4, to: SocketAddrV4, flags: u8) {
        let addresses = [from.ip().octets(), to.ip().octets()].concat();
        let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()].concat();
        let mut tcp = [&ports[..], &[0, 0, 0, 1, 0, 0, 0, 1, 0x50, flags, 0xff, 0xff, 0, 0, 0, 0]].concat();
        let sum = checksum(&[&addresses[..], &[0, 6, 0, 20], &tcp].concat());
        tcp[16..18].copy_from_slice(&sum);
        let packet = [&[0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6, 0, 0][..], &addresses, &tcp].concat();
        net::sendto(&self.0, &packet, SendFlags::empty(), &to).unwrap();
    }

    /// From an address that no machine here has, and that differs for each number.
    pub fn forge(&self, number: u32, port: u16) {
        let from = Ipv4Addr::from(u32::from(Ipv4Addr::new(100, 64, 0, 0)) + number.wrapping_mul(1_000_003) % (1 << 22));
        self.send(SocketAddrV4::new(from, 40_000), SocketAddrV4::new(HOST, port), SYN);
    }
}

/// One of the peer's further addresses.
pub fn client(number: u32) -> Ipv4Addr {
    (u32::from(Ipv4Addr::new(198, 18, 0, 1)) + number).into()
}
