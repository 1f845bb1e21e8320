//! Seeded changes to every kind of object that reaches Felix, made through the real API server.

use fastrand::Rng;
use http::Method;
use serde_json::{Value, json};
use serval_loadtest::cluster::ApiClient;

pub const HOST: &str = "metal";
pub const INTERFACES: [(&str, &str); 2] = [("eth0", "10.1.0.1"), ("eth1", "10.1.0.2")];
/// The interface of an endpoint that no change touches.
pub const MARKED: (&str, &str) = ("eth9", "10.1.0.9");
pub const PORTS: [(&str, u16); 2] = [("web", 8080), ("db", 5432)];
/// In the name of every staged policy.
pub const STAGED: &str = "staged";
/// In the name of a tenant's policy whose namespace no HostEndpoint has as a label.
pub const CONFINED: &str = "confined";
/// In the name of one whose selector breaks out of that namespace.
pub const ESCAPED: &str = "escaped";
/// In the name of one whose namespace some HostEndpoints have as a label.
const LOCAL: &str = "local";
pub const HINTED_IN_A_NAMESPACE: [&str; 2] = [CONFINED, LOCAL];

/// Typha makes a live migration of each object of this kind. It stands in for KubeVirt's CRD.
pub const MIGRATIONS_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: virtualmachineinstancemigrations.kubevirt.io}
spec:
  group: kubevirt.io
  scope: Namespaced
  names: {kind: VirtualMachineInstanceMigration, plural: virtualmachineinstancemigrations}
  versions:
  - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
";

const CALICO: &str = "/apis/crd.projectcalico.org/v1";
/// Network sets that one selector brings in together. Felix programs the firewall after each hundred updates at most, so
/// a wrong order shows.
const CROWD: usize = 250;
/// The label and the network of each such crowd. Random rules keep the first in the scope most of the time, so only
/// [`toggle_guard`] names the second.
const CROWDS: [(&str, usize); 2] = [("crowd", 6), ("mob", 9)];
/// Each kind of peer has its addresses in a network `10.n.0.0/24`, and uses this many.
const PEERS_OF_A_KIND: usize = 6;
const OTHER_HOSTS: usize = 2;
const PODS: usize = 3;
const SETS: usize = 4;
const SLICES: usize = 5;

fn address(kind: usize, number: usize) -> String {
    format!("10.{kind}.0.{}", number + 1)
}

/// The addresses that a packet can come from or go to. A few stand for the crowd.
pub fn peers() -> Vec<String> {
    let of_kind = |kind| (0..PEERS_OF_A_KIND).map(move |number| address(kind, number));
    let crowd =
        CROWDS.into_iter().flat_map(|(_, kind)| (0..CROWD).step_by(83).map(move |number| address(kind, number)));
    [OTHER_HOSTS, PODS, SETS, SLICES].into_iter().flat_map(of_kind).chain(crowd).collect()
}

/// An object as it should be, and the path of its collection.
pub struct Object {
    collection: String,
    body: Value,
}

pub fn object(collection: impl Into<String>, name: &str, mut body: Value) -> Object {
    body["metadata"]["name"] = json!(name);
    Object { collection: collection.into(), body }
}

pub fn calico(kind: &str, namespace: Option<&str>, name: &str, labels: Value, spec: Value) -> Object {
    let plural = kind.to_lowercase().replace("policy", "policie") + "s";
    let within = namespace.map_or(String::new(), |namespace| format!("/namespaces/{namespace}"));
    let body =
        json!({"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": {"labels": labels}, "spec": spec});
    object(format!("{CALICO}{within}/{plural}"), name, body)
}

impl Object {
    fn path(&self) -> String {
        format!("{}/{}", self.collection, self.body["metadata"]["name"].as_str().unwrap())
    }

    fn stored(&self, api: &ApiClient) -> Option<Value> {
        api.call(Method::GET, &self.path(), Value::Null).ok().map(|text| serde_json::from_str(&text).unwrap())
    }

    /// Says what it did.
    fn delete(&self, api: &ApiClient) -> String {
        api.call(Method::DELETE, &(self.path() + "?gracePeriodSeconds=0"), Value::Null).unwrap();
        format!("deleting {}", self.path())
    }

