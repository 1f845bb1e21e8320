//! Two hosts, a node with two pods, and strangers, all of which echo. Each but the strangers is behind a real Felix.

use std::{
    fs,
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    process::Command,
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::net::{self, AddressFamily, SocketType, sockopt};
use serde_json::json;
use serval_tests::{
    installed::{calico::object, stage::Stage},
    network::{GATEWAY, Machine, sh},
    process::{Process, run, wait_for},
};

use super::cases::Case;
use crate::{metal::Metal, site};

/// The last two are failsafes: inbound alone, and both ways.
pub const PORTS: [u16; 5] = [7001, 7002, 7003, 22, 179];
pub const HOSTS: [Place; 2] = [Place::Host(0), Place::Host(1)];
/// The first is masqueraded.
pub const PODS: [Place; 2] = [Place::Pod(1), Place::Pod(2)];
pub const STRANGERS: [Place; 2] = [Place::Stranger(1), Place::Stranger(2)];
const NODE_ADDRESS: &str = "192.0.2.12";
const PATIENCE: Duration = Duration::from_millis(900);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Host(u8),
    Pod(u8),
    Stranger(u8),
}

impl Place {
    /// Empty for a stranger.
    pub fn name(self) -> String {
        match self {
            Self::Host(number) => format!("host-{number}"),
            Self::Pod(number) => format!("team/pod-{number}"),
            Self::Stranger(_) => String::new(),
        }
    }

    /// IPv4 first.
    pub fn addresses(self) -> Vec<IpAddr> {
        let texts = match self {
            Self::Host(number) => vec![format!("192.0.2.1{number}"), format!("fd00:1::1{number}")],
            Self::Pod(number) => vec![format!("10.{number}.0.1")],
            Self::Stranger(number) => vec![format!("198.51.100.{number}"), format!("fd00:9::{number}")],
        };
        texts.iter().map(|text| text.parse().unwrap()).collect()
    }
}

pub struct Network {
    /// The hosts, and then the node.
    pub metals: Vec<Metal>,
    pods: Vec<Machine>,
    _agents: Vec<Process>,
}

/// In the namespace of the calling thread.
pub fn echo(addresses: &[IpAddr]) {
    for address in addresses.iter().flat_map(|ip| PORTS.map(|port| SocketAddr::new(*ip, port))) {
        let (tcp, udp) = (TcpListener::bind(address).unwrap(), UdpSocket::bind(address).unwrap());
        thread::spawn(move || tcp.incoming().flatten().for_each(|mut stream| _ = stream.write(b"!")));
        thread::spawn(move || {
            while let Ok((_, sender)) = udp.recv_from(&mut [0]) {
                let _ = udp.send_to(b"!", sender);
            }
        });
    }
}

/// Neighbours are fixed, or policy would also decide whether IPv6 finds them.
fn know_neighbours(device: &str) {
    for number in ["01", "10", "11"] {
        sh(&format!("ip neigh replace fd00:1::{number} lladdr 02:00:00:00:00:{number} dev {device} nud permanent"));
    }
}

impl Network {
    pub fn new(stage: &Stage, version: &'static str) -> Self {
        sh("ip link set bridge0 address 02:00:00:00:00:01; ip addr add fd00:1::1/64 dev bridge0 nodad");
        know_neighbours("bridge0");
        for stranger in STRANGERS {
            stranger.addresses().iter().for_each(|address| _ = sh(&format!("ip addr add {address} dev lo")));
            echo(&stranger.addresses());
        }
        let mut metals = Vec::from_iter((0..3).map(|number| Metal::on(version, Arc::new(Machine::bare(number, &[])))));
        for (number, (metal, host)) in metals.iter().zip(HOSTS).enumerate() {
            metal.sh(&format!(
                "ip link set eth0 address 02:00:00:00:00:1{number}; ip addr add fd00:1::1{number}/64 dev eth0 nodad
                 ip route add 198.51.100.0/24 via {GATEWAY}; ip route add fd00:9::/64 via fd00:1::1
                 ip route add 10.0.0.0/8 via {NODE_ADDRESS}"
            ));
            metal.machine.inside(|| (know_neighbours("eth0"), echo(&host.addresses())));
            metal.run(&["join", &stage.enroll(&[&host.name(), "--no-endpoint"])]).unwrap();
        }
        let pods = Self::make_node(stage, &metals[2]);
        let agents = metals.iter().map(Metal::agent).collect();
        metals.iter_mut().for_each(Metal::supervise);
        Self { metals, pods, _agents: agents }
    }

