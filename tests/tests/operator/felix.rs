//! From a bare host to enforced policy, with real Typha, real Felix and a real firewall. These need `CALICO_BIN`.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use serval_tests::{
    installed::{
        calico::{self, Crds, V1, object},
        sandbox::Sandbox,
        world::LEGACY,
    },
    network::{self, GATEWAY, Machine, felix_command},
    process::{Process, eventually},
    tools,
};

use crate::stage::{Host, Stage, assert_has};

const PORTS: [u16; 3] = [7001, 7002, 7003];
/// In the cluster's own failsafe list, and not in Felix's.
const RESCUE: u16 = 2222;

struct Metal {
    felix: Option<Process>,
    version: &'static str,
    host: Host,
    machine: Machine,
}

impl Metal {
    fn join(version: &'static str, string: &str) -> Self {
        let metal = Self {
            felix: None,
            version,
            host: Host::new(),
            machine: Machine::new(0, &[&PORTS[..], &[RESCUE]].concat()),
        };
        metal.run(&["join", string]).unwrap();
        metal
    }

    fn run(&self, args: &[&str]) -> Result<String, String> {
        self.machine.inside(|| self.host.run(args))
    }

    fn agent(&self) -> Process {
        let agent = self.machine.inside(|| Process::spawn("serval-agent", &mut self.host.command(&["run"])).unwrap());
        // As under systemd, Felix starts only once the agent has written its settings.
        agent.wait_for_output(" INFO ").unwrap();
        agent
    }

    /// Waits until exactly these of [`PORTS`] are open, and starts Felix whenever it is not running.
    #[track_caller]
    fn wait_for_open(&mut self, open: &[u16]) {
        eventually(&format!("exactly {open:?} are open"), || {
            if !self.felix.as_mut().is_some_and(Process::is_running) {
                let mut command = felix_command(self.version);
                command.envs(self.host.felix_env());
                self.felix = Some(self.machine.inside(|| Process::spawn("calico-felix", &mut command).unwrap()));
            }
            PORTS.iter().all(|port| self.machine.is_open(*port) == open.contains(port))
        });
    }

    fn reaches(&self, address: SocketAddr) -> bool {
        self.machine.inside(|| TcpStream::connect_timeout(&address, Duration::from_millis(250)).is_ok())
    }
}

fn cluster(crds: Crds) -> Stage {
    network::become_cluster();
    // The address only goes into its certificate.
    let stage = Stage::new(crds, &[&format!("--advertise-address={GATEWAY}")]);
    let port = |protocol, port: u16| json!([{"protocol": protocol, "port": port}]);
    let spec = json!({
        "wireguardEnabled": true,
        "bpfEnabled": true,
        "failsafeInboundHostPorts": port("tcp", RESCUE),
        "failsafeOutboundHostPorts": port("udp", 53),
    });
    stage.world.apply(vec![object(V1, "FelixConfiguration", None, "default", json!({"spec": spec}))]);
    stage
}

/// The cluster's own, on loopback.
fn typha(stage: &Stage, version: &str, port: u16) -> Process {
    let mut typha = tools::calico(version, "typha");
    typha.env("KUBECONFIG", &stage.world.cluster.kubeconfig);
    typha.envs([("TYPHA_DATASTORETYPE", "kubernetes"), ("TYPHA_SERVERHOST", "127.0.0.1")]);
    typha.envs([("TYPHA_LOGFILEPATH", "none"), ("TYPHA_LOGSEVERITYSYS", "none")]);
    Process::spawn("calico-typha", typha.env("TYPHA_SERVERPORT", port.to_string())).unwrap()
}

/// Denies everything, in and out, but one port in.
fn allow_only(stage: &Stage, port: u16) {
    let ingress = json!([{"action": "Allow", "protocol": "TCP", "destination": {"ports": [port]}}, {"action": "Deny"}]);
    policy(stage, json!({"types": ["Ingress", "Egress"], "ingress": ingress, "egress": [{"action": "Deny"}]}));
}

fn policy(stage: &Stage, mut spec: Value) {
    (spec["tier"], spec["selector"]) = (json!("default"), json!("role == 'db'"));
    stage.world.apply(vec![object(V1, "GlobalNetworkPolicy", None, "default.db", json!({"spec": spec}))]);
}