    /// Says what it did.
    pub fn write(&self, api: &ApiClient) -> String {
        let written = match self.stored(api) {
            None => api.call(Method::POST, &self.collection, self.body.clone()),
            // Of a pod, only the labels can change.
            Some(mut pod) if pod["kind"] == "Pod" => {
                pod["metadata"]["labels"] = self.body["metadata"]["labels"].clone();
                api.call(Method::PUT, &self.path(), pod)
            }
            Some(stored) => {
                let mut body = self.body.clone();
                body["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
                api.call(Method::PUT, &self.path(), body)
            }
        };
        written.unwrap_or_else(|error| panic!("{}: {error}", self.body));
        format!("writing {}: {}", self.path(), self.body)
    }
}

/// The default BGP configuration, with an address that marks a place in the stream.
pub fn marker(address: &str) -> Object {
    calico("BGPConfiguration", None, "default", json!({}), json!({"serviceExternalIPs": [{"cidr": address}]}))
}

/// A network set that every state's rules select, for a marker that shows in the kernel.
pub fn kernel_marker(address: &str) -> Object {
    calico("GlobalNetworkSet", None, "marker", json!({"marker": "yes"}), json!({"nets": [address]}))
}

/// Creates or deletes a policy that denies a crowd and allows all else. The crowd is denied without that policy too, so
/// only a wrong order lets it through.
pub fn toggle_guard(api: &ApiClient) -> String {
    let rules = json!([{"action": "Deny", "source": {"selector": "has(mob)"}}, {"action": "Allow"}]);
    let spec =
        json!({"tier": "default", "order": 0, "selector": "has(marked)", "types": ["Ingress"], "ingress": rules});
    let guard = calico("GlobalNetworkPolicy", None, "default.guard", json!({}), spec);
    if guard.stored(api).is_some() { guard.delete(api) } else { guard.write(api) }
}

pub struct Changes(Rng);

impl Changes {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    /// Makes what never goes away, and a first lot of everything else.
    pub fn populate(&mut self, api: &ApiClient) {
        let pool =
            |name, cidr, mode: &str| calico("IPPool", None, name, json!({}), json!({"cidr": cidr, mode: "Always"}));
        let mut lasting = vec![pool("ipip", "10.3.0.0/16", "ipipMode"), pool("vxlan", "10.20.0.0/16", "vxlanMode")];
        for name in ["ns-0", "ns-1", "ns-2"] {
            lasting.push(object("/api/v1/namespaces", name, json!({})));
            lasting.push(object(format!("/api/v1/namespaces/{name}/serviceaccounts"), "default", json!({})));
        }
        for (label, kind) in CROWDS {
            lasting.extend((0..CROWD).map(|number| {
                let spec = json!({"nets": [address(kind, number) + "/32"]});
                calico("GlobalNetworkSet", None, &format!("{label}-{number}"), json!({label: "yes"}), spec)
            }));
        }
        let spec = json!({"node": HOST, "interfaceName": MARKED.0});
        lasting.push(calico("HostEndpoint", None, "marked", json!({"marked": "yes"}), spec));
        let rule = json!({"action": "Allow", "source": {"selector": "has(marker)"}});
        let spec = json!({"tier": "default", "selector": "has(marked)", "types": ["Ingress"], "ingress": [rule]});
        lasting.push(calico("GlobalNetworkPolicy", None, "default.marker", json!({}), spec));
        lasting.iter().for_each(|object| _ = object.write(api));
        (0..200).for_each(|_| _ = self.make(api));
    }

    /// Creates, changes or deletes one object, and says what it did.
    pub fn make(&mut self, api: &ApiClient) -> String {
        let (object, may_go) = match self.0.usize(..100) {
            0..25 => (self.policy(), true),
            25..28 => (self.tenants_policy(), true),
            28..31 => (self.kubernetes_policy(), true),
            31..43 => (self.own_endpoint(), self.one_in(3)),
            43..50 => (self.other_endpoint(), true),
            50..63 => (self.pod(api), true),
            63..69 => (self.network_set(), true),
            69..75 => (self.slice(), true),
            75..81 => {
                (object("/api/v1/namespaces", self.namespace(), json!({"metadata": {"labels": self.labels()}})), false)
            }
            81..85 => (self.account(), true),
            85..88 => (self.tier(), true),
            88..91 => (self.node(), true),
            91..95 => (self.setting(), true),
            95..97 => (self.pool(), true),
            _ => (self.unneeded(), true),
        };
        if may_go && self.one_in(3) && object.stored(api).is_some() { object.delete(api) } else { object.write(api) }
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.0.usize(..odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    fn namespace(&mut self) -> &'static str {
        self.pick(&["ns-0", "ns-1", "ns-2"])
    }

    fn value(&mut self) -> &'static str {
        self.pick(&["x", "xy", "y"])
    }