    fn make_node(stage: &Stage, node: &Metal) -> Vec<Machine> {
        node.run(&["join", &stage.enroll(&["node", "--no-endpoint"])]).unwrap();
        let as_on_a_node = ["ROUTESYNCDISABLED", "IPFORWARDING", "IPTABLESNATOUTGOINGINTERFACEFILTER"];
        fs::write(
            node.host.path("etc/felix.override.env"),
            as_on_a_node.map(|name| format!("FELIX_{name}=\n")).concat(),
        )
        .unwrap();
        let annotations = json!({"projectcalico.org/IPv4Address": format!("{NODE_ADDRESS}/24")});
        stage.world.apply(vec![
            object("v1", "Node", None, "node", json!({"metadata": {"annotations": annotations}})),
            object("v1", "Namespace", None, "team", json!({"metadata": {"labels": {"a": "x"}}})),
            object("v1", "ServiceAccount", Some("team"), "default", json!({})),
        ]);
        let make = |(number, place): (u8, Place)| {
            let pool = json!({"cidr": format!("10.{number}.0.0/16"), "ipipMode": "Never", "vxlanMode": "Never", "natOutgoing": number == 1});
            site::create(stage, "IPPool", &format!("pool-{number}"), pool);
            let (address, name) = (place.addresses()[0], format!("pod-{number}"));
            let container =
                json!({"name": "c", "image": "c", "ports": [{"name": "web", "containerPort": PORTS[number as usize]}]});
            let metadata = json!({"annotations": {"cni.projectcalico.org/podIPs": format!("{address}/32")}});
            let body = json!({"metadata": metadata, "spec": {"nodeName": "node", "containers": [container]}});
            stage.world.apply(vec![object("v1", "Pod", Some("team"), &name, body)]);
            let interface = wait_for("Typha has the pod", || {
                let value = site::typhas_keys()
                    .remove(&format!("/calico/v1/host/node/workload/k8s/team%2f{name}/endpoint/eth0"))?;
                Some(value.parse::<serde_json::Value>().unwrap()["name"].as_str().unwrap().to_owned())
            });
            let pod = Machine::bare(10 + number, &[]);
            pod.unplug();
            node.sh(&format!(
                "ip link add {interface} address ee:ee:ee:ee:ee:ee up type veth peer name eth0 netns {}",
                pod.path()
            ));
            pod.inside(|| {
                sh(&format!(
                    "ip addr add {address}/32 dev eth0; ip link set eth0 up; ip route add default via 169.254.1.1 dev eth0 onlink
                     ip neigh add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0 nud permanent"
                ));
                echo(&place.addresses());
            });
            pod
        };
        (1..).zip(PODS).map(make).collect()
    }

    /// Whether an echo comes back.
    pub fn is_open(&self, case: &Case) -> bool {
        let source = SocketAddr::new(case.from.1, case.source_port.unwrap_or(0));
        let probe = || try_out(case.protocol, source, SocketAddr::new(case.to.1, case.port));
        match case.from.0 {
            Place::Host(number) => self.metals[usize::from(number)].machine.inside(probe),
            Place::Pod(number) => self.pods[usize::from(number) - 1].inside(probe),
            Place::Stranger(_) => probe(),
        }
    }
}

/// Whether an echo comes back to the calling thread.
pub fn try_out(protocol: &str, source: SocketAddr, destination: SocketAddr) -> bool {
    match protocol {
        "ICMP" => run(Command::new("ping")
            .args(["-c1", "-W1", "-I"])
            .args([source.ip(), destination.ip()].map(|ip| ip.to_string())))
        .is_ok(),
        "UDP" => {
            let socket = UdpSocket::bind(source).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.send_to(b"?", destination).is_ok() && socket.recv(&mut [0]).is_ok()
        }
        _ => {
            let family = if source.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
            let socket = net::socket_with(family, SocketType::STREAM, net::SocketFlags::CLOEXEC, None).unwrap();
            net::bind(&socket, &source).unwrap();
            for direction in [sockopt::Timeout::Send, sockopt::Timeout::Recv] {
                sockopt::set_socket_timeout(&socket, direction, Some(PATIENCE)).unwrap();
            }
            // The server speaks only once its own side of the handshake is complete.
            net::connect(&socket, &destination).is_ok() && TcpStream::from(socket).read_exact(&mut [0]).is_ok()
        }
    }
}
