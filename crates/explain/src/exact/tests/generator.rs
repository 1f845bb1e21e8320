//! Small random stores that use everything which a verdict can depend on. Other crates' tests can include this file.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};
use serval_enrollment::{FORWARDING_CLOSED, FORWARDING_LABEL};

use super::HostFacts;

const RESOURCES: &str = "/calico/resources/v3/projectcalico.org";
const NETWORKS: [&[&str]; 2] = [
    &[
        "10.0.0.0/8",
        "10.0.0.0/24",
        "10.0.0.2/31",
        "10.0.1.0/24",
        "10.8.0.0/30",
        "128.0.0.0/1",
        "172.17.0.0/16",
        "0.0.0.0/0",
    ],
    &["fd00::/8", "fd00::2/127", "fd08::/64", "8000::/1", "::/0"],
];
const SELECTORS: [&str; 9] = [
    "all()",
    "role == 'a'",
    "role != 'a'",
    "role in {'b', 'c'}",
    "has(zone)",
    "!has(zone) || role == 'c'",
    "role == 'b' && zone starts with 'n'",
    "team == 'x'",
    "role == 'a' || role == 'b'",
];
const PORTS: [&str; 10] = ["22", "53", "80", "80:90", "85:8080", "4789", "1:1023", "32768:65535", "40000:41000", "web"];
const TIERS: [&str; 4] = ["default", "default", "first", "second"];
const POLICY_NAMES: [&str; 6] = ["a", "a-b", "b", "b-c", "c", "d"];

/// Two hosts, a Node, three pods and two network sets, with their policies.
#[derive(Clone)]
pub struct Seeded {
    pub keys: BTreeMap<String, String>,
    pub facts: BTreeMap<String, HostFacts>,
    pub random: Rng,
    has_legacy_keys: bool,
}