    fn labels(&mut self) -> Value {
        Value::from_iter(["a", "b", "c"].map(|name| self.0.bool().then(|| (name, self.value()))).into_iter().flatten())
    }

    /// Most select little, since one that selects everything would hide what a scope lacks.
    fn selector(&mut self, prefixes: &[&str]) -> String {
        let (label, value) = (self.pick(prefixes).to_owned() + self.pick(&["a", "b", "c"]), self.value());
        match self.0.usize(..24) {
            0..7 => format!("{label} == '{value}'"),
            7..10 => format!("has({label})"),
            10..12 => format!("{label} in {{'{value}', 'z'}}"),
            12 => format!("{label} contains '{value}'"),
            13 => format!("{label} starts with '{value}'"),
            14 => format!("{label} ends with '{value}'"),
            15 => format!("{label} != '{value}' && {}", self.selector(prefixes)),
            16 => format!("{label} not in {{'{value}'}} && has(a)"),
            17 | 18 => format!("!({}) && has({label})", self.selector(prefixes)),
            19..22 => format!("({}) || {}", self.selector(prefixes), self.selector(prefixes)),
            22 => format!("({}) && {}", self.selector(prefixes), self.selector(prefixes)),
            _ => self.pick(&["all()", "!has(pcns.a)", "b != 'x'"]).to_owned(),
        }
    }

    fn peer(&mut self) -> Value {
        let (selector, name) = (self.selector(&["", "", "pcns.", "pcsa."]), self.pick(&PORTS).0);
        match self.0.usize(..14) {
            0..3 => json!({"selector": selector}),
            3 | 4 => json!({"selector": "has(crowd)"}),
            5 => json!({"notSelector": selector}),
            6 => json!({"selector": selector, "notSelector": self.selector(&[""])}),
            7 => json!({"namespaceSelector": self.selector(&[""])}),
            8 => json!({"serviceAccounts": {"selector": self.selector(&[""])}}),
            9 => json!({"selector": selector, "ports": [name]}),
            10 => json!({"ports": [name]}),
            11 => json!({"notPorts": [name]}),
            _ => json!({"services": {"name": self.pick(&["shop", "mail"]), "namespace": "ns-0"}}),
        }
    }

    fn rules(&mut self, side: &str) -> Vec<Value> {
        let action = self.pick(&["Allow", "Deny", "Deny", "Pass"]);
        let mut rule = json!({"action": action, "protocol": "TCP", side: self.peer()});
        if side == "source" && self.one_in(3) {
            rule["destination"] = json!({"ports": [self.pick(&PORTS).1]});
        }
        // A deny before an allow of everything is what a missing member opens.
        [rule].into_iter().chain(self.0.bool().then(|| json!({"action": "Allow"}))).collect()
    }

    fn policy(&mut self) -> Object {
        let number = self.0.usize(..8);
        let (kind, namespace, name) = match number {
            0 => ("StagedGlobalNetworkPolicy", None, STAGED),
            1 => ("NetworkPolicy", Some("ns-0"), LOCAL),
            _ => ("GlobalNetworkPolicy", None, "global"),
        };
        let tier = ["default", "first", "second"][number % 3];
        let mut spec =
            json!({"tier": tier, "order": self.0.usize(..9), "selector": self.selector(&["", "", "", "pcns."])});
        let is_early = number == 7 && self.0.bool();
        let (kind_of_traffic, list, side) = match is_early || self.0.bool() {
            true => ("Ingress", "ingress", "source"),
            false => ("Egress", "egress", "destination"),
        };
        spec["types"] = json!([kind_of_traffic]);
        spec[list] = json!(self.rules(side));
        if is_early {
            (spec[self.pick(&["preDNAT", "doNotTrack"])], spec["applyOnForward"]) = (json!(true), json!(true));
        }
        if self.one_in(10) {
            spec["performanceHints"] = json!(["AssumeNeededOnEveryNode"]);
        }
        calico(kind, namespace, &format!("{tier}.{name}-{number}"), json!({}), spec)
    }

