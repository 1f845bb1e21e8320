//! A fleet whose policies are as varied as a company's, for measuring `servalctl exposure` and `servalctl diff`.
//!
//! The hosts of a role, and the pods of an app, are scattered over the addresses, so no set of them is a range.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
};

use serde_json::{Value, json};
use serval_calico::Protocol;
use serval_flows::{
    Flow, FlowBreadth, FlowDirection, FlowKey, FlowPorts, FlowTally, HistoryCoverage, HostFlows, ListeningPort,
};
use serval_objects::{FileErrors, ObjectFiles};
use serval_report::{Faults, HostReport};

const ROLES: usize = 300;
const APPS: usize = 2000;
const NAMESPACES: usize = 200;
const PODS_ON_A_NODE: usize = 100;
const PARTNERS: usize = 20;
const THREATS: usize = 1000;
const FLOWS_OF_A_HOST: usize = 100;
/// The role whose hosts scrape all others.
const MONITORING: usize = 0;
const METRICS_PORT: u16 = 9100;
/// The role that the narrow edit is about.
const EDITED_ROLE: usize = 1;

#[derive(Debug, Clone, Copy)]
pub struct SampleFleet {
    pub hosts: usize,
    pub pods: usize,
    pub policies: usize,
}

/// What a pull request does to the fleet's files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SampleEdit {
    /// One role's service moves to another port.
    Narrow,
    /// So do the metrics of every host.
    Wide,
}

fn host_address(host: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x0a00_0001 + 3 * host as u32)
}

fn pod_address(pod: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x0a80_0001 + (pod / PODS_ON_A_NODE * 128 + pod % PODS_ON_A_NODE) as u32)
}

/// A public address that looks random.
fn scattered(number: usize) -> Ipv4Addr {
    Ipv4Addr::from(0x2000_0000 + ((number as u32).wrapping_mul(2_654_435_761) >> 2))
}

fn service_port(role: usize) -> u16 {
    [5432, 8080, 6379, 9092, 3306, 8443, 27017][role % 7]
}

/// The role whose hosts use the service of `role`.
fn clients_of(role: usize) -> usize {
    (role * 7 + 3) % ROLES
}

fn runs_containers(role: usize) -> bool {
    role % 20 == 4
}

fn object(kind: &str, metadata: Value, spec: Value) -> Value {
    json!({"apiVersion": "projectcalico.org/v3", "kind": kind, "metadata": metadata, "spec": spec})
}

fn global_policy(name: &str, spec: Value) -> Value {
    object("GlobalNetworkPolicy", json!({"name": name}), spec)
}

fn allow_from(source: Value, ports: Value) -> Value {
    json!({"action": "Allow", "protocol": "TCP", "source": source, "destination": {"ports": ports}})
}

fn allow_to(protocol: &str, mut destination: Value, ports: Value) -> Value {
    destination["ports"] = ports;
    json!({"action": "Allow", "protocol": protocol, "destination": destination})
}

fn hosts_of(role: usize) -> Value {
    json!({"selector": format!("role == 'role-{}'", role % ROLES), "namespaceSelector": "global()"})
}

fn pods_of(app: usize) -> Value {
    let (app, team) = (app % APPS, app % NAMESPACES);
    json!({"selector": format!("app == 'app-{app}'"), "namespaceSelector": format!("team == 'team-{team}'")})
}

fn network_sets() -> Vec<Value> {
    let set = |name: String, labels: Value, nets: Vec<String>| {
        object("GlobalNetworkSet", json!({"name": name, "labels": labels}), json!({"nets": nets}))
    };
    let partner = |number: usize| {
        let network = |at: usize| Ipv4Addr::from(scattered(THREATS + 10 * number + at).to_bits() & !0xff);
        let nets = (0..10).map(|at| format!("{}/24", network(at))).collect();
        set(format!("partner-{number}"), json!({"partner": format!("partner-{number}")}), nets)
    };
    let offices = ["192.0.2.0/24", "198.51.100.0/25", "2001:db8:1::/48"].map(str::to_owned);
    let threats = (0..THREATS).map(|number| format!("{}/32", scattered(number))).collect();
    let own = [
        set("offices".into(), json!({"network": "offices"}), offices.into()),
        set("threats".into(), json!({"feed": "threats"}), threats),
    ];
    own.into_iter().chain((0..PARTNERS).map(partner)).collect()
}

