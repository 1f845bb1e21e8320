//! The cluster's side: an install in a network of its own, with real Typha and the policy for the hosts.

use std::{
    collections::BTreeMap,
    net::{SocketAddr, TcpStream},
    process::Command,
};

use serde_json::{Value, json};
use serval_tests::{
    cluster::LocalCluster,
    gateway::Gateway,
    host::{Host, felix},
    installed::{
        calico::{self, V1, object},
        stage::Stage,
    },
    network::{self, GATEWAY},
    process::Process,
    tools,
};

pub const PORTS: [u16; 3] = [7001, 7002, 7003];
/// In the cluster's own failsafe list, and not in Felix's.
pub const RESCUE: u16 = 2222;
/// Its port is in no list of failsafes.
pub const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(GATEWAY), 8449);

/// With none of Calico's objects.
pub fn bare_cluster(version: &str) -> Stage {
    network::become_cluster();
    let crds = match version {
        "3.30" => calico::CALICO_3_30,
        "3.32" => calico::CALICO_3_32,
        _ => calico::CALICO_3_33,
    };
    // The address only goes into its certificate.
    Stage::with_groups(crds, &[&format!("--advertise-address={GATEWAY}")])
}

pub fn cluster(version: &str) -> Stage {
    let stage = bare_cluster(version);
    configure(
        &stage,
        "default",
        json!({
            "wireguardEnabled": true,
            "bpfEnabled": true,
            "failsafeInboundHostPorts": [{"protocol": "tcp", "port": RESCUE}],
            "failsafeOutboundHostPorts": [{"protocol": "udp", "port": 123}],
        }),
    );
    stage
}

/// A cluster with Typha, and a gateway at [`ADDRESS`].
pub fn running(version: &str) -> (Stage, Process, Gateway) {
    let stage = cluster(version);
    let typha = typha(&stage, version, 5473);
    stage.declare(ADDRESS);
    let gateway = gateway(&stage, ADDRESS);
    (stage, typha, gateway)
}

pub fn gateway(stage: &Stage, address: SocketAddr) -> Gateway {
    let gateway = stage.replica(address).set("TYPHA_ENDPOINT", "127.0.0.1:5473").start();
    gateway.wait_for_metric("upstream_in_sync", 1);
    gateway
}

/// The cluster's own, on loopback.
pub fn typha(stage: &Stage, version: &str, port: u16) -> Process {
    Process::spawn("calico-typha", &mut typha_command(stage, version, port)).unwrap()
}

pub fn typha_command(stage: &Stage, version: &str, port: u16) -> Command {
    typha_of(&stage.world.cluster, version, port)
}

pub fn typha_of(cluster: &LocalCluster, version: &str, port: u16) -> Command {
    let mut typha = tools::calico(version, "typha");
    typha.env("KUBECONFIG", &cluster.kubeconfig);
    typha.envs([("TYPHA_DATASTORETYPE", "kubernetes"), ("TYPHA_SERVERHOST", "127.0.0.1")]);
    typha.envs([("TYPHA_LOGFILEPATH", "none"), ("TYPHA_LOGSEVERITYSYS", "none")]);
    typha.env("TYPHA_SERVERPORT", port.to_string());
    typha
}

pub fn create(stage: &Stage, kind: &str, name: &str, spec: Value) {
    stage.world.apply(vec![object(V1, kind, None, name, json!({"spec": spec}))]);
}

pub fn configure(stage: &Stage, name: &str, spec: Value) {
    create(stage, "FelixConfiguration", name, spec);
}

/// Merges `spec` into one of Calico's objects.
pub fn patch(stage: &Stage, plural: &str, name: &str, spec: Value) {
    stage.world.send("PATCH", &format!("/apis/{V1}/{plural}/{name}"), json!({"spec": spec}));
}

/// One pool of each kind of overlay.
pub fn add_pools(stage: &Stage) {
    for (name, cidr, ipip, vxlan) in [
        ("ipip", "10.1.0.0/16", "Always", "Never"),
        ("vxlan", "10.2.0.0/16", "Never", "CrossSubnet"),
        ("six", "fd00:2::/48", "Never", "Always"),
    ] {
        create(stage, "IPPool", name, json!({"cidr": cidr, "ipipMode": ipip, "vxlanMode": vxlan, "natOutgoing": true}));
    }
}

/// Denies everything, in and out, but one port in.
pub fn allow_only(stage: &Stage, port: u16) {
    let ingress = json!([{"action": "Allow", "protocol": "TCP", "destination": {"ports": [port]}}, {"action": "Deny"}]);
    policy(stage, json!({"types": ["Ingress", "Egress"], "ingress": ingress, "egress": [{"action": "Deny"}]}));
}

pub fn policy(stage: &Stage, mut spec: Value) {
    (spec["tier"], spec["selector"]) = (json!("default"), json!("role == 'db'"));
    create(stage, "GlobalNetworkPolicy", "default.db", spec);
}

/// All that the Typha on loopback serves.
pub fn typhas_keys() -> BTreeMap<String, String> {
    let mut client = Host::on(TcpStream::connect("127.0.0.1:5473").unwrap(), felix());
    client.read_until(|client| client.view.in_sync);
    client.view.content
}
