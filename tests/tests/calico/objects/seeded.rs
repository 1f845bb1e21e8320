//! Seeded objects of every kind, most of them valid. `SEEDS` says how many.

use std::env;

use fastrand::Rng;
use serde_json::{Value, json};

use super::case::{Case, KUBERNETES_POLICY};

pub fn cases(group: &str) -> Vec<Case> {
    let seeds = env::var("SEEDS").map_or(200, |text| text.parse().unwrap());
    let case = |seed| {
        let (kind, body) = Dice(Rng::with_seed(seed as u64)).object();
        Case::new("seeded", seed, group, kind, body)
    };
    (0..seeds).map(case).collect()
}

struct Dice(Rng);

impl Dice {
    fn pick(&mut self, choices: Value) -> Value {
        self.0.choice(choices.as_array().unwrap()).unwrap().clone()
    }

    fn some(&mut self, choices: Value) -> Value {
        let mut items = choices.as_array().unwrap().clone();
        self.0.shuffle(&mut items);
        items.truncate(self.0.usize(1..=items.len().min(4)));
        items.into()
    }

    /// Each field is kept with a chance of one in `odds`.
    fn sparse(&mut self, odds: u8, mut fields: Value) -> Value {
        fields.as_object_mut().unwrap().retain(|_, _| self.0.u8(..odds) == 0);
        fields
    }

    fn several(&mut self, make: impl Fn(&mut Self) -> Value) -> Value {
        (0..self.0.u8(..4)).map(|_| make(self)).collect()
    }

    fn labels(&mut self) -> Value {
        self.sparse(
            2,
            json!({"role": "db", "example.com/zone": "A_1.b", "empty": "", "pcns.x": "1", "projectcalico.org/x": "y"}),
        )
    }

    fn selector(&mut self, depth: u8) -> String {
        let tests = [
            "all()",
            "all( )",
            "has( a/b )",
            "a=='1'",
            "a != \"it's\"",
            "a in {'z', 'b', 'z'}",
            "a in {'1'}",
            "a not in {}",
            "a notin {'x\"y'}",
            "a contains 'all()'",
            "a starts with 'x'",
            "a endswith ''",
        ];
        match self.0.u8(..if depth == 0 { 3 } else { 7 }) {
            0..3 => self.0.choice(tests).unwrap().into(),
            3 => format!("!{}", self.selector(depth - 1)),
            4 => format!("({})", self.selector(depth - 1)),
            5 => format!("{} && {}", self.selector(depth - 1), self.selector(depth - 1)),
            _ => format!("{}||{}", self.selector(depth - 1), self.selector(depth - 1)),
        }
    }

    fn entity(&mut self, is_ipv6: bool, has_ports: bool) -> Value {
        let nets = if is_ipv6 {
            json!(["FD00:0::/8", "2001:db8::1/128"])
        } else {
            json!(["10.0.0.0/8", "192.0.2.7/32", "128.0.0.0/1"])
        };
        let ports = json!([22, "80", "8000:8080", "9:9", "http", 65535]);
        let accounts = json!({"names": self.some(json!(["web", "db", "api"])), "selector": self.selector(2)});
        let namespaces = json!(["global()", self.selector(3), self.selector(3)]);
        let mut fields = json!({
            "nets": self.some(nets.clone()),
            "notNets": self.some(nets),
            "selector": self.selector(2),
            "notSelector": self.selector(1),
            "namespaceSelector": self.pick(namespaces),
            "serviceAccounts": self.sparse(2, accounts),
        });
        for name in ["ports", "notPorts"].into_iter().filter(|_| has_ports) {
            fields[name] = self.some(ports.clone());
        }
        self.sparse(3, fields)
    }

    fn rule(&mut self) -> Value {
        let is_ipv6 = self.0.u8(..4) == 0;
        let icmp = json!({"type": self.0.u8(..255), "code": self.0.u8(..)});
        let optional = json!({"ipVersion": if is_ipv6 { 6 } else { 4 }, "notProtocol": "UDPLite", "metadata": {"annotations": {"Why": "<a>"}}});
        let mut rule = self.sparse(4, optional);
        rule["action"] = self.pick(json!(["Allow", "Deny", "Log", "Pass"]));
        let shape = self.0.u8(..5);
        match shape {
            0 | 1 => rule["protocol"] = self.pick(json!(["TCP", "UDP", "SCTP", 6, "17"])),
            2 => rule["protocol"] = self.pick(json!([47, "UDPLite", 255])),
            3 => {
                rule["protocol"] = json!(if is_ipv6 { "ICMPv6" } else { "ICMP" });
                rule[self.0.choice(["icmp", "notICMP"]).unwrap()] = icmp;
            }
            _ => {}
        }
        for end in ["source", "destination"] {
            rule[end] = self.entity(is_ipv6, shape < 2);
        }
        rule
    }

