//! A shop of three tiers with its monitoring, and those who scan it. The test's own thread is the world outside.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    process::Command,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use rustix::net::{self, AddressFamily, SocketType, sockopt};
use serval_tests::{
    network::{GATEWAY, Machine, sh},
    process::run,
};

/// Each has the role that its name starts with, and the address 192.0.2.(10 + its place).
pub const HOSTS: [&str; 5] = ["web-1", "app-1", "db-1", "mon-1", "audit-1"];
pub const WEB: usize = 0;
pub const APP: usize = 1;
pub const DB: usize = 2;
pub const MONITOR: usize = 3;
pub const AUDIT: usize = 4;
/// A scanner that is no host of the fleet.
pub const STRANGER: &str = "203.0.113.66";
/// A pod of the cluster, whose traffic is not masqueraded.
pub const POD: &str = "10.1.0.7";
/// It serves DNS and NTP, and is not the hosts' own resolver.
const UTILITIES: &str = "203.0.113.53";
/// Both 6379 and 5432 have only connections from before counting began. Nothing but a scan ever goes to 2375.
const LISTENING: [&[u16]; 5] = [&[443, 9100], &[9100], &[2375, 5432, 6379, 9100, 9187], &[], &[9100]];
/// The container's port 80.
const PUBLISHED: u16 = 8080;
/// A connection that is allowed is made within microseconds, unless the machine is busy.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Shop {
    pub machines: Vec<Arc<Machine>>,
    container: Machine,
    pools: Vec<TcpStream>,
    /// The senders of the datagrams that the monitoring host has got.
    syslog: mpsc::Receiver<IpAddr>,
}

pub fn addresses(host: usize) -> [IpAddr; 2] {
    [format!("192.0.2.1{host}"), format!("2001:db8::1{host}")].map(|address| address.parse().unwrap())
}

fn at(host: usize, port: u16) -> SocketAddr {
    SocketAddr::new(addresses(host)[0], port)
}

fn echo(ports: &[u16]) {
    for listener in ports.iter().map(|port| TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port)).unwrap()) {
        let serve = |stream: TcpStream| _ = thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        thread::spawn(move || listener.incoming().flatten().for_each(serve));
    }
}

fn connect(from: Option<&str>, to: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let family = if to.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = net::socket_with(family, SocketType::STREAM, net::SocketFlags::CLOEXEC, None)?;
    if let Some(from) = from {
        net::bind(&socket, &SocketAddr::new(from.parse().unwrap(), 0))?;
    }
    for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
        sockopt::set_socket_timeout(&socket, direction, Some(patience))?;
    }
    net::connect(&socket, &to)?;
    Ok(socket.into())
}

fn talks(mut stream: &TcpStream) -> bool {
    stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0])).is_ok()
}

fn calls(from: Option<&str>, to: SocketAddr) -> bool {
    connect(from, to, PATIENCE).is_ok_and(|stream| talks(&stream))
}

fn asks(port: u16) -> bool {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.send_to(b"?", (UTILITIES, port)).and_then(|_| socket.recv(&mut [0])).is_ok()
}

/// The ports of these hosts that take a connection from the calling thread.
pub fn scan(from: Option<&str>, hosts: &[usize]) -> BTreeSet<(&'static str, u16)> {
    let ports = Vec::from_iter((30..70).chain([80, PUBLISHED]).chain(BTreeSet::from_iter(LISTENING.concat())));
    thread::scope(|scope| {
        let probe = |(host, port)| {
            scope.spawn(move || connect(from, at(host, port), Duration::from_millis(900)).map(|_| (HOSTS[host], port)))
        };
        let targets = hosts.iter().flat_map(|host| ports.iter().map(|port| (*host, *port)));
        Vec::from_iter(targets.map(probe)).into_iter().filter_map(|probe| probe.join().unwrap().ok()).collect()
    })
}

