//! A small random cluster. Each entry has its meaning as plain data, and as the JSON that Typha would send.

use std::{collections::BTreeMap, rc::Rc};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::KeyValue;

const V: &str = "/calico/v1";
const R: &str = "/calico/resources/v3/projectcalico.org";

pub const HOSTS: [&str; 5] = ["h0", "h1", "h2", "h3", "h%4"];
const PROFILES: [&str; 5] = ["kns.a", "kns.b", "ksa.a.x", "p%", "beacon"];
const LABELS: [&str; 3] = ["app", "role", "pcns.env"];
const VALUES: [&str; 4] = ["a", "ab", "b", "c"];
pub const PORTS: [&str; 2] = ["http", "dns"];
const NAMESPACES: [&str; 2] = ["a", "b"];
pub const NAMESPACE: &str = "projectcalico.org/namespace";
/// The namespace of every key that has one.
pub const TENANT: &str = "a";
pub const IPIP: &str = "IpInIpEnabled";
pub const VXLAN: &str = "VXLANEnabled";
pub const NAT: &str = "NATOutgoingExclusions";

/// One key of each kind that refers to others, and the two keys of a beacon.
pub const ALWAYS: [&str; 4] = [
    "/calico/v1/policy/profile/beacon/labels",
    "/calico/resources/v3/projectcalico.org/profiles/beacon",
    "/calico/v1/netset/a%2fs0",
    "/calico/v1/policy/profile/beacon/rules",
];

pub type Name = &'static str;
pub type Labels = BTreeMap<Name, Name>;
pub type Keys = BTreeMap<String, Rc<Entry>>;

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub key: String,
    pub kind: Kind,
    pub body: Body,
    /// Empty for a deletion.
    pub json: String,
}

impl Entry {
    pub fn is_namespaced(&self) -> bool {
        is_namespaced(&self.key)
    }
}

fn is_namespaced(key: &str) -> bool {
    key.contains("/a%2f") || key.contains("/a/")
}

impl KeyValue for Rc<Entry> {
    fn key(&self) -> &[u8] {
        self.key.as_bytes()
    }

    fn value(&self) -> &[u8] {
        self.json.as_bytes()
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Global,
    Tier,
    Pool {
        is_ipv6: bool,
    },
    /// A setting that bears on Nodes, for one host or for all.
    Switch(Option<Name>, Name),
    TunnelAddress(Name),
    Node(Name),
    Setting(Name),
    HostEndpoint(Name),
    Pod,
    NetworkSet,
    Slice,
    Policy,
    ProfileRules(Name),
    ProfileLabels(Name),
    Never,
    Unknown,
    UnknownPolicy,
}

#[derive(Debug, PartialEq)]
pub enum Body {
    Opaque,
    NoJson,
    Pool {
        ipip: bool,
        vxlan: bool,
    },
    Switch(bool),
    Endpoint {
        labels: Labels,
        profiles: Vec<Name>,
        ports: Vec<Name>,
        unknown_field: bool,
    },
    Slice(Name, Name),
    Labels(Labels),
    /// A profile's rules have no selector and no hint.
    Rules {
        selector: Option<Sel>,
        hint: bool,
        sides: Vec<Side>,
        unknown_field: bool,
    },
}

/// The source or the destination of a rule.
#[derive(Debug, PartialEq)]
pub struct Side {
    pub selector: Option<Sel>,
    pub not_selector: Option<Sel>,
    pub port: Option<Name>,
    pub not_port: Option<Name>,
    pub service: Option<(Name, Name)>,
    pub unknown_field: bool,
}

#[derive(Debug, PartialEq)]
pub enum Sel {
    Malformed,
    All,
    Has(Name),
    Compare(Name, &'static str, Name),
    In(Name, bool, [Name; 2]),
    Not(Box<Sel>),
    And(Box<[Sel; 2]>),
    Or(Box<[Sel; 2]>),
    /// As Typha confines a selector to a namespace.
    Within(Box<Sel>, Name),
}

impl Sel {
    pub fn is_malformed(&self) -> bool {
        matches!(self, Self::Malformed) || matches!(self, Self::Within(inner, _) if inner.is_malformed())
    }

