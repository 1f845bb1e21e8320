//! Seeded policies and connections.

use std::net::IpAddr;

use fastrand::Rng;
use serde_json::{Value, json};

use super::network::{HOSTS, PODS, PORTS, Place, STRANGERS};

const CALICO: &str = "/apis/crd.projectcalico.org/v1";
const NAMES: [&str; 2] = ["web", "db"];
const NETS: [&str; 7] = [
    "192.0.2.10/32",
    "192.0.2.8/29",
    "192.0.2.12/32",
    "198.51.100.0/30",
    "198.51.100.2/32",
    "10.0.0.0/8",
    "10.2.0.0/16",
];
const NETS_6: [&str; 4] = ["fd00:1::10/128", "fd00:1::/64", "fd00:9::/64", "fd00:9::2/128"];

/// An object, and the path of its collection.
pub type Object = (String, Value);

#[derive(Debug, Clone)]
pub struct Case {
    pub from: (Place, IpAddr),
    pub to: (Place, IpAddr),
    /// `TCP`, `UDP` or `ICMP`.
    pub protocol: &'static str,
    pub port: u16,
    pub source_port: Option<u16>,
    /// Whether the peers are given by name.
    pub is_named: bool,
}

pub struct Cases {
    random: Rng,
    /// No connection has the ports of an earlier one, which the kernel would still be tracking.
    source_ports: std::ops::RangeFrom<u16>,
}

pub fn calico(kind: &str, name: &str, labels: Value, spec: Value) -> Object {
    let plural = kind.to_lowercase().replace("policy", "policie") + "s";
    let metadata = json!({"name": name, "labels": labels});
    (
        format!("{CALICO}/{plural}"),
        json!({"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": metadata, "spec": spec}),
    )
}