    fn policy(&mut self, kind: &str) -> Value {
        let mut fields = json!({
            "tier": self.pick(json!(["default", "security"])),
            "order": self.pick(json!([0, 100, -1.5, 1e7, 0.001])),
            "selector": self.selector(2),
            "serviceAccountSelector": self.selector(3),
            "types": self.some(json!(["Ingress", "Egress"])),
            "ingress": self.several(Self::rule),
            "egress": self.several(Self::rule),
            "performanceHints": ["AssumeNeededOnEveryNode"],
        });
        if kind.starts_with("Staged") {
            fields["stagedAction"] = self.pick(json!(["Set", "Learn", "Ignore"]));
        }
        if kind.contains("Global") {
            fields["namespaceSelector"] = self.selector(3).into();
        }
        let mut spec = self.sparse(2, fields);
        if kind.contains("Global") && self.0.bool() {
            spec["applyOnForward"] = true.into();
            spec[self.0.choice(["doNotTrack", "preDNAT"]).unwrap()] = self.0.bool().into();
        }
        let name = format!("{}.@", spec["tier"].as_str().unwrap_or("default"));
        json!({"metadata": {"name": self.pick(json!([name, name, "@"]))}, "spec": spec})
    }

    fn query(&mut self) -> Value {
        let tests = json!([
            {"key": "a", "operator": "In", "values": ["2", "1"]},
            {"key": "b", "operator": "NotIn", "values": [""]},
            {"key": "c", "operator": "Exists"},
            {"key": "d/e", "operator": "DoesNotExist"},
        ]);
        let fields = json!({"matchLabels": self.labels(), "matchExpressions": self.some(tests)});
        self.sparse(2, fields)
    }

    fn kubernetes_rule(&mut self, far: &str) -> Value {
        let peers = json!([
            {"podSelector": self.query()},
            {"namespaceSelector": self.query()},
            {"podSelector": self.query(), "namespaceSelector": self.query()},
            {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}},
        ]);
        let ports = json!([
            {"port": 81}, {"port": 70, "endPort": 80}, {"port": 75}, {"port": "http"}, {"port": 443, "protocol": "TCP"},
            {"port": 53, "protocol": "UDP"}, {"protocol": "UDP"}, {"port": 9, "protocol": "SCTP"},
        ]);
        let fields = json!({far: self.some(peers), "ports": self.some(ports)});
        let odds = self.0.u8(1..=2);
        self.sparse(odds, fields)
    }

    fn object(&mut self) -> (&'static str, Value) {
        let policies = ["GlobalNetworkPolicy", "NetworkPolicy", "StagedGlobalNetworkPolicy", "StagedNetworkPolicy"];
        let metadata = json!({"labels": self.labels()});
        let (kind, spec) = match self.0.usize(..16) {
            at @ 0..7 => return (policies[at % 4], self.policy(policies[at % 4])),
            at @ 7..10 => {
                let fields = json!({
                    "podSelector": self.query(),
                    "policyTypes": self.some(json!(["Ingress", "Egress"])),
                    "ingress": self.several(|dice| dice.kubernetes_rule("from")),
                    "egress": self.several(|dice| dice.kubernetes_rule("to")),
                });
                (if at == 7 { "StagedKubernetesNetworkPolicy" } else { KUBERNETES_POLICY }, self.sparse(2, fields))
            }
            10 | 11 => {
                let fields = json!({
                    "interfaceName": self.pick(json!(["*", "eth0.100"])),
                    "expectedIPs": self.some(json!(["192.0.2.1", "2001:DB8:0::1", "10.0.0.1"])),
                    "profiles": self.some(json!(["projectcalico-default-allow", "kns.team"])),
                    "ports": [{"name": "http", "protocol": self.pick(json!(["TCP", "UDP", "SCTP"])), "port": 80}],
                });
                let mut spec = self.sparse(2, fields);
                spec["node"] = "db-1.example.com".into();
                ("HostEndpoint", spec)
            }
            at @ (12 | 13) => {
                let nets = self.some(json!(["10.0.0.0/8", "192.0.2.7", "10.1.2.3/16", "::/0", "2001:db8::1"]));
                (["GlobalNetworkSet", "NetworkSet"][at - 12], json!({"nets": nets}))
            }
            14 => ("Tier", self.sparse(2, json!({"order": 2.5, "defaultAction": "Pass"}))),
            _ => return (self.0.choice(["Namespace", "ServiceAccount"]).unwrap(), json!({"metadata": metadata})),
        };
        (kind, json!({"metadata": metadata, "spec": spec}))
    }
}
