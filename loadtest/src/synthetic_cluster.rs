//! The keys and values that Typha would send for a [`PolicyLayout`], with pods, namespaces and nodes.

use std::{net::Ipv4Addr, ops::Range, time::SystemTime};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use serval_protocol::{
    Entry,
    message::{Update, string_revision},
};

use crate::{
    fleet::{DUE_PREFIX, ExpectedValues, fingerprint, micros},
    layout::{self, GROUP, LayoutPolicy, NAMESPACES, NODES, PolicyLayout},
};

const V1: &str = "/calico/v1";
const V3: &str = "/calico/resources/v3/projectcalico.org";
/// With this, Calico starts each selector of a Kubernetes NetworkPolicy.
const IS_POD: &str = "projectcalico.org/orchestrator == 'k8s'";
const ADDRESSES_IN_A_SET: usize = 1000;

pub struct SyntheticCluster {
    pub layout: PolicyLayout,
    pub truth: ExpectedValues,
    pods: Range<usize>,
    revision: u64,
}

impl SyntheticCluster {
    /// Also returns its first content.
    pub fn new(layout: PolicyLayout, pods: usize, policies: usize) -> (Self, Vec<Entry>) {
        let mut cluster = Self { layout: layout.clone(), truth: ExpectedValues::default(), pods: 0..pods, revision: 0 };
        let mut content = vec![
            cluster.set(format!("{V1}/Ready"), "true", None),
            cluster.set(
                format!("{V1}/policy/tier/default/metadata"),
                r#"{"order":1000000,"defaultAction":"Deny"}"#,
                None,
            ),
        ];
        content.extend((0..NODES).flat_map(|node| cluster.node(node)));
        for team in (0..NAMESPACES).map(|number| format!("team-{number}")) {
            content.extend(cluster.profile(&format!("kns.{team}"), json!({"pcns.team": team})));
            content.extend(
                cluster.profile(&format!("ksa.{team}.default"), json!({"pcsa.projectcalico.org/name": "default"})),
            );
        }
        content.extend((0..layout.hosts).map(|host| cluster.host(host, None)));
        content.extend((0..pods).map(|pod| cluster.pod(pod, None)));
        content.extend(layout.policies(policies).into_iter().map(|policy| cluster.policy(policy, None)));
        (cluster, content)
    }

    /// A new value for a host's endpoint, which differs in one label.
    pub fn host(&mut self, host: usize, due: Option<SystemTime>) -> Entry {
        let labels = json!({
            "hostendpoint.projectcalico.org/type": "nonclusterhost",
            "name": format!("host-{host}"),
            "release": format!("r{}", self.revision),
            "role": format!("role-{}", host / GROUP),
        });
        let value = json!({"name": "eth0", "expected_ipv4_addrs": [layout::host_address(host)], "labels": labels});
        self.set(format!("{V1}/host/host-{host}/endpoint/host-{host}"), &value.to_string(), due)
    }

    pub fn start_pod(&mut self, due: Option<SystemTime>) -> Entry {
        self.pods.end += 1;
        self.pod(self.pods.end - 1, due)
    }

    /// Starts a pod, and ends the oldest.
    pub fn replace_pod(&mut self, due: SystemTime) -> Vec<Entry> {
        self.pods.start += 1;
        vec![self.start_pod(Some(due)), self.set(pod_key(self.pods.start - 1), "", Some(due))]
    }

    pub fn edit_policy_of_all(&mut self, due: Option<SystemTime>) -> Entry {
        self.layout.edits += 1;
        self.policy(self.layout.policy_of_all(), due)
    }

    pub fn pod(&mut self, pod: usize, due: Option<SystemTime>) -> Entry {
        self.set(pod_key(pod), &pod_value(pod).to_string(), due)
    }

    /// The pod with one more label, which no selector names.
    pub fn relabelled_pod(&mut self, pod: usize) -> Entry {
        let mut value = pod_value(pod);
        value["labels"]["release"] = format!("r{}", self.revision).into();
        self.set(pod_key(pod), &value.to_string(), None)
    }

