//! What selectors select: HostEndpoints, pods and network sets, and the profiles that hand labels down to them.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{
    json::{StreamEntry, without_empty},
    rule::RuleProtocol,
};
use crate::{
    api::{ACCOUNT_LABEL, ACCOUNT_LABEL_PREFIX, NAMESPACE_LABEL_PREFIX, ORCHESTRATOR_LABEL, V3},
    key,
    namespace::NAMESPACE_LABEL,
    value::NamedPort,
};

pub type LabelMap = BTreeMap<String, String>;

#[derive(Debug)]
pub struct HostEndpointSpec<'a> {
    pub node: &'a str,
    pub interface: &'a str,
    pub addresses: Vec<IpAddr>,
    pub profiles: Vec<&'a str>,
    pub ports: Vec<NamedPort>,
}

impl HostEndpointSpec<'_> {
    pub fn entry(&self, name: &str, labels: &LabelMap) -> StreamEntry {
        let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = self.addresses.iter().partition(|address| address.is_ipv4());
        let endpoint = json!({
            "name": self.interface,
            "expected_ipv4_addrs": v4,
            "expected_ipv6_addrs": v6,
            "profile_ids": self.profiles,
            "ports": ports_value(&self.ports),
        });
        (key::host_endpoints_prefix(self.node) + name, labelled(endpoint, labels).to_string())
    }
}

#[derive(Debug)]
pub struct PodSpec<'a> {
    pub node: &'a str,
    /// On the node.
    pub interface: String,
    pub account: &'a str,
    pub generate_name: &'a str,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<NamedPort>,
}

impl PodSpec<'_> {
    /// A pod without an address is no endpoint.
    pub fn entry(&self, namespace: &str, name: &str, labels: &LabelMap) -> StreamEntry {
        let mut labels = labels.clone();
        labels.retain(|name, _| !name.starts_with(NAMESPACE_LABEL_PREFIX) && !name.starts_with(ACCOUNT_LABEL_PREFIX));
        let account = Some((ACCOUNT_LABEL, self.account)).filter(|_| self.account.len() < 63);
        let own = [(NAMESPACE_LABEL, namespace), ORCHESTRATOR_LABEL].into_iter().chain(account);
        labels.extend(own.map(|(name, value)| (name.into(), value.into())));
        let mut pod = labelled(
            json!({
                "state": "active",
                "name": self.interface,
                "profile_ids": [namespace_profile_name(namespace), account_profile_name(namespace, self.account)],
                "ports": ports_value(&self.ports),
                "generate_name": self.generate_name,
            }),
            &labels,
        );
        pod["active_instance_id"] = "".into();
        pod["mac"] = Value::Null;
        for (field, is_ipv6) in [("ipv4_nets", false), ("ipv6_nets", true)] {
            let own = self.addresses.iter().filter(|address| address.is_ipv6() == is_ipv6);
            let nets = Vec::from_iter(own.copied().map(IpNet::from));
            pod[field] = json!(Some(nets).filter(|nets| !nets.is_empty()));
        }
        (key::pod(self.node, namespace, name), if self.addresses.is_empty() { String::new() } else { pod.to_string() })
    }
}

/// The namespace of a global set is empty.
pub fn network_set(namespace: &str, name: &str, labels: &LabelMap, nets: &[IpNet]) -> StreamEntry {
    let mut labels = labels.clone();
    let mut set = json!({"nets": nets});
    if !namespace.is_empty() {
        labels.insert(NAMESPACE_LABEL.into(), namespace.into());
        set["profile_ids"] = json!([namespace_profile_name(namespace)]);
    }
    (key::network_set(namespace, name), labelled(set, &labels).to_string())
}

fn labelled(object: Value, labels: &LabelMap) -> Value {
    let mut object = without_empty(object);
    object["labels"] = json!(Some(labels).filter(|labels| !labels.is_empty()));
    object
}

fn ports_value(ports: &[NamedPort]) -> Value {
    let value = |NamedPort { name, protocol, port }: &NamedPort| json!({"name": name, "protocol": RuleProtocol { protocol: *protocol, is_named: true }.value(), "port": port});
    ports.iter().map(value).collect()
}

fn namespace_profile_name(namespace: &str) -> String {
    format!("kns.{namespace}")
}

fn account_profile_name(namespace: &str, account: &str) -> String {
    format!("ksa.{namespace}.{account}")
}

/// Kubernetes labels every Namespace with its name.
pub fn namespace_profile(name: &str, labels: &LabelMap) -> Vec<StreamEntry> {
    let mut labels = labels.clone();
    labels.insert("kubernetes.io/metadata.name".into(), name.into());
    profile(&namespace_profile_name(name), handed_down(NAMESPACE_LABEL_PREFIX, name, &labels), true)
}

pub fn account_profile(namespace: &str, name: &str, labels: &LabelMap) -> Vec<StreamEntry> {
    profile(&account_profile_name(namespace, name), handed_down(ACCOUNT_LABEL_PREFIX, name, labels), false)
}

fn handed_down(prefix: &str, name: &str, labels: &LabelMap) -> LabelMap {
    let all = labels.iter().map(|(label, value)| (&**label, &**value)).chain([("projectcalico.org/name", name)]);
    all.map(|(label, value)| (format!("{prefix}{label}"), value.into())).collect()
}

/// It either allows everything, or has no rules.
pub(super) fn profile(name: &str, labels: LabelMap, allows: bool) -> Vec<StreamEntry> {
    let labels = Some(labels).filter(|labels| !labels.is_empty());
    let rules = allows.then(|| json!([{"action": "allow"}]));
    let spec = without_empty(json!({"labelsToApply": labels}));
    let values = [
        without_empty(json!({"inbound_rules": rules, "outbound_rules": rules})).to_string(),
        labels.map(|labels| json!(labels).to_string()).unwrap_or_default(),
        json!({"kind": "Profile", "apiVersion": V3, "metadata": {"name": name}, "spec": spec}).to_string(),
    ];
    key::profile(name).into_iter().zip(values).collect()
}