fn for_every_host(edit: Option<SampleEdit>) -> Vec<Value> {
    let threats = json!({"selector": "feed == 'threats'"});
    let metrics = json!([METRICS_PORT + u16::from(edit == Some(SampleEdit::Wide))]);
    let blocked = json!({
        "tier": "security", "order": 10, "selector": "has(role)", "types": ["Ingress", "Egress"],
        "ingress": [{"action": "Deny", "source": threats}, {"action": "Pass"}],
        "egress": [{"action": "Deny", "destination": threats}, {"action": "Pass"}],
    });
    let operations = json!({"order": 100, "selector": "has(role)", "ingress": [
        allow_from(hosts_of(MONITORING), metrics.clone()),
        allow_from(pods_of(0), metrics),
        allow_from(json!({"selector": "network == 'offices'"}), json!([2222, "60000:61000"])),
        {"action": "Allow", "protocol": "ICMP", "icmp": {"type": 8}, "source": {"nets": ["10.0.0.0/8"]}},
    ]});
    let outbound = json!({"order": 100, "selector": "has(role)", "types": ["Egress"], "egress": [
        allow_to("UDP", json!({"nets": ["10.255.0.0/24"]}), json!([53, 123])),
        allow_to("TCP", json!({"notNets": ["10.0.0.0/8"]}), json!([443])),
    ]});
    let lab = json!({"order": 900, "selector": "env == 'staging' && zone != 'c'", "types": ["Ingress", "Egress"],
        "ingress": [allow_from(json!({"selector": "env == 'staging'"}), json!(["8000:8999"]))],
        "egress": [{"action": "Allow", "destination": {"notSelector": "env == 'prod'"}}],
    });
    let all = [("security.threats", blocked), ("operations", operations), ("outbound", outbound), ("staging", lab)];
    all.map(|(name, spec)| global_policy(name, spec)).into()
}

fn into_role(role: usize, edit: Option<SampleEdit>) -> Value {
    let port = service_port(role) + u16::from(edit == Some(SampleEdit::Narrow) && role == EDITED_ROLE);
    let own = json!({"selector": format!("role == 'role-{role}' && env == 'prod'")});
    let mut rules = vec![
        allow_from(hosts_of(clients_of(role)), json!([port])),
        allow_from(pods_of(role * 5 + 1), json!([port, 8081])),
        allow_from(own, json!([format!("{}:{}", 7000 + role, 7010 + role)])),
    ];
    let partner = json!({"selector": format!("partner == 'partner-{}'", role % PARTNERS)});
    rules.extend((role % 3 == 2).then(|| allow_from(partner, json!([443]))));
    rules.extend((role % 25 == 9).then(|| allow_from(json!({}), json!([80, 443]))));
    if role % 11 == 5 {
        rules.insert(0, json!({"action": "Deny", "source": {"selector": "env == 'staging' && zone == 'a'"}}));
    }
    let selector = format!("role == 'role-{role}'");
    let spec = json!({"order": 200, "selector": selector, "applyOnForward": runs_containers(role), "ingress": rules});
    global_policy(&format!("into-role-{role}"), spec)
}

fn out_of_role(role: usize) -> Value {
    let served = (0..ROLES).filter(|other| clients_of(*other) == role);
    let mut rules = Vec::from_iter(served.map(|other| allow_to("TCP", hosts_of(other), json!([service_port(other)]))));
    rules.push(allow_to("TCP", pods_of(role * 3), json!(["http"])));
    rules.push(allow_to("TCP", hosts_of(role), json!(["7000:7400"])));
    rules.extend((role == MONITORING).then(|| allow_to("TCP", json!({"selector": "has(role)"}), json!(["9100:9199"]))));
    let spec =
        json!({"order": 300, "selector": format!("role == 'role-{role}'"), "types": ["Egress"], "egress": rules});
    global_policy(&format!("out-of-role-{role}"), spec)
}