    fn text(&self) -> String {
        match self {
            Self::Malformed => "app = 'a'".into(),
            Self::All => "all()".into(),
            Self::Has(label) => format!("has({label})"),
            Self::Compare(label, operator, value) => format!("{label} {operator} '{value}'"),
            Self::In(label, is, [a, b]) => format!("{label} {} {{'{a}', \"{b}\"}}", if *is { "in" } else { "not in" }),
            Self::Not(inner) => format!("!({})", inner.text()),
            Self::And(both) => format!("({} && {})", both[0].text(), both[1].text()),
            Self::Or(both) => format!("({} || {})", both[0].text(), both[1].text()),
            Self::Within(inner, namespace) => format!("({}) && {NAMESPACE} == '{namespace}'", inner.text()),
        }
    }
}

pub struct World {
    pub rng: Rng,
    pub keys: Keys,
    slots: Vec<(String, Kind)>,
}

impl World {
    /// Even seeds have policy keys in the old format.
    pub fn new(seed: u64) -> Self {
        let escape = |name: &str| name.replace('%', "%25");
        let mut slots = vec![
            (format!("{V}/Ready"), Kind::Global),
            (format!("{V}/config/LogSeverityScreen"), Kind::Global),
            (format!("{V}/ipam/v4/pool/10.0.0.0-16"), Kind::Pool { is_ipv6: false }),
            (format!("{V}/ipam/v6/pool/fd00::-48"), Kind::Pool { is_ipv6: true }),
            (format!("{R}/bgpconfigurations/default"), Kind::Global),
            (format!("{V}/policy/tier/default/metadata"), Kind::Tier),
            (format!("{V}/host/n/bird_ip"), Kind::TunnelAddress("n")),
            (format!("{V}/host/n/config/IPv4VXLANTunnelAddr"), Kind::TunnelAddress("n")),
            (format!("{V}/host/h1/config/IPv6VXLANTunnelAddr"), Kind::TunnelAddress("h1")),
            (format!("{V}/host/n/config/IpInIpTunnelAddr"), Kind::Setting("n")),
            (format!("{R}/nodes/n"), Kind::Node("n")),
            (format!("{R}/nodes/h3"), Kind::Node("h3")),
            (format!("{V}/host/h0/wireguard"), Kind::Never),
            (format!("{R}/bgpconfigurations/node.n"), Kind::Never),
            (format!("{R}/bgppeers/p"), Kind::Never),
            (format!("{R}/felixconfigurations/f"), Kind::Never),
            (format!("{R}/kubernetesservice/a/a"), Kind::Never),
            (format!("{R}/livemigrations/a/m"), Kind::Never),
            ("/calico/ipam/v2/assignment/ipv4/block/10.0.0.0-26".into(), Kind::Never),
            (format!("{R}/novelties/x"), Kind::Unknown),
            (format!("{V}/policy/Kind/cluster/ns/name"), Kind::UnknownPolicy),
        ];
        for setting in [IPIP, VXLAN, NAT] {
            slots.push((format!("{V}/config/{setting}"), Kind::Switch(None, setting)));
            slots.push((format!("{V}/host/h2/config/{setting}"), Kind::Switch(Some("h2"), setting)));
        }
        for host in HOSTS {
            let name = escape(host);
            slots.push((format!("{V}/host/{name}/config/MTU"), Kind::Setting(host)));
            slots.extend(["e0", "e1"].map(|id| (format!("{V}/host/{name}/endpoint/{id}"), Kind::HostEndpoint(host))));
        }
        for profile in PROFILES {
            let name = escape(profile);
            slots.push((format!("{V}/policy/profile/{name}/rules"), Kind::ProfileRules(profile)));
            slots.push((format!("{V}/policy/profile/{name}/labels"), Kind::Never));
            slots.push((format!("{R}/profiles/{name}"), Kind::ProfileLabels(profile)));
        }
        for n in 0..12 {
            // Some pods claim to run on a host.
            let node = ["n", "n", "h0", "h1"][n % 4];
            slots.push((format!("{V}/host/{node}/workload/k8s/a%2fp{n}/endpoint/eth0"), Kind::Pod));
        }
        for n in 0..3 {
            slots.push((format!("{V}/netset/a%2fs{n}"), Kind::NetworkSet));
            slots.push((format!("{R}/kubernetesendpointslices/a/s{n}"), Kind::Slice));
            let policies = if seed.is_multiple_of(2) {
                ["tier/default/policy/default.p", "tier/t/policy/a%2ft.p", "tier/t/policy/staged:t.p"]
            } else {
                ["GlobalNetworkPolicy//p", "NetworkPolicy/a/p", "StagedGlobalNetworkPolicy//p"]
            };
            slots.extend(policies.map(|path| (format!("{V}/policy/{path}{n}"), Kind::Policy)));
        }
        Self { rng: Rng::with_seed(seed), keys: Keys::new(), slots }
    }