    /// Each would widen the host's scope, if the gateway could not tell where it applies.
    fn tenants_policy(&mut self) -> Object {
        let too_deep = "(".repeat(40) + "!has(z)" + &")".repeat(40);
        let mut spec = json!({"tier": "default", "order": 5, "types": ["Ingress"], "ingress": self.rules("source")});
        let name = if self.one_in(3) { ESCAPED } else { CONFINED };
        if name == ESCAPED {
            spec["selector"] = json!("has(a) || has(b)) || (all()");
        } else {
            spec["selector"] = json!(self.pick(&[&too_deep, "all()"]));
            spec["serviceAccountSelector"] = json!(self.pick(&["", "has(a) || !has(b)"]));
            spec["performanceHints"] = json!(["AssumeNeededOnEveryNode"]);
        }
        calico("NetworkPolicy", Some("ns-1"), &format!("default.{name}"), json!({}), spec)
    }

    fn kubernetes_policy(&mut self) -> Object {
        let from = json!([{"podSelector": {"matchLabels": self.labels()}}]);
        let spec = json!({"podSelector": {"matchLabels": self.labels()}, "ingress": [{"from": from}]});
        object("/apis/networking.k8s.io/v1/namespaces/ns-0/networkpolicies", "plain", json!({"spec": spec}))
    }

    fn endpoint(&mut self, name: &str, node: &str, (interface, address): (&str, &str)) -> Object {
        let mut profiles = vec!["kns.ns-0", "kns.ns-1", "ksa.ns-0.spare", "projectcalico-default-allow"];
        self.0.shuffle(&mut profiles);
        profiles.truncate(self.0.usize(..=profiles.len()));
        let ports = self.0.bool().then(|| self.pick(&PORTS));
        let ports = Vec::from_iter(ports.map(|(name, port)| json!({"name": name, "port": port, "protocol": "TCP"})));
        let spec = json!({
            "node": node, "interfaceName": interface, "expectedIPs": [address], "profiles": profiles, "ports": ports,
        });
        let mut labels = self.labels();
        // A namespace's policy selects by this label.
        if self.one_in(4) {
            labels["projectcalico.org/namespace"] = json!("ns-0");
        }
        calico("HostEndpoint", None, name, labels, spec)
    }

    fn own_endpoint(&mut self) -> Object {
        let interface = self.pick(&INTERFACES);
        let node = if self.one_in(15) { "elsewhere" } else { HOST };
        self.endpoint(&format!("own-{}", interface.0), node, interface)
    }

    fn other_endpoint(&mut self) -> Object {
        let number = self.0.usize(..PEERS_OF_A_KIND);
        let name = format!("other-{number}");
        self.endpoint(&name, &name, ("eth0", &address(OTHER_HOSTS, number)))
    }

    fn pod(&mut self, api: &ApiClient) -> Object {
        let number = self.0.usize(..PEERS_OF_A_KIND);
        let (within, address) = (format!("/api/v1/namespaces/ns-{}", number % 3), address(PODS, number) + "/32");
        let has_spare = api.call(Method::GET, &format!("{within}/serviceaccounts/spare"), Value::Null).is_ok();
        let (name, port) = self.pick(&PORTS);
        let annotations = json!({"cni.projectcalico.org/podIP": address, "cni.projectcalico.org/podIPs": address});
        let spec = json!({
            "nodeName": "node-0",
            "serviceAccountName": if has_spare { "spare" } else { "default" },
            "automountServiceAccountToken": false,
            "containers": [{"name": "app", "image": "app", "ports": [{"name": name, "containerPort": port}]}],
        });
        let body = json!({"metadata": {"labels": self.labels(), "annotations": annotations}, "spec": spec});
        object(within + "/pods", &format!("pod-{number}"), body)
    }