fn for_app(app: usize) -> Value {
    let mut spec = json!({"selector": format!("app == 'app-{app}'"), "ingress": [
        allow_from(json!({"selector": "layer in {'front', 'middle'}"}), json!(["http"])),
        allow_from(pods_of(app + 17), json!([8080, 9090])),
        allow_from(hosts_of(app / 3), json!([8080])),
    ]});
    if app % 3 == 1 {
        let to_hosts = allow_to("TCP", hosts_of(app / 5), json!([service_port(app / 5 % ROLES)]));
        spec["egress"] = json!([to_hosts, allow_to("UDP", json!({}), json!([53]))]);
    }
    object(
        "NetworkPolicy",
        json!({"name": format!("app-{app}"), "namespace": format!("team-{}", app % NAMESPACES)}),
        spec,
    )
}

/// What is in the cluster, and not in the fleet's files.
fn platform() -> Vec<Value> {
    let namespace = |number| {
        let name = format!("team-{number}");
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"team": name}}})
    };
    let pools = [
        object("IPPool", json!({"name": "pods"}), json!({"cidr": "10.128.0.0/10", "natOutgoing": true})),
        object("IPPool", json!({"name": "hosts"}), json!({"cidr": "10.0.0.0/9", "disabled": true})),
    ];
    (0..NAMESPACES).map(namespace).chain(pools).collect()
}

fn as_yaml(objects: Vec<Value>) -> String {
    objects.iter().map(|object| format!("---\n{object:#}\n")).collect()
}

fn host_entry(host: usize) -> (String, Value) {
    let labels = json!({
        "hostendpoint.projectcalico.org/type": "nonclusterhost",
        "name": format!("host-{host}"),
        "role": format!("role-{}", host % ROLES),
        "env": if host / ROLES % 4 == 3 { "staging" } else { "prod" },
        "zone": (["a", "b", "c"][host / ROLES % 3]),
    });
    let value = json!({"name": "*", "expected_ipv4_addrs": [host_address(host)], "labels": labels});
    (format!("/calico/v1/host/host-{host}/endpoint/host-{host}"), value)
}

fn pod_entry(pod: usize) -> (String, Value) {
    let (app, node) = (pod * 7 % APPS, pod / PODS_ON_A_NODE);
    let team = format!("team-{}", app % NAMESPACES);
    let labels = json!({
        "app": format!("app-{app}"),
        "layer": (["front", "middle", "back"][app % 3]),
        "pod-template-hash": format!("{:08x}", scattered(app).to_bits()),
        "projectcalico.org/namespace": team,
        "projectcalico.org/orchestrator": "k8s",
        "projectcalico.org/serviceaccount": "default",
    });
    let value = json!({
        "state": "active",
        "name": format!("cali{pod:011x}"),
        "profile_ids": [format!("kns.{team}")],
        "ipv4_nets": [format!("{}/32", pod_address(pod))],
        "ipv6_nets": [],
        "labels": labels,
        "generate_name": format!("app-{app}-"),
        "ports": [{"name": "http", "protocol": "tcp", "port": 8080 + app % 2}],
    });
    (format!("/calico/v1/host/node-{node}/workload/k8s/{team}%2fapp-{app}-{pod:05x}/endpoint/eth0"), value)
}

fn node_entry(node: usize) -> (String, Value) {
    let (name, address) = (format!("node-{node}"), Ipv4Addr::from(0xac10_0001 + node as u32));
    let spec = json!({
        "bgp": {"ipv4Address": format!("{address}/16")},
        "addresses": [{"address": address, "type": "InternalIP"}],
    });
    let key = format!("/calico/resources/v3/projectcalico.org/nodes/{name}");
    (key, object("Node", json!({"name": name, "labels": {"kubernetes.io/hostname": name}}), spec))
}

impl SampleFleet {
    fn objects(&self, edit: Option<SampleEdit>) -> Vec<Value> {
        let mut policies = for_every_host(edit);
        for number in 0..self.policies {
            policies.extend((number < ROLES).then(|| into_role(number, edit)));
            policies.extend((number < ROLES && number % 3 != 2).then(|| out_of_role(number)));
            policies.extend((number < APPS).then(|| for_app(number)));
        }
        policies.truncate(self.policies);
        let tier = object("Tier", json!({"name": "security"}), json!({"order": 100}));
        [vec![tier], network_sets(), policies].concat()
    }

