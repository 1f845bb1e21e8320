//! Four hosts on one network. The test's own thread is a stranger there, and is on a second network with two of them.

use std::{
    io::{self, Read, Write},
    net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use serde_json::json;
use serval_tests::{
    gateway::Gateway,
    installed::stage::Stage,
    network::{GATEWAY, Machine, sh},
    process::{Process, eventually},
};

use crate::{metal::Metal, site};

/// Open, with a HostEndpoint for its first card. It has a second card and a container.
pub const STOLEN: usize = 0;
/// Closed on every interface. It has a container, whose port a preDNAT policy allows to [`STOLEN`].
pub const DB: usize = 1;
/// Open, with a HostEndpoint for its first card and a doNotTrack policy. It has a second card.
pub const WEB: usize = 2;
/// It has no HostEndpoint.
pub const BARE: usize = 3;
const NAMES: [&str; 4] = ["stolen", "db", "web", "bare"];
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Member {
    pub agent: Option<Process>,
    pub metal: Metal,
    pub container: Option<Machine>,
}

pub struct QuarantineLab {
    pub hosts: [Member; 4],
    pub gateway: Gateway,
    _typha: Process,
    pub stage: Stage,
}

/// Who opens a connection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Caller {
    Host(usize),
    ContainerOf(usize),
    Stranger,
}

/// A caller, and the address that it connects to. `%0` stands for its first card.
pub type Probe = (Caller, &'static str);

fn echo(ports: &[u16]) {
    for listener in ports.iter().map(|port| TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port)).unwrap()) {
        let answer = |stream: TcpStream| _ = thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        thread::spawn(move || listener.incoming().flatten().for_each(answer));
    }
}

/// As after a boot, with its container.
fn machine(number: usize) -> (Arc<Machine>, Option<Machine>) {
    let (machine, last) = (Machine::bare(number as u8, &[]), 10 + number);
    let mut script = format!("for a in 2001:db8::{last} fe80::{last}; do ip address add $a/64 dev eth0 nodad; done\n");
    if [STOLEN, WEB].contains(&number) {
        let (card, path) = (format!("card{number}"), machine.path());
        sh(&format!(
            "ip link delete {card} || true; ip link add {card} master bridge1 up type veth peer eth1 netns {path}"
        ));
        script += &format!("ip address add 198.51.100.{last}/24 dev eth1; ip link set eth1 up");
    }
    machine.inside(|| (sh(&script), echo(&[22, 7001, 7002, 7003])));
    let container = [STOLEN, DB].contains(&number).then(|| machine.publish("nft", 5432, 5432));
    container.iter().for_each(|container| container.inside(|| echo(&[5432])));
    (Arc::new(machine), container)
}

fn policies(stage: &Stage) {
    let port = |action, end: &str, port: u16| json!({"action": action, "protocol": "TCP", end: {"ports": [port]}});
    let mut early = port("Allow", "destination", 5432);
    early["source"] = json!({"nets": ["192.0.2.10/32"]});
    site::create(stage, "Tier", "first", json!({"order": -1e30, "defaultAction": "Pass"}));
    for (name, mut spec) in [
        (
            "first.db",
            json!({
                "selector": "role == 'db'",
                "ingress": [port("Allow", "destination", 7001)], "egress": [port("Allow", "destination", 7001)],
            }),
        ),
        ("first.early", json!({"selector": "all()", "preDNAT": true, "applyOnForward": true, "ingress": [early]})),
        (
            "first.raw",
            json!({
                "selector": "role == 'web'", "doNotTrack": true, "applyOnForward": true,
                "ingress": [port("Allow", "destination", 7002)], "egress": [port("Allow", "source", 7002)],
            }),
        ),
        (
            "default.all",
            json!({"selector": "all()", "ingress": [port("Deny", "destination", 7003), {"action": "Pass"}]}),
        ),
    ] {
        spec["tier"] = name.split('.').next().into();
        spec["types"] = if spec["egress"].is_null() { json!(["Ingress"]) } else { json!(["Ingress", "Egress"]) };
        site::create(stage, "GlobalNetworkPolicy", name, spec);
    }
}

