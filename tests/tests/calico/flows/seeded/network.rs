//! One host with a container and NAT rules. The test's own thread is everything outside, and all of them echo.

use std::{
    fs,
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Instant,
};

use fastrand::Rng;
use serval_tests::network::{GATEWAY, Machine, sh};

use super::nflog::FelixLog;
use crate::{
    explaining::network::{PORTS, Place, STRANGERS, echo, try_out},
    metal::Metal,
};

pub const HOST: Place = Place::Host(0);
/// It has HostEndpoints, and no firewall.
pub const PEER: Place = Place::Host(1);
/// Each pair has IPv4 first. No HostEndpoint lists these addresses of the host's card.
const UNLISTED: [&str; 2] = ["192.0.2.13", "fd00:1::13"];
const BRIDGE: [&str; 2] = ["10.2.0.254", "fd00:2::fe"];
const CONTAINER: [&str; 2] = ["10.2.0.1", "fd00:2::1"];
/// The host's own firewall drops what comes from there.
pub const SHUNNED: &str = "198.51.100.66";
/// Only connections that were open before counting began go there.
const POOL_PORT: u16 = 5432;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    Outside,
    Host,
    Container,
}

#[derive(Debug, Clone)]
pub struct Connection {
    pub sender: Sender,
    /// As a flow spells it.
    pub direction: &'static str,
    /// `TCP`, `UDP` or `ICMP`.
    pub protocol: &'static str,
    /// No two connections have the same port here.
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub translated: Option<SocketAddr>,
}

/// What the sender's socket saw.
#[derive(Debug, Clone, Copy)]
pub struct Attempt {
    pub has_echo: bool,
    /// TCP sends its first packet again if a busy machine lets it wait for a second.
    pub most_retries: u64,
}

pub struct Network {
    pub metal: Metal,
    pub log: FelixLog,
    container: Machine,
}

