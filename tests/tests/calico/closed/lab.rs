//! A cluster with default settings, and one host that listens on all of its addresses. The test's own thread is a stranger.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    process::Output,
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    gateway::{Gateway, Setup},
    installed::{calico::V1, stage::Stage, world::text},
    network::{GATEWAY, Machine, sh},
    process::Process,
};

use crate::{metal::Metal, site};

pub const HOST: &str = "db-1";
pub const FOUR: &str = "192.0.2.10";
pub const SIX: &str = "2001:db8::10";
pub const SSH: u16 = 22;
pub const SERVICES: [u16; 3] = [7001, 7002, 7003];
/// Some of Felix's default failsafes.
pub const CLUSTER_PORTS: [u16; 5] = [179, 2379, 2380, 6443, 6666];
/// A container's, which nothing on the host itself listens on.
pub const PUBLISHED: u16 = 5432;
const PATIENCE: Duration = Duration::from_millis(400);

pub struct Lab {
    pub agent: Option<Process>,
    pub metal: Metal,
    /// `legacy` or `nft`: the back end of both Felix and the host's own rules.
    pub backend: &'static str,
    pub container: Option<Machine>,
    pub gateway: Gateway,
    _typha: Process,
    pub stage: Stage,
}

pub fn all_ports() -> Vec<u16> {
    [&[SSH, PUBLISHED][..], &SERVICES, &CLUSTER_PORTS].concat()
}

/// On both versions of IP, in the namespace of the calling thread.
pub fn listen(ports: &[u16]) {
    for listener in ports.iter().map(|port| TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port)).unwrap()) {
        thread::spawn(move || listener.incoming().for_each(drop));
    }
}

/// Those of the `ports` of `addresses` that take a connection from the calling thread.
pub fn scan_all(addresses: &[&str], ports: &[u16]) -> BTreeSet<SocketAddr> {
    let targets = addresses.iter().flat_map(|ip| ports.iter().map(|port| SocketAddr::new(ip.parse().unwrap(), *port)));
    thread::scope(|scope| {
        let connect = |target| scope.spawn(move || TcpStream::connect_timeout(&target, PATIENCE).ok().map(|_| target));
        Vec::from_iter(targets.map(connect)).into_iter().filter_map(|probe| probe.join().unwrap()).collect()
    })
}

/// The open ports of one address, in rising order.
pub fn scan(address: &str) -> Vec<u16> {
    scan_all(&[address], &all_ports()).iter().map(SocketAddr::port).collect()
}

/// As after a boot: with its card and its services, and with no rule.
fn machine() -> Arc<Machine> {
    let machine = Machine::bare(0, &[]);
    machine.inside(|| {
        sh(&format!("ip address add {SIX}/64 dev eth0 nodad"));
        listen(&Vec::from_iter(all_ports().into_iter().filter(|port| *port != PUBLISHED)));
    });
    Arc::new(machine)
}

impl Lab {
    pub fn new(version: &'static str, backend: &'static str) -> Self {
        let stage = site::bare_cluster(version);
        // The bridge would otherwise take the address of each new host's port.
        sh("ip link set bridge0 address 02:00:00:00:00:01; ip address add 2001:db8::1/64 dev bridge0 nodad");
        let typha = site::typha(&stage, version, 5473);
        stage.declare(site::ADDRESS);
        let gateway = site::gateway(&stage, site::ADDRESS);
        stage.world.run_pods("serval", GATEWAY);
        let metal = Metal::on(version, machine());
        fs::create_dir_all(metal.host.path("etc")).unwrap();
        fs::write(metal.host.path("etc/felix.override.env"), format!("FELIX_IPTABLESBACKEND={backend}\n")).unwrap();
        Self { agent: None, metal, backend, container: None, gateway, _typha: typha, stage }
    }

    /// Enrolls the host with the label `role=db` and these flags, and starts its programs.
    pub fn join(&mut self, flags: &[&str]) {
        self.join_with(&self.stage.enroll(&[&[HOST, "--label=role=db"], flags].concat()));
    }

    pub fn join_with(&mut self, string: &str) {
        self.metal.run(&["join", string]).unwrap();
        self.restart_agent();
    }

    pub fn restart_agent(&mut self) {
        self.agent = None;
        self.agent = Some(self.metal.agent());
        self.metal.supervise();
    }

    pub fn set_scope(&mut self, scope: &str) {
        self.gateway.setup = std::mem::replace(&mut self.gateway.setup, Setup::new()).set("SCOPE", scope);
        self.gateway.restart();
    }

    pub fn stop_gateway(&self) {
        self.gateway.process.signal(Signal::KILL).unwrap();
    }

    /// Cuts the power, and starts the host's programs again with only what was on disk.
    pub fn power_cycle(&mut self) {
        self.metal.cut_power(self.agent.take().unwrap());
        (self.metal.machine, self.container) = (machine(), None);
        self.restart_agent();
    }