    /// Changes one key. What widens every scope is soon undone, since it would hide all else.
    pub fn change(&mut self) -> Rc<Entry> {
        let is_odd = |entry: &&Rc<Entry>| {
            matches!(entry.kind, Kind::UnknownPolicy | Kind::Node("h3"))
                || matches!(entry.body, Body::NoJson | Body::Rules { unknown_field: true, .. })
                    && !matches!(entry.kind, Kind::Pod | Kind::Slice)
        };
        let odd = self.keys.values().find(is_odd).map(|entry| (entry.key.clone(), entry.kind));
        let undo = odd.filter(|_| self.one_in(3));
        let delete = self.one_in(if undo.is_some() { 2 } else { 4 });
        let (key, kind) = undo.unwrap_or_else(|| self.slots[self.rng.usize(..self.slots.len())].clone());
        // A setting that was there most of the time would hide the pools.
        if delete || matches!(kind, Kind::Switch(..)) && self.one_in(2) {
            return self.delete(&key, kind);
        }
        let mut body = self.body(kind);
        // A few escape from their namespace.
        if let Body::Rules { selector, .. } = &mut body
            && is_namespaced(&key)
            && !self.one_in(5)
        {
            *selector = selector.take().map(|inner| Sel::Within(inner.into(), TENANT));
        }
        let json = self.json(kind, &body);
        let entry = Rc::new(Entry { key: key.clone(), kind, body, json });
        self.keys.insert(key, entry.clone());
        entry
    }

    pub fn delete(&mut self, key: &str, kind: Kind) -> Rc<Entry> {
        self.keys.remove(key);
        Rc::new(Entry { key: key.into(), kind, body: Body::Opaque, json: String::new() })
    }

    pub fn one_in(&mut self, n: u32) -> bool {
        self.rng.u32(..n) == 0
    }

    pub fn pick(&mut self, names: &[Name]) -> Name {
        names[self.rng.usize(..names.len())]
    }

    fn maybe<T>(&mut self, n: u32, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(n).then(|| make(self))
    }

    fn up_to<T>(&mut self, most: usize, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.usize(..=most)).map(|_| make(self)).collect()
    }

    fn body(&mut self, kind: Kind) -> Body {
        let body = match kind {
            Kind::HostEndpoint(_) | Kind::Pod | Kind::NetworkSet => Body::Endpoint {
                labels: self.labels(),
                profiles: self.up_to(2, |world| world.pick(&PROFILES)),
                ports: self.up_to(usize::from(kind != Kind::NetworkSet), |world| world.pick(&PORTS)),
                unknown_field: self.one_in(30),
            },
            Kind::Pool { is_ipv6 } => {
                Body::Pool { ipip: !is_ipv6 && self.one_in(3), vxlan: self.one_in(if is_ipv6 { 4 } else { 2 }) }
            }
            Kind::Switch(_, setting) => return Body::Switch(self.one_in(if setting == NAT { 5 } else { 2 })),
            Kind::Slice => Body::Slice(self.pick(&NAMESPACES), self.pick(&VALUES[..2])),
            Kind::ProfileLabels(_) => Body::Labels(self.labels()),
            Kind::Policy | Kind::ProfileRules(_) => Body::Rules {
                selector: (kind == Kind::Policy).then(|| self.selector()),
                hint: kind == Kind::Policy && self.one_in(10),
                sides: self.up_to(2, Self::side),
                unknown_field: self.one_in(if kind == Kind::Policy { 30 } else { 12 }),
            },
            _ => return Body::Opaque,
        };
        if self.one_in(if matches!(kind, Kind::Slice | Kind::ProfileRules(_)) { 12 } else { 30 }) {
            Body::NoJson
        } else {
            body
        }
    }

    fn labels(&mut self) -> Labels {
        let namespace = self.maybe(4, |world| (NAMESPACE, world.pick(&NAMESPACES)));
        self.up_to(2, |world| (world.pick(&LABELS), world.pick(&VALUES))).into_iter().chain(namespace).collect()
    }

    fn side(&mut self) -> Side {
        Side {
            selector: self.maybe(2, Self::peer_selector),
            not_selector: self.maybe(5, Self::selector),
            port: self.maybe(6, |world| world.pick(&PORTS)),
            not_port: self.maybe(10, |world| world.pick(&PORTS)),
            service: self.maybe(4, |world| (world.pick(&NAMESPACES), world.pick(&VALUES[..2]))),
            unknown_field: self.one_in(60),
        }
    }

    fn peer_selector(&mut self) -> Sel {
        if self.one_in(3) { Sel::Within(self.expression(1).into(), self.pick(&NAMESPACES)) } else { self.selector() }
    }

    fn selector(&mut self) -> Sel {
        if self.one_in(30) { Sel::Malformed } else { self.expression(2) }
    }

