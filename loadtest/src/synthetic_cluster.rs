//! The keys and values that Typha would send for a [`PolicyLayout`], with pods, namespaces and nodes.

use std::{ops::Range, time::SystemTime};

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
        for node in 0..NODES {
            let spec = json!({"bgp": {"ipv4Address": format!("{}/16", layout::node_address(node))}});
            content.push(cluster.resource("Node", "nodes", &format!("node-{node}"), spec));
        }
        for team in (0..NAMESPACES).map(|number| format!("team-{number}")) {
            content.extend(cluster.profile(&format!("kns.{team}"), json!({"pcns.team": team})));
            content.extend(
                cluster.profile(&format!("ksa.{team}.default"), json!({"pcsa.projectcalico.org/name": "default"})),
            );
        }
        content.extend((0..layout.hosts).map(|host| cluster.host(host, None)));
        content.extend((0..pods).map(|pod| cluster.pod(pod, true, None)));
        content.extend(layout.policies(policies).into_iter().map(|policy| cluster.policy(policy)));
        (cluster, content)
    }

    /// A new value for a host's endpoint.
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

    /// Starts a pod, and ends the oldest.
    pub fn replace_pod(&mut self, due: SystemTime) -> Vec<Entry> {
        let Range { start, end } = self.pods;
        self.pods = start + 1..end + 1;
        vec![self.pod(end, true, Some(due)), self.pod(start, false, Some(due))]
    }

    pub fn edit_policy_of_all(&mut self) -> Entry {
        self.layout.edits += 1;
        self.policy(self.layout.policy_of_all())
    }

    fn pod(&mut self, pod: usize, exists: bool, due: Option<SystemTime>) -> Entry {
        let [team, app, name] = layout::pod_names(pod);
        let key = format!("{V1}/host/node-{}/workload/k8s/{team}%2f{name}/endpoint/eth0", pod % NODES);
        let value = json!({
            "state": "active",
            "name": format!("cali{:011x}", u64::from(fingerprint(key.as_bytes())) * 4093),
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
        });
        self.set(key, &if exists { value.to_string() } else { String::new() }, due)
    }

    fn policy(&mut self, LayoutPolicy { name, selector, source, port }: LayoutPolicy) -> Entry {
        let source = source.unwrap_or_default();
        let rule = json!({"action": "allow", "protocol": "tcp", "src_selector": source, "dst_ports": [port]});
        let value = json!({"tier": "default", "selector": selector, "types": ["ingress"], "inbound_rules": [rule]});
        self.set(format!("{V1}/policy/GlobalNetworkPolicy//{name}"), &value.to_string(), None)
    }

    fn profile(&mut self, name: &str, labels: Value) -> [Entry; 2] {
        let rules = r#"{"inbound_rules":[{"action":"allow"}],"outbound_rules":[{"action":"allow"}]}"#;
        [
            self.resource("Profile", "profiles", name, json!({"labelsToApply": labels})),
            self.set(format!("{V1}/policy/profile/{name}/rules"), rules, None),
        ]
    }

    fn resource(&mut self, kind: &str, plural: &str, name: &str, spec: Value) -> Entry {
        let value =
            json!({"kind": kind, "apiVersion": "projectcalico.org/v3", "metadata": {"name": name}, "spec": spec});
        self.set(format!("{V3}/{plural}/{name}"), &value.to_string(), None)
    }

    /// Hosts time a change that has a `due`.
    fn set(&mut self, key: String, value: &str, due: Option<SystemTime>) -> Entry {
        self.revision += 1;
        let version = due.map(|due| format!("{DUE_PREFIX}{}", micros(due))).unwrap_or_default();
        match value {
            "" => self.truth.remove(key.as_bytes()),
            _ => self.truth.insert(key.as_bytes().into(), fingerprint(value.as_bytes())),
        };
        Entry::new(&Update {
            key: key.as_bytes(),
            value: value.as_bytes(),
            revision: &string_revision(&self.revision.to_string()),
            v3_resource_version: version.as_bytes(),
            ..Update::default()
        })
    }
}
