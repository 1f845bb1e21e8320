//! No policy cuts a host off from the next one.

use std::{
    fs, io,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    process::Command,
    thread,
    time::Instant,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use serval_tests::{
    installed::{sandbox::Sandbox, stage::assert_has, world::LEGACY},
    network::{self, GATEWAY},
    process::{Process, eventually},
};

use crate::{
    metal::{Metal, Watch},
    on_each_calico,
    site::{self, PORTS, RESCUE, allow_only, cluster, policy, typha},
};

on_each_calico!(no_policy_locks_a_host_out);

fn no_policy_locks_a_host_out(version: &'static str) {
    let stage = cluster(version);
    let _typha = typha(&stage, version, 5473);
    let address = (GATEWAY, 443).into();
    stage.declare(address);
    let mut gateway = stage.replica(address).set("TYPHA_ENDPOINT", "127.0.0.1:5473").start();
    let elsewhere = TcpListener::bind((GATEWAY, 0)).unwrap();
    let elsewhere = elsewhere.local_addr().unwrap();

    let mut metal = Metal::join(version, &stage.enroll(&["db-1", "--interface=*", "--label=role=db"]));
    let agent = metal.agent();
    metal.until("Felix has programmed the endpoint", |metal| metal.rules().contains("cali-fh-any"));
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

    // Felix starts with no failsafe for the gateway, and the agent mends that by itself.
    drop(agent);
    let mut profile: Value = metal.host.read("etc/kubeconfig.host").parse().unwrap();
    profile["failsafes"]["servers"] = json!([]);
    fs::write(metal.host.path("etc/kubeconfig.host"), profile.to_string()).unwrap();
    metal.felix = None;
    let _agent = metal.agent();
    allow_only(&stage, PORTS[0]);
    metal.wait_for_open(&PORTS[..1]);
    metal.until("the way to the gateway is open", |metal| metal.reaches(address));

    // The cluster's own list changes.
    let watch = Watch::start(&metal.machine, PORTS[1]);
    let list = json!({"failsafeInboundHostPorts": [{"protocol": "TCP", "port": PORTS[2]}]});
    site::patch(&stage, "felixconfigurations", "default", list);
    metal.wait_for_open(&[PORTS[0], PORTS[2]]);
    assert!(!metal.machine.is_open(RESCUE));
    watch.was_never_open();

    stage.ctl(&["revoke", "db-1"]);
    eventually("the tunnel is closed", || metal.host.status()["inSync"] == false);
    assert_has(&metal.run(&["doctor"]).unwrap_err(), "the token check failed");
    metal.wait_for_open(&[PORTS[0], PORTS[2]]);
}

fn dnsmasq(address: Ipv4Addr, answers: &str) -> Process {
    let mut command = Command::new("dnsmasq");
    command
        .args("--no-daemon --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces --cache-size=0".split(' '));
    command.args(["--local=/test/", &format!("--listen-address={address}"), answers]);
    let dnsmasq = Process::spawn("dnsmasq", &mut command).unwrap();
    dnsmasq.wait_for_output("started").map(|()| dnsmasq).unwrap()
}

#[needs::test(calico, "dnsmasq")]
fn a_host_follows_the_gateway_to_a_new_address() {
    const NAME: &str = "hosts.example.test";
    let [old, new, dns] = [2, 3, 53].map(|last| Ipv4Addr::new(192, 0, 2, last));
    let stage = cluster("3.32");
    network::sh(&format!("for ip in {old} {new} {dns}; do ip address add $ip/24 dev bridge0; done"));
    let resolve_to = |address: Ipv4Addr| dnsmasq(dns, &format!("--host-record={NAME},{address}"));
    let (_typha, name_server) = (typha(&stage, "3.32", 5473), resolve_to(old));
    stage.world.declare(json!({"endpoint": format!("https://{NAME}")}));
    stage.world.child("deployments", "serval");
    let gateway = site::gateway(&stage, (old, 443).into());
    allow_only(&stage, PORTS[0]);

    // Neither the gateway's port nor DNS is in the cluster's failsafes.
    let mut metal = Metal::new("3.32");
    // As with systemd-resolved, programs ask a stub on loopback, and a second file names the stub's own server.
    let _stub = metal.machine.inside(|| dnsmasq([127, 0, 0, 53].into(), &format!("--server=/example.test/{dns}")));
    metal.mounts = format!(
        "mount -t tmpfs none /run; mkdir -p /run/systemd/resolve; cd /run/systemd/resolve
        echo nameserver {dns} >resolv.conf; echo nameserver 127.0.0.53 >stub; mount --bind stub /etc/resolv.conf\n"
    );
    metal.run(&["join", &stage.enroll(&["db-1", "--interface=*", "--label=role=db", "--deny"])]).unwrap();
    let agent = metal.agent();
    metal.wait_for_open(&PORTS[..1]);
    let moved = site::gateway(&stage, (new, 443).into());
    assert!(!metal.reaches(moved.https));

    // The old address goes dark, with no word to the host.
    let watch = Watch::start(&metal.machine, PORTS[2]);
    network::sh(&format!("ip address delete {old}/24 dev bridge0"));
    drop((gateway, name_server));
    let (name_server, started) = (resolve_to(new), Instant::now());
    allow_only(&stage, PORTS[1]);
    metal.wait_for_open(&PORTS[1..2]);
    println!("new policy arrived {:?} after the move", started.elapsed());
    watch.was_never_open();

    // With neither DNS nor a gateway, a boot brings the same firewall and the same failsafes.
    let way = moved.https;
    drop((moved, name_server));
    let mut agent = agent;
    agent.signal(Signal::TERM).and_then(|()| agent.wait()).unwrap();
    metal.reboot(agent);
    let _agent = metal.agent();
    metal.wait_for_open(&PORTS[1..2]);
    let _back = TcpListener::bind(way).unwrap();
    assert!(metal.reaches(way));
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
    let stage = cluster("3.32");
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