    fn expression(&mut self, depth: u32) -> Sel {
        let label = self.pick(&LABELS);
        match self.rng.u32(..if depth == 0 { 16 } else { 23 }) {
            0 => Sel::All,
            1 => Sel::Has(label),
            2..=10 => Sel::Compare(label, "==", self.pick(&VALUES)),
            11..=13 => {
                Sel::Compare(label, self.pick(&["!=", "contains", "starts with", "ends with"]), self.pick(&VALUES))
            }
            14 | 15 => Sel::In(label, !self.one_in(4), [self.pick(&VALUES), self.pick(&VALUES)]),
            16 => Sel::Not(self.expression(depth - 1).into()),
            17..=20 => Sel::And([self.expression(depth - 1), self.expression(depth - 1)].into()),
            _ => Sel::Or([self.expression(depth - 1), self.expression(depth - 1)].into()),
        }
    }

    /// Some have so many more labels, which no selector tests, that the index files them in another way.
    fn labels_json(&mut self, labels: &Labels) -> Value {
        let more = (0..if self.one_in(4) { 70 } else { 0 }).map(|n| (format!("more-{n}"), ""));
        labels.iter().map(|(name, value)| (name.to_string(), *value)).chain(more).collect()
    }

    /// Every value but a setting's differs from all before it, in a field that means nothing to a scope.
    fn json(&mut self, kind: Kind, body: &Body) -> String {
        let nonce = self.rng.u64(..);
        let (mut value, unknown_field) = match body {
            Body::Opaque | Body::NoJson => return format!("text {nonce}"),
            Body::Switch(is_on) => {
                let is_nat = matches!(kind, Kind::Switch(_, NAT));
                let words = if is_nat { ["IPPoolsOnly", "IPPoolsAndHostIPs"] } else { ["false", "true"] };
                return words[usize::from(*is_on)].into();
            }
            Body::Pool { ipip, vxlan } => {
                let cidr = if kind == (Kind::Pool { is_ipv6: true }) { "fd00::/48" } else { "10.0.0.0/16" };
                let [ipip, vxlan] = [ipip, vxlan].map(|is_on| if *is_on { "always" } else { "" });
                (json!({"cidr": cidr, "ipip_mode": ipip, "vxlan_mode": vxlan, "nonce": nonce}), false)
            }
            Body::Endpoint { labels, profiles, ports, unknown_field } => {
                let labels = self.labels_json(labels);
                let ports: Vec<_> =
                    ports.iter().map(|name| json!({"name": name, "protocol": "tcp", "port": 1})).collect();
                (json!({"name": nonce, "labels": labels, "profile_ids": profiles, "ports": ports}), *unknown_field)
            }
            Body::Slice(namespace, name) => {
                let labels = json!({"kubernetes.io/service-name": name});
                (json!({"metadata": {"uid": nonce, "namespace": namespace, "labels": labels}}), false)
            }
            Body::Labels(labels) => {
                (json!({"metadata": {"uid": nonce}, "spec": {"labelsToApply": self.labels_json(labels)}}), false)
            }
            Body::Rules { selector, hint, sides, unknown_field } => {
                let mut lists = [vec![json!({"action": "log", "metadata": {"annotations": {"n": nonce}}})], vec![]];
                for side in sides {
                    lists[self.rng.usize(..2)].push(rule_json(side, self.pick(&["src", "dst"])));
                }
                // Some have so many more rules, which select nothing, that the index answers them in bundles.
                let more = if self.one_in(12) { 130 } else { 0 };
                lists[0].extend((0..more).map(|n| json!({"dst_service": format!("more-{n}"), "dst_service_ns": "c"})));
                let mut value = json!({"inbound_rules": lists[0], "outbound_rules": lists[1]});
                if let Some(selector) = selector {
                    value["selector"] = if *selector == Sel::All { "".into() } else { selector.text().into() };
                    value["types"] = json!(["ingress", "egress"]);
                }
                if *hint {
                    value["performance_hints"] = json!(["AssumeNeededOnEveryNode"]);
                }
                (value, *unknown_field)
            }
        };
        if unknown_field {
            value["novelty"] = true.into();
        }
        value.to_string()
    }
}

fn rule_json(side: &Side, end: &str) -> Value {
    let mut rule = json!({"action": "deny", "protocol": "tcp", "orig_src_selector": "all()", "!dst_nets": ["::/0"]});
    for (not, selector, port) in [("", &side.selector, side.port), ("!", &side.not_selector, side.not_port)] {
        if let Some(selector) = selector {
            rule[format!("{not}{end}_selector")] = selector.text().into();
        }
        rule[format!("{not}{end}_ports")] = json!([80, "81", "90:99", port.unwrap_or("1")]);
    }
    if let Some((namespace, name)) = side.service {
        rule[format!("{end}_service")] = name.into();
        rule[format!("{end}_service_ns")] = namespace.into();
    }
    if side.unknown_field {
        rule[format!("{end}_domains")] = json!(["example.com"]);
    }
    rule
}