impl QuarantineLab {
    pub fn new(version: &'static str) -> Self {
        let stage = site::bare_cluster(version);
        // A bridge would otherwise take the address of each new host's port.
        sh("ip link set bridge0 address 02:00:00:00:00:01; ip address add 2001:db8::1/64 dev bridge0 nodad
            ip link add bridge1 address 02:00:00:00:00:02 up type bridge; ip address add 198.51.100.1/24 dev bridge1");
        let typha = site::typha(&stage, version, 5473);
        stage.declare(site::ADDRESS);
        let gateway = site::gateway(&stage, site::ADDRESS);
        stage.world.run_pods("serval", GATEWAY);
        policies(&stage);
        echo(&[7001]);
        let flags = [
            "--interface=eth0 --address=192.0.2.10 --address=2001:db8::10",
            "--interface=* --address=192.0.2.11 --label=role=db --deny --router",
            "--interface=eth0 --address=192.0.2.12 --label=role=web",
            "--no-endpoint",
        ];
        let hosts = std::array::from_fn(|number| {
            let (machine, container) = machine(number);
            let metal = Metal::on(version, machine);
            let arguments = Vec::from_iter([NAMES[number]].into_iter().chain(flags[number].split(' ')));
            metal.run(&["join", &stage.enroll(&arguments)]).unwrap();
            Member { agent: Some(metal.agent()), metal, container }
        });
        let mut lab = Self { hosts, gateway, _typha: typha, stage };
        lab.until("every host has everything", |lab| {
            let waited = lab.stage.servalctl(&["wait", "--timeout=3s"]).output().unwrap();
            String::from_utf8_lossy(&waited.stdout).contains("4 of 4")
        });
        lab
    }

    /// Waits until `holds`, and keeps Felix running on each host that has its agent.
    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        eventually(what, || {
            self.hosts.iter_mut().filter(|host| host.agent.is_some()).for_each(|host| host.metal.supervise());
            holds(self)
        });
    }

    /// Ends the stolen host's programs, and takes the hooks of its firewall out.
    pub fn disarm_stolen(&mut self) {
        let Member { agent, metal, .. } = &mut self.hosts[STOLEN];
        (*agent, metal.felix, metal.netfilter) = (None, None, None);
        metal.sh("for tables in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do
            for chain in INPUT OUTPUT FORWARD; do $tables -w -F $chain; done; $tables -w -t mangle -F; done");
    }

    /// Cuts the power, and starts the agent again with only what was on disk.
    pub fn power_cycle(&mut self, number: usize) {
        let host = &mut self.hosts[number];
        host.metal.cut_power(host.agent.take().unwrap_or_else(|| host.metal.agent()));
        (host.metal.machine, host.container) = machine(number);
        host.agent = Some(host.metal.agent());
        let machines = self.hosts.iter().map(|host| &host.metal);
        machines.for_each(|metal| _ = metal.sh("ip neighbour flush all"));
        sh("ip neighbour flush all");
    }

    /// Every rule of a host, without the agent's stamp, which is in the comments and in a pair of negated ports.
    pub fn firewall(&self, number: usize) -> String {
        self.hosts[number]
            .metal
            .sh(r#"for tables in iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft; do $tables-save; done |
            sed -nE 's/ -m comment --comment ("[^"]*"|[^ ]*)//g; s/! --sports [0-9]+,[0-9]+//; /^-A/p' | sort -s -k2,2"#)
    }

    pub fn machine_of(&self, caller: Caller) -> Option<&Machine> {
        match caller {
            Caller::Host(number) => Some(&self.hosts[number].metal.machine),
            Caller::ContainerOf(number) => self.hosts[number].container.as_ref(),
            Caller::Stranger => None,
        }
    }

    /// Those of `probes` that connect, each with its connection.
    pub fn connect(&self, probes: &[Probe]) -> Vec<(Probe, TcpStream)> {
        thread::scope(|scope| {
            let attempt = |probe: &Probe| {
                let (probe, machine) = (*probe, self.machine_of(probe.0));
                scope.spawn(move || Some((probe, connect(machine, probe.1, PATIENCE)?)))
            };
            Vec::from_iter(probes.iter().map(attempt)).into_iter().filter_map(|it| it.join().unwrap()).collect()
        })
    }

    pub fn open(&self, probes: &[Probe]) -> Vec<Probe> {
        self.connect(probes).into_iter().map(|(probe, _)| probe).collect()
    }
}

pub fn connect(machine: Option<&Machine>, address: &str, patience: Duration) -> Option<TcpStream> {
    let attempt = || {
        let card = || format!("%{}", sh("ip -o link show eth0 | cut -d: -f1").trim());
        let address = if address.contains("%0") { address.replace("%0", &card()) } else { address.to_owned() };
        TcpStream::connect_timeout(&address.parse::<SocketAddr>().unwrap(), patience).ok()
    };
    machine.map_or_else(attempt, |machine| machine.inside(attempt))
}

/// Those of the connections that still carry a byte there and back.
pub fn alive(connections: &[(Probe, TcpStream)]) -> Vec<Probe> {
    let sent = Vec::from_iter(connections.iter().filter(|(_, stream)| { stream }.write_all(b"x").is_ok()));
    let answers = |(_, stream): &&(Probe, TcpStream)| {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        { stream }.read_exact(&mut [0]).is_ok()
    };
    sent.into_iter().filter(answers).map(|(probe, _)| *probe).collect()
}