    fn network_set(&mut self) -> Object {
        let number = self.0.usize(..4);
        let spec = json!({"nets": [address(SETS, self.0.usize(..PEERS_OF_A_KIND)) + "/32"]});
        let (kind, namespace) = if number < 2 { ("NetworkSet", Some("ns-1")) } else { ("GlobalNetworkSet", None) };
        calico(kind, namespace, &format!("set-{number}"), self.labels(), spec)
    }

    /// A slice keeps its Service, because Felix mishandles a change of that.
    fn slice(&mut self) -> Object {
        let (number, (name, port)) = (self.0.usize(..4), self.pick(&PORTS));
        let service = ["shop", "shop", "mail", "unused"][number];
        let addresses = [address(SLICES, self.0.usize(..PEERS_OF_A_KIND))];
        let body = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": addresses, "conditions": {"ready": self.0.bool()}}],
            "ports": [{"name": name, "port": port}],
        });
        object("/apis/discovery.k8s.io/v1/namespaces/ns-0/endpointslices", &format!("slice-{number}"), body)
    }

    fn account(&mut self) -> Object {
        let collection = format!("/api/v1/namespaces/{}/serviceaccounts", self.pick(&["ns-0", "ns-1"]));
        object(collection, "spare", json!({"metadata": {"labels": self.labels()}}))
    }

    fn tier(&mut self) -> Object {
        let spec = json!({"order": self.0.usize(1..9), "defaultAction": self.pick(&["Deny", "Pass", "Pass"])});
        calico("Tier", None, self.pick(&["first", "second"]), json!({}), spec)
    }

    fn node(&mut self) -> Object {
        let (number, turn) = (self.0.usize(..3), self.0.usize(1..9));
        let annotations = json!({
            "projectcalico.org/IPv4Address": format!("10.7.{number}.{turn}/16"),
            "projectcalico.org/IPv4VXLANTunnelAddr": format!("10.20.{number}.{turn}"),
            "projectcalico.org/WireguardPublicKey": format!("{turn}{}=", "A".repeat(42)),
        });
        object("/api/v1/nodes", &format!("node-{number}"), json!({"metadata": {"annotations": annotations}}))
    }

    /// Felix takes this setting without a restart.
    fn setting(&mut self) -> Object {
        let spec = json!({"healthTimeoutOverrides": [{"name": "any", "timeout": format!("{}s", self.0.usize(1..60))}]});
        let name = self.pick(&["default", "node.metal", "node.other-0"]);
        calico("FelixConfiguration", None, name, json!({}), spec)
    }

    fn pool(&mut self) -> Object {
        calico("IPPool", None, "plain", json!({}), json!({"cidr": "10.21.0.0/16", "natOutgoing": self.0.bool()}))
    }

    fn unneeded(&mut self) -> Object {
        let number = self.0.usize(1..60);
        match self.0.usize(..6) {
            0 => {
                let (cidr, affinity) = ("10.20.9.0/30", format!("host:node-{}", number % 3));
                let spec = json!({
                    "cidr": cidr, "affinity": affinity, "strictAffinity": false, "attributes": [],
                    "allocations": [null, null, null, null], "unallocated": [0, 1, 2, 3],
                });
                calico("IPAMBlock", None, "10-20-9-0-30", json!({}), spec)
            }
            1 => object("/api/v1/namespaces/ns-0/services", "shop", json!({"spec": {"ports": [{"port": number}]}})),
            2 => calico("BGPPeer", None, "peer", json!({}), json!({"peerIP": "10.8.0.1", "asNumber": 64_500 + number})),
            3 => calico("BGPConfiguration", None, "node.node-0", json!({}), json!({"listenPort": number})),
            4 => {
                let body = json!({
                    "apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstanceMigration",
                    "spec": {"vmiName": format!("vm-{number}")},
                    "status": {"phase": "Running", "migrationState": {"sourcePod": "pod-0"}},
                });
                object("/apis/kubevirt.io/v1/namespaces/ns-0/virtualmachineinstancemigrations", "move", body)
            }
            _ => {
                let timeouts = json!([{"name": "any", "timeout": format!("{number}s")}]);
                let spec = json!({"nodeSelector": "all()", "healthTimeoutOverrides": timeouts});
                calico("FelixConfiguration", None, "selected", json!({}), spec)
            }
        }
    }
}