    /// A Node that tunnels with VXLAN, and the keys that Typha makes of it.
    pub fn node(&mut self, node: usize) -> [Entry; 3] {
        let (name, address) = (format!("node-{node}"), layout::node_address(node));
        let tunnel = Ipv4Addr::from(0x0a80_0000 + 64 * node as u32);
        let uid = StdRng::seed_from_u64(node as u64).random::<u128>();
        let labels =
            json!({"kubernetes.io/arch": "amd64", "kubernetes.io/hostname": name, "kubernetes.io/os": "linux"});
        let spec = json!({
            "bgp": {"ipv4Address": format!("{address}/16")},
            "ipv4VXLANTunnelAddr": tunnel,
            "addresses": [
                {"address": format!("{address}/16"), "type": "CalicoNodeIP"},
                {"address": address, "type": "InternalIP"},
            ],
            "orchRefs": [{"nodeName": name, "orchestrator": "k8s"}],
        });
        let metadata = json!({"name": name, "uid": format!("{uid:032x}"), "labels": labels});
        [
            self.resource("Node", "nodes", metadata, spec),
            self.set(format!("{V1}/host/{name}/bird_ip"), &address.to_string(), None),
            self.set(format!("{V1}/host/{name}/config/IPv4VXLANTunnelAddr"), &tunnel.to_string(), None),
        ]
    }

    pub fn vxlan_pool(&mut self) -> Entry {
        let value = json!({
            "cidr": "10.128.0.0/9", "ipip": "", "ipip_mode": "", "vxlan_mode": "always", "masquerade": true, "ipam": true,
            "disabled": false, "disableBGPExport": false, "assignment_mode": "Automatic",
        });
        self.set(format!("{V1}/ipam/v4/pool/10.128.0.0-9"), &value.to_string(), None)
    }

    /// A GlobalNetworkSet of addresses that compress as badly as a list of threats does.
    pub fn network_set(&mut self, number: usize) -> Entry {
        let mut rng = StdRng::seed_from_u64(number as u64);
        let nets = (0..ADDRESSES_IN_A_SET).map(|_| format!("{}/32", Ipv4Addr::from(rng.random::<u32>())));
        let value = json!({"nets": Vec::from_iter(nets), "labels": {"feed": "threats"}});
        self.set(format!("{V1}/netset/threats-{number}"), &value.to_string(), None)
    }

    /// A policy for the first group of hosts, with a rule for each of `selectors`. Each selects the group's pods.
    pub fn policy_with_selectors(&mut self, selectors: Range<usize>) -> Entry {
        let name = format!("default.group-0-selectors-{}", selectors.start);
        let rule =
            |number| json!({"action": "allow", "src_selector": format!("app == 'app-0' && ! has(skip-{number})")});
        self.global_policy(&name, "role == 'role-0'", selectors.map(rule).collect(), None)
    }

    /// A Kubernetes NetworkPolicy of the first namespace. Each of its terms and peers says that a label does not exist.
    pub fn tenant_policy(&mut self, number: usize, terms: usize, peers: usize) -> Entry {
        let in_namespace = "projectcalico.org/namespace == 'team-0'";
        let terms = String::from_iter((0..terms).map(|term| format!(" && ! has(term-{term})")));
        let rule = |peer| {
            let written = format!("{IS_POD} && ! has(peer-{number}-{peer})");
            let selector = format!("({in_namespace}) && ({written})");
            json!({"action": "allow", "src_selector": selector, "orig_src_selector": written})
        };
        let value = json!({
            "namespace": "team-0",
            "tier": "default",
            "order": 1000,
            "inbound_rules": Vec::from_iter((0..peers).map(rule)),
            "selector": format!("({IS_POD}{terms}) && {in_namespace}"),
            "types": ["ingress"],
        });
        self.set(format!("{V1}/policy/KubernetesNetworkPolicy/team-0/tenant-{number}"), &value.to_string(), None)
    }