fn pair(texts: [&str; 2]) -> Vec<IpAddr> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// The host's NAT rules for one version of IP: the direction that each gives a flow, what it matches, and where that goes.
fn translations(version: usize) -> [(&'static str, SocketAddr, SocketAddr); 4] {
    let at = |addresses: Vec<IpAddr>, port: usize| SocketAddr::new(addresses[version], PORTS[port]);
    [
        ("forward", at(pair(UNLISTED), 0), at(pair(CONTAINER), 1)),
        ("forward", at(pair(UNLISTED), 1), at(pair(CONTAINER), 2)),
        ("in", at(pair(UNLISTED), 2), at(HOST.addresses(), 0)),
        ("out", at(STRANGERS[1].addresses(), 2), at(STRANGERS[0].addresses(), 0)),
    ]
}

impl Connection {
    pub fn seeded(random: &mut Rng, source_port: u16) -> Self {
        let outside = random.choice([PEER, STRANGERS[0], STRANGERS[1]]).unwrap().addresses();
        let (sender, direction, from, to) = match random.usize(..12) {
            0..4 => (Sender::Outside, "in", outside, HOST.addresses()),
            4..6 => (Sender::Outside, "in", outside, pair(UNLISTED)),
            6 => (Sender::Outside, "forward", outside, pair(CONTAINER)),
            7..10 => (Sender::Host, "out", HOST.addresses(), outside),
            10 if random.bool() => (Sender::Container, "in", pair(CONTAINER), pair(BRIDGE)),
            _ => (Sender::Container, "forward", pair(CONTAINER), outside),
        };
        let version = usize::from(random.usize(..3) == 0);
        let protocol = random.choice(["TCP", "TCP", "TCP", "UDP", "UDP", "ICMP"]).unwrap();
        let ports = if random.usize(..6) == 0 { &PORTS[3..] } else { &PORTS[..3] };
        let to = SocketAddr::new(to[version], if protocol == "ICMP" { 0 } else { *random.choice(ports).unwrap() });
        let is_own = sender == Sender::Host;
        let rule =
            translations(version).into_iter().find(|(way, matched, _)| *matched == to && (*way == "out") == is_own);
        let (direction, translated) = rule.map_or((direction, None), |(way, _, target)| (way, Some(target)));
        Self { sender, direction, protocol, from: SocketAddr::new(from[version], source_port), to, translated }
    }

    /// To the host, from outside.
    pub fn inbound(from: SocketAddr, port: u16) -> Self {
        let to = SocketAddr::new(HOST.addresses()[0], port);
        Self { sender: Sender::Outside, direction: "in", protocol: "TCP", from, to, translated: None }
    }
}

impl Network {
    /// None of the host's programs runs yet.
    pub fn new(version: &'static str, backend: &str) -> Self {
        sh("ip link set bridge0 address 02:00:00:00:00:01; ip address add fd00:1::1/64 dev bridge0 nodad");
        let outside = [PEER, STRANGERS[0], STRANGERS[1]].map(Place::addresses).concat();
        outside.iter().for_each(|address| _ = sh(&format!("ip address add {address} dev bridge0 nodad")));
        echo(&outside);
        let [four, six] = <[IpAddr; 2]>::try_from(HOST.addresses()).unwrap();
        sh(&format!(
            "ip address add {SHUNNED} dev lo; ip route add 10.2.0.0/16 via {four}; ip route add fd00:2::/64 via {six}"
        ));

        let (metal, container) = (Metal::on(version, Arc::new(Machine::bare(0, &[]))), Machine::bare(20, &[]));
        container.unplug();
        // A link-local address that is still being checked would delay the search for a neighbour.
        let no_checks = "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad";
        container.inside(|| sh(no_checks));
        metal.sh(&format!(
            "{no_checks}; ip address add {six}/64 dev eth0 nodad
            ip address add {}/24 dev eth0; ip address add {}/64 dev eth0 nodad
            ip route add default via {GATEWAY}; ip route add default via fd00:1::1
            ip link add docker0 up type veth peer name eth0 netns {}
            ip address add {}/16 dev docker0; ip address add {}/64 dev docker0 nodad
            echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
            iptables-{backend} -t nat -A POSTROUTING -s 10.2.0.0/16 -o eth0 -j MASQUERADE
            iptables-{backend} -A INPUT -s {SHUNNED} -j DROP",
            UNLISTED[0],
            UNLISTED[1],
            container.path(),
            BRIDGE[0],
            BRIDGE[1],
        ));
        for (version, tables) in ["iptables", "ip6tables"].into_iter().enumerate() {
            let mut script = format!("{tables}-{backend} -A FORWARD -o docker0 -j ACCEPT");
            for (direction, matched, target) in translations(version) {
                let (chain, ip, port) =
                    (if direction == "out" { "OUTPUT" } else { "PREROUTING" }, matched.ip(), matched.port());
                for protocol in ["tcp", "udp"] {
                    script += &format!(
                        "\n{tables}-{backend} -t nat -A {chain} -d {ip} -p {protocol} --dport {port} -j DNAT --to {target}"
                    );
                }
            }
            metal.sh(&script);
        }
        container.inside(|| {
            let ([own_four, own_six], [way_four, way_six]) = (CONTAINER, BRIDGE);
            sh(&format!(
                "ip address add {own_four}/16 dev eth0; ip address add {own_six}/64 dev eth0 nodad; ip link set eth0 up
                ip route add default via {way_four}; ip route add default via {way_six}"
            ));
            echo(&pair(CONTAINER));
        });
        metal.machine.inside(|| echo(&[HOST.addresses(), pair(UNLISTED), pair(BRIDGE)].concat()));

        fs::create_dir_all(metal.host.path("etc")).unwrap();
        let settings = format!("FELIX_IPTABLESBACKEND={backend}\nFELIX_FLOWLOGSLOCALREPORTER=Enabled\n");
        fs::write(metal.host.path("etc/felix.override.env"), settings).unwrap();
        Self { log: metal.machine.inside(FelixLog::open), metal, container }
    }

    /// Opens three connections into the host and three out of it, for each version of IP.
    pub fn open_pools(&self) -> (Vec<Connection>, Vec<TcpStream>) {
        let (mut connections, mut sockets) = (Vec::new(), Vec::new());
        for (version, is_inbound) in [(0, true), (0, false), (1, true), (1, false)] {
            let [own, other] = [HOST, PEER].map(|place| SocketAddr::new(place.addresses()[version], POOL_PORT));
            let (sender, direction, to) =
                if is_inbound { (Sender::Outside, "in", own) } else { (Sender::Host, "out", other) };
            let listener =
                self.at(if is_inbound { Sender::Host } else { Sender::Outside }, || TcpListener::bind(to).unwrap());
            for _ in 0..3 {
                sockets.push(self.at(sender, || TcpStream::connect(to).unwrap()));
                let (socket, from) = listener.accept().unwrap();
                sockets.push(socket);
                connections.push(Connection { sender, direction, protocol: "TCP", from, to, translated: None });
            }
            thread::spawn(move || listener.incoming().for_each(drop));
        }
        (connections, sockets)
    }

    fn at<T: Send>(&self, sender: Sender, work: impl FnOnce() -> T + Send) -> T {
        match sender {
            Sender::Outside => work(),
            Sender::Host => self.metal.machine.inside(work),
            Sender::Container => self.container.inside(work),
        }
    }

    /// All at once.
    pub fn try_out(&self, connections: &[Connection]) -> Vec<Attempt> {
        let attempt = |it: &Connection| {
            self.at(it.sender, || {
                let start = Instant::now();
                let has_echo = try_out(it.protocol, it.from, it.to);
                let may_retry = it.protocol == "TCP" && !has_echo;
                Attempt { has_echo, most_retries: if may_retry { start.elapsed().as_secs() } else { 0 } }
            })
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter(connections.iter().map(|it| scope.spawn(move || attempt(it))));
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }
}