fn no_policy_locks_a_host_out(version: &'static str, crds: Crds) {
    let stage = cluster(crds);
    let _typha = typha(&stage, version, 5473);
    let address = (GATEWAY, 443).into();
    stage.declare(address);
    let mut gateway = stage.replica(address).set("TYPHA_ENDPOINT", "127.0.0.1:5473").start();
    let elsewhere = TcpListener::bind((GATEWAY, 0)).unwrap();
    let elsewhere = elsewhere.local_addr().unwrap();

    let mut metal = Metal::join(version, &stage.enroll(&["db-1", "--interface=*", "--label=role=db"]));
    let agent = metal.agent();
    eventually("Felix has programmed the endpoint", || {
        metal.wait_for_open(&PORTS);
        metal.machine.inside(|| network::sh("iptables-legacy-save")).contains("cali-fh-any-interface")
    });
    assert!(PORTS.iter().all(|port| metal.machine.is_open(*port)) && metal.reaches(elsewhere), "joining cut traffic");
    allow_only(&stage, PORTS[0]);
    metal.wait_for_open(&PORTS[..1]);
    let report = metal.run(&["doctor"]).unwrap();
    println!("{report}{}", metal.run(&["status"]).unwrap());
    assert_has(&report, "ok    Felix");

    // Every connection is made anew, under a policy that allows none.
    policy(
        &stage,
        json!({"types": ["Ingress", "Egress"], "ingress": [{"action": "Deny"}], "egress": [{"action": "Deny"}]}),
    );
    metal.wait_for_open(&[]);
    assert!(metal.machine.is_open(RESCUE) && !metal.reaches(elsewhere));
    gateway.restart();
    metal.felix = None;
    drop(agent);
    let agent = metal.agent();
    allow_only(&stage, PORTS[1]);
    metal.wait_for_open(&PORTS[1..2]);

    let (felix, old) = (metal.felix.as_ref().map(Process::id), metal.host.read("etc/kubeconfig.token"));
    stage.ctl(&["rotate", "db-1"]);
    assert_has(&metal.run(&["rotate"]).unwrap(), "Took up");
    eventually("the old credential is dead", || !stage.accepts(&old));
    gateway.restart();
    allow_only(&stage, PORTS[2]);
    metal.wait_for_open(&PORTS[2..]);
    assert_eq!(metal.felix.as_ref().map(Process::id), felix, "Felix restarted");

    // Without the gateway among its failsafes the host is locked out, until the manual's remedy.
    let mut profile: Value = metal.host.read("etc/kubeconfig.host").parse().unwrap();
    profile["failsafes"]["servers"] = json!([]);
    std::fs::write(metal.host.path("etc/kubeconfig.host"), profile.to_string()).unwrap();
    drop(agent);
    metal.felix = None;
    let _agent = metal.agent();
    eventually("the host is locked out", || (metal.wait_for_open(&PORTS[2..]), !metal.reaches(address)).1);
    metal.felix = None;
    let let_out = |verb| network::sh(&format!("iptables-legacy {verb} OUTPUT -p tcp --dport 443 -j ACCEPT"));
    metal.machine.inside(|| let_out("-I"));
    metal.run(&["failsafes"]).unwrap();
    allow_only(&stage, PORTS[0]);
    metal.wait_for_open(&PORTS[..1]);
    metal.machine.inside(|| let_out("-D"));
    assert!(metal.reaches(address));

    stage.ctl(&["revoke", "db-1"]);
    eventually("the tunnel is closed", || metal.run(&["status"]).is_err());
    assert_has(&metal.run(&["doctor"]).unwrap_err(), "the token check failed");
    metal.wait_for_open(&PORTS[..1]);
}

#[needs::test(calico)]
fn calico_3_33_is_never_locked_out() {
    no_policy_locks_a_host_out("3.33", calico::CALICO_3_33);
}

#[needs::test(calico)]
fn calico_3_32_is_never_locked_out() {
    no_policy_locks_a_host_out("3.32", calico::CALICO_3_32);
}

#[needs::test(calico)]
fn calico_3_30_is_never_locked_out() {
    no_policy_locks_a_host_out("3.30", calico::CALICO_3_30);
}

/// What stands before an API server that hosts can reach.
fn forward(listener: TcpListener, to: SocketAddr) {
    for near in listener.incoming().flatten() {
        let Ok(far) = TcpStream::connect(to) else { return };
        for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
            thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(std::net::Shutdown::Both)));
        }
    }
}

#[needs::test(calico)]
fn a_host_syncs_in_legacy_mode_and_then_moves_to_the_gateway() {
    let stage = cluster(calico::CALICO_3_32);
    let world = &stage.world;
    let grant =
        "create clusterrolebinding typha --clusterrole=cluster-admin --serviceaccount=calico-system:calico-typha";
    world.cluster.kubectl(&grant.split(' ').collect::<Vec<_>>()).unwrap();
    let address = SocketAddr::from((GATEWAY, 8449));
    world.declare(json!({"endpoint": format!("https://{address}"), "typhaEndpoint": format!("{GATEWAY}:5473")}));
    let mut sandbox = Sandbox::new(world, &world.child("deployments", LEGACY), [127, 0, 0, 53].into(), &[]);
    let legacy = Process::spawn(LEGACY, &mut sandbox.enter_typha("3.32")).unwrap();
    let (front, api) =
        (TcpListener::bind((GATEWAY, 443)).unwrap(), world.cluster.url["https://".len()..].parse().unwrap());
    thread::spawn(move || forward(front, api));

    let string = stage.enroll(&["db-1", "--interface=*", "--label=role=db", &format!("--server=https://{GATEWAY}")]);
    let mut metal = Metal::join("3.32", &string);
    let agent = metal.agent();
    allow_only(&stage, PORTS[0]);
    metal.wait_for_open(&PORTS[..1]);
    assert_has(&metal.run(&["doctor"]).unwrap(), "ok    Typha");
    metal.felix = None;
    allow_only(&stage, PORTS[1]);
    metal.wait_for_open(&PORTS[1..2]);

    // The manual's four steps.
    let to_gateway = json!({"action": "Allow", "protocol": "TCP", "destination": {"ports": [address.port()]}});
    policy(&stage, json!({"types": ["Ingress", "Egress"], "egress": [to_gateway]}));
    metal.wait_for_open(&[]);
    let switch = r#"{"spec": {"typhaEndpoint": null}}"#;
    world.cluster.kubectl(&["patch", "nonclusterhost", "tigera-secure", "--type", "merge", "-p", switch]).unwrap();
    drop(legacy);
    let _typha = typha(&stage, "3.32", 5474);
    let _gateway = stage.replica(address).set("TYPHA_ENDPOINT", "127.0.0.1:5474").start();
    metal.run(&["join", &stage.enroll(&["db-1"])]).unwrap();
    drop(agent);
    metal.felix = None;
    let _agent = metal.agent();
    allow_only(&stage, PORTS[2]);
    metal.wait_for_open(&PORTS[2..]);
    assert_has(&metal.run(&["doctor"]).unwrap(), "ok    tunnel");
}