    /// All of the fleet's tiers, network sets and policies, as a repository holds them after `edit`.
    pub fn files(&self, edit: SampleEdit) -> String {
        as_yaml(self.objects(Some(edit)))
    }

    /// The keys and values that Typha sends before any edit.
    pub fn entries(&self) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, FileErrors> {
        let files = ObjectFiles::parse("fleet.yaml", &as_yaml([platform(), self.objects(None)].concat()))?;
        let mut entries =
            BTreeMap::from_iter(files.alone()?.entries().map(|(key, value)| (key.to_vec(), value.to_vec())));
        let nodes = (0..self.pods.div_ceil(PODS_ON_A_NODE)).map(node_entry);
        let endpoints = (0..self.hosts).map(host_entry).chain((0..self.pods).map(pod_entry));
        entries.extend(nodes.chain(endpoints).map(|(key, value)| (key.into(), value.to_string().into())));
        Ok(entries)
    }

    /// That of a sound host with one interface. Some publish a container's port.
    pub fn report(host: usize) -> HostReport {
        let role = host % ROLES;
        let port = service_port(role);
        let published =
            json!({"protocol": 6, "ports": [port, port], "toAddress": "172.17.0.2", "toPorts": [port, port]});
        let details = json!({
            "failsafes": ["tcp:22,udp:68", "udp:53,udp:67,tcp:192.0.2.10:8449"],
            "firewall": {"exposure": "closed"},
            "network": {
                "addresses": {host_address(host).to_string(): null},
                "linkLocal": [format!("fe80::1:{:x}", host as u16)],
                "routes": [["0.0.0.0/0", null], ["10.0.0.0/9", null], ["fe80::/64", null]],
                "translations": Vec::from_iter(runs_containers(role).then_some(published)),
            },
        });
        let details = serde_json::from_value(details).expect("these are the details of a report");
        HostReport { felix_version: Some("v3.32.1".into()), faults: Some(Faults::default()), ..details }
    }

    /// Its answer to any question. One flow is a scrape of its metrics, one is a client of its service, and the others go to the internet.
    pub fn history(host: usize) -> HostFlows {
        let (own, role) = (IpAddr::from(host_address(host)), host % ROLES);
        let flow = |direction, from: IpAddr, to: IpAddr, port| {
            let key = FlowKey {
                direction,
                protocol: Protocol::TCP,
                from: from.into(),
                to: to.into(),
                ports: FlowPorts::One(port),
                translated: None,
                allowed: true,
                breadth: FlowBreadth::Single,
            };
            Flow::new(key, FlowTally { count: 1000, answered: 1000, first: 0, last: 86_400, was_open: false })
        };
        let mut flows = vec![
            flow(FlowDirection::In, pod_address(0).into(), own, METRICS_PORT),
            flow(FlowDirection::In, host_address(clients_of(role)).into(), own, service_port(role)),
        ];
        let site = |number| scattered(10 * THREATS + host + number).into();
        flows.extend((flows.len()..FLOWS_OF_A_HOST).map(|number| flow(FlowDirection::Out, own, site(number), 443)));
        let coverage = HistoryCoverage { now: 86_400, since: Some(0), ..HistoryCoverage::default() };
        let listening = [22, METRICS_PORT, service_port(role)].map(|port| ListeningPort {
            protocol: Protocol::TCP,
            address: Ipv4Addr::UNSPECIFIED.into(),
            port,
            owner: None,
        });
        HostFlows { coverage: Some(coverage), flows, listening: listening.into(), ..HostFlows::default() }
    }

    /// How many flows of all histories `edit` cuts.
    pub fn flows_cut_by(&self, edit: SampleEdit) -> u64 {
        (0..self.hosts).filter(|host| edit == SampleEdit::Wide || host % ROLES == EDITED_ROLE).count() as u64
    }
}