impl Cases {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), source_ports: 10_000.. }
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.random.usize(..odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn some<T: Copy + Into<Value>>(&mut self, choices: &[T]) -> Value {
        let count = self.random.usize(1..=3);
        let mut chosen = self.random.choose_multiple(choices.iter().copied(), count);
        self.random.shuffle(&mut chosen);
        Value::from_iter(chosen)
    }

    pub fn labels(&mut self) -> Value {
        let mut label = |name| (!self.one_in(3)).then(|| (name, self.pick(&["x", "xy", "y"])));
        Value::from_iter(["a", "b"].into_iter().filter_map(&mut label))
    }

    fn selector(&mut self) -> String {
        let (name, value) = (self.pick(&["a", "b"]), self.pick(&["x", "xy", "y"]));
        match self.random.usize(..10) {
            0 => "all()".to_owned(),
            1 | 2 => format!("has({name})"),
            3 => format!("!has({name})"),
            4 => format!("{name} == '{value}'"),
            5 => format!("{name} != '{value}'"),
            6 => format!("{name} in {{'{value}', 'y'}}"),
            7 => format!("{name} starts with 'x'"),
            8 => format!("({}) && ({})", self.selector(), self.selector()),
            _ => format!("({}) || ({})", self.selector(), self.selector()),
        }
    }

    fn ports(&mut self) -> Value {
        let all = [
            json!(PORTS[0]),
            json!(PORTS[1]),
            json!("7002:7003"),
            json!(NAMES[0]),
            json!(NAMES[1]),
            json!("10000:10400"),
        ];
        Value::from_iter((0..self.random.usize(1..=2)).map(|_| all[self.random.usize(..all.len())].clone()))
    }

    fn end(&mut self, nets: &[&'static str], port_odds: Option<usize>) -> Value {
        let mut end = json!({});
        for (field, odds) in [("selector", 4), ("notSelector", 9), ("namespaceSelector", 20)] {
            if self.one_in(odds) {
                end[field] = self.selector().into();
            }
        }
        for (field, odds) in [("nets", 7), ("notNets", 10)] {
            if self.one_in(odds) {
                end[field] = self.some(nets);
            }
        }
        for (field, odds) in port_odds.into_iter().flat_map(|odds| [("ports", odds), ("notPorts", 2 * odds)]) {
            if self.one_in(odds) {
                end[field] = self.ports();
            }
        }
        end
    }

    fn rule(&mut self, is_ingress: bool) -> Value {
        let mut rule =
            json!({"action": self.pick(&["Allow", "Allow", "Allow", "Allow", "Deny", "Deny", "Pass", "Log"])});
        if self.one_in(10) {
            rule[if is_ingress { "source" } else { "destination" }] =
                json!({"services": {"name": "svc", "namespace": "team"}});
            return rule;
        }
        let (is_ipv6, mut has_ports) = (self.one_in(4), false);
        match self.random.usize(..14) {
            0..6 => (rule["protocol"], has_ports) = (self.pick(&["TCP", "TCP", "UDP"]).into(), true),
            6 => (rule["protocol"], has_ports) = (6.into(), true),
            7 => rule["notProtocol"] = self.pick(&["TCP", "UDP"]).into(),
            8 | 9 => {
                let (name, types) = if is_ipv6 { ("ICMPv6", [128, 129]) } else { ("ICMP", [8, 0]) };
                (rule["protocol"], rule["ipVersion"]) = (name.into(), if is_ipv6 { 6 } else { 4 }.into());
                let icmp = self.pick(&["icmp", "notICMP"]);
                rule[icmp]["type"] = self.pick(&types).into();
                if self.one_in(2) {
                    rule[icmp]["code"] = self.random.u8(..2).into();
                }
            }
            10 => rule["ipVersion"] = if is_ipv6 { 6 } else { 4 }.into(),
            _ => {}
        }
        let nets = if is_ipv6 { &NETS_6[..] } else { &NETS };
        rule["source"] = self.end(nets, has_ports.then_some(6));
        rule["destination"] = self.end(nets, has_ports.then_some(2));
        rule
    }

    fn policy(&mut self, number: usize) -> Object {
        let tier = self.pick(&["default", "default", "first", "second", "absent"]);
        let mut spec = json!({"tier": tier, "selector": self.selector()});
        let types = match self.random.usize(..6) {
            0 => {
                (spec["doNotTrack"], spec["applyOnForward"]) = (true.into(), true.into());
                self.pick(&[&["Ingress", "Egress"][..], &["Ingress", "Egress"], &["Ingress"], &["Egress"]])
            }
            1 => {
                (spec["preDNAT"], spec["applyOnForward"]) = (true.into(), true.into());
                &["Ingress"]
            }
            _ => self.pick(&[&["Ingress", "Egress"][..], &["Ingress"], &["Ingress"], &["Egress"]]),
        };
        spec["types"] = types.into();
        for kind in types {
            spec[kind.to_lowercase()] =
                Value::from_iter((0..self.random.usize(..6)).map(|_| self.rule(*kind == "Ingress")));
        }
        if !self.one_in(4) {
            spec["order"] = self.pick(&[1.0, 2.0, 2.5]).into();
        }
        let kind = if self.one_in(7) { "StagedGlobalNetworkPolicy" } else { "GlobalNetworkPolicy" };
        calico(kind, &format!("{tier}.p{number}"), json!({}), spec)
    }

    fn host_endpoints(&mut self, place: Place) -> Vec<Object> {
        let interfaces = self.pick(&[&["eth0"][..], &["eth0"], &["eth0"], &[""], &["*"], &["eth0", "*"]]);
        let endpoint = |(number, interface): (usize, &&str)| {
            let ports = NAMES.map(
                |name| json!({"name": name, "port": self.pick(&PORTS[..3]), "protocol": self.pick(&["TCP", "UDP"])}),
            );
            let profiles = self.pick(&[
                &["projectcalico-default-allow"][..],
                &["projectcalico-default-allow"],
                &["kns.team"],
                &[],
            ]);
            let mut spec =
                json!({"node": place.name(), "expectedIPs": place.addresses(), "ports": ports, "profiles": profiles});
            if !interface.is_empty() {
                spec["interfaceName"] = json!(interface);
            }
            calico("HostEndpoint", &format!("{}-{number}", place.name()), self.labels(), spec)
        };
        interfaces.iter().enumerate().map(endpoint).collect()
    }

    /// All that one round has, besides the pods.
    pub fn objects(&mut self) -> Vec<Object> {
        let mut objects = Vec::from_iter(HOSTS.into_iter().flat_map(|host| self.host_endpoints(host)));
        for name in ["first", "second"] {
            let spec = json!({"order": self.pick(&[10, 20]), "defaultAction": self.pick(&["Pass", "Pass", "Deny"])});
            objects.push(calico("Tier", name, json!({}), spec));
        }
        for name in ["one", "two"] {
            let spec = json!({"nets": self.some(&[&NETS[..], &NETS_6].concat())});
            objects.push(calico("GlobalNetworkSet", name, self.labels(), spec));
        }
        let addresses = self.some(&["192.0.2.10", "192.0.2.11", "198.51.100.1", "10.1.0.1", "10.2.0.1"]);
        let slice = json!({
            "metadata": {"name": "svc", "labels": {"kubernetes.io/service-name": "svc"}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": addresses}],
            "ports": [{"name": "a", "port": PORTS[0]}, {"name": "b", "port": PORTS[1], "protocol": "UDP"}],
        });
        objects.push(("/apis/discovery.k8s.io/v1/namespaces/team/endpointslices".to_owned(), slice));
        objects.extend(Vec::from_iter((0..self.random.usize(2..8)).map(|number| self.policy(number))));
        objects
    }

    pub fn case(&mut self) -> Case {
        let host = self.pick(&HOSTS);
        let others =
            Vec::from_iter([HOSTS, HOSTS, PODS, STRANGERS].concat().into_iter().filter(|other| *other != host));
        let mut ends = [host, self.pick(&others)];
        self.random.shuffle(&mut ends);
        let version = usize::from(ends.iter().all(|end| end.addresses().len() > 1) && self.one_in(3));
        let [from, to] = ends.map(|end| (end, end.addresses()[version]));
        let protocol = self.pick(&["TCP", "TCP", "TCP", "UDP", "UDP", "ICMP"]);
        let source_port = self.source_ports.next().filter(|_| protocol != "ICMP" && self.one_in(2));
        let port = if self.one_in(8) { self.pick(&PORTS[3..]) } else { self.pick(&PORTS[..3]) };
        Case { from, to, protocol, port, source_port, is_named: self.one_in(2) }
    }
}