    /// Runs a script on the host, in which `iptables` and `ip6tables` are those of its back end.
    pub fn sh(&self, script: &str) -> String {
        self.metal.sh(&script.replace("tables ", &format!("tables-{} -w ", self.backend)))
    }

    /// A further card, `eth<number>`, on a network that the stranger is on too. Returns the host's addresses there.
    pub fn add_card(&self, number: u8) -> [String; 2] {
        let addresses = |last| [format!("198.51.{number}.{last}"), format!("2001:db8:{number}::{last}")];
        let configure = |card: &str, [four, six]: [String; 2]| {
            format!(
                "ip address add {four}/24 dev {card}; ip address add {six}/64 dev {card} nodad; ip link set {card} up"
            )
        };
        let path = self.metal.machine.path();
        sh(&format!(
            "ip link delete card{number} || true; ip link add card{number} type veth peer name eth{number} netns {path}"
        ));
        sh(&configure(&format!("card{number}"), addresses(1)));
        self.metal.sh(&configure(&format!("eth{number}"), addresses(10)));
        addresses(10)
    }

    /// Moves the first card into a bridge, or out of it again, with its addresses.
    pub fn bridge(&self, is_bridged: bool) {
        let (change, device) = match is_bridged {
            true => ("ip link add br0 up type bridge; ip address flush dev eth0; ip link set eth0 master br0", "br0"),
            false => ("ip link delete br0", "eth0"),
        };
        self.metal.sh(&format!(
            "{change}; ip address add {FOUR}/24 dev {device}; ip address add {SIX}/64 dev {device} nodad"
        ));
        sh("ip neighbour flush dev bridge0");
    }

    /// Starts a container that listens on its published port.
    pub fn publish(&mut self) {
        let container = self.metal.machine.publish(self.backend, PUBLISHED, PUBLISHED);
        container.inside(|| listen(&[PUBLISHED]));
        self.container = Some(container);
    }

    /// Makes the policy `db` allow these ports in, and nothing else.
    pub fn allow(&self, ports: &[u16], applies_on_forward: bool) {
        let rule = json!({"action": "Allow", "protocol": "TCP", "destination": {"ports": ports}});
        site::policy(
            &self.stage,
            json!({"types": ["Ingress"], "ingress": [rule], "applyOnForward": applies_on_forward}),
        );
    }

    pub fn delete_endpoint(&self) {
        self.stage.world.delete(&format!("/apis/{V1}/hostendpoints/{HOST}"));
    }

    /// Waits until a scan of `address` finds exactly `open`.
    #[track_caller]
    pub fn until_open(&mut self, address: &str, open: &[u16]) {
        let wanted = BTreeSet::from_iter(open.iter().copied());
        self.metal.until(&format!("{address} has exactly {open:?} open"), |_| scan(address).iter().eq(&wanted));
    }

    pub fn try_ctl(&self, arguments: &[&str]) -> Output {
        self.stage.servalctl(arguments).output().unwrap()
    }

    /// The host's newest row in `servalctl hosts`.
    pub fn row(&self) -> Value {
        let listed: Value = serde_json::from_slice(&self.try_ctl(&["hosts", "--json"]).stdout).unwrap_or_default();
        let rows = listed["hosts"].as_array().into_iter().flatten().filter(|row| row["host"] == HOST);
        rows.max_by_key(|row| row["connectedSince"].as_i64()).cloned().unwrap_or_default()
    }

    /// Waits until the row has this state and this exposure, and returns what it names as uncovered.
    #[track_caller]
    pub fn until_listed(&mut self, state: &str, exposure: &str) -> String {
        let mut row = Value::Null;
        let deadline = std::time::Instant::now() + serval_tests::process::PATIENCE;
        while row["state"] != state || row["exposure"] != exposure {
            assert!(std::time::Instant::now() < deadline, "it never became {state} and {exposure}: {row:#}");
            thread::sleep(Duration::from_millis(200));
            self.metal.supervise();
            row = self.row();
        }
        row["uncovered"].to_string()
    }

    /// The verdict for a connection from the stranger's address on the network of `address`.
    pub fn verdict(&self, address: &str, port: u16) -> String {
        let stranger = match address.parse().unwrap() {
            IpAddr::V4(_) => format!("{}.1", address.rsplit_once('.').unwrap().0),
            IpAddr::V6(_) => format!("{}:1", address.rsplit_once(':').unwrap().0),
        };
        text(&self.explain(&stranger, address, port)["verdict"]).to_owned()
    }

    #[track_caller]
    pub fn explain(&self, from: &str, to: &str, port: u16) -> Value {
        let output = self.try_ctl(&["explain", "--json", "--from", from, "--to", to, "--port", &port.to_string()]);
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if let Some(agent) = self.agent.as_ref().filter(|_| thread::panicking()) {
            let log = agent.log();
            eprintln!(
                "{}\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(3000))..],
                self.metal.report(&["status"]).0
            );
        }
    }
}