impl Seeded {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut store = Self { keys: BTreeMap::new(), facts: BTreeMap::new(), has_legacy_keys: random.bool(), random };
        for tier in &TIERS[1..] {
            let action = store.pick(&["Deny", "Pass"]);
            let value = json!({"order": store.random.u8(..3), "defaultAction": action});
            store.sometimes(90, format!("/calico/v1/policy/tier/{tier}/metadata"), value);
        }
        store.profile("open");
        store.profile("other");
        store.put(format!("{RESOURCES}/profiles/other"), json!({"spec": {"labelsToApply": {"team": "x"}}}));
        (1..=2).for_each(|number| store.host(number));
        (1..=3).for_each(|number| store.pod(number));
        (1..=2).for_each(|number| store.network_set(number));
        store.cluster();
        let count = store.random.usize(1..=POLICY_NAMES.len());
        POLICY_NAMES[..count].iter().for_each(|name| store.policy(name));
        store
    }

    /// The same hosts at the same addresses, after a few other objects have been replaced.
    pub fn changed(&self) -> Self {
        let mut store = self.clone();
        for _ in 0..store.random.u8(1..=2) {
            let name = store.pick(&POLICY_NAMES);
            match store.random.u8(..8) {
                0 => store.network_set(1),
                1 => store.profile("open"),
                2 => store.relabel(),
                3 => store.remove_policy(name),
                _ => store.policy(name),
            }
        }
        store
    }

    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.keys.iter().map(|(key, value)| (key.as_bytes(), value.as_bytes()))
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.random.usize(..options.len())].clone()
    }

    fn some<T: Clone>(&mut self, options: &[T]) -> Vec<T> {
        (0..self.pick(&[1, 1, 2, 3])).map(|_| self.pick(options)).collect()
    }

    fn put(&mut self, key: String, value: Value) {
        self.keys.insert(key, value.to_string());
    }

    fn sometimes(&mut self, percent: u8, key: String, value: Value) {
        if self.chance(percent) {
            self.put(key, value);
        }
    }

    fn networks(&mut self) -> Vec<&'static str> {
        match self.random.u8(..6) {
            0 => self.some(NETWORKS[1]),
            1 => self.some(&NETWORKS.concat()),
            _ => self.some(NETWORKS[0]),
        }
    }

    fn labels(&mut self) -> Value {
        let mut labels = json!({"role": self.pick(&["a", "b", "c"])});
        if self.chance(50) {
            labels["zone"] = json!(self.pick(&["north", "south"]));
        }
        labels
    }

    fn relabel(&mut self) {
        let endpoints = Vec::from_iter(self.keys.keys().filter(|key| key.contains("/endpoint/")).cloned());
        let key = self.pick(&endpoints);
        let mut endpoint: Value = serde_json::from_str(&self.keys[&key]).unwrap();
        endpoint["labels"] = self.labels();
        self.put(key, endpoint);
    }

    fn endpoint(&mut self, interface: &str) -> Value {
        let profiles =
            self.pick::<&[&str]>(&[&[], &["open"], &["open"], &["other"], &["other", "open"], &["open", "gone"]]);
        let port =
            json!({"name": "web", "protocol": self.pick(&["tcp", "tcp", "udp"]), "port": self.pick(&[80, 8080])});
        let ports = Vec::from_iter(self.chance(70).then_some(port));
        json!({"name": interface, "labels": self.labels(), "profile_ids": profiles, "ports": ports})
    }

    fn host(&mut self, number: u8) {
        let name = format!("host-{number}");
        let [front, back, ipv6] = [format!("10.0.0.{number}"), format!("10.0.1.{number}"), format!("fd00::{number}")];
        let interfaces = self.pick::<&[&str]>(&[&["*"], &["eth0"], &["eth0"], &["eth0", "eth1"], &["eth0", "*"]]);
        for (at, interface) in interfaces.iter().enumerate() {
            let mut endpoint = self.endpoint(interface);
            if self.chance(85) {
                endpoint["expected_ipv4_addrs"] = json!([if at == 0 { &front } else { &back }]);
                endpoint["expected_ipv6_addrs"] = json!(Vec::from_iter((at == 0 && self.chance(50)).then_some(&ipv6)));
            }
            if self.chance(15) {
                endpoint["labels"][FORWARDING_LABEL] = json!(FORWARDING_CLOSED);
            }
            self.put(format!("/calico/v1/host/{name}/endpoint/{name}-{at}"), endpoint);
        }
        if self.chance(25) {
            return;
        }
        let of = |interface| interfaces.iter().position(|it| *it == interface).map(|at| format!("{name}-{at}"));
        let (eth0, eth1) = (of("eth0"), of("eth1"));
        let routes = json!([["0.0.0.0/0", eth0], ["10.0.1.0/24", eth1], ["10.0.0.0/24", eth0], ["fd00::/64", eth0]]);
        let translations = Vec::from_iter((0..self.pick(&[0, 0, 1, 2])).map(|_| self.translation(&front)));
        let network = json!({
            "addresses": {&front: eth0, &back: eth1, &ipv6: eth0},
            "otherAddresses": Vec::from_iter(self.chance(10).then_some("172.17.0.0/24")),
            "routes": self.chance(85).then_some(routes),
            "translations": translations,
            "hasUnfilteredIpv6": self.chance(10),
        });
        let facts = json!({
            "failsafes": [self.pick(&["none", "tcp:22", "tcp:10.0.0.0/24:22,udp:68"]), self.pick(&["none", "udp:53", "tcp:10.0.0.0/8:80"])],
            "addsRules": self.chance(50),
            "diverges": self.chance(3).then_some("it has no rules"),
            "network": network,
        });
        self.facts.insert(name, serde_json::from_value(facts).unwrap());
    }

    fn translation(&mut self, own: &str) -> Value {
        let is_ipv6 = self.chance(15);
        let targets = if is_ipv6 { [Some("fd08::1"), None, None] } else { [Some("172.17.0.2"), Some(own), None] };
        json!({
            "ipv6": is_ipv6,
            "protocol": self.pick(&[Some(6), Some(6), Some(17), None]),
            "address": (!is_ipv6 && self.chance(30)).then_some(own),
            "ports": self.pick(&[Some([80, 80]), Some([8000, 8100]), None]),
            "toAddress": self.pick(&targets),
            "toPorts": self.pick(&[Some([80, 80]), Some([22, 22]), Some([88, 95]), None]),
        })
    }

    fn pod(&mut self, number: u8) {
        let mut pod = self.endpoint("cali0");
        pod["ipv4_nets"] = json!([format!("10.8.0.{number}/32")]);
        pod["ipv6_nets"] = json!(Vec::from_iter(self.chance(40).then(|| format!("fd08::{number}/128"))));
        let node = self.pick(&["node", "node", "node", "lost"]);
        self.put(format!("/calico/v1/host/{node}/workload/k8s/team%2fpod-{number}/endpoint/eth0"), pod);
    }

    fn network_set(&mut self, number: u8) {
        let set = json!({"labels": self.labels(), "nets": self.networks()});
        self.put(format!("/calico/v1/netset/set-{number}"), set);
    }

    /// The Node, the pools and a Service.
    fn cluster(&mut self) {
        let addresses = json!({"ipv4Address": "10.0.0.9/24", "ipv6Address": self.chance(50).then_some("fd00::9/64")});
        self.put(format!("{RESOURCES}/nodes/node"), json!({"spec": {"bgp": addresses}}));
        let mut endpoint = self.endpoint("*");
        endpoint["expected_ipv4_addrs"] = json!(["10.0.0.9"]);
        self.sometimes(30, "/calico/v1/host/node/endpoint/node".into(), endpoint);
        let pools = [("10.8.0.0/16", 70, true), ("fd08::/64", 50, true), ("10.0.0.0/31", 30, false)];
        for (at, (cidr, percent, masquerade)) in pools.into_iter().enumerate() {
            self.sometimes(
                percent,
                format!("/calico/v1/ipam/v4/pool/{at}"),
                json!({"cidr": cidr, "masquerade": masquerade}),
            );
        }
        if self.chance(15) {
            self.keys.insert("/calico/v1/config/DisableConntrackInvalidCheck".into(), "true".into());
        }
        let external = self.pick(&["203.0.113.1", "10.0.0.2"]);
        let spec =
            json!({"clusterIPs": ["10.96.0.1"], "externalIPs": [external], "ports": [{"port": 53, "nodePort": 30053}]});
        self.sometimes(40, format!("{RESOURCES}/kubernetesservice/team/web"), json!({"spec": spec}));
        let slice = json!({
            "metadata": {"namespace": "team", "labels": {"kubernetes.io/service-name": "web"}},
            "endpoints": [{"addresses": self.some(&["10.8.0.1", "10.8.0.2", "10.0.0.1", "fd08::1"])}],
            "ports": [{"port": 80}, {"port": 53, "protocol": "UDP"}],
        });
        self.put(format!("{RESOURCES}/kubernetesendpointslices/team/web-1"), slice);
    }

    fn profile(&mut self, name: &str) {
        let mut rules = || if self.chance(50) { json!([{"action": "allow"}]) } else { self.rules() };
        let value = json!({"inbound_rules": rules(), "outbound_rules": rules()});
        self.put(format!("/calico/v1/policy/profile/{name}/rules"), value);
    }

    fn remove_policy(&mut self, name: &str) {
        self.keys.retain(|key, _| !(key.starts_with("/calico/v1/policy/") && key.ends_with(&format!(".{name}"))));
    }

    fn policy(&mut self, name: &str) {
        self.remove_policy(name);
        let tier = self.pick(&TIERS);
        let selector = if self.chance(50) { "all()" } else { self.pick(&SELECTORS) };
        let mut policy = json!({
            "tier": tier,
            "order": self.pick(&[None, Some(1), Some(1), Some(2)]),
            "selector": selector,
            "types": self.pick::<&[&str]>(&[&[], &[], &["ingress"], &["egress"]]),
            "inbound_rules": self.rules(),
            "outbound_rules": self.rules(),
        });
        let fields: [&[&str]; 3] =
            [&["untracked", "apply_on_forward"], &["pre_dnat", "apply_on_forward"], &["apply_on_forward"]];
        for field in fields.get(self.random.usize(..7)).into_iter().copied().flatten() {
            policy[*field] = json!(true);
        }
        let key = match (self.chance(10), self.has_legacy_keys) {
            (is_staged, true) => format!("tier/{tier}/policy/{}{tier}.{name}", if is_staged { "staged:" } else { "" }),
            (is_staged, false) => {
                format!("{}GlobalNetworkPolicy//{tier}.{name}", if is_staged { "Staged" } else { "" })
            }
        };
        self.put(format!("/calico/v1/policy/{key}"), policy);
    }

    fn rules(&mut self) -> Value {
        (0..self.random.u8(..4)).map(|_| self.rule()).collect()
    }

    fn rule(&mut self) -> Value {
        let mut rule =
            json!({"action": self.pick(&["allow", "allow", "allow", "allow", "deny", "deny", "next-tier", "log"])});
        let mut has_ports = false;
        match self.random.u8(..10) {
            0..5 => (rule["protocol"], has_ports) = (json!(self.pick(&["tcp", "tcp", "udp", "sctp"])), true),
            5 => {
                let (protocol, kinds) = self.pick(&[("icmp", [0, 3, 8, 13]), ("icmpv6", [1, 128, 129, 135])]);
                let not = self.pick(&["", "", "!"]);
                rule["protocol"] = json!(protocol);
                rule[format!("{not}icmp_type")] = json!(self.pick(&kinds));
                rule[format!("{not}icmp_code")] = json!(self.pick(&[None, Some(0), Some(255)]));
            }
            6 => rule[self.pick(&["protocol", "!protocol"])] = self.pick(&[json!(4), json!(255), json!("tcp")]),
            _ => {}
        }
        // Such a rule has more long lists than Felix checks.
        let is_crowded = has_ports && self.chance(4);
        for (end, ports) in [("src", 15), ("dst", 70)] {
            for (not, rarity) in [("", 1), ("!", 4)] {
                if has_ports && self.chance(ports / rarity) {
                    rule[format!("{not}{end}_ports")] = json!(self.some(&PORTS));
                }
                if self.chance(20 / rarity) {
                    rule[format!("{not}{end}_nets")] = json!(self.networks());
                }
                if self.chance(20 / rarity) {
                    rule[format!("{not}{end}_selector")] = json!(self.pick(&SELECTORS));
                }
            }
            if self.chance(4) {
                (rule[format!("{end}_service")], rule[format!("{end}_service_ns")]) = (json!("web"), json!("team"));
            }
            if is_crowded {
                (rule[format!("{end}_nets")], rule["dst_ports"]) = (json!(NETWORKS[0][1..4]), json!(["web", 22]));
            }
        }
        match self.random.u8(..100) {
            0 => rule["domains"] = json!(["example.org"]),
            1..8 => rule["ip_version"] = json!(self.pick(&[4, 6])),
            _ => {}
        }
        rule
    }
}