    /// A new version of a policy that shuts a port on these hosts alone.
    pub fn deny(&mut self, hosts: Range<usize>) -> Entry {
        let name = format!("default.from-{}-until-{}", hosts.start, hosts.end);
        let names = Vec::from_iter(hosts.map(|host| format!("'host-{host}'"))).join(", ");
        let rule = json!({"action": "deny", "protocol": "tcp", "dst_ports": [1024 + self.revision % 60_000]});
        self.global_policy(&name, &format!("name in {{{names}}}"), vec![rule], None)
    }

    fn policy(
        &mut self,
        LayoutPolicy { name, selector, source, port }: LayoutPolicy,
        due: Option<SystemTime>,
    ) -> Entry {
        let source = source.unwrap_or_default();
        let rule = json!({"action": "allow", "protocol": "tcp", "src_selector": source, "dst_ports": [port]});
        self.global_policy(&name, &selector, vec![rule], due)
    }

    fn global_policy(&mut self, name: &str, selector: &str, rules: Vec<Value>, due: Option<SystemTime>) -> Entry {
        let value = json!({"tier": "default", "selector": selector, "types": ["ingress"], "inbound_rules": rules});
        self.set(format!("{V1}/policy/GlobalNetworkPolicy//{name}"), &value.to_string(), due)
    }

    fn profile(&mut self, name: &str, labels: Value) -> [Entry; 2] {
        let rules = r#"{"inbound_rules":[{"action":"allow"}],"outbound_rules":[{"action":"allow"}]}"#;
        [
            self.resource("Profile", "profiles", json!({"name": name}), json!({"labelsToApply": labels})),
            self.set(format!("{V1}/policy/profile/{name}/rules"), rules, None),
        ]
    }

    fn resource(&mut self, kind: &str, plural: &str, metadata: Value, spec: Value) -> Entry {
        let key = format!("{V3}/{plural}/{}", metadata["name"].as_str().unwrap_or_default());
        let value = json!({"kind": kind, "apiVersion": "projectcalico.org/v3", "metadata": metadata, "spec": spec});
        self.set(key, &value.to_string(), None)
    }

    fn set(&mut self, key: String, value: &str, due: Option<SystemTime>) -> Entry {
        self.revision += 1;
        match value {
            "" => self.truth.remove(key.as_bytes()),
            _ => self.truth.insert(key.as_bytes().into(), fingerprint(value.as_bytes())),
        };
        timed_entry(key.as_bytes(), value.as_bytes(), self.revision, due)
    }
}

/// Hosts time a change that has a `due`.
pub fn timed_entry(key: &[u8], value: &[u8], revision: u64, due: Option<SystemTime>) -> Entry {
    let version = due.map(|due| format!("{DUE_PREFIX}{}", micros(due))).unwrap_or_default();
    let revision = &string_revision(&revision.to_string());
    Entry::new(&Update { key, value, revision, v3_resource_version: version.as_bytes(), ..Update::default() })
}

fn pod_key(pod: usize) -> String {
    let [team, _, name] = layout::pod_names(pod);
    format!("{V1}/host/node-{}/workload/k8s/{team}%2f{name}/endpoint/eth0", pod % NODES)
}

fn pod_value(pod: usize) -> Value {
    let [team, app, _] = layout::pod_names(pod);
    json!({
        "state": "active",
        "name": format!("cali{:011x}", u64::from(fingerprint(pod_key(pod).as_bytes())) * 4093),
        "profile_ids": [format!("kns.{team}"), format!("ksa.{team}.default")],
        "ipv4_nets": [format!("{}/32", layout::pod_address(pod))],
        "ipv6_nets": [],
        "labels": {
            "app": app,
            "pod-template-hash": format!("{:08x}", fingerprint(app.as_bytes())),
            "projectcalico.org/namespace": team,
            "projectcalico.org/orchestrator": "k8s",
            "projectcalico.org/serviceaccount": "default",
        },
        "generate_name": format!("{app}-"),
        "ports": [{"name": "http", "protocol": "tcp", "port": 8080}],
    })
}