impl Shop {
    /// With its pools open, and no firewall but Docker's.
    pub fn new() -> Self {
        sh("ip link set bridge0 address 02:00:00:00:00:01; ip route add local 198.51.100.0/24 dev lo");
        sh(&format!(
            "ip address add {STRANGER} dev lo; ip address add {UTILITIES} dev lo; ip address add {POD} dev lo"
        ));
        for socket in [53, 123].map(|port| UdpSocket::bind((UTILITIES, port)).unwrap()) {
            thread::spawn(move || {
                while let Ok((_, sender)) = socket.recv_from(&mut [0]) {
                    socket.send_to(b"!", sender).unwrap();
                }
            });
        }
        let machines = Vec::from_iter((0..HOSTS.len()).map(|host| Arc::new(Machine::bare(host as u8, &[]))));
        for (host, machine) in machines.iter().enumerate() {
            machine.inside(|| {
                let six = addresses(host)[1];
                sh(&format!("ip address add {six}/64 dev eth0 nodad; ip route add default via {GATEWAY}"));
                echo(LISTENING[host]);
            });
        }
        let container = machines[APP].publish("legacy", PUBLISHED, 80);
        container.inside(|| echo(&[80]));
        let (sender, syslog) = mpsc::channel();
        let socket = machines[MONITOR].inside(|| UdpSocket::bind("0.0.0.0:514").unwrap());
        thread::spawn(move || while sender.send(socket.recv_from(&mut [0]).unwrap().1.ip()).is_ok() {});
        let open = |client: &Machine, port| client.inside(|| connect(None, at(DB, port), PATIENCE).unwrap());
        let pools = (0..3).flat_map(|_| [open(&container, 5432), open(&machines[WEB], 6379)]).collect();
        Self { machines, container, pools, syslog }
    }

    pub fn has_its_pools(&self) -> bool {
        self.pools.iter().all(talks)
    }

    pub fn can_refill_its_pools(&self) -> bool {
        self.container.inside(|| calls(None, at(DB, 5432))) && self.machines[WEB].inside(|| calls(None, at(DB, 6379)))
    }

    pub fn reaches_the_container(&self) -> bool {
        self.machines[WEB].inside(|| calls(None, at(APP, PUBLISHED)))
    }

    /// Makes each of its other connections once.
    #[track_caller]
    pub fn work(&self) {
        for client in 16..32 {
            assert!(calls(Some(&format!("198.51.100.{client}")), at(WEB, 443)), "a customer");
        }
        assert!(calls(Some(POD), at(WEB, 443)), "the pod");
        assert!(self.reaches_the_container(), "the published port");
        assert!(self.container.inside(|| asks(53)), "the container's DNS");
        for (host, machine) in self.machines.iter().enumerate() {
            assert!(machine.inside(|| asks(123)), "NTP on {}", HOSTS[host]);
        }
        for host in [WEB, APP, DB, AUDIT] {
            let ping = || run(Command::new("ping").args(["-c1", "-W3", &addresses(host)[0].to_string()])).is_ok();
            assert!(
                self.machines[MONITOR].inside(|| calls(None, at(host, 9100)) && ping()),
                "checks of {}",
                HOSTS[host]
            );
            self.machines[host]
                .inside(|| UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"!", at(MONITOR, 514)))
                .unwrap();
            assert_eq!(self.syslog.recv_timeout(PATIENCE), Ok(addresses(host)[0]), "syslog");
        }
        assert!(self.machines[MONITOR].inside(|| calls(None, SocketAddr::new(addresses(DB)[1], 9187))), "IPv6");
    }

    /// The stranger and the monitoring host try more ports of the database than a kernel counts one by one.
    pub fn scan_widely(&self) {
        self.machines[DB].inside(|| echo(&[19_999]));
        let open = |from| (10_000..20_000).filter(|port| connect(from, at(DB, *port), PATIENCE).is_ok()).count();
        assert_eq!([open(Some(STRANGER)), self.machines[MONITOR].inside(|| open(None))], [1, 1]);
    }

    /// What the stranger, the auditing host and the monitoring host each find open.
    pub fn scans(&self) -> [BTreeSet<(&'static str, u16)>; 3] {
        [
            scan(Some(STRANGER), &[WEB, APP, DB, MONITOR]),
            self.machines[AUDIT].inside(|| scan(None, &[WEB, APP, DB])),
            self.machines[MONITOR].inside(|| scan(None, &[DB])),
        ]
    }
}
